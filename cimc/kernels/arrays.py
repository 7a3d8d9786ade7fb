"""Programmed tiles, and the integer rescale that follows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from cimc.hardware.target import AnalogTarget
from cimc.kernels.adc import adc_levels, shift_add_weights
from cimc.kernels.patches import code_type
from cimc.kernels.tiling import Tile, diagonal, weights_of


@dataclass(frozen=True, eq=False)
class Periphery:
    """What lies between one programmed tile's cells and its accumulators."""

    gains: np.ndarray  # float32 [conversion or 1, column]
    offsets: np.ndarray  # float32, in codes
    compensation: np.float32  # the digital factor that makes up for drift
    load: np.float32  # IR drop: what one unit of the sum of `|pulse · cell|` loads a column with
    shaded: np.ndarray  # the cells, each times the share of the drop that its row feels


@dataclass(frozen=True, eq=False)
class Arrays:
    """One layer's tiles as programmed, and the width of the inputs that they will get."""

    target: AnalogTarget
    input_bits: int
    signed: bool
    tiles: list[Tile]
    cells: list[np.ndarray]  # for each tile, int16 [column, row]; int8 once `compact`
    steps: int = 1  # how many integer steps of `cells` make one cell unit
    peripheries: list[Periphery] = field(default_factory=list)  # one a tile, or none where all are faultless
    packed: dict[Any, Any] = field(default_factory=dict, init=False)  # a kernel's own layout of the cells

    @cached_property
    def places(self) -> list[int]:
        return self.target.conversion_places(self.input_bits, self.signed)

    @cached_property
    def parts(self) -> int:
        return max(tile.part for tile in self.tiles) + 1

    @cached_property
    def columns(self) -> int:
        return max(tile.column_slice.stop for tile in self.tiles)

    def compact(self) -> Self:
        """The same tiles for keeping: with their cells as bytes, where those can hold them."""
        if any(cells.max() > 127 or cells.min() < -127 for cells in self.cells):
            return self
        return replace(self, cells=[cells.astype(np.int8) for cells in self.cells])

    def dense(self, rows: int) -> np.ndarray:
        """All cells as [column copy, cell, column, row], for a layer whose groups have `rows` rows each."""
        copies, digits = (max(getattr(tile, name) for tile in self.tiles) + 1 for name in ("column_copy", "cell"))
        matrix = np.zeros((copies, digits, self.columns, rows), np.int16)
        for tile, cells in zip(self.tiles, self.cells, strict=True):
            groups = -(-tile.block.rows // rows)
            matrix[tile.column_copy, tile.cell][weights_of(tile.block, rows)] = diagonal(cells, groups)
        return matrix

    def periphery(self, index: int) -> Periphery:
        if self.peripheries:
            return self.peripheries[index]
        gains = (adc_levels(self.tiles[index], self.target.adc) / self.target.adc.divisor).astype(np.float32)
        return Periphery(gains, np.zeros_like(gains[0]), np.float32(1), np.float32(0), self.cells[index])

    def weights(self, index: int) -> Sequence[int]:
        """Of one tile's conversions, in its shift-add."""
        return shift_add_weights(self.tiles[index], self.places, self.target.adc)

    def gains(self) -> np.ndarray:
        """float32 [conversion, part, column]: of the ADCs, without their errors."""
        adc, gains = self.target.adc, np.zeros((len(self.places), self.parts, self.columns), np.float32)
        for tile in self.tiles:
            gains[:, tile.part, tile.column_slice] = (
                adc_levels(tile, adc) if tile.adc_levels else tile.adc_level
            ) / adc.divisor
        return gains

    def magnitudes(self, index: int) -> np.ndarray:
        """int16 [column, row]: one tile's cells without signs and in whole cell units, for short-term noise."""
        return np.rint(np.abs(self.cells[index]) / self.steps).astype(np.int16)

    @cached_property
    def square_shift(self) -> int:
        """By how many bits short-term noise shortens the pulses' squares, so that they and their sums fit."""
        square, rows = self.target.largest_drive() ** 2, self.target.array.rows
        cell = max(int(self.magnitudes(index).max()) for index in range(len(self.tiles)))
        return max(0, square.bit_length() - 14, (square * rows * cell).bit_length() - 30)


@dataclass(frozen=True)
class IntegerRescale:
    """`clamp(floor((sum of acc * multiplier + offset + 2^(shift-1)) / 2^shift))` for each column."""

    multiplier: np.ndarray  # int32 [part, column]
    offset: np.ndarray  # int64 [column]
    shift: np.ndarray  # int32 [column]; a negative one shifts left
    low: int
    high: int
    packed: dict[Any, Any] = field(default_factory=dict, init=False)  # a kernel's own copy of the tables

    @property
    def code_type(self) -> type[np.integer]:
        return code_type(self.high.bit_length() + (self.low < 0), self.low < 0)

    @cached_property
    def right_shift_form(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Multiplier, offset and shift for which the rescale is `clamp((sum + offset) >> shift)`."""
        left = np.maximum(-self.shift, 0).astype(np.int64)
        right = np.maximum(self.shift, 0).astype(np.int64)
        return (self.multiplier << left).astype(np.int32), (self.offset << left) + (1 << right >> 1), right

    def apply(self, acc: np.ndarray) -> np.ndarray:
        """Rescale accumulators of shape [part, ..., column]."""
        multiplier, offset, shift = self.right_shift_form
        total = acc[0] * multiplier[0].astype(np.int64)
        for part in range(1, len(acc)):
            total += acc[part] * multiplier[part].astype(np.int64)
        total += offset
        total >>= shift
        return np.clip(total, self.low, self.high, out=total).astype(np.int32)
