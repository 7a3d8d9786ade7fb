"""The `tile` pass."""

from dataclasses import dataclass

import torch
from torch import nn

from cimc.errors import CimcError
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import place
from cimc.kernels.positions import Shifts
from cimc.kernels.tile_map import TileMap
from cimc.kernels.tiling import most_copies
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.gains import Gains, trim_count
from cimc.passes.plan.choices import can_take
from cimc.pipeline.passes import Context, Pass

_TRAINING_BITS = 8  # progressive training starts this wide, whatever the chip's limit


@dataclass(frozen=True)
class Tile(Pass):
    """Split each CIM op so that every part fits one array, and give each part its array.

    before: %y = cim.conv2d(%x) weights=[20x36]
    after:  %y = cim.conv2d(%x) weights=[20x36] tiles=3x2
    """

    name = "tile"
    needs, leaves = Stage.LOWERED, Stage.TILED

    def run(self, graph: Graph, context: Context) -> None:
        give_tiles(graph)

    def refit(self, graph: Graph, context: Context) -> None:
        give_tiles(graph)


def give_tiles(graph: Graph) -> None:
    """A layer keeps its tile map. One without gets a new map, and gains that are yet to be calibrated."""
    for _, layer in graph.calls(ArrayLayer):
        if layer.tile_map and layer.gains:
            continue
        layer.tile_map = layer.tile_map or _planned_tiles(layer)
        fresh = _fresh_gains(layer, layer.tile_map)
        if layer.gains is None:
            layer.gains = fresh
            graph.add_op(fresh, "gains")
        for name, tensor in layer.gains.state_dict(keep_vars=True).items():
            tensor.data, tensor.grad = getattr(fresh, name).data.to(graph.device), None
    place(graph)


def _planned_tiles(layer: ArrayLayer) -> TileMap:
    shifts = Shifts(layer.window, layer.plan.positions)
    if shifts.count > 1 and not can_take(layer, shifts, layer.target):
        raise CimcError(
            f"{layer.name} cannot give {' × '.join(map(str, shifts.positions))} positions in one read",
            "take fewer: all the shifted kernels must fit one array, whose cells are differential",
        )
    fitting = min(most_copies(shifts.block(block), layer.target) for block in layer.blocks(layer.target))
    if layer.pins.copies and layer.pins.copies > fitting:
        raise CimcError(
            f"{layer.name} is pinned to {layer.pins.copies} copies, and an array holds {fitting}",
            f"pin it to {fitting} or fewer",
        )
    return layer.planned_tiles(layer.target)


def _fresh_gains(layer: ArrayLayer, tile_map: TileMap) -> Gains:
    """Not yet calibrated."""
    target, pins = layer.target, layer.pins
    cells = target.cells(max(_TRAINING_BITS, target.precision.weight_bits.max))
    copies = torch.tensor([tile_map.row_copies()] * cells)
    log_dac, log_adc = (
        nn.Parameter(torch.full(copies.shape, float(pinned or levels[0])).log(), requires_grad=not pinned)
        for pinned, levels in ((pins.dac_level, target.dac.levels), (pins.adc_level, target.adc.levels))
    )
    trims = torch.zeros(*copies.shape, count) if (count := trim_count(target)) else None
    return Gains(layer.name, target, log_dac, log_adc, copies, trims)
