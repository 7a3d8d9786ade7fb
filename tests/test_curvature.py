"""What the passes measure by gradients, and the fit that goes by it."""

import pytest
import torch
from support import layers_of, relative_error
from torch import nn

import cimc
from cimc.passes.calibrate.importance import importance_of
from cimc.passes.calibrate.weight_influence import WeightInfluence


class Recurrent(nn.RNN):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize(("recurrent", "parts"), [(False, 1), (False, 6), (True, 6)])
def test_the_harm_of_weights_is_autograds_also_over_the_steps_of_a_sequence(monkeypatch, recurrent, parts):
    class InParts(WeightInfluence):
        def parts_of(self, layer):
            return parts

    if recurrent:
        module, x = Recurrent(3, 4, batch_first=True).eval(), torch.randn(6, 5, 3)
    else:
        module, x = nn.Conv2d(4, 4, 3, padding=1, groups=2).eval(), torch.randn(6, 4, 5, 5) + 1
    graph = cimc.compile(module, "digital", data=[x], stop_after="fake-quant").graph
    monkeypatch.setattr("cimc.passes.calibrate.importance.random_direction", lambda output: output.detach().cos())
    measured = InParts(graph, [(x,)])
    output, weight = module(x), module.weight_hh_l0 if recurrent else module.weight
    products = (output * output.detach().cos()).reshape(parts, -1).sum(1)
    gradients = torch.stack([torch.autograd.grad(each, weight, retain_graph=True)[0] for each in products])
    layer, influence = measured.layers.popitem()
    expected = measured.steadied(layer, gradients.flatten(2).square().sum((0, 2)).double() / 2)
    torch.testing.assert_close(influence.of_weights, expected, rtol=1e-4, atol=0)


def test_rounding_spares_what_pooling_adds_up():
    """The pixels are independent but for a faint tint of each picture, and only that reaches the output."""
    module = nn.Sequential(nn.Conv2d(4, 16, 3), nn.AdaptiveAvgPool2d(1)).eval()
    seen, unseen = (torch.randn(128, 4, 24, 24) + 0.15 * torch.randn(128, 4, 1, 1) for _ in range(2))
    options = {"layers": {"*": {"weight_bits": 3}}, "smooth": False, "quick": True}
    plain, fitted = (
        cimc.compile(module, "digital", data=[seen], reconstruct=each, **options) for each in (False, True)
    )
    assert relative_error(fitted(unseen), module(unseen)) < 0.65 * relative_error(plain(unseen), module(unseen))


def test_the_peaks_of_class_scores_matter_more_than_those_of_plain_values():
    module = nn.Linear(64, 200, bias=False).eval()
    x = 30 * module.weight.detach()[torch.randperm(200)[:64]]  # each sample is one class's own pattern
    found = []
    for inputs in (x, x.view(8, 8, 64)):  # a short last axis of a sequence is not taken for scores
        model = cimc.compile(module, "chipA", data=[inputs], copies=False, smooth=False, reconstruct=False)
        found.append(importance_of(model.graph, [(inputs,)])[layers_of(model)[0]].of_peaks)
    assert found[0] > 10 and 0.5 < found[1] < 2


def test_inputs_far_from_zero_are_fitted_too():
    module, x = nn.Linear(300, 8).eval(), 3000 + torch.randn(600, 4) @ torch.randn(4, 300)
    options = {"layers": {"*": {"weight_bits": 3}}, "smooth": False, "quick": True}
    plain, fitted = (cimc.compile(module, "digital", data=[x], reconstruct=each, **options) for each in (False, True))
    assert relative_error(fitted(x), module(x)) < 0.5 * relative_error(plain(x), module(x))


def test_a_channel_that_the_sample_leaves_silent_keeps_its_filter():
    module, x = nn.Conv2d(8, 8, 5, groups=8, bias=False).eval(), torch.rand(64, 8, 12, 12)
    module.weight.data[1:, 0, 0, 0] = 1.0  # so that narrowing pays
    x[:, 0] = 0
    layer = layers_of(cimc.compile(module, "chipA", data=[x], copies=False, smooth=False, quick=True))[0]
    assert relative_error(layer.filters()[0], module.weight[0]) < 0.2
