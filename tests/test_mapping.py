"""Packing, fitting, budgets and cost estimates."""

import json

import pytest
import torch
from support import ROOT, Residual, assert_engines_equal, chip, mlp, relative_error, settled
from torch import nn

import cimc
from cimc import CimcError

X = torch.randn(16, 3, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("scope", ["tile", "array"])
def test_packed_tiles_share_arrays_without_overlap_and_give_the_same_bits(tmp_path, scope):
    module, target = (
        settled(Residual(), X),
        chip(array={"rows": 160, "columns": 16, "max_copies": 1, "gain_scope": scope}),
    )
    pins = {"conv?": {"adc_level": 20, "dac_level": 1}, "fc": {"adc_level": 21}, "stem": {"adc_level": 22}}
    apart, packed = (cimc.compile(module, target, data=[X], pack=each, layers=pins) for each in (False, True))
    assert (cimc.summary(apart)["arrays"], cimc.summary(packed)["arrays"]) == (4, 1 if scope == "tile" else 3)
    assert torch.equal(apart(X), packed(X))
    assert cimc.summary(packed)["cost"]["samples_per_second"] < cimc.summary(apart)["cost"]["samples_per_second"]
    assert_engines_equal(packed, tmp_path, X)
    plan = json.loads((tmp_path / "program.json").read_text())
    max(plan["arrays"], key=lambda each: len(each["tiles"]))["tiles"][1].update(array_row=1, array_column=1)
    (tmp_path / "program.json").write_text(json.dumps(plan))
    with pytest.raises(CimcError, match="overlap"):
        cimc.runtime.load(tmp_path)


def test_max_chips_keeps_the_idlest_layers_digital_and_chips_follow_the_schedule(tmp_path):
    target = chip(array={"rows": 40, "per_chip": 2, "max_chips": 2})
    summary = cimc.export(cimc.compile(Residual(), target, data=[X]), tmp_path)
    assert [each["placed"] for each in summary["layers"]] == ["digital", "array", "array", "digital"]
    assert "max_chips = 2" in summary["layers"][0]["reason"] and summary["cost"]["links_across_chips"] == 1
    assert [line.split(",")[::2][:2] for line in (tmp_path / "mapping.csv").read_text().splitlines()[1:]] == [
        ["0", "conv1"]
    ] * 2 + [["1", "conv2"]] * 2
    with pytest.raises(CimcError, match=r"tile: conv2 needs 2 arrays, and chipA has 1 left"):
        cimc.compile(Residual(), target, data=[X], layers={"*": {"placed": "array"}})


def test_shorter_tiles_take_more_copies_and_stay_exact(tmp_path):
    x = torch.rand(64, 500)
    module, errors = nn.Linear(500, 32).eval(), []
    for pins in ({}, {"*": {"tile_rows": 144}}):
        model = cimc.compile(module, chip(adc={"bits": 8}, noise={"read": 0.0}), data=[x], layers=pins)
        with cimc.programmed(model):
            noisy = model(x)
        errors.append(relative_error(noisy, model(x)))
    assert errors[1] < 0.75 * errors[0] and cimc.summary(model)["arrays"] == 4
    assert_engines_equal(model, tmp_path, x)


@pytest.mark.parametrize("encoding", [{}, {"inputs": "twos-complement", "cells": "offset", "conversion": "once"}])
def test_counts_equal_the_simulators_tally(tmp_path, encoding):
    target = chip(array={"rows": 40, "columns": 6}, encoding=encoding)
    cost = cimc.export(cimc.compile(Residual(), target, data=[X]), tmp_path)["cost"]
    session = cimc.runtime.load(tmp_path)
    session.run(X[:3].numpy())
    assert session.device.tally == {key: 3 * cost[key] for key in ("conversions", "array_reads", "row_drives")}


def test_latency_follows_the_critical_path_token_by_token():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.short = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.b(self.a(x).relu()) + self.short(x)

    cost = cimc.summary(cimc.compile(Branches(), "chipA", data=[torch.rand(8, 5, 4)], layers={"*": {"input_bits": 3}}))[
        "cost"
    ]
    assert (cost["latency_ns"], cost["samples_per_second"]) == ((5 + 1) * 3 * 100, 1e9 / (5 * 3 * 100))


@pytest.mark.parametrize(
    ("path", "size", "pins", "pulses", "picojoules", "nanoseconds"),
    [
        ("isaac/cimc_isaac/target.toml", 128, {"weight_bits": 2}, 8, 128 * 1.67 + 30 + 128 * 0.39, 100),
        ("hermes.toml", 256, {"weight_bits": 8}, 1, 13400, 133),
    ],
)
def test_published_figures_for_one_full_array(path, size, pins, pulses, picojoules, nanoseconds):
    summary = cimc.summary(
        cimc.compile(nn.Linear(size, size), ROOT / "examples" / path, data=[torch.randn(4, size)], layers={"*": pins})
    )
    assert summary["arrays"] == summary["array_use"] == 1
    assert (summary["cost"]["arrays_pj"], summary["cost"]["latency_ns"]) == pytest.approx(
        (pulses * picojoules, pulses * nanoseconds), rel=0.003
    )


def test_a_budget_is_kept_and_spares_the_layer_that_matters():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.faint = nn.Linear(16, 8), nn.Linear(16, 8)

        def forward(self, x):
            return self.loud(x[:, :16]) + 0.01 * self.faint(x[:, 16:])

    module, data = Sum(), [torch.randn(64, 32)]
    full = cimc.summary(cimc.compile(module, "chipB", data=data, copies=False))
    for budget in (f"energy = {0.7 * full['cost']['energy_pj']:.0f} pJ", "arrays=3"):
        summary = cimc.summary(cimc.compile(module, "chipB", data=data, budget=budget, copies=False))
        loud, faint = (each["input_bits"] + each["weight_bits"] for each in summary["layers"])
        assert loud > faint and (
            summary["arrays"] == 3
            if "arrays" in budget
            else summary["cost"]["energy_pj"] <= 0.7 * full["cost"]["energy_pj"]
        )
    with pytest.raises(CimcError, match="narrowest widths still need 3 arrays"):
        cimc.compile(mlp(), "chipB", budget="arrays=2")
