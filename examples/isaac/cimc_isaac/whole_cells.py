"""The backend's own pass."""

from dataclasses import dataclass

from cimc.backends.authoring import Layer, Pass, Stage


@dataclass(frozen=True)
class WholeCells(Pass):
    """Round each weight's width up to whole cells: the extra bits cost no column."""

    name = "whole-cells"
    needs, leaves = Stage.PLANNED, Stage.PLANNED

    def run(self, graph, context):
        target = graph.target
        for _, layer in graph.calls(Layer):
            if layer.weight_bits and not layer.pins.weight_bits:
                layer.weight_bits = min(
                    target.cells(layer.weight_bits) * target.cell.bits, target.precision.weight_bits.max
                )
