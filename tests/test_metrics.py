"""The metrics that users choose, and eval's options."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_refused, four_classes
from torch import nn
from torch.utils.data import TensorDataset

import cimc

OWN = """
def top_two(output, labels):
    return (output.topk(2).indices == labels[:, None]).any(1).float().mean()
"""


@pytest.fixture(scope="module")
def task():
    module, train, [(x, y)] = four_classes()
    return cimc.compile(module, "chipA", data=train, copies=False, quick=True), train, x[:300], y[:300]


def outputs_of(model, x):
    with torch.no_grad():
        return model.reference(x)[0], model.eval()(x)


def f1_by_definition(answers, labels, number):
    hits = ((answers == number) & (labels == number)).sum()
    precision, recall = hits / (answers == number).sum(), hits / (labels == number).sum()
    return (2 * precision * recall / (precision + recall)).item()


def test_f1_is_the_mean_over_classes_and_of_class_1_among_two(task):
    model, _, x, y = task
    result = cimc.evaluate(model, TensorDataset(x, y), 0, metric="f1", batch_size=7)
    for key, output in zip(("float", "noise_free"), outputs_of(model, x), strict=True):
        assert result[key] == pytest.approx(np.mean([f1_by_definition(output.argmax(1), y, n) for n in range(4)]))
    for width in (1, 2):
        binary = cimc.compile(nn.Linear(12, width).eval(), "digital", data=[x], quick=True, new_task=True)
        output = outputs_of(binary, x)[1]
        answers = output.argmax(1) if width == 2 else output[:, 0] > 0
        found = cimc.evaluate(binary, [(x, y % 2)], metric="f1")["mean"]
        assert found == pytest.approx(f1_by_definition(answers, y % 2, 1))
    assert cimc.evaluate(model, [x], 0, metric="f1")["float"] == 1


def test_perplexity_is_the_exponential_of_the_cross_entropy(task):
    model, _, x, y = task
    wanted = nn.functional.cross_entropy(outputs_of(model, x)[1], y).exp().item()
    assert cimc.evaluate(model, [(x, y)], 0, metric="perplexity")["mean"] == pytest.approx(wanted)
    assert_refused("perplexity needs labels", cimc.evaluate, model, [x], metric="perplexity")


def test_cosine_is_against_float_whatever_the_labels(task):
    model, _, x, _ = task
    theirs, ours = (output.numpy() for output in outputs_of(model, x))
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    result = cimc.evaluate(model, [(x, torch.rand(300, 9))], 0, metric="cosine")
    assert (result["float"], result["labelled"]) == (1, False) and result["mean"] == pytest.approx(cosines.mean())


def test_a_function_sees_all_samples_at_once(task):
    model, _, x, y = task
    theirs, ours = outputs_of(model, x)
    result = cimc.evaluate(model, TensorDataset(x, y), 0, metric=lambda output, labels: output[labels == 3].median())
    assert result["noise_free"] == pytest.approx(ours[y == 3].median().item())
    result = cimc.evaluate(model, x.split(70), 0, metric=nn.functional.l1_loss)
    assert (result["metric"], result["mean"]) == ("l1_loss", pytest.approx((ours - theirs).abs().mean().item()))


def test_a_torchmetrics_object_starts_afresh_on_each_chip(task):
    model, _, x, y = task
    metric = pytest.importorskip("torchmetrics").F1Score("multiclass", num_classes=4, average="macro")
    theirs, ours = (cimc.evaluate(model, TensorDataset(x, y), 2, metric=each) for each in (metric, "f1"))
    assert theirs["scores"] == pytest.approx(ours["scores"]) and not metric.update_called
    rows = cimc.sweep(model, {"adc.bits": [4]}, TensorDataset(x, y), trials=2, metric=metric)
    assert (rows[0]["metric"], rows[0]["mean"]) == ("MulticlassF1Score", pytest.approx(ours["mean"]))
    log = cimc.train(copy.deepcopy(model), TensorDataset(x, y), epochs=0.5, metric=metric)
    assert log.outcome.metric == "MulticlassF1Score"
    assert_refused("is the class MulticlassF1Score", cimc.evaluate, model, [(x, y)], metric=type(metric))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "F1"}, "no metric F1\n.*did you mean f1"),
        ({"metric": 3}, "the metric is of type int"),
        ({"metric": lambda output, labels: output}, r"values of shape \[300, 4\], not one number"),
        ({"metric": lambda output: 0}, "failed: .* takes 1 positional argument"),
        ({"limit": 0}, "limit is 0"),
        ({"batch_size": 2.5}, "batch_size is 2.5"),
    ],
)
def test_bad_options_are_refused(task, options, message):
    assert_refused(message, cimc.evaluate, task[0], [task[2:]], **options)


def test_a_limit_takes_the_first_samples_unless_they_are_sorted_by_class(task):
    model, _, x, y = task
    first = cimc.evaluate(model, [(x[:50], y[:50])], 0)
    assert cimc.evaluate(model, TensorDataset(x, y), 0, limit=50) == first
    assert cimc.evaluate(model, zip(x.split(32), y.split(32), strict=True), 0, limit=50, batch_size=9) == first
    in_order = TensorDataset(x[y.argsort()], y.sort().values)
    assert cimc.evaluate(model, in_order, 0, limit=50, metric=lambda _, labels: len(labels.unique()))["mean"] == 4


def test_training_keeps_no_weights_that_make_the_chosen_metric_worse(task):
    model, train, x, y = task

    def error(output, labels):
        return nn.functional.cross_entropy(output, labels)

    outcomes = {}
    for higher_is_better in (None, True):
        error.higher_is_better, hurt = higher_is_better, copy.deepcopy(model)
        with torch.no_grad():
            hurt.graph.ops["_5"].bias += torch.tensor([3.0, 0, 0, -3])
        log = cimc.train(hurt, train, {"epochs": 1, "optimizer": {"rate": 0.05}}, val=[(x, y)], metric=error)
        assert log[-1]["metric"] == log.outcome.metric == "error" and log[-1]["val"] < log.outcome.before
        outcomes[higher_is_better] = log.outcome.gained
    assert outcomes == {None: True, True: False}


@pytest.mark.slow
def test_the_commands_take_a_metric_and_eval_shows_each_chip(task, cli):
    model, _, x, y = task
    cimc.export(copy.deepcopy(model), "b")
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    Path("own.py").write_text(OWN)
    line = "b", "--data", "data.npz", "--json", "--metric"
    _, out, err = cli("eval", *line, "own.py:top_two", "--trials", 2, "--limit", 40, "--batch-size", 16)
    result = json.loads(out)
    assert result["samples"] == 40 and result["float"] > 0.9
    assert err.splitlines()[2:] == [f"chip {n + 1} of 2: top_two {result['scores'][n]:.5g}" for n in range(2)]
    outcome = json.loads(cli("train", *line, "cosine", "--epochs", 1)[1])["outcome"]
    assert outcome["metric"] == "cosine" and 0.5 < outcome["before"] <= outcome["after"] < 1
    assert json.loads(cli("sweep", *line, "f1", "--vary", "adc.bits=4")[1])["points"][0]["metric"] == "f1"
    status, _, err = cli("eval", *line, "own.py:top_too")
    assert status == 2 and "did you mean top_two" in err
