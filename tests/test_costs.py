"""Costs follow the chip's shape, count what lies around the arrays, and predict published figures."""

import tomllib

import pytest
import torch
from support import ROOT, assert_refused
from torch import nn

import cimc
from cimc.backends import find_backend
from cimc.backends.cost_laws import data_sheet_of
from cimc.backends.registry import with_changes

X = torch.rand(8, 512, generator=torch.Generator().manual_seed(0))


def from_chip_a(**changes):
    return with_changes(find_backend("chipA").target, changes, "test")


def compiled(target, module=None):
    return cimc.compile(
        (module or nn.Linear(512, 128)).eval(), target, data=[X], copies=False, reconstruct=False, smooth=False
    )


def test_a_finer_adc_costs_more_also_in_a_file_and_a_sweep_and_a_given_figure_wins(tmp_path):
    (tmp_path / "fine.toml").write_text('base = "chipA"\n[adc]\nbits = 10\n')
    fine = cimc.summary(compiled(tmp_path / "fine.toml"))["cost"]
    coarse, swept = cimc.sweep(compiled("chipA"), {"adc.bits": [4, 10]}, [X], [X], trials=0)
    for key, least in (("energy_pj", 2), ("latency_ns", 1.1), ("area_mm2", 2)):
        assert fine[key] == swept[key] > least * coarse[key]
    given = from_chip_a(adc={"bits": 10}, cost={"conversion_pj": 1.0}).cost
    assert given.conversion_pj == 1 and given.pulse_ns == 115
    assert from_chip_a(adc={"bits": 8}).cost.conversion_pj == pytest.approx(3.6, rel=0.01)  # chipB's


def test_smaller_arrays_cost_less_each_and_shared_adcs_less_area():
    whole, half = from_chip_a().cost, from_chip_a(array={"rows": 288}).cost
    assert half.array_read_pj == whole.array_read_pj / 2 and half.pulse_ns < whole.pulse_ns
    assert half.array_mm2 < whole.array_mm2 > from_chip_a(adc={"columns": 8}).cost.array_mm2
    assert from_chip_a(noise={"read": 1.0}).cost == whole


@pytest.mark.parametrize(
    ("changes", "slower"),
    [
        ({"adc": {"columns": 8}}, 8),
        ({"array": {"active_rows": 64}}, 8),
        ({"array": {"active_rows": 100}, "adc": {"columns": 2}}, 12),
        ({"array": {"phases": 4}}, 4),
    ],
)
def test_turns_slow_a_layer_by_their_number_without_more_arrays(changes, slower):
    plain, slow = (cimc.summary(compiled(target)) for target in ("chipA", from_chip_a(**changes)))
    assert plain["arrays"] == slow["arrays"] == 1
    assert slow["cost"]["latency_ns"] == slower * plain["cost"]["latency_ns"] == slower * 8 * 100
    assert slow["cost"]["samples_per_second"] == pytest.approx(plain["cost"]["samples_per_second"] / slower)


def test_buffers_links_and_the_host_are_counted():
    module = nn.Sequential(nn.Linear(512, 100), nn.Tanh(), nn.Linear(100, 10))
    figures = {"buffer_pj": 1.0, "link_pj": 10.0, "link_ns": 2.0, "host_pj": 0.5, "host_ns": 5.0}
    cost = cimc.summary(compiled(from_chip_a(array={"per_chip": 1}, cost=figures), module))["cost"]
    # The host quantizes both inputs, takes the tanh, and multiplies each column's sum.
    counts = {"buffer_bytes": 512 + 100 + 100 + 10, "link_bytes": 100, "host_operations": 512 + 100 + 100 + 110}
    assert {key: cost[key] for key in counts} == counts
    assert (cost["buffers_pj"], cost["links_pj"], cost["host_pj"]) == (722, 1000, 411)
    assert cost["energy_pj"] == pytest.approx(cost["arrays_pj"] + 722 + 1000 + 411)
    assert cost["latency_ns"] == (8 + 7) * 100 + 100 * 2 + 822 * 5
    assert (cost["bottleneck"], cost["samples_per_second"]) == ("host", 1e9 / (822 * 5))


@pytest.mark.parametrize(
    ("name", "changes", "input_bits", "tops", "tops_per_watt"),
    [
        ("neurram", {"adc": {"bits": 3}}, 1, 2.12, 43.1),
        ("neurram", {"adc": {"bits": 10}}, 8, 0.264, 6.44),
        ("hermes", {"array": {"phases": 4}}, 8, 16.1, 2.48),
    ],
)
def test_one_line_of_a_data_sheet_predicts_the_others(name, changes, input_bits, tops, tops_per_watt):
    path = ROOT / "examples" / f"{name}.toml"
    given, fitted = tomllib.loads(path.read_text(encoding="utf-8"))["cost"]["data_sheet"], find_backend(path).target
    assert data_sheet_of(fitted, given["input_bits"]).model_dump() == pytest.approx(given, rel=1e-4)
    predicted = data_sheet_of(with_changes(fitted, changes, "test"), input_bits)
    assert (predicted.tops, predicted.tops_per_watt) == pytest.approx((tops, tops_per_watt), rel=0.25)


def test_totals_that_the_given_figures_exceed_are_refused():
    sheet = {"data_sheet": {"input_bits": 4, "tops_per_watt": 1000.0}, "array_read_pj": 500.0}
    assert_refused("cannot be met", from_chip_a, cost=sheet)


def test_a_state_dict_loads_whatever_the_cost_figures():
    saved, other = compiled("chipA"), compiled(from_chip_a(cost={"pulse_ns": 1.0}))
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(X), saved(X))
