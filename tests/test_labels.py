"""Labels as users have them, for models as users end them. Each score is also worked out by hand."""

import pytest
import torch
from support import lossless
from torch import nn
from torch.nn import functional as F

import cimc
from cimc import CimcError
from cimc.training.losses import Objective
from cimc.training.recipe import find_recipe

X = torch.randn(60, 3, 3, 3, generator=torch.Generator().manual_seed(0))
SCORES = 4 * X[:, :, 0, 0]
CLASSES = SCORES.argmax(1).where(torch.arange(60) % 4 > 0, 1)
FLAGS = (SCORES > 0) ^ (torch.arange(60) % 5 == 0)[:, None]
MASKS = X.argmax(1).where(torch.arange(60)[:, None, None] % 4 > 0, 1)


class Picks(nn.Module):
    """Its float output is `end` of its input, through a layer that changes nothing."""

    def __init__(self, end):
        super().__init__()
        self.end, self.conv = end, nn.Conv2d(3, 3, 1, bias=False)
        self.conv.weight.data = torch.eye(3)[..., None, None]

    def forward(self, x):
        return self.end(self.conv(x))


def scores(y):
    return 4 * y[:, :, 0, 0]


def hits(found, wanted):
    return (found == wanted).float().mean().item()


CLASSIFIED = hits(SCORES.argmax(1), CLASSES), F.cross_entropy(SCORES, CLASSES)
FLAGGED = hits(SCORES > 0, FLAGS), F.binary_cross_entropy_with_logits(SCORES, FLAGS.float())
ONE_FLAG = hits(SCORES[:, 0] > 0, FLAGS[:, 0]), F.binary_cross_entropy_with_logits(SCORES[:, 0], FLAGS[:, 0].float())
CASES = {
    "softmax": (lambda y: scores(y).softmax(1), CLASSES, *CLASSIFIED),
    "whole floats": (scores, CLASSES.float(), *CLASSIFIED),
    "one-hot bytes": (scores, F.one_hot(CLASSES).byte(), *CLASSIFIED),
    "one-hot floats": (lambda y: scores(y).log_softmax(1), F.one_hot(CLASSES).float(), *CLASSIFIED),
    "the second output": (lambda y: {"value": y[:, 0, 0, :1], "class": scores(y)}, CLASSES, *CLASSIFIED),
    "several flags": (scores, FLAGS.float(), *FLAGGED),
    "sigmoid": (lambda y: scores(y)[:, :1].sigmoid().squeeze(1), FLAGS[:, 0].long(), *ONE_FLAG),
    "one logit": (lambda y: scores(y)[:, :1], FLAGS[:, 0].float(), *ONE_FLAG),
    "a mask as wide as the classes": (lambda y: y, MASKS, hits(X.argmax(1), MASKS), F.cross_entropy(X, MASKS)),
    "the same, classes last": (lambda y: y.movedim(1, -1), MASKS, hits(X.argmax(1), MASKS), F.cross_entropy(X, MASKS)),
    "a mask with places to ignore": (
        lambda y: y,
        MASKS.where(MASKS > 0, -1),
        hits(X.argmax(1)[MASKS > 0], MASKS[MASKS > 0]),
        F.cross_entropy(X, MASKS, ignore_index=0),
    ),
    "a mask for one channel": (
        lambda y: y[:, :1],
        X[:, 1] > 0,
        hits(X[:, 0] > 0, X[:, 1] > 0),
        F.binary_cross_entropy_with_logits(X[:, 0], (X[:, 1] > 0).float()),
    ),
}


def compiled(end):
    return cimc.compile(Picks(end).eval(), lossless(), data=[X])


@pytest.mark.parametrize("case", CASES)
def test_classes_are_scored_and_trained_on_as_classes(case):
    end, labels, accuracy, loss = CASES[case]
    model, data = compiled(end), [(X, labels)]
    result = cimc.evaluate(model, data, trials=0)
    assert (result["metric"], result["float"]) == ("accuracy", pytest.approx(accuracy))
    found = Objective(model, data, find_recipe("default"))(model.reference(X), labels, None)
    assert found.item() == pytest.approx(loss.item(), rel=1e-3)
    (entry,) = cimc.train(model, data, epochs=1, stages=["bat"], val=data)
    assert entry["train"] == pytest.approx(accuracy, abs=0.05) and entry["val"] == pytest.approx(accuracy, abs=0.05)


def test_values_stay_values_and_the_metric_can_be_chosen():
    regressor, wanted = compiled(lambda y: (y[:, 0, 0, 0] * 9).clamp(0, 1)), (X[:, 0, 0, 0] > 0).float()
    assert cimc.evaluate(regressor, [(X, wanted)], trials=0)["metric"] == "mse"
    model = compiled(scores)
    result = cimc.evaluate(model, [(X, FLAGS.float())], trials=0, metric="mse")
    assert result["float"] == pytest.approx(F.mse_loss(SCORES, FLAGS.float()).item())
    assert [cimc.evaluate(model, [X], 0, metric=each)["metric"] for each in ("auto", "mse")] == ["agreement", "mse"]
    assert cimc.evaluate(compiled(lambda y: y[:, :2]), [(X, X[:, :2].movedim(1, -1))], trials=0)["float"] == 0


def test_an_output_without_labels_is_held_to_the_float_model():
    model = compiled(lambda y: (scores(y), 1000 * y[:, 0]))
    objective, teacher = Objective(model, [(X, CLASSES)], find_recipe("default")), model.reference(X)
    drift = objective([teacher[0], 2 * teacher[1]], CLASSES, teacher) - objective(teacher, CLASSES, teacher)
    assert drift.item() == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("end", "labels", "message"),
    [
        (
            lambda y: y[:, :1],
            255 * (MASKS > 0),
            "a label is 255, and the model has one score for each, so it takes 0 or 1",
        ),
        (lambda y: y, MASKS.where(MASKS > 0, 255), r"a label is 255, .*\nhint: .*ignore with -100"),
        (lambda y: F.pad(scores(y), [0, 1], value=-99.0), SCORES.argmax(1) + 1, "one more than"),
        (lambda y: (scores(y), y), torch.zeros(60, 7), "they suit none of the 2 outputs"),
    ],
)
def test_labels_that_do_not_suit_are_refused(end, labels, message):
    with pytest.raises(CimcError, match=message):
        cimc.evaluate(compiled(end), [(X, labels)])


@pytest.mark.parametrize("loss", [lambda y, _: y.sum().item(), lambda y, _: y.sum(1), lambda y, _: y.sum().detach()])
def test_a_loss_that_cannot_train_is_refused(loss):
    with pytest.raises(CimcError, match="the loss function returned"):
        cimc.train(compiled(scores), [(X, CLASSES)], loss=loss)


def test_without_labels_an_autoencoder_is_scored_by_its_values():
    data = [torch.randn(8, 64)]
    for outputs, metric in ((64, "mse"), (63, "agreement")):
        model = cimc.compile(nn.Linear(64, outputs), "chipA", data=data, copies=False, quick=True)
        assert cimc.evaluate(model, data, trials=0)["metric"] == metric
