"""The `fit` pass."""

from dataclasses import dataclass

from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import arrays_needed, schedule
from cimc.ops.layer import Layer
from cimc.pipeline.passes import Context, Pass

NO_ROOM = "it does not fit within max_chips"


@dataclass(frozen=True)
class Fit(Pass):
    """Keep within `array.max_chips`: the layers that do the least work for their arrays stay digital.

    before: %y = linear(%x) weights=[1000x2048]
    after:  %y = linear(%x) weights=[1000x2048]
                digital: it does not fit in 2 chips
    """

    name = "fit"
    needs, leaves = Stage.PLANNED, Stage.PLANNED

    packed: bool = False
    budgeted_arrays: int | None = None  # where the budget keeps within the chips, all layers stay

    def run(self, graph: Graph, context: Context) -> None:
        target, graph.packed = graph.target, self.packed
        if not (isinstance(target, AnalogTarget) and (limit := target.array.most_arrays)):
            return
        if self.budgeted_arrays is not None and self.budgeted_arrays <= limit:
            return
        layers = planned_layers(graph)

        def needed(chosen: set[Layer]) -> int:
            of_main_kind = (layer for layer in layers if layer in chosen and not layer.plan.array_kind)
            return arrays_needed(of_main_kind, target, graph.packed)

        if needed(set(layers)) <= limit:
            return
        graph.packed = self.packed or target.array.gain_scope == "tile"
        # What the user pinned to arrays comes first; if that alone is too much, `tile` says so.
        chosen = {each for each in layers if each.pins.placed == "array"}
        for layer in sorted(layers, key=lambda each: -each.macs / max(1, needed({each}))):
            if layer in chosen or needed(chosen | {layer}) <= limit:
                chosen.add(layer)
            else:
                layer.replan(input_bits=None, weight_bits=None, reason=f"{NO_ROOM} = {target.array.max_chips}")

    def refit(self, graph: Graph, context: Context) -> None:
        """Trained layers stay where they are; `tile` says so if they no longer fit."""


def planned_layers(graph: Graph) -> list[Layer]:
    """Those that are to go on arrays, in the order of the schedule."""
    layers = (graph.op_of(node, Layer) for stage in schedule(graph, Layer) for node in stage)
    return [each for each in layers if each and each.input_bits and each.weight_bits]
