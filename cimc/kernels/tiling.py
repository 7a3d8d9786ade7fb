"""How a weight matrix is cut into tiles and cells."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

from cimc import limits
from cimc.hardware.target import AnalogTarget, held_bits


class Block(NamedTuple):
    """The rows and columns of a layer's matrix that are read at once.

    A grouped layer's matrix is block-diagonal. `row_tile` counts the blocks above this one in the same columns.
    Blocks of one `stack` stand one below the other in the same array, which cannot have all their rows on at once.
    """

    row: int
    rows: int
    column: int
    columns: int
    row_tile: int
    stack: int | None = None


@dataclass(frozen=True)
class Tile:
    """One cell of every weight of a block, in one of its column copies, with its gains."""

    block: Block
    cell: int
    part: int  # a column's tiles are numbered by row tile, then column copy, then cell
    dac_level: int
    adc_level: int
    copies: int = 1  # of its rows
    zero: int = 0  # with offset-coded cells, the value that stands for a weight of 0
    column_copy: int = 0
    number: int = 0  # of its block, in the layer
    owner: tuple[int, int] = (0, 0)  # the cell and the block whose gains it has
    adc_levels: tuple[int, ...] = ()  # in place of `adc_level`: one for each pulse or column, where the chip has that

    def gain(self, target: AnalogTarget) -> float:
        """From one copy's sum of digits times cells to the ADC's codes."""
        return self.dac_level * self.copies * self.adc_level / target.adc.divisor

    @property
    def column_slice(self) -> slice:
        return slice(self.block.column, self.block.column + self.block.columns)

    @property
    def row_slice(self) -> slice:
        return slice(self.block.row, self.block.row + self.block.rows)


def split_evenly(total: int, limit: int) -> list[tuple[int, int]]:
    """Start and size of the fewest pieces of at most `limit`, as even as possible with the larger ones first."""
    count = -(-total // limit)
    sizes = [total // count + (index < total % count) for index in range(count)]
    return [(start, end - start) for start, end in pairwise(accumulate(sizes, initial=0))]


def blocks_of(
    rows: int, columns: int, groups: int, target: AnalogTarget, most_rows: int | None = None, abreast: int = 1
) -> list[Block]:
    """The blocks of a layer whose `groups` groups each have `rows` rows and `columns` columns.

    A weight takes `abreast` columns of an array.
    """
    array = target.array
    height, width = min(most_rows or array.rows, array.rows), max(1, array.columns // abreast)
    at_once = min(height, array.rows_at_once)
    # The offset of offset-coded cells is taken off for a whole tile, so their groups cannot share one.
    most_groups = 1 if target.encoding.cells == "offset" else array.max_groups or groups
    packed = max(1, min(height // rows, width // columns, most_groups))
    count = -(-groups // max(1, min(packed, at_once // rows))) * -(-rows // at_once) * -(-columns // width)
    limits.TILES.check(count, f"on these arrays, a layer of {rows} × {groups * columns} weights")
    cuts = [
        (piece, start + row, size)
        for piece, (start, whole) in enumerate(split_evenly(rows, height))
        for row, size in split_evenly(whole, at_once)
    ]
    found = []  # each block with what names its array
    for run, (first, length) in enumerate(split_evenly(groups, packed)):
        for offset, together in split_evenly(length, max(1, at_once // rows)):
            group = first + offset
            for (row_tile, (piece, row, size)), (column, strip) in product(
                enumerate(cuts), split_evenly(columns, width)
            ):
                block = Block(group * rows + row, together * size, group * columns + column, together * strip, row_tile)
                found.append((block, (run, piece, column)))
    sharing = Counter(name for _, name in found)
    stacks = {name: number for number, name in enumerate(sharing) if sharing[name] > 1}
    return [block._replace(stack=stacks.get(name)) for block, name in found]


def most_copies(block: Block, target: AnalogTarget) -> int:
    """How many times a block's rows may stand in one array."""
    fitting = target.array.rows_at_once // block.rows if block.stack is None else 1
    return min(fitting, target.array.max_copies or fitting)


def tiles_of(
    blocks: Sequence[Block],
    weight_bits: int,
    target: AnalogTarget,
    gains: Callable[[int, int], Sequence[int]],
    column_copies: int = 1,
) -> list[Tile]:
    """A layer's tiles, block by block. `gains` gives the DAC level, ADC level and row copies for a cell and a block.

    Cells that stand side by side have the gains of the top one. With gains by array, a stack has its first block's.
    """
    zeros = split_cells(np.zeros((), np.int16), weight_bits, target).tolist()
    tiles, first_of_stack = [], dict[int | None, int]()
    for number, block in enumerate(blocks):
        shared = block.stack is not None and target.array.gain_scope == "array"
        leader = first_of_stack.setdefault(block.stack, number) if shared else number
        for copy, (cell, zero) in product(range(column_copies), enumerate(zeros)):
            part = (block.row_tile * column_copies + copy) * len(zeros) + cell
            owner = len(zeros) - 1 if target.cell.side_by_side else cell, leader
            dac_level, adc_level, row_copies = gains(*owner)
            tiles.append(Tile(block, cell, part, dac_level, adc_level, row_copies, zero, copy, number, owner))
    return tiles


def dithered(codes: np.ndarray, copies: int) -> np.ndarray:
    """[column, row] codes as [copy, column, row] codes that are `copies` times as coarse, and add up to them.

    The copies take turns at rounding up, from row to row, so that none has a bias that would use up its ADC's range.
    """
    if copies == 1:
        return codes[None]
    turns = (np.arange(copies, dtype=codes.dtype)[:, None, None] + np.arange(codes.shape[1]) % copies) % copies
    return (codes + turns.astype(codes.dtype)) // copies


def split_cells(codes: np.ndarray, weight_bits: int, target: AnalogTarget) -> np.ndarray:
    """Weight codes as [cell, ...]: by sign and magnitude, or as the digits of `code + 2^(bits-1)`."""
    codes = codes.astype(np.int16, copy=False)
    shifts = range(0, target.cells(weight_bits) * target.cell.bits, target.cell.bits)
    if target.encoding.cells == "offset":
        lifted = codes.astype(np.int32) + 2 ** (held_bits(weight_bits, True) - 1)
        return np.stack([lifted >> shift & target.cell.largest for shift in shifts]).astype(np.int16)
    if len(shifts) == 1:
        return codes[None]
    magnitude, sign = np.abs(codes), np.sign(codes)
    return np.stack([sign * (magnitude >> shift & target.cell.largest) for shift in shifts])


def weights_of(block: Block, rows: int) -> tuple[slice, slice]:
    """Where a block's weights lie in a [column, row] matrix whose groups have `rows` rows each."""
    first = block.row % rows
    return slice(block.column, block.column + block.columns), slice(first, first + min(block.rows, rows))


def spread(weights: np.ndarray, block: Block) -> np.ndarray:
    """A block's weights as its [column, row] cells: on the diagonal, where the block packs several groups."""
    groups = block.rows // weights.shape[1]
    if groups == 1:
        return weights
    cells = np.zeros((groups, block.columns // groups, groups, weights.shape[1]), weights.dtype)
    cells[np.arange(groups), :, np.arange(groups)] = weights.reshape(groups, -1, weights.shape[1])
    return cells.reshape(block.columns, block.rows)


def diagonal(cells: np.ndarray, groups: int) -> np.ndarray:
    """The inverse of `spread`."""
    if groups == 1:
        return cells
    columns, rows = cells.shape
    grid = cells.reshape(groups, columns // groups, groups, rows // groups)
    return grid[np.arange(groups), :, np.arange(groups)].reshape(columns, -1)
