"""A layer's tile map: which part of its matrix stands where, how often, and how the results combine."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import NamedTuple, Self

from pydantic import NonNegativeInt, PositiveInt

from cimc.hardware.costs import Load
from cimc.hardware.target import MOST_COUNT, AnalogTarget
from cimc.kernels.patches import Window
from cimc.kernels.positions import Shifts
from cimc.kernels.tiling import Block, most_copies, split_evenly


class Place(NamedTuple):
    array: NonNegativeInt
    row: NonNegativeInt
    column: NonNegativeInt


@dataclass(frozen=True)
class MappedTile:
    """One rectangle of cells for each digit of the weights, read at once.

    Results combine in this way: row copies add up in analog; blocks of the same columns and digits add up in the
    rescale; so do column copies, whose codes are the dithered shares of each weight; and `positions` and replicas give
    different outputs.
    """

    block: NonNegativeInt  # its number in the map, which is also its entry in the layer's gains
    row_copies: PositiveInt = 1  # the most that it has room for, one below the other; the gains say how many are used
    first_copy: NonNegativeInt = 0
    column_copies: PositiveInt = 1  # side by side; a block's other copies are in other tiles
    positions: tuple[PositiveInt, ...] = ()  # neighbouring outputs that one read gives, along each axis
    replica: NonNegativeInt = 0  # replicas hold the same cells, and take turns at the reads
    places: tuple[Place, ...] = ()  # one a digit, from the least significant

    def footprint(self, block: Block, window: Window) -> tuple[int, int]:
        """The rows and columns that it takes. Several positions read a larger window through shifted kernels."""
        large = Shifts(window, self.positions).block(block)
        return large.rows * self.row_copies, large.columns * self.column_copies


class Turn(NamedTuple):
    """What an array reads at once: some digits of a mapped tile, side by side."""

    tile: int  # its number in the map
    digits: range
    rows: int  # of one copy
    row_copies: int
    columns: int  # of one digit

    @property
    def height(self) -> int:
        return self.rows * self.row_copies

    @property
    def width(self) -> int:
        return self.columns * len(self.digits)


@dataclass(frozen=True)
class TileMap:
    """`blocks` cut the matrix along a grid, and `tiles` put each of them on arrays once or several times."""

    blocks: tuple[Block, ...]
    tiles: tuple[MappedTile, ...]

    @classmethod
    def of(
        cls,
        blocks: Sequence[Block],
        target: AnalogTarget,
        column_copies: int = 1,
        row_copies: int | None = None,
        shifts: Shifts = Shifts(Window()),  # noqa: B008 (frozen)
        replicas: int = 1,
        abreast: int = 1,
    ) -> Self:
        """The usual map: row copies as far as they fit, and column copies in as few arrays as hold them."""
        large, widest = [shifts.block(block) for block in blocks], Counter[int | None]()
        for block in large:
            widest[block.stack] = max(widest[block.stack], block.columns)
        tiles = []
        for replica, (number, block) in product(range(replicas), enumerate(large)):
            width = abreast * (block.columns if block.stack is None else widest[block.stack])
            rows = max(1, min(row_copies or MOST_COUNT, most_copies(block, target)))
            for first, count in split_evenly(column_copies, max(1, target.array.columns // width)):
                tiles.append(MappedTile(number, rows, first, count, shifts.positions, replica))
        return cls(tuple(blocks), tuple(tiles))

    @property
    def positions(self) -> tuple[int, ...]:
        return self.tiles[0].positions

    @property
    def replicas(self) -> int:
        return max(tile.replica for tile in self.tiles) + 1

    def stacks(self, window: Window, target: AnalogTarget, weight_bits: int) -> list[list[Turn]]:
        """What must stand in one array, one below the other, in the order of the tiles."""
        cells, abreast, shifts = (
            target.cells(weight_bits),
            target.cells_abreast(weight_bits),
            Shifts(window, self.positions),
        )
        large, found = [shifts.block(block) for block in self.blocks], dict[tuple[int, ...], list[Turn]]()
        for (number, tile), first in product(enumerate(self.tiles), range(0, cells, abreast)):
            block = large[tile.block]
            name = (number, first) if block.stack is None else (block.stack, tile.replica, tile.first_copy, first)
            digits, columns = range(first, first + abreast), block.columns * tile.column_copies
            found.setdefault(name, []).append(Turn(number, digits, block.rows, tile.row_copies, columns))
        return list(found.values())

    @property
    def column_copies(self) -> int:
        """Of each block, in all arrays together."""
        return max(tile.first_copy + tile.column_copies for tile in self.tiles)

    def row_copies(self) -> list[int]:
        """For each block, how many all of its tiles have room for."""
        room: dict[int, int] = {}
        for tile in self.tiles:
            room[tile.block] = min(tile.row_copies, room.get(tile.block, tile.row_copies))
        return [room[number] for number in range(len(self.blocks))]

    def placed(self, places: Sequence[tuple[Place, ...]]) -> Self:
        """The same map, with new places for each tile."""
        return replace(
            self, tiles=tuple(replace(tile, places=new) for tile, new in zip(self.tiles, places, strict=True))
        )

    def faults(self, rows: int, columns: int, window: Window, target: AnalogTarget) -> Iterator[str]:
        """What is wrong with it, for a layer whose groups have `rows` rows each, and `columns` columns together."""
        if not (self.tiles and self._covers(rows, columns, window.groups)):
            yield "its blocks do not cut the matrix along a grid"
            return
        replicas = len({tile.replica for tile in self.tiles})
        held = Counter[tuple[int, int, int]]()
        for tile in self.tiles:
            if tile.block >= len(self.blocks) or len(tile.positions) not in (0, len(window.kernel)):
                yield "a tile does not suit the layer"
                return
            block = self.blocks[tile.block]
            if tile.positions != self.positions or tile.replica >= replicas:
                yield "its tiles differ in their positions, or its replicas are not numbered from 0"
                return
            if set(tile.positions) - {1} and not can_shift(block, rows, columns // window.groups, target):
                yield "several positions a read need whole kernels in one tile, and differential cells"
                return
            height, width = tile.footprint(block, window)
            if target.array.rows_at_once < height <= target.array.rows:
                yield f"a tile has {height} rows on at once, and the array allows {target.array.rows_at_once}"
                return
            corners = [place[1:] for place in tile.places] or [(0, 0)]
            if any(
                row + height > target.array.rows or column + width > target.array.columns for row, column in corners
            ):
                yield f"a tile of {height} × {width} cells does not fit its array"
                return
            held.update((tile.replica, tile.block, tile.first_copy + copy) for copy in range(tile.column_copies))
        if len(held) != replicas * len(self.blocks) * self.column_copies or max(held.values()) > 1:
            yield "its tiles do not hold each copy of each block once"

    def _covers(self, rows: int, columns: int, groups: int) -> bool:
        """Whether each column has the same row tiles, in order, and each block lies on the matrix's diagonal."""
        width = columns // groups
        cuts: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for block in self.blocks:
            group, spanned = block.column // width, -(-block.rows // rows)
            whole_groups = block[:4] == (group * rows, spanned * rows, group * width, spanned * width)
            inside_one = spanned == 1 and block.row // rows == group and block.column % width + block.columns <= width
            strip = cuts.setdefault((block.column, block.columns), [])
            if min(block.rows, block.columns) < 1 or not (whole_groups or inside_one) or block.row_tile != len(strip):
                return False
            strip.append((block.row % rows, min(block.rows, rows)))
        row_cuts = set(map(tuple, cuts.values()))
        return len(row_cuts) == 1 and _fills(row_cuts.pop(), rows) and _fills(sorted(cuts), columns)


def can_shift(block: Block, rows: int, columns: int, target: AnalogTarget) -> bool:
    """Whether a block of a layer whose groups are `rows` × `columns` can give several positions a read.

    The share of offset-coded cells is taken off for all of a tile's rows, so none of its cells may be idle.
    """
    whole = block.rows % rows == block.columns % columns == 0
    return whole and block.stack is None and target.encoding.cells != "offset"


def extent(stack: Sequence[Turn]) -> tuple[int, int]:
    """The rows and columns that a stack takes."""
    return sum(turn.height for turn in stack), max(turn.width for turn in stack)


def fits(stack: Sequence[Turn], target: AnalogTarget) -> bool:
    height, width = extent(stack)
    on_at_once = max(turn.height for turn in stack)
    return height <= target.array.rows and width <= target.array.columns and on_at_once <= target.array.rows_at_once


def load_of(stacks: Iterable[Sequence[Turn]], target: AnalogTarget) -> Load:
    """Of arrays that each hold one of these stacks."""
    loads = (Load.of_array(target, [(turn.rows, turn.row_copies, turn.width) for turn in stack]) for stack in stacks)
    return reduce(Load.beside, loads, Load())


def _fills(pieces: Sequence[tuple[int, int]], total: int) -> bool:
    """Whether pieces, each a start and a size, lie end to end from 0 to `total`."""
    ends = [start + size for start, size in pieces]
    return [start for start, _ in pieces] == [0, *ends[:-1]] and ends[-1] == total
