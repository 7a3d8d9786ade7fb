"""The constraints of real chips: in the kernels, the graph, the runtime, ONNX, the program, training and the cost."""

import json

import numpy as np
import pytest
import torch
from support import (
    Residual,
    assert_engines_equal,
    assert_refused,
    chip,
    four_classes,
    interpreted,
    layers_of,
    loop_mvm,
    loop_tile,
    relative_error,
    settled,
)
from torch import nn

import cimc
from cimc.backends import find_backend
from cimc.backends.registry import with_changes
from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.devices import physical_cells
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Window, patches_of
from cimc.kernels.tiling import Block, Tile

X = torch.randn(32, 3, 6, 7, generator=torch.Generator().manual_seed(0))
UNEVEN = {"bits": 3, "thresholds": [-9.0, -4.0, -1.0, 1.0, 3.0, 6.5, 12.0]}
WIDE = {"weight_bits": {"low": 7, "high": 7, "max": 7}}
SRAM = {"array": {"rows": 80, "per_chip": 1}, "cell": {"bits": 2}, "adc": {"bits": 9, "divisor": 63, "thresholds": []}}
SRAM["noise"] = {"programming": 0.0, "read": 0.0}
SRAM["cost"] = {"conversion_pj": 1.0}
# Constraints that are independent of one another share a compile.
CHIPS = {
    "rows, sharing, side by side": (
        {"array": {"active_rows": 20}, "adc": {"columns": 4}, "cell": {"side_by_side": True}, "precision": WIDE},
        {},
    ),
    "pulse gains, thresholds, two kinds": (
        {"adc": UNEVEN | {"gain_per": "pulse"}, "kinds": {"sram": SRAM}},
        {"conv1": {"array_kind": "sram"}, "conv2": {"array_kind": "main", "positions": [2, 3], "replicas": 2}},
    ),
    "column gains, one bit, noises": (
        {
            "adc": {"gain_per": "column"},
            "noise": {"short_term": 0.02},
            "device": {"age": "1d", "retention": [["1y", 0.0, 0.0, 0.0], ["1y", 1.0, 0.02, -0.1]]},
        },
        {"conv2": {"weight_bits": 1, "input_bits": 1, "positions": [1, 2]}, "stem": {"input_bits": 1}},
    ),
}


def changed(changes, base="chipA"):
    return with_changes(find_backend(base).target, changes, "test")


@pytest.mark.parametrize("name", CHIPS)
def test_a_trained_build_has_the_same_bits_everywhere_and_its_counts(tmp_path, name):
    (changes, pins), module = CHIPS[name], settled(Residual(), X)
    model = cimc.compile(module, changed(changes), data=[X], layers=pins, quick=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    (model.train()(X) - module(X).detach()).square().mean().backward()
    for layer in layers_of(model):
        assert layer.weight.grad.any() and (layer.gains.log_adc.grad.any() or layer.plan.array_kind)  # that is lossless
    optimizer.step()
    assert_engines_equal(model.eval(), tmp_path, X[:3])
    session = cimc.runtime.load(tmp_path)
    np.testing.assert_array_equal(interpreted(tmp_path, X[:3].numpy())[0], session.run(X[:3].numpy()))
    assert cimc.runtime.verify(tmp_path)["passed"]
    cost = cimc.summary(model)["cost"]
    assert session.device.tally == {key: 3 * cost[key] for key in ("conversions", "array_reads", "row_drives")}
    with torch.no_grad(), cimc.programmed(model):
        noisy = model(X)
    in_runtime, quiet = torch.from_numpy(cimc.runtime.load(tmp_path, seed=0).run(X.numpy())), model(X).detach()
    assert 1 / 3 < relative_error(noisy, quiet) / relative_error(in_runtime, quiet) < 3


@pytest.mark.parametrize(
    ("changes", "widths"),
    [
        ({"array": {"rows": 50, "active_rows": 12}}, (4, True, 4)),
        ({"adc": UNEVEN}, (5, False, 4)),
        ({"adc": UNEVEN | {"values": [-20, -6, -2, 0, 2, 5, 9, 30]}}, (4, True, 7)),
        ({"cell": {"bits": 1}}, (1, True, 1)),
        ({"encoding": {"inputs": "twos-complement", "cells": "offset"}}, (1, True, 1)),
    ],
)
def test_the_product_equals_a_plain_loop(kernel_path, changes, widths):
    rng, (input_bits, signed, weight_bits) = np.random.default_rng(0), widths

    def codes(bits, signed, shape):
        top = 2 ** (bits - signed) - 1
        return rng.choice([-1, 1], shape) if bits == 1 else rng.integers(-top * signed, top, shape, endpoint=True)

    x, w = codes(input_bits, signed, (5, 70)), codes(weight_bits, True, (19, 70))
    arguments = chip(**changes), *widths, 40, 2
    np.testing.assert_array_equal(cimc.mvm(x, w, *arguments).numpy(), loop_mvm(x, w, *arguments))


@pytest.mark.parametrize(("per", "levels"), [("pulse", (9, 20, 31, 63)), ("column", tuple(range(5, 62, 3)))])
def test_own_gains_equal_a_plain_loop(kernel_path, per, levels):
    rng, target = np.random.default_rng(0), chip(adc={"gain_per": per})
    x, w = rng.integers(16, size=(3, 30)), rng.integers(-7, 8, (19, 30))
    arrays = Arrays(target, 4, False, [Tile(Block(0, 30, 0, 19, 0), 0, 0, 2, 20, adc_levels=levels)], [np.int16(w)])
    found = product.accumulated(arrays, patches_of(np.uint8(x), Window()), product.QUIET, 1)
    for m, n in np.ndindex(found.shape):
        gains = {"adc_level": 20, "pulse_levels": levels} if per == "pulse" else {"adc_level": levels[n]}
        assert found[m, n] == loop_tile(x[m].tolist(), w[n].tolist(), target, 4, False, 4, 0, 2, **gains)


def test_finer_gains_lower_the_adcs_error():
    x, module = torch.randn(512, 200).relu() ** 2, nn.Linear(200, 32).eval()
    module.weight.data[::2] *= torch.rand(200) < 0.1  # columns whose sums are small for their range
    options = {"copies": False, "reconstruct": False, "smooth": False, "layers": {"*": {"input_bits": 6}}}
    errors = {}
    for per in ("tile", "pulse", "column"):
        model = cimc.compile(module, chip(adc={"gain_per": per, "divisor": 1008}), data=[x], **options)
        layer = layers_of(model)[0]
        errors[per] = relative_error(model(x), layer.product(layer.source(x), layer.quantized_filters(), layer.bias))
    assert max(errors["pulse"], errors["column"]) < 0.95 * errors["tile"]


def test_an_xnor_network_is_computed_exactly(tmp_path):
    class Xnor(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(31, 15, bias=False), nn.Linear(15, 4, bias=False)
            for layer in (self.first, self.second):
                layer.weight.data = layer.weight.sign() / 4

        def forward(self, x):
            return self.second(self.first(x).sign())

    one = {"low": 1, "high": 1, "max": 1}
    exact = {"adc": {"bits": 7, "levels": [1], "divisor": 1}, "dac": {"levels": [1]}, "array": {"max_copies": 1}}
    target = chip(cell={"bits": 1}, precision={"weight_bits": one, "input_bits": one}, **exact)
    module, x = Xnor().eval(), torch.randn(64, 31).sign()
    model = cimc.compile(module, target, data=[x])
    torch.testing.assert_close(model(x), module(x), atol=1e-3, rtol=1e-3)
    assert all(set(np.unique(layer.arrays().cells)) == {-1, 1} for layer in layers_of(model))
    assert_engines_equal(model, tmp_path, x)


def test_binary_weights_learn():
    module, batches, unseen = four_classes()
    model = cimc.compile(module, "chipB", data=batches, layers={"*": {"weight_bits": 1}}, quick=True, copies=False)
    before = cimc.evaluate(model, unseen, 1)["mean"]
    cimc.train(model, batches, epochs=6)
    assert cimc.evaluate(model, unseen, 1)["mean"] > before + 0.05


def test_a_weights_cells_stand_side_by_side_in_one_array(tmp_path):
    x, module = torch.rand(16, 40), nn.Linear(40, 100)
    summaries = [
        cimc.export(
            cimc.compile(module, chip(cell={"side_by_side": beside}, precision=WIDE), data=[x], copies=False), tmp_path
        )
        for beside in (False, True)
    ]
    assert [each["arrays"] for each in summaries] == [2, 2]
    for array in json.loads((tmp_path / "program.json").read_text())["arrays"]:
        low, high = array["tiles"]
        assert (low["cell"], high["cell"], high["array_column"], high["shares_read"]) == (0, 1, 50, True)
        assert all(low[key] == high[key] for key in ("column", "array_row", "copies", "dac_level", "adc_level"))


def test_the_search_gives_a_scarce_kind_of_array_to_the_fragile_layer():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud = nn.Linear(64, 128), nn.Linear(64, 128)

        def forward(self, x):
            return 0.05 * self.faint(x[:, :64]) + self.loud(x[:, 64:])

    module, x = Sum().eval(), torch.randn(128, 128)
    sram = SRAM | {"cell": {"bits": 3}}
    plain, mixed = (
        cimc.compile(module, each, data=[x], quick=True) for each in ("chipA", changed({"kinds": {"sram": sram}}))
    )
    assert [layer["array_kind"] for layer in cimc.summary(mixed)["layers"]] == [None, "sram"]
    assert (
        cimc.summary(mixed)["chips"] == 1
        and cimc.summary(mixed)["distance"]["harm"] < cimc.summary(plain)["distance"]["harm"] / 2
    )


def test_short_term_noise_has_the_published_sigma(kernel_path):
    target, rng = chip("chipC", noise={"short_term": 0.0175, "read": 0.0}), np.random.default_rng(0)
    cells, codes = rng.integers(-127, 128, (8, 512)), rng.integers(-127, 128, 512)
    arrays = Arrays(target, 8, True, [Tile(Block(0, 512, 0, 8, 0), 0, 0, 2, 1)], [np.int16(cells)])
    patches = patches_of(np.int8([codes] * 4000), Window())
    noise = product.probed(arrays, patches, ReadNoise.drawn(target, rng), 1)[1, :, 0, 0] / (255 * 127)
    wanted = 0.0175 * np.sqrt(np.abs(cells / 127) @ (2 * codes / 255) ** 2)
    np.testing.assert_allclose(noise.std(0), wanted, rtol=0.04)


@pytest.mark.parametrize(
    "text",
    [
        "age,conductance,sigma,mean\n1h,0,0,0\n1h,40,0.4,-2\n1y,0,0,0\n1y,40,2,-8\n",
        "\ufeffConductance (uS);Age (hours);Mean (nS);Sigma (uS)\r\n"
        "40;8760;-8000;2\r\n0;1;0;0\r\n40;1;-2000;0,4\r\n0;8760;0;0",
    ],
)
def test_retention_follows_its_table(tmp_path, text):
    (tmp_path / "retention.csv").write_text(text, encoding="utf-8", newline="")
    (tmp_path / "mine.toml").write_text('base = "chipA"\n[device]\nretention = "retention.csv"\n')
    target, cells = find_backend(tmp_path / "mine.toml").target, np.full(20000, 7)
    halfway = (3601 * (365 * 86400 + 1)) ** 0.5 - 1
    for age, mean, sigma in ((0, 0, 0), (3600, -0.05, 0.01), (halfway, -0.125, 0.03), (365 * 86400, -0.2, 0.05)):
        held, compensation = physical_cells(cells, target, age, np.random.default_rng(0))
        assert (held.mean() / 7 - 1, held.std() / 7) == pytest.approx((mean, sigma), abs=0.002)
        assert compensation == pytest.approx(1 / (1 + mean), abs=0.01)
    assert_refused("retention table of mine ends at 1 y", cimc.runtime.Simulator, target, 0, 1e9)


def test_a_retention_table_of_measured_conductances_is_refused(tmp_path):
    (tmp_path / "retention.csv").write_text("age,conductance,sigma,mean\n1h,10,1,9.5\n1h,40,1,38\n")
    (tmp_path / "mine.toml").write_text('base = "chipA"\n[device]\nretention = "retention.csv"\n')
    assert_refused("not like its change", find_backend, tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"adc": {"thresholds": [0.0, 1.0]}}, "4 bits need 15 rising thresholds"),
        ({"adc": {"bits": 2, "thresholds": [0.1, 0.2, 0.3]}}, "give 4 rising whole values"),
        ({"adc": {"gain_per": "column"}, "encoding": {"cells": "offset"}}, "gain_per must be tile"),
        ({"adc": {"gain_per": "pulse"}, "encoding": {"conversion": "once"}}, "needs a conversion each pulse"),
        ({"array": {"columns": 1}, "cell": {"bits": 1, "side_by_side": True}}, "no room"),
        ({"kinds": {"main": {}}}, "give the kind another name"),
        ({"kinds": {"sram": 3}}, "a table for each kind"),
        ({"kinds": {"sram": {"array": {"row": 3}}}}, "kinds.sram: unknown key array.row"),
        ({"kinds": {"sram": {"rescale": {"value_bits": 16}}}}, "rescale of its own"),
        ({"device": {"age": "2y", "retention": [["1y", 1.0, 0.0, 0.0]]}}, "beyond the last"),
    ],
)
def test_an_impossible_chip_is_refused(changes, message):
    assert_refused(message, changed, changes)
