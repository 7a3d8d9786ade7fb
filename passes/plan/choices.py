"""The ways in which a layer could be mapped, each with its harm and its cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from cimc.hardware.target import LEAST_BITS, AnalogTarget
from cimc.kernels.tiling import Block, blocks_of, most_copies
from cimc.ops.array_layer import can_centre, cost_of_reads
from cimc.ops.layer import Layer
from cimc.passes.calibrate.harm import LayerHarm, Mappings

_WORTH_CENTRING = 0.7  # of the harm
_LEAST_FREE_BITS = 4  # without a budget, no width falls below this
_COLUMN_COPIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class Choice(NamedTuple):
    """The fields of a layer's plan that the search sets, besides its input's width."""

    weight_bits: int
    tile_rows: int | None
    row_copies: int | None
    column_copies: int


@dataclass(frozen=True)
class Freedom:
    """What the search may change."""

    economise: bool  # go to any narrower width, fixed ones too, and to fewer row copies
    rewidth: bool  # widen, and drop an input's last bit or a weight's low cells
    centre: bool
    most_copies: int  # of the columns; 1 also keeps the tiles' height


@dataclass
class Table:
    """One layer's choices. `values` are [input width, choice, 3]: harm, arrays and energy."""

    layer: Layer
    choices: list[Choice]
    values: np.ndarray
    centred: np.ndarray  # [input width, choice]: whether centring, which costs nothing, is the better
    plain_harm: float  # of the layer as it was


def input_widths(layers: list[Layer], target: AnalogTarget, freedom: Freedom) -> list[int]:
    """Those that layers with one input can have."""
    widths = [set(_widths(layer, "input_bits", target, freedom)) for layer in layers]
    return sorted(set.intersection(*widths))


def _may_centre(layer: Layer, target: AnalogTarget, freedom: Freedom) -> bool:
    return freedom.centre and layer.source is not None and can_centre(target, layer.source.signed)


def table_of(harm: LayerHarm, widths: list[int], sharing: int, target: AnalogTarget, freedom: Freedom) -> Table:
    """The first choice is the present one. `sharing` layers have this input, and each bears a part of its harm."""
    layer, signed = harm.layer, harm.source.signed
    choices = list(dict.fromkeys([_present(layer), *_choices(layer, target, freedom)]))
    shapes = {rows: Counter(_blocks(layer, target, rows)) for rows in {choice.tile_rows for choice in choices}}
    sizes = np.array([_sizes(layer, choice, shapes[choice.tile_rows], target) for choice in choices])
    tiles, rows, columns, row_copies, row_tiles = sizes.T
    mappings = Mappings(
        torch.tensor([choice.weight_bits for choice in choices]),
        torch.tensor([choice.column_copies for choice in choices]),
        torch.from_numpy(row_copies),
        torch.from_numpy(row_tiles),
    )
    positions = layer.macs // (layer.rows * layer.columns)
    values, centred = np.empty((len(widths), len(choices), 3)), np.empty((len(widths), len(choices)), bool)
    plain = 0.0
    for index, bits in enumerate(widths):
        ranges = harm.candidate_ranges(bits)[::2]
        of_input, harms = harm.of_input(bits, ranges)[:, None] / sharing, []
        can = _may_centre(layer, target, freedom) and bits < target.precision.input_bits.max  # the sign needs room
        for centre in (False, True) if can else (layer.plan.centred,):
            by_range = of_input + harm.of_conversions(bits, ranges, mappings, centre)
            harms.append(by_range.amin(0) + harm.of_weights(mappings, centre))
        centred[index] = (harms[1] < _WORTH_CENTRING * harms[0]).numpy() if can else layer.plan.centred
        if bits == harm.source.bits:
            plain = harms[0][0].item()
        cost = cost_of_reads(target, positions, bits, signed, tiles, rows, columns)
        # Without figures, conversions and reads stand in for energy.
        energy = cost.energy_pj if has_energy(target) else cost.conversions + cost.array_reads * target.array.columns
        values[index] = np.stack([np.where(centred[index], harms[-1], harms[0]), tiles, energy], 1)
    return Table(layer, choices, values, centred, plain)


def has_energy(target: AnalogTarget) -> bool:
    return bool(target.cost.conversion_pj or target.cost.array_read_pj or target.cost.row_drive_pj)


def _present(layer: Layer) -> Choice:
    plan = layer.plan
    return Choice(plan.weight_bits or LEAST_BITS, plan.tile_rows, plan.row_copies, plan.column_copies)


def _widths(layer: Layer, name: str, target: AnalogTarget, freedom: Freedom) -> Sequence[int]:
    planned, widest = getattr(layer.plan, name), getattr(target.precision, name).max
    if getattr(layer.pins, name):
        return [planned]
    if freedom.economise:
        return range(LEAST_BITS, max(widest, planned) + 1)
    if name in layer.plan.fixed or not freedom.rewidth:
        return [planned]
    # Narrower can be more precise. The top pulse sets the ADC's error, so it should be a full one, and centred codes
    # need a bit for their sign. The arrays of a weight's low cells can hold copies, which average that error.
    if name == "input_bits":
        narrower = [planned - 1] if planned > _LEAST_FREE_BITS else []
    else:
        narrower = [bits for bits in range(_LEAST_FREE_BITS, planned) if target.cells(bits) < target.cells(bits + 1)]
    return [*narrower, *range(planned, max(widest, planned) + 1)]


def _choices(layer: Layer, target: AnalogTarget, freedom: Freedom) -> Iterator[Choice]:
    pins, present, first = layer.pins, _present(layer), layer.blocks(target)[0]
    heights = [present.tile_rows]
    if freedom.most_copies > 1 and not (pins.tile_rows or pins.copies) and first.rows <= layer.rows:
        heights += [rows for rows in (target.array.rows // 2, target.array.rows // 4) if 0 < rows < first.rows]
    row_copies = [present.row_copies]
    if freedom.economise and not pins.copies:
        row_copies += [count for count in (1, 2, 4, 8, 16) if count < most_copies(first, target)]
    column_copies = [present.column_copies]
    if not pins.column_copies:
        side_by_side = target.array.columns // first.columns
        counts = {*_COLUMN_COPIES, *(side_by_side * arrays for arrays in (1, 2, 3, 4))}
        column_copies += sorted(count for count in counts if count <= freedom.most_copies)
    for values in product(_widths(layer, "weight_bits", target, freedom), heights, row_copies, column_copies):
        yield Choice(*values)


def _blocks(layer: Layer, target: AnalogTarget, tile_rows: int | None) -> Iterator[Block]:
    """Without their corners, so that equal ones can be counted."""
    groups = layer.window.groups
    for block in blocks_of(layer.rows, layer.columns // groups, groups, target, tile_rows):
        yield block._replace(row=0, column=0)


def _sizes(layer: Layer, choice: Choice, blocks: Counter[Block], target: AnalogTarget) -> tuple[int, ...]:
    """Its tiles, their rows and their columns together; the fewest row copies; and the row tiles."""
    tiles = rows = columns = 0
    limit, cells = layer.pins.copies or choice.row_copies or target.array.rows, target.cells(choice.weight_bits)
    copies = {block: min(limit, most_copies(block, target)) for block in blocks}
    for block, count in blocks.items():
        own = count * cells * -(-choice.column_copies // (target.array.columns // block.columns))
        tiles, rows = tiles + own, rows + own * block.rows * copies[block]
        columns += count * cells * block.columns * choice.column_copies
    return tiles, rows, columns, min(copies.values()), max(block.row_tile for block in blocks) + 1
