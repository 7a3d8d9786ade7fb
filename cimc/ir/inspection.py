"""A look inside the layers of a graph as it runs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from cimc.ir.graph import Batch, Graph
from cimc.ir.values import rescale_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.average import Average
from cimc.ops.base import Op
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.recurrent import Recurrence
from cimc.ops.rescale import Rescale


class Inspection:
    """Runs an eval-mode graph with its rescales in float, and calls a hook before each layer, norm and quantizer."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None: ...

    def norm(self, norm: BatchNorm, inputs: list[Tensor]) -> None: ...

    def unrounded(self, node: fx.Node, values: list[Tensor]) -> None:
        """The result of a layer or a BatchNorm, before any quantizer that folds into it."""

    def quantizer(self, quantizer: Quantizer, inputs: list[Tensor]) -> None: ...

    def value(self, node: fx.Node, results: list[Any]) -> None: ...

    @torch.no_grad()
    def run(self, batches: Sequence[Batch]) -> None:
        self.graph.run_nodes(batches, self.visit, self.value)

    def visit(self, node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        if isinstance(op, Recurrence):
            body = [each.in_float if isinstance(each, ArrayLayer) else each for each in args[0][0]]
            return [op(body, *each[1:]) for each in args]
        if not isinstance(op, Layer | BatchNorm | Quantizer | Rescale | Average):
            return [op(*each) for each in args]
        values = [each[0] for each in args]
        if isinstance(op, Average):
            return [op.in_float(each) for each in values]
        if isinstance(op, Layer):
            self.layer(op, values)
            values = [op.accumulated(each) if isinstance(op, ArrayLayer) else op(each) for each in values]
        rescale = rescale_of(self.graph, node)
        norm, quantizer = (rescale.norm, rescale.quantizer) if rescale else (op, op)
        if isinstance(norm, BatchNorm):
            self.norm(norm, values)
            values = [norm.normalized(each) for each in values]
        self.unrounded(node, values)
        if isinstance(quantizer, Quantizer):
            self.quantizer(quantizer, values)
            values = [quantizer(each) for each in values]
        return values


class Unrounded:
    """Runs a graph at any stage as if nothing were rounded. A subclass can watch or change what flows through it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        """A layer's result, before any BatchNorm."""
        return layer.product(x, layer.filters(), layer.bias)

    def normalized(self, norm: BatchNorm, x: Tensor) -> Tensor:
        return norm.normalized(x)

    def before_rounding(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        """What a quantizer would round, once it is rectified and smoothed."""
        return x

    def visit(self, node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        """For `Graph.run_nodes`."""
        if isinstance(op, Recurrence):
            body = [partial(self._value, step) for step in self.graph.loop(node)[1:]]
            return [op(body, *arguments[1:]) for arguments in args]
        return [self._value(node, *arguments) for arguments in args]

    def _value(self, node: fx.Node, *args: Any) -> Any:
        op, rescale = self.graph.op(node), rescale_of(self.graph, node)
        if isinstance(op, Layer):
            x = self.product(node, op, args[0])
        elif rescale or isinstance(op, Quantizer):
            x = args[0]
        elif isinstance(op, BatchNorm):
            return self.normalized(op, args[0])
        else:
            return op.in_float(*args) if isinstance(op, Average) else op(*args)
        x = self.normalized(rescale.norm, x) if rescale and rescale.norm else x
        quantizer = rescale.quantizer if rescale else op
        if isinstance(quantizer, Quantizer):
            return self.before_rounding(quantizer, quantizer.scaled(x.relu() if quantizer.rectified else x))
        return x
