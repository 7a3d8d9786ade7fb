"""The ways in which a layer could be mapped, and what each takes of the arrays."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from cimc.hardware.costs import Load
from cimc.hardware.target import AnalogTarget
from cimc.kernels.positions import Shifts
from cimc.kernels.tile_map import TileMap, can_shift, load_of
from cimc.kernels.tiling import Block, blocks_of, most_copies
from cimc.ops.layer import Layer

_LEAST_BITS = 2  # the search gives no layer binary codes, and takes them from none
_LEAST_FREE_BITS = 4  # without a budget, no width falls below this
_COLUMN_COPIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_POSITIONS = (1, 2, 3, 4, 6, 8, 16)  # along one axis


class Choice(NamedTuple):
    """The fields of a layer's plan that the search sets, besides its input's width and its replicas."""

    weight_bits: int
    tile_rows: int | None
    row_copies: int | None
    column_copies: int
    positions: tuple[int, ...]
    array_kind: str | None


@dataclass(frozen=True)
class Freedom:
    """What the search may change."""

    economise: bool  # go to any narrower width, fixed ones too, and to fewer row copies
    rewidth: bool  # widen, drop an input's last bit or a weight's low cells, and move to another kind of array
    centre: bool
    shift: bool  # give several positions a read
    most_copies: int  # of the columns; 1 also keeps the tiles' height


class Size(NamedTuple):
    """Of one replica of a layer."""

    load: Load
    row_copies: int  # the fewest of any tile
    row_tiles: int


def input_widths(layers: list[Layer], target: AnalogTarget, freedom: Freedom) -> list[int]:
    """Those that layers with one input can have."""
    widths = [set(_widths(layer, "input_bits", layer.target_in(target), freedom)) for layer in layers]
    return sorted(set.intersection(*widths) or {layers[0].input_bits or _LEAST_BITS})


def choices_of(layer: Layer, space: Sequence[int], target: AnalogTarget, freedom: Freedom) -> list[Choice]:
    """The present one, and then the others kind by kind. `space` has the output's spatial sizes."""
    plan, pins = layer.plan, layer.pins
    present = Choice(*(getattr(plan, name) for name in Choice._fields))
    kinds = [plan.array_kind]
    if freedom.rewidth and not (pins.array_kind or pins.dac_level or pins.adc_level or pins.copies or pins.positions):
        kinds += [kind for kind in (None, *dict(target.kinds)) if kind != plan.array_kind]
    others = (_choices(layer, present, space, kind, target.of_kind(kind), freedom) for kind in kinds)
    return list(dict.fromkeys([present, *(choice for of_kind in others for choice in of_kind)]))


def size_of(layer: Layer, choice: Choice, target: AnalogTarget) -> Size:
    """`target` is that of the choice's kind of array."""
    shifts, abreast = Shifts(layer.window, choice.positions), target.cells_abreast(choice.weight_bits)
    copies = choice.column_copies, layer.pins.copies or choice.row_copies
    stacks, row_tiles = _stacks(layer.rows, layer.columns, layer.window.groups, target, choice.tile_rows, abreast)
    total, fewest = Load(), target.array.rows
    for blocks, count in stacks:
        load, row_copies = _size_of_stack(blocks, target, shifts, choice.weight_bits, copies)
        total, fewest = total.beside(load, count), min(fewest, row_copies)
    return Size(total, fewest, row_tiles)


def can_take(layer: Layer, shifts: Shifts, target: AnalogTarget) -> bool:
    """Whether the blocks of a layer's plan have room for shifted kernels."""
    abreast = target.cells_abreast(layer.weight_bits or _LEAST_BITS)
    return all(_has_room(layer, block, shifts, abreast, target) for block in layer.blocks(target))


def _has_room(layer: Layer, block: Block, shifts: Shifts, abreast: int, target: AnalogTarget) -> bool:
    large = shifts.block(block)
    fits = large.rows <= target.array.rows_at_once and large.columns * abreast <= target.array.columns
    return fits and can_shift(block, layer.rows, layer.columns // layer.window.groups, target)


def _widths(layer: Layer, name: str, target: AnalogTarget, freedom: Freedom) -> Sequence[int]:
    planned, widest = getattr(layer.plan, name), getattr(target.precision, name).max
    if getattr(layer.pins, name) or planned < _LEAST_BITS:
        return [planned]
    if freedom.economise:
        return range(_LEAST_BITS, max(widest, planned) + 1)
    if name in layer.plan.fixed or not freedom.rewidth:
        return [planned]
    # Narrower can be more precise. The top pulse sets the ADC's error, so it should be a full one, and centred codes
    # need a bit for their sign. The arrays of a weight's low cells can hold copies, which average that error.
    if name == "input_bits":
        narrower = [planned - 1] if planned > _LEAST_FREE_BITS else []
    else:
        narrower = [bits for bits in range(_LEAST_FREE_BITS, planned) if target.cells(bits) < target.cells(bits + 1)]
    return [*narrower, *range(planned, max(widest, planned) + 1)]


def _choices(
    layer: Layer, present: Choice, space: Sequence[int], kind: str | None, target: AnalogTarget, freedom: Freedom
) -> Iterator[Choice]:
    pins = layer.pins
    for bits in _widths(layer, "weight_bits", target, freedom):
        if kind != present.array_kind and bits > target.precision.weight_bits.max:
            continue
        abreast = target.cells_abreast(bits)
        for tile_rows, shifts in _shapes(layer, present, space, abreast, target, freedom):
            first = shifts.block(_first_block(layer, target, tile_rows, abreast))
            row_copies = [present.row_copies]
            if freedom.economise and not pins.copies:
                row_copies += [count for count in (1, 2, 4, 8, 16) if count < most_copies(first, target)]
            column_copies = [present.column_copies]
            if not pins.column_copies:
                side_by_side = target.array.columns // (first.columns * abreast)
                counts = {*_COLUMN_COPIES, *(side_by_side * arrays for arrays in (1, 2, 3, 4))}
                column_copies += sorted(count for count in counts if 1 <= count <= freedom.most_copies)
            for rows, columns in product(row_copies, column_copies):
                yield Choice(bits, tile_rows, rows, columns, shifts.positions, kind)


def _shapes(
    layer: Layer, present: Choice, space: Sequence[int], abreast: int, target: AnalogTarget, freedom: Freedom
) -> Iterator[tuple[int | None, Shifts]]:
    """The tiles' greatest height, and the positions of a read."""
    pins, own = layer.pins, Shifts(layer.window, present.positions)
    first = _first_block(layer, target, present.tile_rows, abreast)
    if own.count == 1 or _has_room(layer, first, own, abreast, target):
        yield present.tile_rows, own
    if pins.copies or pins.positions or own.count > 1:
        return
    if freedom.most_copies > 1 and not pins.tile_rows and first.rows <= layer.rows:
        yield from ((rows, own) for rows in (target.array.rows // 2, target.array.rows // 4) if 0 < rows < first.rows)
    for shifts in _useful_shifts(layer, space) if freedom.shift else ():
        tile_rows, columns = present.tile_rows, layer.columns // layer.window.groups * abreast * shifts.count
        if layer.window.groups > 1 and not pins.tile_rows:  # fewer groups then share an array
            groups = min(target.array.rows_at_once // shifts.rows(layer.rows), target.array.columns // columns)
            tile_rows = layer.rows * max(1, groups)
        if _has_room(layer, _first_block(layer, target, tile_rows, abreast), shifts, abreast, target):
            yield tile_rows, shifts


def _useful_shifts(layer: Layer, space: Sequence[int]) -> list[Shifts]:
    """For each count of positions, the arrangement that drives the fewest rows over all its reads."""
    by_count = defaultdict[int, list[Shifts]](list)
    for positions in product(*([count for count in _POSITIONS if count <= size] for size in space)):
        by_count[math.prod(positions)].append(Shifts(layer.window, positions))

    def driven(shifts: Shifts) -> int:
        return math.prod(shifts.reads(list(space))) * shifts.rows(layer.rows)

    return [min(by_count[count], key=driven) for count in sorted(by_count) if count > 1]


def _first_block(layer: Layer, target: AnalogTarget, tile_rows: int | None, abreast: int) -> Block:
    """It is the largest."""
    return _stacks(layer.rows, layer.columns, layer.window.groups, target, tile_rows, abreast)[0][0][0][0]


@lru_cache(maxsize=1024)
def _stacks(
    rows: int, columns: int, groups: int, target: AnalogTarget, tile_rows: int | None, abreast: int
) -> tuple[list[tuple[tuple[Block, ...], int]], int]:
    """The blocks of each array without their corners, with how many arrays have the same; and the row tiles."""
    blocks, stacks = blocks_of(rows, columns // groups, groups, target, tile_rows, abreast), defaultdict(list)
    for number, block in enumerate(blocks):
        alone = block.stack is None
        stacks[alone, number if alone else block.stack].append(
            Block(0, block.rows, 0, block.columns, 0, None if alone else 0)
        )
    return list(Counter(map(tuple, stacks.values())).items()), blocks[-1].row_tile + 1


@lru_cache(maxsize=2**16)
def _size_of_stack(
    blocks: tuple[Block, ...], target: AnalogTarget, shifts: Shifts, weight_bits: int, copies: tuple[int, int | None]
) -> tuple[Load, int]:
    """With these column and row copies; and the fewest row copies that it gets."""
    tile_map = TileMap.of(blocks, target, *copies, shifts, abreast=target.cells_abreast(weight_bits))
    return load_of(tile_map.stacks(shifts.window, target, weight_bits), target), min(tile_map.row_copies())
