"""A chip, as data."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from cimc.settings import Settings, validated

LEAST_BITS, MOST_BITS = 1, 16
SHIFT_ADD_UNIT = 16  # with a gain for each pulse: the weight of a pulse of place 1 at its tile's own level
MOST_PULSE_RATIO = 4  # by which the level of one pulse may differ from its tile's, either way
MAIN_KIND = "main"  # what users call the arrays that are not of a further kind
_MOST_UNEVEN_BITS = 10
MOST_COUNT = 65536  # of rows, columns, levels and the like
_UNITS = {"": 1, "s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "mo": 30 * 86400, "y": 365 * 86400}


def _levels(value: Any) -> Any:
    if isinstance(value, dict):
        first, last = value.get("first"), value.get("last")
        if set(value) != {"first", "last"} or not isinstance(first, int) or not isinstance(last, int):
            raise ValueError("give a list of whole numbers, or { first = A, last = B }")
        if not 1 <= first <= last <= MOST_COUNT:
            raise ValueError(f"first and last must rise from 1 to at most {MOST_COUNT}")
        return tuple(range(first, last + 1))
    if isinstance(value, list) and all(type(level) is int for level in value):
        return tuple(sorted(set(value)))
    return value


def _pairs(value: Any) -> Any:
    return tuple(value.items()) if isinstance(value, dict) else value


def _as_tables(kinds: tuple[tuple[str, Settings], ...]) -> dict[str, dict[str, Any]]:
    return {name: kind.model_dump(mode="json") for name, kind in kinds}


def seconds_of(age: Any) -> float:
    """An age, given as seconds or with a unit: 30s, 5min, 1h, 1d, 1w, 1mo or 1y."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?) *([a-z]*)", str(age).strip().lower())
    if not (match and match[2] in _UNITS):
        raise ValueError("give seconds, or a number with one of s, min, h, d, w, mo and y")
    return float(match[1]) * _UNITS[match[2]]


Count = Annotated[int, Field(strict=True, ge=1, le=MOST_COUNT)]
Levels = Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(_levels)]
Bits = Annotated[int, Field(strict=True, ge=LEAST_BITS, le=MOST_BITS)]
Share = Annotated[float, Field(strict=True, ge=0)]
Fraction = Annotated[Share, Field(le=1)]
Age = Annotated[float, BeforeValidator(seconds_of), Field(ge=0, le=1e11)]
# "float" stands for no quantizer at all.
Width = Annotated[Bits | None, BeforeValidator(lambda value: None if value == "float" else value)]


class Array(Settings):
    rows: Count
    columns: Count
    per_chip: Count = 64
    max_chips: Count | None = None
    gain_scope: Literal["array", "tile"] = "array"
    max_copies: Count | None = None  # of one tile's rows in its array; 1 switches row copies off
    max_groups: Count | None = None  # of a grouped convolution in one array
    noisy_idle_cells: bool = False  # whether the unused cells between packed groups conduct their errors
    active_rows: Count | None = None  # that may be on at once
    phases: Count = 1  # reads that one pulse takes, as where each sign of inputs and of weights has its own

    @property
    def rows_at_once(self) -> int:
        return min(self.active_rows or self.rows, self.rows)

    @property
    def most_arrays(self) -> int | None:
        return self.max_chips and self.max_chips * self.per_chip


class Cell(Settings):
    bits: Annotated[int, Field(strict=True, ge=1, le=12)]
    side_by_side: bool = False  # whether a weight's cells stand in one array, and are read together

    @property
    def largest(self) -> int:
        return 2**self.bits - 1


class Dac(Settings):
    bits: Annotated[int, Field(strict=True, ge=1, le=12)]
    levels: Levels = (1,)
    max_pulse: Count | None = None

    def peak(self, level: int) -> int:
        """The largest pulse at a DAC level."""
        unlimited = level * (2**self.bits - 1)
        return min(unlimited, self.max_pulse or unlimited)

    def limits(self, level: int) -> bool:
        """Whether the pulse limit cuts any digit at a DAC level."""
        return self.peak(level) < level * (2**self.bits - 1)


class Adc(Settings):
    bits: Annotated[int, Field(strict=True, ge=1, le=24)]
    levels: Levels
    divisor: Annotated[float, Field(strict=True, gt=0, le=2**32)]
    signed: bool = True  # false counts codes from 0, for sums that are never negative
    columns: Count = 1  # neighbours that share one ADC, and so take turns
    gain_per: Literal["tile", "pulse", "column"] = "tile"
    thresholds: tuple[Annotated[float, Field(ge=-(2**20), le=2**20)], ...] = ()  # between the codes, where uneven
    values: tuple[Annotated[int, Field(strict=True, ge=-(2**20), le=2**20)], ...] = ()  # that those codes stand for

    @property
    def codes(self) -> tuple[int, int]:
        """The least and the greatest result of a conversion."""
        if results := self.results():
            return results[0], results[-1]
        return -(2 ** (self.bits - 1)) * self.signed, 2 ** (self.bits - self.signed) - 1

    def results(self) -> tuple[int, ...]:
        """What each code of an uneven ADC stands for: by default, the whole number nearest to its middle."""
        if self.values or len(self.thresholds) < 2:
            return self.values
        inner = self.thresholds
        edges = 2 * inner[0] - inner[1], *inner, 2 * inner[-1] - inner[-2]
        return tuple(round((low + high) / 2) for low, high in pairwise(edges))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.thresholds or self.values):
            return self
        if self.bits > _MOST_UNEVEN_BITS:
            raise ValueError(f"an ADC with thresholds has at most {_MOST_UNEVEN_BITS} bits")
        if len(self.thresholds) != 2**self.bits - 1 or not _rises(self.thresholds):
            raise ValueError(f"{self.bits} bits need {2**self.bits - 1} rising thresholds")
        if len(self.results()) != 2**self.bits or not _rises(self.results()):
            raise ValueError(
                f"give {2**self.bits} rising whole values, or thresholds whose middles round to different ones"
            )
        return self


def _rises(values: tuple[Any, ...]) -> bool:
    return all(low < high for low, high in pairwise(values))


class Widths(Settings):
    low: Width
    high: Bits
    max: Bits

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not (self.low or LEAST_BITS) <= self.high <= self.max:
            raise ValueError("low, high and max must not fall")
        return self


class Precision(Settings):
    weight_bits: Widths
    input_bits: Widths


class Noise(Settings):
    programming: Fraction = 0.0  # sigma, as a share of a cell's full scale
    read: Share = 0.0  # sigma, in units of the partial sum
    short_term: Fraction = 0.0  # sigma of a full cell at each read, as a share of it; it goes with the root of the cell


class Encoding(Settings):
    inputs: Literal["sign-magnitude", "twos-complement"] = "sign-magnitude"
    cells: Literal["differential", "offset"] = "differential"
    conversion: Literal["each-pulse", "once"] = "each-pulse"  # "once" adds an input's pulses in analog


class DevicePhysics(Settings):
    """Errors of a programmed chip, besides those of `Noise`."""

    model: str = "ideal"  # or pcm, rram, table, or a plug-in's name
    table: tuple[tuple[Fraction, Share, float], ...] = ()  # conductance, sigma and mean error, as shares of full scale
    parameters: Annotated[tuple[tuple[str, float], ...], BeforeValidator(_pairs)] = ()  # for a plug-in
    age: Age = 0.0  # unless another is asked for
    retention: tuple[tuple[Age, Fraction, Share, float], ...] = ()  # as `table`, for what time adds by each age
    drift_compensation: bool = True
    stuck_low: Fraction = 0.0  # the share of devices that are stuck at no conductance
    stuck_high: Fraction = 0.0
    ir_drop: Fraction = 0.0  # the resistance of a wire between two rows, times the greatest conductance
    adc_offset: Share = 0.0  # sigma over the columns, in codes
    adc_shift: Annotated[float, Field(strict=True)] = 0.0  # the mean of that offset
    adc_gain: Fraction = 0.0  # sigma over the columns, as a share of the gain

    @property
    def changes_cells(self) -> bool:
        return bool(self.model != "ideal" or self.stuck_low or self.stuck_high or self.retention)

    @property
    def has_errors(self) -> bool:
        return bool(self.changes_cells or self.adc_gain or self.adc_offset or self.adc_shift or self.ir_drop)

    @property
    def greatest_age(self) -> float:
        """That anything is known of."""
        return max((point[0] for point in self.retention), default=float("inf"))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        conductances = [point[0] for point in self.table]
        if bool(self.table) != (self.model == "table") or conductances != sorted(set(conductances)):
            raise ValueError('model = "table" and a table of rising conductances go together')
        if self.stuck_low + self.stuck_high > 1:
            raise ValueError("more than all devices are stuck")
        if not _rises(tuple(point[:2] for point in self.retention)):
            raise ValueError("the points of retention must rise by age, and then by conductance")
        if self.age > self.greatest_age:
            raise ValueError("the age lies beyond the last of the retention table")
        return self


class Cost(Settings):
    conversion_pj: Share = 0.0  # one column's ADC, once
    array_read_pj: Share = 0.0  # one read, whatever the tile's size
    row_drive_pj: Share = 0.0  # one read's pulse into one row
    pulse_ns: Share = 0.0  # one read, with one conversion by each ADC
    array_mm2: Share = 0.0  # one array, with its share of all else on the chip
    buffer_pj: Share = 0.0  # one byte, into a buffer or out of it
    link_pj: Share = 0.0  # one byte from chip to chip
    link_ns: Share = 0.0
    host_pj: Share = 0.0  # one digital operation
    host_ns: Share = 0.0
    adc_speed: Literal["fast", "slow"] = "fast"  # decides how steeply the ADC's cost rises with its bits

    @property
    def has_energy(self) -> bool:
        return bool(self.conversion_pj or self.array_read_pj or self.row_drive_pj)


class RescaleWidths(Settings):
    multiplier_bits: Annotated[int, Field(strict=True, ge=4, le=24)] = 16
    accumulator_bits: Annotated[int, Field(strict=True, ge=4, le=32)] = 32
    # Values between layers travel as float32, which holds 24 bits exactly.
    value_bits: Annotated[int, Field(strict=True, ge=12, le=24)] = 24


class Target(Settings):
    """An integer processor: it has widths and no arrays."""

    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f/\\]+$", max_length=200)]  # it becomes part of a folder's name
    description: str = ""
    precision: Precision


class AnalogTarget(Target):
    """A compute-in-memory chip."""

    array: Array
    cell: Cell
    dac: Dac
    adc: Adc
    encoding: Encoding = Encoding()
    noise: Noise = Noise()
    device: DevicePhysics = DevicePhysics()
    rescale: RescaleWidths = RescaleWidths()
    cost: Cost = Cost()
    # Further kinds of array on the same chip, by name. Each is described as if it were a chip of its own.
    kinds: Annotated[
        tuple[tuple[str, "AnalogTarget"], ...],
        BeforeValidator(_pairs),
        PlainSerializer(_as_tables),
    ] = ()

    def of_kind(self, kind: str | None) -> "AnalogTarget":
        """The description of one kind of its arrays. None is the main kind, and a kind answers with itself."""
        return dict(self.kinds).get(kind or "", self)

    def array_index(self, kind: str | None, count: int) -> int:
        """The index of the array of a kind that has `count` others before it. Indices go chip by chip, then by kind."""
        if not self.kinds:
            return count
        kinds = self._kinds_on_a_chip()
        chip, own = divmod(count, self.of_kind(kind).array.per_chip)
        return chip * len(kinds) + kinds.index(kind) + own

    def chip_and_kind(self, index: int) -> tuple[int, str | None]:
        """Of an array."""
        if not self.kinds:
            return index // self.array.per_chip, None
        kinds = self._kinds_on_a_chip()
        return index // len(kinds), kinds[index % len(kinds)]

    def _kinds_on_a_chip(self) -> list[str | None]:
        return [None] * self.array.per_chip + [name for name, kind in self.kinds for _ in range(kind.array.per_chip)]

    def pulse_places(self, input_bits: int, signed: bool) -> list[int]:
        """The place value of each of an input's pulses. In two's complement, the last one carries the sign bit."""
        input_bits = held_bits(input_bits, signed)
        places = [2**shift for shift in range(0, input_bits - signed, self.dac.bits)]
        return places + [-(2 ** (input_bits - 1))] * (signed and self.encoding.inputs == "twos-complement")

    def conversion_places(self, input_bits: int, signed: bool) -> list[int]:
        """The place value of each of the ADC's codes for one input."""
        return [1] if self.encoding.conversion == "once" else self.pulse_places(input_bits, signed)

    def stored_bits(self, weight_bits: int) -> int:
        """How many bits of a weight its cells hold; a differential pair holds the sign besides."""
        return held_bits(weight_bits, True) - (self.encoding.cells == "differential")

    def cells(self, weight_bits: int) -> int:
        """How many cells one weight takes."""
        return -(-self.stored_bits(weight_bits) // self.cell.bits)

    def shared_gains(self, dac_level: int, adc_level: int) -> tuple[int, ...] | None:
        """Those of a tile's levels that all tiles of its array must have. Finer ADC gains are set for each read."""
        if self.array.gain_scope == "tile":
            return None
        return (dac_level, adc_level) if self.adc.gain_per == "tile" else (dac_level,)

    def cells_abreast(self, weight_bits: int) -> int:
        """How many columns of one array a weight takes."""
        return self.cells(weight_bits) if self.cell.side_by_side else 1

    def largest_drive(self) -> int:
        """What one row can get before a conversion. Training may use inputs of 8 bits on any chip."""
        if self.encoding.conversion == "once":
            return self.dac.levels[-1] * (2 ** max(8, self.precision.input_bits.max) - 1)
        return self.dac.peak(self.dac.levels[-1])

    def largest_partial_sum(self) -> int:
        return self.array.rows * self.largest_drive() * self.cell.largest

    def largest_accumulator(self, input_bits: int, signed: bool, weight_bits: int) -> int:
        """The magnitude that one tile's shift-add can reach."""
        gain = self.adc.levels[-1] / self.adc.divisor
        code = min(max(map(abs, self.adc.codes)), int(self.largest_partial_sum() * gain) + 1)
        total = code * sum(map(abs, self.conversion_places(input_bits, signed)))
        if self.adc.gain_per == "pulse":
            total *= SHIFT_ADD_UNIT * MOST_PULSE_RATIO
        if self.encoding.cells == "offset":
            total += int(self.array.rows * 2**input_bits * self.cell.largest * self.dac.levels[-1] * gain)
        return total << (self.cells(weight_bits) - 1) * self.cell.bits

    @model_validator(mode="after")
    def _computable(self) -> Self:
        weights, inputs = self.precision.weight_bits, self.precision.input_bits
        if weights.low is None or inputs.low is None:
            raise ValueError('precision: an array takes integers, so low cannot be "float"')
        if not self.adc.signed and self.encoding != Encoding(inputs="twos-complement", cells="offset"):
            raise ValueError(
                "adc.signed = false needs twos-complement inputs, offset cells and a conversion each pulse"
            )
        if self.adc.gain_per != "tile" and self.encoding.cells == "offset":
            raise ValueError("offset cells have their share taken off a whole tile, so adc.gain_per must be tile")
        if self.adc.gain_per == "pulse" and self.encoding.conversion == "once":
            raise ValueError('adc.gain_per = "pulse" needs a conversion each pulse')
        if self.cells_abreast(weights.max) > self.array.columns:
            raise ValueError("array.columns has no room for a weight's cells side by side")
        if any(not name or kind.kinds or kind.rescale != self.rescale for name, kind in self.kinds):
            raise ValueError("a kind of array needs a name, and has neither kinds nor a rescale of its own")
        if self.largest_drive() >= 2**15:
            raise ValueError("dac.bits and dac.levels give pulses above 32767")
        if self.largest_partial_sum() >= 2**30:
            raise ValueError("array.rows, cell.bits and the DAC's pulses give partial sums that could overflow")
        if self.largest_accumulator(inputs.max, False, weights.max) >= 2 ** (self.rescale.accumulator_bits - 1):
            raise ValueError("adc.bits and the maximum widths give sums that could overflow rescale.accumulator_bits")
        return self


def target_from(values: dict[str, Any], source: str) -> Target:
    """The target that `values` describe: an analog one unless they hold nothing but widths."""
    return validated(Target if set(values) <= set(Target.model_fields) else AnalogTarget, values, source)


def held_bits(bits: int, signed: bool) -> int:
    """The width in which the arrays get codes. Those of one signed bit are ±1, which is as wide as -1, 0 and 1."""
    return max(bits, 1 + signed)


def code_range(bits: int, signed: bool) -> tuple[int, int]:
    """The least and the greatest code of a width."""
    largest = 2 ** (held_bits(bits, signed) - signed) - 1
    return (-largest if signed else 0), largest


def age_in_seconds(age: str | float | None) -> float | None:
    return None if age is None else validated(DevicePhysics, {"age": age}, "the options").age


def age_text(seconds: float) -> str:
    """In the largest unit that suits it, as in `1.5 h`."""
    unit = max(
        (unit for unit in ("s", "min", "h", "d", "y") if _UNITS[unit] <= max(seconds, 1)), key=_UNITS.__getitem__
    )
    return f"{seconds / _UNITS[unit]:.3g} {unit}"
