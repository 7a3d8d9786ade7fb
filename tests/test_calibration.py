"""Smoothing, reconstruction and the diagnosis."""

import pytest
import torch
from support import assert_engines_equal, chip, layers_of, lossless, relative_error, settled
from torch import nn

import cimc

OUTLIERS = torch.ones(8).index_fill(0, torch.tensor([2, 5]), 200.0)


def with_outliers(kind):
    """A second layer whose input has two huge channels, and weights that are as much smaller there."""
    if kind == "linear":
        module, x = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 4)), torch.randn(40, 5, 6)
    else:
        last = nn.Conv2d(8, 8, 3, groups=2) if kind == "grouped" else nn.ConvTranspose2d(8, 4, 2, 2)
        x = torch.randn(24, 3, 8, 8)
        module = settled(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2, 1), last), x)
    before, weight = module[0 if kind == "linear" else 1], module[-1].weight.data
    before.weight.data.movedim(0, -1).mul_(OUTLIERS)
    before.bias.data.mul_(OUTLIERS)
    if kind == "grouped":
        weight.view(2, 4, 4, 3, 3).div_(OUTLIERS.view(2, 1, 4, 1, 1))
    else:
        weight.movedim(int(kind == "linear"), -1).div_(OUTLIERS)
    return module.eval(), x


@pytest.mark.parametrize("kind", ["linear", "grouped", "transposed"])
def test_smoothing_tames_outliers_and_stays_exact(tmp_path, kind):
    module, x = with_outliers(kind)
    plain, smoothed = (
        cimc.compile(module, "chipB", data=[x], smooth=each, reconstruct=False) for each in (False, True)
    )
    assert relative_error(smoothed(x), module(x)) < relative_error(plain(x), module(x)) / 4
    assert [each.source.smoothed for each in layers_of(smoothed)] == [False, True]
    assert torch.equal(layers_of(smoothed)[1].weight, module[-1].weight)
    plain.load_state_dict(smoothed.state_dict())
    assert torch.equal(plain(x), smoothed(x))
    if kind != "linear":
        assert_engines_equal(smoothed, tmp_path, x)


def test_a_smoothed_sum_of_branches_stays_exact(tmp_path):
    class Skip(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x) + self[1](x))

    module, x = Skip(nn.Linear(4, 8), nn.Linear(4, 8), nn.Linear(8, 3)).eval(), torch.randn(30, 5, 4)
    module[0].weight.data *= OUTLIERS[:, None]
    module[2].weight.data /= OUTLIERS
    model = cimc.compile(module, "chipB", data=[x])
    assert layers_of(model)[2].source.smoothed
    assert_engines_equal(model, tmp_path, x)


@pytest.mark.parametrize(
    ("target", "bits"), [("digital", 3), (chip("chipB", noise={"programming": 0.05}, array={"max_copies": 1}), 9)]
)
def test_reconstruction_lowers_the_error_on_unseen_inputs(target, bits):
    mixing = torch.randn(6, 64)
    seen, unseen = (torch.randn(50, 20, 6) @ mixing + 0.2 * torch.randn(50, 20, 64) for _ in range(2))
    module, errors = nn.Linear(64, 32).eval(), []
    module.weight.data = torch.randn(32, 64) ** 3
    for reconstruct in (False, True):
        model = cimc.compile(
            module, target, data=[seen], layers={"*": {"weight_bits": bits}}, smooth=False, reconstruct=reconstruct
        )
        with cimc.programmed(model):
            errors.append(relative_error(model(unseen), module(unseen)))
    assert errors[1] < 0.8 * errors[0]


def test_made_up_inputs_and_tied_weights_are_not_refitted():
    module = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)).eval()
    assert torch.equal(layers_of(cimc.compile(module, "chipA"))[1].weight, module[2].weight)
    module[2].weight = module[0].weight
    assert torch.equal(layers_of(cimc.compile(module, "chipA", data=[torch.rand(512, 16)]))[1].weight, module[2].weight)


@pytest.mark.parametrize(
    ("cause", "changes", "pins"),
    [
        ("weight_rounding", {}, {"weight_bits": 3}),
        ("input_rounding", {}, {"input_bits": 3}),
        ("adc_clamping", {"adc": {"bits": 4}}, {}),
        ("adc_rounding", {"adc": {"divisor": 16}}, {}),
        ("noise", {"noise": {"programming": 0.1}}, {}),
    ],
)
def test_diff_finds_the_one_cause_at_its_true_size(cause, changes, pins):
    module, x = nn.Linear(16, 200, bias=False).eval(), torch.randn(128, 16)
    model = cimc.compile(module, lossless(**changes), data=[x], layers={"*": pins})
    (found,) = cimc.diff(model, [x])
    with cimc.programmed(model):
        error = relative_error(model(x), module(x))
    assert found["cause"] == cause and found[cause] > 0.8 * error and found["total"] == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize("matters", [False, True])
def test_rare_huge_positions_are_clipped_only_where_the_output_gains(matters):
    x = torch.randn(40, 10, 16)
    x[:, 0] *= 300
    module = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Identity() if matters else nn.LayerNorm(8)).eval()
    model = cimc.compile(module, lossless(), data=[x], reconstruct=False)
    assert relative_error(model(x), module(x)) < (0.05 if matters else 0.25)
    assert (layers_of(model)[0].source.step() > 1) == matters


class Redundant(nn.Module):
    """A huge value in either half saturates the first output, so no gradient reaches it, and one half is enough."""

    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        for layer in (self.left, self.right):
            nn.init.eye_(layer.weight)

    def forward(self, x):
        return 20 * torch.tanh((self.left(x[:, :4]) + self.right(x[:, 4:])) / 20)


def test_huge_values_that_are_harmless_to_clip_one_by_one_are_not_all_clipped():
    x = torch.randn(256, 8)
    x[::16, ::4] = 150
    model = cimc.compile(Redundant().eval(), "digital", data=[x], smooth=False, reconstruct=False)
    assert model(x)[::16, 0].min() > 18


def test_a_dead_column_does_not_hold_down_the_gain_of_the_others():
    module, x = nn.Sequential(nn.Linear(128, 8), nn.ReLU(), nn.Linear(8, 8)), torch.rand(512, 128)
    module[0].bias.data[0], levels = -1000, []
    for _ in range(2):
        model = cimc.compile(module, "chipA", data=[x], copies=False, quick=True)
        levels.append(layers_of(model)[0].tiles()[0].gain(model.graph.target))
        module[0].weight.data[0] = module[0].weight.abs().max()  # its partial sums dwarf all others
    assert levels[1] > 0.6 * levels[0]


def test_on_digital_batchnorm_makes_up_for_what_rounding_shifts():
    x = torch.rand(128, 16) ** 3
    module = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8, momentum=1))
    module(x)
    pins = {"*": {"input_bits": 2, "weight_bits": 2}}
    model = cimc.compile(module.eval(), "digital", data=[x[:60]], layers=pins, quick=True)
    torch.testing.assert_close(model(x[:60]).mean(0), module(x[:60]).mean(0), atol=1e-3, rtol=0)


def test_a_channel_that_is_huge_at_one_token_gets_a_layer_of_its_own(tmp_path):
    module, x = nn.Sequential(nn.Linear(384, 8)).eval(), torch.randn(6, 20, 384)
    x[:, 0, 77] = 3000
    target = chip("chipB", array={"rows": 16})
    whole, split = (cimc.compile(module, target, data=[x], copies=each, reconstruct=False) for each in (False, True))
    assert [layer.rows for layer in layers_of(split)] == [1, 383]
    assert cimc.summary(split)["arrays"] <= 1.1 * cimc.summary(whole)["arrays"]
    with cimc.programmed(whole), cimc.programmed(split):
        errors = [relative_error(model(x)[:, 1:], module(x)[:, 1:]) for model in (whole, split)]
        assert errors[1] < min(0.1, errors[0] / 5) and relative_error(split(x)[:, 0], module(x)[:, 0]) < 0.02
    assert_engines_equal(split, tmp_path, x)


def test_the_gains_do_not_miss_a_rare_huge_token():
    module, x = nn.Linear(2, 256, bias=False), torch.randn(8, 500, 2) / 100
    x[:, 0] = 50
    model = cimc.compile(module, "chipB", data=[x], copies=False, smooth=False, reconstruct=False)
    with cimc.programmed(model):
        error = model(x) - module(x)
    assert error[:, 0].norm() < 0.02 * module(x)[:, 0].norm() and error[:, 1:].std() < 0.05
