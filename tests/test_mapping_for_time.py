"""Several positions a read, replicas, budgets on time, the schedule, and the front."""

import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from schedule_replay import replayed
from support import ROOT, Residual, assert_engines_equal, assert_refused, chip, interpreted, layers_of, settled
from torch import nn

import cimc
from cimc.kernels.patches import Window, patches_of
from cimc.kernels.positions import Shifts
from cimc.passes.plan.limits import Limits
from cimc.runtime.program import program_schema

X = torch.randn(24, 3, 12, 12, generator=torch.Generator().manual_seed(0))
FIRST_LOOK = {"data": [X], "quick": True, "reconstruct": False, "smooth": False}


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return settled(nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.MaxPool2d(2), Residual()), X)


@pytest.fixture(scope="module")
def fast(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    model = cimc.compile(module, "chipA", budget=["arrays=14", "throughput=400000"], **FIRST_LOOK)
    assert_engines_equal(model, folder, X[:3], X[:1, :, :9, :11])
    return model, folder, json.loads((folder / "program.json").read_text())


AXIS = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 2), st.integers(1, 4))


@settings(max_examples=60)
@given(st.lists(AXIS, min_size=1, max_size=2), st.integers(1, 2), st.integers(5, 9))
def test_shifted_kernels_give_the_plain_convolutions_sums(axes, groups, size):
    *geometry, positions = zip(*axes, strict=True)
    window, rng = Window(*geometry, groups), np.random.default_rng(0)
    shifts, codes = Shifts(window, positions), rng.integers(9, size=(2, *[size] * len(axes), 2 * groups))
    weights = rng.integers(-7, 8, (3 * groups, 2 * np.prod(window.kernel)))

    def sums(patches, cells):
        rows = patches.matrix(slice(None), slice(None)).reshape(len(patches.bases), groups, -1)
        return np.einsum("pgr,gcr->pgc", rows, cells.reshape(groups, -1, rows.shape[2])).reshape(len(rows), -1)

    plain = patches_of(codes, window)
    found = shifts.outputs(sums(shifts.patches(codes, None), shifts._shifted(weights, groups)), codes.shape)
    np.testing.assert_array_equal(found, sums(plain, weights).reshape(*plain.shape, -1))


def test_a_throughput_is_met_within_the_arrays(module, fast):
    summary, plain = cimc.summary(fast[0]), cimc.summary(cimc.compile(module, "chipA", copies=False, **FIRST_LOOK))
    assert summary["cost"]["samples_per_second"] >= 400000 > 20 * plain["cost"]["samples_per_second"]
    assert summary["arrays"] <= 14 and summary["layers"][0]["replicas"] > 1 < np.prod(summary["layers"][0]["positions"])


def test_a_replay_of_the_schedule_takes_the_estimated_time(fast):
    cost, finished = cimc.summary(fast[0])["cost"], replayed(fast[2], 30)
    assert finished[0] == cost["latency_ns"] == max(timing["end_ns"] for timing in fast[2]["timing"].values())
    assert (finished[-1] - finished[9]) / 20 == pytest.approx(1e9 / cost["samples_per_second"], rel=0.05)


def test_the_program_follows_the_published_schema_and_runs_alone(fast):
    schema = json.loads((ROOT / "docs" / "program.schema.json").read_text(encoding="utf-8"))
    assert schema == program_schema()
    jsonschema.validate(fast[2], schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(fast[2] | {"operations": [{"name": "x"}]}, schema)
    np.testing.assert_array_equal(interpreted(fast[1], X[:3].numpy())[0], cimc.runtime.load(fast[1]).run(X[:3].numpy()))
    assert "cimc" not in (ROOT / "examples" / "interpreter.py").read_text(encoding="utf-8").partition('"""\n\n')[2]


@pytest.mark.parametrize("noisy_idle_cells", [False, True])
def test_each_position_and_replica_has_errors_of_its_own(tmp_path, noisy_idle_cells):
    target = chip(
        adc={"bits": 14, "divisor": 8},
        noise={"read": 0.0},
        array={"noisy_idle_cells": noisy_idle_cells, "max_copies": 1},
    )
    module, flat, pins = (
        nn.Conv2d(8, 40, 1, bias=False).eval(),
        torch.ones(1, 8, 1, 12),
        {"positions": [1, 3], "replicas": 2},
    )
    model = cimc.compile(module, target, data=[torch.rand(8, 8, 1, 12)], layers={"*": pins}, copies=False)
    cimc.export(model, tmp_path)
    with torch.no_grad(), cimc.programmed(model):
        in_graph = model(flat).numpy()
    quiet, layer = model(flat).detach().numpy(), layers_of(model)[0]
    unit = layer.weight_quantizer.step().detach().numpy()[:, None] * layer.source(flat).max().item()
    for noisy in (in_graph, cimc.runtime.load(tmp_path, seed=1).run(flat.numpy())):
        errors = (noisy - quiet)[0, :, 0] / unit
        assert len(np.unique(errors, axis=1).T) == 6 and (errors[:, :6] == errors[:, 6:]).all()
        assert errors.std() == pytest.approx(0.05 * 7 * (8 * (3 if noisy_idle_cells else 1)) ** 0.5, rel=0.15)


def test_limits_hold_in_any_combination(module):
    budget = ["latency=12us", "energy=0.15uJ", "throughput=50000", "arrays=20"]
    summary = cimc.summary(cimc.compile(module, "chipA", budget=budget, **FIRST_LOOK))
    cost = summary["cost"]
    assert cost["latency_ns"] <= 12000 and cost["energy_pj"] <= 150000 and summary["arrays"] <= 20
    assert cost["samples_per_second"] >= 50000


@pytest.mark.parametrize(
    ("target", "budget", "message"),
    [
        ("chipA", ["throughput=5e6", "arrays=1"], r"throughput=5000000 cannot be met within arrays=1: .* \d+ arrays"),
        ("chipA", ["throughput=1000", "latency=300ns", "arrays=2"], "latency=0.3us cannot be met within arrays=2"),
        ("chipA", ["throughput=1000", "energy=1pJ"], "energy=1e-06uJ cannot be met: the narrowest widths"),
        ("chipA", "latency=1ns", "latency=0.001us cannot be met: the least is 0.1 us"),
        ("chipA", "throughput=1e13", "more than 4096 replicas"),
        (chip(cost={"host_ns": 1.0}), "throughput=1e6", "with the host as the bottleneck"),
        (chip(cost={"pulse_ns": 0.0}), "latency=1ms", "no figure for time"),
    ],
)
def test_the_limit_that_cannot_be_met_is_named(target, budget, message):
    assert_refused(message, cimc.compile, nn.Conv2d(3, 8, 3), target, budget=budget, **FIRST_LOOK)


def test_a_latency_that_needs_narrower_inputs_takes_no_more_arrays_for_that():
    summary = cimc.summary(
        cimc.compile(nn.Linear(12, 128), "chipA", budget="latency=300ns", **FIRST_LOOK | {"data": [X[:, 0, 0]]})
    )
    assert (summary["layers"][0]["input_bits"], summary["arrays"], summary["cost"]["latency_ns"]) == (4, 1, 300)


def test_budgets_read_back_and_need_their_units():
    limits = Limits.parsed(["throughput = 25k/s", "throughput=100", "latency=0.08 ms", "energy=2.5µJ", "arrays=3"])
    assert limits == Limits(3, 2.5e6, None, 25000, 80000) == Limits.parsed(limits.texts())
    for text in ("latency=80", "throughput=0"):
        assert_refused("cannot read the budget", Limits.parsed, text)


@pytest.mark.parametrize(
    ("target", "positions", "message"),
    [("chipA", [2], "2 spatial axes"), ("chipA", [5, 5], "cannot give 5 × 5"), ("isaac", [1, 2], "cannot give 1 × 2")],
)
def test_impossible_positions_are_refused(target, positions, message):
    pins = {"*": {"positions": positions}}
    assert_refused(message, cimc.compile, nn.Conv2d(3, 8, 3), target, layers=pins, **FIRST_LOOK)


@pytest.mark.slow
def test_the_front_is_drawn_and_a_point_of_it_is_built(cli):
    cimc.export(cimc.compile(nn.Conv2d(3, 8, 3).eval(), "chipA", **FIRST_LOOK), "b")
    np.save("x.npy", X.numpy())
    words = "explore", "b", "--data", "x.npy", "--trials", 1, "--json"
    assert "no point 1" in cli(*words, "--point", 1)[2]
    points = json.loads(cli(*words, "--throughput", "2e4,2e5", "--energy", "1nJ,90nJ")[1])["points"]
    assert ["unmet" in point for point in points] == [False, True, False, True, False]
    met = points[::2]
    merits = [(-point["mean"], -point["energy_pj"], point["samples_per_second"]) for point in met]
    beaten = [any(np.all(np.greater_equal(other, own)) and other != own for other in merits) for own in merits]
    assert [not point["on_front"] for point in met] == beaten and met[2]["on_front"]
    built = json.loads(cli(*words, "--point", 4, "-o", "fast")[1])
    assert built["as_explored"] and built["cost"]["samples_per_second"] == met[2]["samples_per_second"] >= 2e5
    assert cli("report", "b")[0] == 0 and "throughput=200000" in Path("b/report.html").read_text(encoding="utf-8")
    assert len(Path("b/front.csv").read_text().splitlines()) == 4 and Path("b/front.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20"])
@pytest.mark.parametrize(
    "options",
    [{}, {"copies": False}, {"pack": True}, {"budget": ["arrays=64", "throughput=25000"]}, {"budget": "energy=5uJ"}],
    ids=str,
)
def test_the_interpreter_gives_the_runtimes_bits_for_the_zoo(cli, name, options):
    assert cli("zoo", "get", name, "-o", "model.pt")[0] == 0
    x = torch.rand(16, 3, 32, 32) if name == "resnet20" else torch.rand(16, 1, 28, 28)
    model = cimc.compile(Path("model.pt"), "chipA", data=[x], new_task=True, quick=True, **options)
    cimc.export(model, "b")
    np.testing.assert_array_equal(interpreted("b", x[:2].numpy())[0], cimc.runtime.load("b").run(x[:2].numpy()))
