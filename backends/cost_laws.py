"""How a chip's cost figures follow a change of its arrays or its ADC, and how they meet a data sheet's totals."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from cimc.errors import CimcError
from cimc.hardware.costs import Load, cost_of_windows
from cimc.hardware.target import AnalogTarget, Bits
from cimc.kernels.tiling import split_evenly
from cimc.settings import Settings

# An ADC's energy goes as `bits + 4^bits / knee`. The fast knee fits the converters of about 1 GS/s that Sun et al.
# quote (ASP-DAC 2020), and the slow one is ZigZag's.
_KNEES = {"fast": 5120, "slow": 100_000}
_ENERGIES = ("conversion_pj", "array_read_pj", "row_drive_pj")

Positive = Annotated[float, Field(gt=0, le=1e12)]


class DataSheet(Settings):
    """A whole chip's figures with all arrays full and busy, one cell a weight, and two operations a product."""

    input_bits: Bits  # signed
    tops: Positive | None = None
    tops_per_watt: Positive | None = None


def following(old: AnalogTarget, new: AnalogTarget, given: Collection[str]) -> AnalogTarget:
    """`new`, whose figures are still those of `old`, with all but the `given` ones scaled to its own shape."""
    before, after = (_laws(target, _KNEES[new.cost.adc_speed]) for target in (old, new))
    return _scaled(new, {name: after[name] / before[name] for name in after if name not in given})


def _laws(target: AnalogTarget, knee: int) -> dict[str, float]:
    """What each figure is in proportion to. The shares of time and area are assumed, for 576 × 128 and 4 bits."""
    array, adc = target.array, target.adc
    of_adc, of_4_bits = (bits + 4**bits / knee for bits in (adc.bits, 4))
    converters = -(-array.columns // adc.columns)
    return {
        "conversion_pj": of_adc,
        "array_read_pj": array.rows_at_once * array.columns / min(adc.columns, array.columns),
        "row_drive_pj": array.columns,
        "pulse_ns": 0.7 + 0.1 * adc.bits / 4 + 0.2 * array.rows / 576,
        "array_mm2": 0.7 * array.rows * array.columns / (576 * 128) + 0.3 * converters / 128 * of_adc / of_4_bits,
    }


def data_sheet_of(target: AnalogTarget, input_bits: int) -> DataSheet:
    """The totals that a target's figures give, for its arrays alone."""
    energy_pj, time_ns = _full_product(target, input_bits, _ENERGIES)
    operations = 2 * target.array.rows * target.array.columns
    return DataSheet(
        input_bits=input_bits,
        tops=operations * target.array.per_chip / time_ns / 1000 if time_ns else None,
        tops_per_watt=operations / energy_pj if energy_pj else None,
    )


def meeting(target: AnalogTarget, sheet: DataSheet, given: Collection[str], source: str) -> AnalogTarget:
    """`target`, with the figures that are not `given` scaled so that it has the totals of `sheet`."""
    operations, factors = 2 * target.array.rows * target.array.columns, {}
    if sheet.tops and "pulse_ns" not in given:
        timed = target.model_copy(update={"cost": target.cost.model_copy(update={"pulse_ns": 1.0})})
        target, factors["pulse_ns"] = timed, (data_sheet_of(timed, sheet.input_bits).tops or 0) / sheet.tops
    if sheet.tops_per_watt:
        free = [name for name in _ENERGIES if name not in given]
        total, scalable = (_full_product(target, sheet.input_bits, names)[0] for names in (_ENERGIES, free))
        left = operations / sheet.tops_per_watt - (total - scalable)
        if not scalable or left < 0:
            raise CimcError(
                f"{source}: cost.data_sheet.tops_per_watt cannot be met by the energies that the file leaves open",
                "name a base, whose figures give the proportions, and give fewer or smaller ones of your own",
            )
        factors |= dict.fromkeys(free, left / scalable)
    return _scaled(target, factors)


def _full_product(target: AnalogTarget, input_bits: int, energies: Collection[str]) -> tuple[float, float]:
    """The energy by some of the figures, and the time, of one window through a full array."""
    array, left_out = target.array, {*_ENERGIES, "buffer_pj", "host_pj"} - set(energies)
    turns = [(rows, 1, array.columns) for _, rows in split_evenly(array.rows, array.rows_at_once)]
    counted = _scaled(target, dict.fromkeys(left_out, 0.0))
    cost = cost_of_windows(counted, Load.of_array(target, turns), 1, input_bits, signed=True)
    return cost.energy_pj, cost.latency_ns


def _scaled(target: AnalogTarget, factors: dict[str, float]) -> AnalogTarget:
    figures = {
        name: float(f"{getattr(target.cost, name) * factor:.6g}") for name, factor in factors.items() if factor != 1
    }
    return target.model_copy(update={"cost": target.cost.model_copy(update=figures)})
