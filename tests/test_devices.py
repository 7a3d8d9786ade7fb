"""Device physics, against the published formulas."""

import numpy as np
import pytest
import torch
from support import chip, layers_of, mlp, relative_error

import cimc
from cimc import CimcError
from cimc.backends import find_backend
from cimc.hardware.target import DevicePhysics
from cimc.kernels import devices
from cimc.runtime import Simulator, TileRecord

QUIET = {"programming": 0.0, "read": 0.0}


def through_one_tile(target, x, cells, seed=0, age=None, dac_level=2, adc_level=4):
    """In units of the partial sum at DAC level 1."""
    rows, columns = cells.shape
    place = {"layer": "", "row": 0, "column": 0, "groups": 1, "cell": 0, "part": 0, "copies": 1, "cells": ""}
    tile = TileRecord(rows=rows, columns=columns, dac_level=dac_level, adc_level=adc_level, **place)
    device = Simulator(target, seed, age)
    device.program(0, tile, cells)
    return device.multiply(0, tile, x, 8, True) / (dac_level * adc_level / target.adc.divisor)


def standard_error(age):
    rng = np.random.default_rng(0)
    w, x = rng.normal(0, 0.246, (512, 512)).clip(-1, 1), rng.uniform(-1, 1, (200, 512))
    found = through_one_tile(chip("chipC"), np.rint(127 * x).astype(np.int8), np.rint(127 * w), age=age) / 127**2
    return np.linalg.norm(found - x @ w) / np.linalg.norm(x @ w)


def test_chip_c_has_the_published_error_on_the_standard_test():
    errors = [standard_error(age) for age in (1, 3600, 86400, 365 * 86400)]
    assert errors == pytest.approx([0.133, 0.151, 0.172, 0.220], abs=0.015) and errors == sorted(errors)


@pytest.mark.parametrize("age", [1.0, 3600.0, 3e7])
def test_pcm_agrees_with_aihwkit(age):
    theirs = pytest.importorskip("aihwkit.inference.noise.pcm").PCMLikeNoiseModel(g_max=25.0)
    for share in (0.02, 0.1, 0.5, 1.0):
        wanted = torch.full((100_000,), 25 * share)
        drifted = theirs.apply_drift_noise_to_conductance(
            theirs.apply_programming_noise_to_conductance(wanted), theirs.generate_drift_coefficients(wanted), age
        )
        ours = 25 * devices.pcm(wanted.numpy() / 25, age, np.random.default_rng(0), DevicePhysics())[1]
        assert (ours.mean(), ours.std()) == pytest.approx((drifted.mean().item(), drifted.std().item()), rel=0.02)


@pytest.mark.parametrize(("age", "sigma"), [(1, 2.0230), (86400, 3.9090)])
def test_rram_has_the_fitted_sigma_at_half_range(age, sigma):
    aged = devices.rram(np.full(100_000, 0.5, np.float32), age, np.random.default_rng(0), DevicePhysics())[1]
    assert 40 * aged.std() == pytest.approx(sigma, rel=0.01)


def precise(**device):
    return chip(
        "chipC",
        noise=QUIET,
        adc={"bits": 20, "levels": [4], "divisor": 64},
        device={"model": "ideal", "ir_drop": 0.0} | device,
    )


def test_ir_drop_follows_the_formula(kernel_path):
    rng, gamma = np.random.default_rng(0), 2e-5
    x, cells = rng.integers(-30, 128, (20, 300)), rng.integers(-30, 128, (300, 40))
    inputs, w = x * 2 / 255, cells / 127
    load = gamma * 300 * abs(inputs) @ abs(w)
    drop = (load / 2 - 0.2 * load**2 + 0.05 * load**3) * ((inputs * (1 - (1 - np.arange(300) / 300) ** 2)) @ w)
    found = through_one_tile(precise(ir_drop=gamma), x.astype(np.int8), cells) * 2 / (255 * 127)
    assert drop.min() > 1
    np.testing.assert_allclose(inputs @ w - found, drop, rtol=2e-3)


def test_stuck_cells_adc_errors_and_drift_compensation():
    probes, cells = 127 * np.eye(400, dtype=np.int8), np.full((400, 300), 64)

    def read(age=None, **device):
        return through_one_tile(precise(**device), probes, cells, age=age) / 127

    stuck = np.rint(read(stuck_low=0.03, stuck_high=0.01))
    assert [(stuck == value).mean() for value in (0, 127, -63)] == pytest.approx([0.03, 0.01, 0.01], rel=0.15)
    gains, offsets = read(adc_gain=0.05) / 64, (read(adc_offset=20.0) - 64) * 127 * 2 * 4 / 64
    assert (gains.std(), offsets.std()) == pytest.approx((0.05, 20), rel=0.15) and not gains.std(0).max() > 1e-9
    assert read(3e7, model="pcm").mean() == pytest.approx(read(0, model="pcm").mean(), rel=0.002)
    assert read(3e7, model="pcm", drift_compensation=False).mean() < 0.6 * 64


def test_a_measured_table_from_a_csv_file(tmp_path):
    (tmp_path / "errors.csv").write_text(
        "Run 7\r\nConductance (µS);Sigma;Mean;Note\r\n40,0;2;-4;wafer 3\r\n\r\n0;0;0\r\n", encoding="utf-8-sig"
    )
    (tmp_path / "chip.toml").write_text('base = "chipA"\n[device]\ntable = "errors.csv"\n')
    device = find_backend(tmp_path / "chip.toml").target.device
    held = devices.table(np.full(50_000, 0.5), 0, np.random.default_rng(0), device)[1]
    assert (held.mean(), held.std()) == pytest.approx((0.45, 0.025), rel=0.02)
    for text, message in (
        ("conductance,sigma\n1,0,5\n", "line 2"),
        ("conductance,sigma,maen\n1,0,5\n", "the columns are"),
        ("g,s\n1,2\n", "no header"),
        ("conductance,sigma\ninf,1\n", "line 2"),
        ("conductance,sigma\n1,-1\n", "device.table"),
    ):
        (tmp_path / "errors.csv").write_text(text)
        with pytest.raises(CimcError, match=message):
            find_backend(tmp_path / "chip.toml")


def test_a_plug_in_model_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "fading.py").write_text(
        "def model(wanted, age, rng, device):\n    return wanted, wanted * dict(device.parameters)['left']\n"
    )
    (tmp_path / "fading-1.dist-info").mkdir()
    (tmp_path / "fading-1.dist-info" / "entry_points.txt").write_text("[cimc.devices]\nfading = fading:model\n")
    monkeypatch.syspath_prepend(tmp_path)
    target = precise(model="fading", parameters={"left": 0.25}, drift_compensation=False)
    assert through_one_tile(target, np.int8([[100]]), np.array([[80]])).item() == 2000
    with pytest.raises(CimcError, match="did you mean fading"):
        devices.device_model("fadin")


def test_physics_applies_in_training_and_a_chip_ages(tmp_path):
    x = torch.randn(256, 12)
    model = cimc.compile(
        mlp().eval(), chip("chipC", array={"max_copies": 1}, noise=QUIET), data=[x], digital=["3", "5"]
    )
    quiet, errors = model(x), []
    for age in (0, "1h", None, "10y"):
        with cimc.programmed(model, seed=2, age=age):
            errors.append(relative_error(model(x), quiet))
    assert 0 < errors[0] < errors[1] == errors[2] < errors[3]
    (layer, *_) = layers_of(model.train())
    assert not torch.equal(layer(layer.source(x)), layer(layer.source(x)))
    with pytest.raises(CimcError, match="one of s, min, h"):
        cimc.evaluate(model, [x], age="1m")
