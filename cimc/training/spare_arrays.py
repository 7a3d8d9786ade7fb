"""Spends the idle arrays of a model's chips on shorter tiles, whose row copies average out programming errors."""

from cimc.data.batches import Data
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import arrays_needed
from cimc.ir.model import CompiledModel
from cimc.kernels.tiling import most_copies
from cimc.ops.array_layer import ArrayLayer
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.plan.fit import planned_layers
from cimc.training.recipe import Bat
from cimc.training.replay import Replay


def spend_spare_arrays(model: CompiledModel, data: Data, bat: Bat) -> bool:
    if changed := _shorten_tiles(model.graph, bat.copies):
        Replay(model, data, bat.gains).refit("tile", model.provenance.trained)
    return changed


def _shorten_tiles(graph: Graph, copies: int) -> bool:
    """Split layers until each has room for `copies`, those with the fewest first, and say whether any was split.

    The model takes no more chips than before. Its gains are new parameters, and need calibrating.
    """
    if graph.stage < Stage.FOLDED:
        return False
    target, layers = graph.analog_target(), planned_layers(graph)

    def needed() -> int:
        return arrays_needed(layers, target, graph.packed)

    room = -(-needed() // target.array.per_chip) * target.array.per_chip
    free = [each for each in layers if not (each.pins.tile_rows or each.pins.copies or each.plan.budgeted)]
    changed = False
    for wanted in range(2, min(copies, target.array.max_copies or copies, target.array.rows) + 1):
        for layer in sorted(free, key=lambda each: -(each.plan.sensitivity or 0)):
            if most_copies(layer.blocks(target)[0], target) < wanted:
                before = layer.plan
                layer.replan(tile_rows=target.array.rows // wanted)
                layer.plan = layer.plan if needed() <= room else before
                changed |= layer.plan != before
    if changed:
        for layer in graph.every(ArrayLayer):
            layer.tile_map = None
            if layer.weight_quantizer:
                layer.weight_quantizer.noise = weight_noise(layer, target)
    return changed
