"""What an op writes its ONNX form with."""

from typing import Self

import numpy as np
from onnx import TensorProto
from torch import fx

from cimc.emit.builder import Builder
from cimc.emit.onnx_loops import scan
from cimc.ir.graph import Graph
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale


class OnnxWriter(Builder):
    """Every standard operator is a method, as in `onnx.Add(x, np.float32(1))`, and values are in real units.

    The methods in lower case are the forms of cimc's own ops, which a subclass gives for its kind of target.
    """

    node: fx.Node  # the one being written

    def __init__(self, graph: Graph) -> None:
        super().__init__("")
        self.graph = graph

    def branch(self, prefix: str) -> Self:
        """An empty writer for the same file."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        Builder.__init__(other, prefix)
        return other

    @property
    def rank(self) -> int:
        """How many axes the node's result has."""
        return len(self.node.meta["shape"])

    def write(self, node: fx.Node, *inputs: str) -> str:
        """Have a node's op write itself, and return its result's name."""
        self.node = node
        return self.graph.op(node).to_onnx(self, *inputs)

    def as_int32(self, whole: str) -> str:
        return self.Cast(self.Clip(whole, np.float32(-(2**30)), np.float32(2**30)), to=TensorProto.INT32)

    def weights(self, layer: Layer) -> str:
        """The filters of a layer that is not on arrays."""
        return self.Identity(layer.quantized_filters().detach().cpu().numpy())

    def recurrence(self, cell: str, gates: str, state: str) -> str:
        """The loop that the node ends, as a Scan."""
        nodes, body = self.graph.loop(self.node)[1:], self.branch(self.prefix + "step/")

        def product(x: str) -> str:
            for node in nodes:
                layer = self.graph.op_of(node, Layer)
                if layer is None or layer.writes_onnx():
                    x = body.write(node, x)
                else:
                    bias = [] if layer.bias is None else [layer.bias.detach().cpu().numpy()]
                    x = body.Unsqueeze(body.Gemm(body.Squeeze(x, [0]), body.weights(layer), *bias, transB=1), [0])
            return x

        return scan(self, body, cell, gates, state, product)

    def quantized(self, quantizer: Quantizer, x: str) -> str:
        raise NotImplementedError

    def as_codes(self, quantizer: Quantizer, x: str) -> str:
        """The whole codes of a value that comes from `quantizer`."""
        raise NotImplementedError

    def array_product(self, layer: ArrayLayer, codes: str) -> str:
        """int32 accumulators, as [part, *positions, column]."""
        raise NotImplementedError

    def rescaled(self, rescale: Rescale, accumulators: str, parts: tuple[int, ...], channels: tuple[int, ...]) -> str:
        """The whole result of a rescale, whose tables take the shapes `(*parts, *channels)` and `channels`."""
        raise NotImplementedError

    def in_units(self, rescale: Rescale, whole: str) -> str:
        """The whole result of a rescale, as its readers take it."""
        raise NotImplementedError
