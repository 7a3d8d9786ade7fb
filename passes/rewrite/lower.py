"""The `lower` pass."""

from dataclasses import dataclass

from cimc.ir.graph import Graph, Stage
from cimc.ir.rewriter import Rewriter
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class Lower(Pass):
    """Turn each quantized convolution and linear layer into a CIM op.

    before: %y = conv2d(%x) weights=[20x36]
    after:  %y = cim.conv2d(%x) weights=[20x36]
    """

    name = "lower"
    needs, leaves = Stage.QUANTIZED, Stage.LOWERED

    def run(self, graph: Graph, context: Context) -> None:
        for node, layer in graph.calls(Layer):
            if layer.source and layer.weight_quantizer:
                target = layer.target_in(graph.analog_target())
                Rewriter(graph).swap(node, ArrayLayer(**layer.field_values(), target=target))
            else:
                layer.replan(reason=layer.plan.reason or "its input or its weights have no quantizer")

    def refit(self, graph: Graph, context: Context) -> None:
        """Nothing here follows from the data."""
