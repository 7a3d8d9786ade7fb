"""Several output positions in one read: a larger window on the rows, and shifted kernels side by side.

The arrays then compute another convolution, whose columns go by group, then by position, then by channel. Every column
has the partial sums that it has in the plain mapping.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.patches import Patches, Window, patches_of
from cimc.kernels.tiling import Block, Tile, diagonal, spread


@dataclass(frozen=True)
class Shifts:
    """How many neighbouring outputs of a `window` one read gives along each axis. No `positions` is one."""

    window: Window
    positions: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if len(self.positions) not in (0, len(self.window.kernel)) or not all(1 <= n < 2**16 for n in self.positions):
            raise ValueError(f"the positions {list(self.positions)} do not suit the window")

    @property
    def count(self) -> int:
        return math.prod(self.positions)

    @property
    def counts(self) -> tuple[int, ...]:
        return self.positions or (1,) * len(self.window.kernel)

    @cached_property
    def read_window(self) -> Window:
        """The window that the rows get."""
        if self.count == 1:
            return self.window
        window, axes = self.window, []
        for count, taps, stride, gap in zip(self.counts, window.kernel, window.stride, window.dilation, strict=True):
            pitch = math.gcd(gap * (taps > 1), stride * (count > 1)) or 1
            axes.append((((taps - 1) * gap + (count - 1) * stride) // pitch + 1, stride * count, pitch))
        kernel, strides, dilation = zip(*axes, strict=True)
        return replace(window, kernel=kernel, stride=strides, dilation=dilation)

    def rows(self, rows: int) -> int:
        """How many rows the arrays take for that many of whole kernels."""
        return rows * math.prod(self.read_window.kernel) // math.prod(self.window.kernel)

    def reads(self, outputs: list[int]) -> list[int]:
        """Along each axis, for that many outputs."""
        return [-(-size // count) for size, count in zip(outputs, self.counts, strict=True)]

    def block(self, block: Block) -> Block:
        """Where a block of whole groups lies in the larger matrix."""
        return Block(
            self.rows(block.row),
            self.rows(block.rows),
            block.column * self.count,
            block.columns * self.count,
            block.row_tile,
            block.stack,
        )

    def arrays(self, arrays: Arrays, rows: int) -> Arrays:
        """The tiles as they are programmed, for a layer whose groups have `rows` rows each."""
        if self.count == 1:
            return arrays
        tiles, cells = [], []
        for tile, held in zip(arrays.tiles, arrays.cells, strict=True):
            groups = tile.block.rows // rows
            tiles.append(self._tile(tile, groups, arrays.target.adc.gain_per == "column"))
            cells.append(spread(self._shifted(diagonal(held, groups), groups), tiles[-1].block))
        return replace(arrays, tiles=tiles, cells=cells)

    def _tile(self, tile: Tile, groups: int, levels_by_column: bool) -> Tile:
        levels = tile.adc_levels
        if levels and levels_by_column:
            levels = tuple(self.by_column(np.array(levels), groups).tolist())
        return replace(tile, block=self.block(tile.block), adc_levels=levels)

    def _shifted(self, weights: np.ndarray, groups: int) -> np.ndarray:
        """[column, row] of some groups, with rows by kernel position and then by channel."""
        window, large = self.window, self.read_window
        kernels = weights.reshape(groups, len(weights) // groups, *window.kernel, -1)
        cells = np.zeros((groups, self.count, kernels.shape[1], *large.kernel, kernels.shape[-1]), weights.dtype)
        for number, position in enumerate(np.ndindex(self.counts)):
            axes = zip(position, window.kernel, window.stride, window.dilation, large.dilation, strict=True)
            places = [(shift * stride + np.arange(taps) * gap) // pitch for shift, taps, stride, gap, pitch in axes]
            cells[:, number][(slice(None), slice(None), *np.ix_(*places))] = kernels
        return cells.reshape(len(weights) * self.count, -1)

    def in_use(self, columns: int, rows: int, groups: int) -> np.ndarray:
        """[column, row]: which cells hold a weight, of that many columns of `groups` groups with `rows` rows each."""
        own_rows = rows * math.prod(self.window.kernel) // math.prod(self.read_window.kernel)
        return self._shifted(np.ones((columns // self.count, own_rows), bool), groups)

    def by_column(self, table: np.ndarray, groups: int | None = None) -> np.ndarray:
        """A table whose last axis is the layer's columns, for the columns of the arrays."""
        by_group = table.reshape(*table.shape[:-1], groups or self.window.groups, 1, -1)
        return by_group.repeat(self.count, -2).reshape(*table.shape[:-1], -1)

    def rescale(self, rescale: IntegerRescale) -> IntegerRescale:
        if self.count == 1:
            return rescale
        tables = map(self.by_column, (rescale.multiplier, rescale.offset, rescale.shift))
        return IntegerRescale(next(tables), next(tables), next(tables), rescale.low, rescale.high)

    def patches(self, codes: np.ndarray, zero_points: np.ndarray | None) -> Patches:
        """As `patches_of`. A last read that has outputs to spare gets further zeros."""
        if self.count == 1:
            return patches_of(codes, self.window, zero_points)
        large, space = self.read_window, self._space(codes.shape)
        axes = zip(self.reads(self.window.positions(space)), large.kernel, large.stride, large.dilation, strict=True)
        reach = [(reads - 1) * stride + (taps - 1) * gap + 1 for reads, taps, stride, gap in axes]
        margins = [
            (0, max(0, end - size - 2 * pad)) for end, size, pad in zip(reach, space, large.padding, strict=True)
        ]
        return patches_of(
            np.pad(codes, [(0, 0)] * (codes.ndim - 1 - len(space)) + margins + [(0, 0)]), large, zero_points
        )

    def outputs(self, results: np.ndarray, input_shape: tuple[int, ...]) -> np.ndarray:
        """From the arrays' [read, column] to the layer's [..., *position, column], for channels-last inputs."""
        rank, sizes = len(self.window.kernel), self.window.positions(self._space(input_shape))
        leading, reads = input_shape[: len(input_shape) - 1 - rank], self.reads(sizes)
        if self.count == 1:
            return results.reshape(*leading, *sizes, results.shape[1])
        groups = self.window.groups
        width = results.shape[1] // self.count // groups
        grid = results.reshape(-1, *reads, groups, *self.counts, width)
        order = [0, *(axis + step for axis in range(1, rank + 1) for step in (0, rank + 1)), rank + 1, 2 * rank + 2]
        whole = grid.transpose(order).reshape(*leading, *np.multiply(reads, self.counts), groups * width)
        return np.ascontiguousarray(whole[tuple(map(slice, (*leading, *sizes)))])

    def _space(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[len(shape) - 1 - len(self.window.kernel) : -1]
