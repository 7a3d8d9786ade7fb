"""Spends the idle arrays of a model's chips on shorter tiles, whose row copies average out programming errors."""

from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import arrays_needed
from cimc.kernels.tiling import most_copies
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.plan.fit import planned_layers
from cimc.passes.plan.tile import give_tiles


def shorten_tiles(graph: Graph, copies: int) -> bool:
    """Split layers until each has room for `copies`, those with the fewest first, and say whether any was split.

    The model takes no more chips than before. Its gains are new parameters, and need calibrating.
    """
    if graph.stage < Stage.FOLDED:
        return False
    target, layers = graph.analog_target(), planned_layers(graph)

    def needed() -> int:
        return arrays_needed(((each, each.weight_bits or 0) for each in layers), target, graph.packed)

    room = -(-needed() // target.array.per_chip) * target.array.per_chip
    free = [each for each in layers if not (each.pins.tile_rows or each.pins.copies)]
    changed = False
    for wanted in range(2, min(copies, target.array.max_copies or copies, target.array.rows) + 1):
        for layer in sorted(free, key=lambda each: -(each.sensitivity or 0)):
            if most_copies(layer.blocks(target)[0], target) < wanted:
                before = layer.pins
                layer.pins = before.model_copy(update={"tile_rows": target.array.rows // wanted})
                layer.pins = layer.pins if needed() <= room else before
                changed |= layer.pins != before
    if changed:
        give_tiles(graph)
        for layer in layers:
            if layer.weight_quantizer:
                layer.weight_quantizer.noise = weight_noise(layer, target)
    return changed
