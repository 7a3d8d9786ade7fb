"""Training never leaves a model or a build worse."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import chip, four_classes, layers_of, mlp

import cimc
from cimc import CimcError
from cimc.ir.model_files import write_model_files
from cimc.training.validation import Score

WILD = {"epochs": 2, "optimizer": {"rate": 3.0, "float_rate": 1e-9}}


@pytest.fixture(scope="module")
def task():
    return four_classes()


@pytest.fixture(scope="module")
def compiled(task):
    return cimc.compile(
        task[0],
        chip(adc={"bits": 3}, array={"max_copies": 1}),
        data=task[1],
        input_bits=3,
        copies=False,
        reconstruct=False,
    )


@pytest.fixture
def model(compiled):
    return copy.deepcopy(compiled)


def accuracy(model, task):
    return cimc.evaluate(model, task[2])["mean"]


def saved_form(model, folder):
    twin = copy.deepcopy(model)
    twin.provenance.lineage = []
    write_model_files(twin, folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def after_epoch(model, number, change):
    def on_epoch(entry):
        if entry["epoch"] == number:
            change(layers_of(model)[-1])

    return on_epoch


def test_a_gain_is_a_clearly_lower_loss_with_a_metric_that_is_no_worse():
    start = Score((1.0, 2.0, 3.0, 4.0), 0.9, rises=True)
    assert Score((0.9, 1.9, 2.9, 3.9), 0.9, rises=True).gains_on(start)
    assert not Score((0.9, 1.9, 2.9, 3.9), 0.89, rises=True).gains_on(start)
    assert not Score((0.2, 2.4, 2.5, 4.3), 0.95, rises=True).gains_on(start)
    assert not Score((0.1, 0.1, 0.1, math.nan), 0.95, rises=True).gains_on(start)
    assert not start.gains_on(start)
    assert not Score((0.5, 0.5), 8.0, rises=False).gains_on(Score((1.0, 1.0), 7.0, rises=False))


def test_where_there_is_an_accuracy_a_lower_loss_alone_is_no_gain():
    def score(loss, accuracies, nearness):
        return Score((loss,) * 4, sum(accuracies) / 4, True, accuracies, tuple(1 - each for each in nearness))

    level, mixed, higher = (0.9,) * 4, (0.95, 0.86, 0.93, 0.88), (0.92, 0.93, 0.91, 0.92)
    start = score(1.0, level, level)
    assert not score(0.5, mixed, mixed).gains_on(start)
    assert score(0.5, higher, mixed).gains_on(start) and score(0.5, mixed, higher).gains_on(start)
    assert not score(0.5, (0.89,) * 4, higher).gains_on(start) and not score(1.1, higher, higher).gains_on(start)


def test_a_rate_of_3_leaves_the_build_as_it_was_and_the_last_lines_say_so(cli):
    cimc.zoo.save("mlp", Path("model.pt"))
    cimc.zoo.save_data("fashion-mnist-train", Path("train.npz"))
    Path("wild.toml").write_text("epochs = 0.5\n[optimizer]\nrate = 3.0\n")
    assert cli("compile", "model.pt", "--target", "chipA", "-o", "b")[0] == 0
    before = {path: path.read_bytes() for path in Path("b").iterdir()}
    status, out, _ = cli("train", "b", "--data", "train.npz", "--recipe", "wild.toml")
    assert status == 0 and {path: path.read_bytes() for path in before} == before
    assert json.loads(Path("b/training/log.jsonl").read_text())["val"] < 0.7
    outcome = json.loads(cli("train", "b", "--data", "train.npz", "--recipe", "wild.toml", "--resume", "--json")[1])[
        "outcome"
    ]
    assert outcome["before"] == outcome["after"] > 0.8 and not outcome["gained"]
    scores, verdict = out.splitlines()[-2:]
    assert scores == "accuracy on 500 held-out samples: {0:.2%} before training, {0:.2%} after".format(outcome["after"])
    assert verdict.startswith("nothing was gained")


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"bat": {"copies": 4}}, {"stages": {"float": 0.5}}])
def test_going_back_undoes_new_tiles_and_a_changed_float_model(task, tmp_path, monkeypatch, change):
    model = cimc.compile(task[0], chip(array={"rows": 24, "per_chip": 6}), data=task[1])
    monkeypatch.setattr(Score, "gains_on", lambda self, start: False)
    x, before, parameters, layers = task[1][0][0], saved_form(model, tmp_path), [*model.parameters()], layers_of(model)
    outputs, during = model(x), []
    log = cimc.train(
        model, task[1], {"epochs": 1} | change, on_epoch=lambda _: during.append(saved_form(model, tmp_path))
    )
    assert during[-1]["graph.safetensors"] != before["graph.safetensors"] and not log.outcome.gained
    assert saved_form(model, tmp_path) == before and torch.equal(model(x), outputs) and layers_of(model) == layers
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    model.train()(x).square().sum().backward()
    assert layers[0].weight.grad.any()


def test_without_labels_the_score_is_the_distance_from_float(task, model, compiled):
    x = task[2][0][0]
    log = cimc.train(model, [x for x, _ in task[1]], WILD)
    assert log.outcome.metric == "agreement" and log[-1]["val_loss"] > log.outcome.loss_before
    assert not log.outcome.gained and torch.equal(model(x), compiled(x))


def test_a_wrecked_run_keeps_its_calibration_on_real_data(task):
    data, unseen = ([(50 * x, y) for x, y in part] for part in task[1:])
    module = copy.deepcopy(task[0])
    module[0].weight.data /= 50
    model = cimc.compile(module, "chipB", input_shape="2,12")
    model.provenance.calibration = "normal"
    layers_of(model)[0].source.log_step.data -= 5
    outcome = cimc.train(model, data, WILD).outcome
    result = cimc.evaluate(model, unseen)
    assert outcome.kept_step == 0 and result["mean"] > result["float"] - 0.02


def test_a_run_that_goes_wrong_late_ends_with_its_best_weights_also_when_resumed(task, model, compiled, tmp_path):
    def run(model, stop=None, **options):
        def on_epoch(entry):
            if entry["epoch"] == stop:
                raise KeyboardInterrupt
            if entry["epoch"] == 7:
                layers_of(model)[-1].weight.data.neg_()

        return cimc.train(model, task[1], epochs=8, val=task[1][:4], on_epoch=on_epoch, **options)

    log = run(model)
    assert log[-1]["val"] < 0.3 and 0 < log.outcome.kept_step <= 7 * 16 and log.outcome.after > log.outcome.before
    assert accuracy(model, task) > accuracy(compiled, task) + 0.02
    broken = copy.deepcopy(compiled)
    with pytest.raises(KeyboardInterrupt):
        run(broken, stop=8, build=tmp_path)
    assert run(broken, build=tmp_path, resume=True).outcome == log.outcome
    assert torch.equal(cimc.load(tmp_path)(task[2][0][0]), model(task[2][0][0]))


def test_a_nan_leaves_the_best_weights_in_the_model_and_in_the_build(task, model, compiled, tmp_path):
    poison = after_epoch(model, 6, lambda layer: layer.bias.data.fill_(math.nan))
    with pytest.raises(CimcError, match=r"(?s)not finite.*were the best, and were kept"):
        cimc.train(model, task[1], epochs=8, build=tmp_path, on_epoch=poison)
    assert accuracy(cimc.load(tmp_path), task) == accuracy(model, task) > accuracy(compiled, task) + 0.01
    assert cimc.train(model, task[1], epochs=0.1, build=tmp_path)[0]["run"] == 2


def test_a_short_run_is_scored_as_it_goes_on_the_same_chips(task, model, monkeypatch):
    steps, consider = [], cimc.training.selection.Selection.consider
    monkeypatch.setattr(
        "cimc.training.selection.Selection.consider", lambda self, step: (steps.append(step), consider(self, step))[1]
    )
    frozen = {"rate": 1e-30, "step_rate": 0.0, "gain_rate": 0.0}
    log = cimc.train(model, task[1], {"epochs": 1, "optimizer": frozen, "bat": {"frozen_norms": 1.0}}, stages=["bat"])
    assert steps == [4, 8, 12, 16] and log[0]["val_loss"] == pytest.approx(log.outcome.loss_before, rel=1e-3)


def test_a_model_that_comes_in_qat_leaves_ready_to_export(tmp_path):
    x = torch.randn(64, 12)
    model = cimc.compile(mlp(), "chipA", data=[x])
    cimc.start_qat(model)
    cimc.ProgressiveSchedule(model, 10)
    assert not cimc.train(model, [x], WILD | {"epochs": 1}, stages=["bat"], build=tmp_path).outcome.gained
    np.testing.assert_array_equal(cimc.runtime.load(tmp_path).run(x.numpy()), model(x).detach())
