"""Programmed tiles, and the integer rescale that follows them."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cimc.kernels.noise import fixed_point, with_errors
from cimc.kernels.tiling import Tile, diagonal, spread
from cimc.target import AnalogTarget


@dataclass(frozen=True, eq=False)
class Arrays:
    """One layer's tiles as programmed, and the width of the inputs that they will get."""

    target: AnalogTarget
    input_bits: int
    signed: bool
    tiles: list[Tile]
    cells: list[np.ndarray]  # for each tile, int16 [column, row]
    steps: int = 1  # how many integer steps of `cells` make one cell unit
    packed: dict[Any, Any] = field(default_factory=dict, init=False)  # a kernel's own layout of the cells

    @property
    def pulses(self) -> int:
        return self.target.pulses(self.input_bits, self.signed)

    @property
    def parts(self) -> int:
        return max(tile.part for tile in self.tiles) + 1

    @property
    def columns(self) -> int:
        return max(tile.column_slice.stop for tile in self.tiles)

    def with_errors(self, share: float, group_rows: int, rng: np.random.Generator) -> Self:
        """These tiles with programming errors of `share` of full scale. A group of the layer has `group_rows` rows."""
        if not share:
            return self
        sigma = share * self.target.cell.largest
        scale = fixed_point(sigma, max(tile.copies for tile in self.tiles), self.target)
        programmed = []
        for tile, cells in zip(self.tiles, self.cells, strict=True):
            groups = tile.block.rows // group_rows
            if groups > 1 and not self.target.array.noisy_idle_cells:
                programmed.append(
                    spread(with_errors(diagonal(cells, groups), sigma, tile.copies, scale, rng), tile.block)
                )
            else:
                programmed.append(with_errors(cells, sigma, tile.copies, scale, rng))
        return replace(self, cells=programmed, steps=scale[0])


@dataclass(frozen=True)
class IntegerRescale:
    """`clamp(floor((sum of acc * multiplier + offset + 2^(shift-1)) / 2^shift))` for each column."""

    multiplier: np.ndarray  # int32 [part, column]
    offset: np.ndarray  # int64 [column]
    shift: np.ndarray  # int32 [column]; a negative one shifts left
    low: int
    high: int

    def right_shift_form(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Multiplier, offset and shift for which the rescale is `clamp((sum + offset) >> shift)`."""
        left, right = np.maximum(-self.shift, 0).astype(np.int64), np.maximum(self.shift, 0).astype(np.int64)
        return (self.multiplier << left).astype(np.int32), (self.offset << left) + (1 << right >> 1), right

    def apply(self, acc: np.ndarray) -> np.ndarray:
        """Rescale accumulators of shape [part, ..., column]."""
        multiplier, offset, shift = self.right_shift_form()
        total = acc[0] * multiplier[0].astype(np.int64)
        for part in range(1, len(acc)):
            total += acc[part] * multiplier[part].astype(np.int64)
        total += offset
        total >>= shift
        return np.clip(total, self.low, self.high, out=total).astype(np.int32)
