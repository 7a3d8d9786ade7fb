"""The `tile` pass."""

from dataclasses import dataclass

import torch
from torch import nn

from cimc.errors import CimcError
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import place
from cimc.kernels.tiling import most_copies
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.gains import Gains
from cimc.pipeline.manager import Context, Pass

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


def give_tiles(graph: Graph) -> None:
    """Tile every array layer afresh, with gains that are not yet calibrated."""
    for key in [key for key, op in graph.ops.items() if isinstance(op, Gains)]:
        del graph.ops[key]
    for _, layer in graph.calls(ArrayLayer):
        target, pins = layer.target, layer.pins
        fitting = [most_copies(block, target) for block in layer.blocks(target)]
        if pins.copies and pins.copies > min(fitting):
            raise CimcError(
                f"{layer.name} is pinned to {pins.copies} copies, and an array holds {min(fitting)}",
                f"pin it to {min(fitting)} or fewer",
            )
        cells = target.cells(max(_TRAINING_BITS, target.precision.weight_bits.max))
        copies = torch.tensor([[pins.copies or each for each in fitting]] * cells)
        latents = [
            nn.Parameter(torch.full(copies.shape, float(pinned or levels[0])).log(), requires_grad=not pinned)
            for pinned, levels in ((pins.dac_level, target.dac.levels), (pins.adc_level, target.adc.levels))
        ]
        layer.gains = Gains(layer.name, target, latents[0], latents[1], copies)
        graph.add_op(layer.gains, "gains")
    place(graph)
