"""A chip, as data."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from cimc.settings import Settings, validated

LEAST_BITS, MOST_BITS = 2, 16


def _levels(value: Any) -> Any:
    if isinstance(value, dict):
        first, last = value.get("first"), value.get("last")
        if set(value) != {"first", "last"} or not isinstance(first, int) or not isinstance(last, int):
            raise ValueError("give a list of whole numbers, or { first = A, last = B }")
        if not 1 <= first <= last <= 65536:
            raise ValueError("first and last must rise from 1 to at most 65536")
        return tuple(range(first, last + 1))
    if isinstance(value, list) and all(type(level) is int for level in value):
        return tuple(sorted(set(value)))
    return value


Count = Annotated[int, Field(strict=True, ge=1, le=65536)]
Levels = Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(_levels)]
Bits = Annotated[int, Field(strict=True, ge=LEAST_BITS, le=MOST_BITS)]
Share = Annotated[float, Field(strict=True, ge=0)]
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


class Cell(Settings):
    bits: Annotated[int, Field(strict=True, ge=1, le=12)]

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

    @property
    def codes(self) -> tuple[int, int]:
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1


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
    programming: Annotated[Share, Field(le=1)] = 0.0  # sigma, as a share of a cell's full scale
    read: Share = 0.0  # sigma, in units of the partial sum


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
    noise: Noise = Noise()
    rescale: RescaleWidths = RescaleWidths()

    def pulses(self, input_bits: int, signed: bool) -> int:
        """How many pulses one input takes."""
        return -(-(input_bits - signed) // self.dac.bits)

    def cells(self, weight_bits: int) -> int:
        """How many cells one weight takes."""
        return -(-(weight_bits - 1) // self.cell.bits)

    def largest_partial_sum(self) -> int:
        return self.array.rows * self.dac.peak(self.dac.levels[-1]) * self.cell.largest

    def largest_accumulator(self, input_bits: int, signed: bool, weight_bits: int) -> int:
        """The magnitude that one tile's shift-add can reach."""
        code = min(-self.adc.codes[0], int(self.largest_partial_sum() * self.adc.levels[-1] / self.adc.divisor) + 1)
        places = sum(2 ** (pulse * self.dac.bits) for pulse in range(self.pulses(input_bits, signed)))
        return code * places << (self.cells(weight_bits) - 1) * self.cell.bits

    @model_validator(mode="after")
    def _computable(self) -> Self:
        weights, inputs = self.precision.weight_bits, self.precision.input_bits
        if weights.low is None or inputs.low is None:
            raise ValueError('precision: an array takes integers, so low cannot be "float"')
        if self.dac.peak(self.dac.levels[-1]) >= 2**15:
            raise ValueError("dac.bits and dac.levels give pulses above 32767")
        if self.largest_partial_sum() >= 2**30:
            raise ValueError("array.rows, cell.bits and the DAC's pulses give partial sums that could overflow")
        if self.largest_accumulator(inputs.max, False, weights.max) >= 2 ** (self.rescale.accumulator_bits - 1):
            raise ValueError("adc.bits and the maximum widths give sums that could overflow rescale.accumulator_bits")
        return self


def target_from(values: dict[str, Any], source: str) -> Target:
    """The target that `values` describe: an analog one unless they hold nothing but widths."""
    return validated(Target if set(values) <= set(Target.model_fields) else AnalogTarget, values, source)


def code_range(bits: int, signed: bool) -> tuple[int, int]:
    """The least and the greatest code of a width."""
    largest = 2 ** (bits - signed) - 1
    return (-largest if signed else 0), largest
