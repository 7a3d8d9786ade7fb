"""An ONNX graph's nodes as modules, which hold its weights as parameters."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import nn

from cimc.frontend.onnx_import.constants import check_arguments
from cimc.frontend.onnx_import.evaluation import evaluate
from cimc.frontend.onnx_import.graphs import attributes_of, blaming, constant_of, node_name
from cimc.frontend.onnx_import.operators import OPERATORS, Unsupported
from cimc.ir.graph import free_key

Values = dict[int, Any]  # by the number of each value of the graph

_MOST_KNOWN = 64  # values in a constant that may take part in arithmetic on sizes
_MASK = 1e4  # from this size on, a constant hides what it is added to
_STATISTICS = ("running_mean", "running_var")


class Node(nn.Module):
    """One operator. Each of its `sources` is a value's number, a known array, the name of its own tensor, or None."""

    def __init__(self, name: str, op_type: str, attributes: dict[str, Any], results: list[int], opset: int) -> None:
        super().__init__()
        self.name, self.op_type, self.attributes, self.results, self.opset = name, op_type, attributes, results, opset
        self.sources: list[int | np.ndarray | str | None] = []

    def forward(self, values: Values) -> list[Any]:
        operands = [
            values[source] if isinstance(source, int) else getattr(self, source) if isinstance(source, str) else source
            for source in self.sources
        ]
        with blaming(self.name, self.op_type):
            results = self._compute(operands, values)
            if len(results) < len(self.results):
                raise Unsupported(f"{len(self.results)} results")
        return results

    def _compute(self, operands: list[Any], values: Values) -> list[Any]:
        context = {"opset": self.opset, "training": self.training, "outputs": len(self.results)}
        return evaluate(self.op_type, operands, self.attributes, **context)

    def extra_repr(self) -> str:
        return self.op_type


class Choice(Node):
    """An If, on the input's size."""

    def _compute(self, operands: list[Any], values: Values) -> list[Any]:
        if not isinstance(operands[0], np.ndarray):
            raise Unsupported("a condition that is computed from the data")
        return self.get_submodule("then_branch" if operands[0].item() else "else_branch")(dict(values))


class Nodes(nn.Module):
    """The graph, or a branch of it. The last nodes are an Identity for each of its outputs."""

    def __init__(self, nodes: Sequence[Node], outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.last_reads: dict[int, int] = {}  # for each value, the place of the last node that needs it
        for place, node in enumerate(nodes):
            self.add_module(free_key(node.name, self), node)
            reads = (source for part in node.modules() if isinstance(part, Node) for source in part.sources)
            self.last_reads |= {source: place for source in reads if isinstance(source, int)}

    def forward(self, values: Values) -> list[Any]:
        firsts = []
        for place, node in enumerate(self.children()):
            results = node(values)
            values.update(zip(node.results, results, strict=False))  # type: ignore[arg-type]
            if place >= len(self._modules) - self.outputs:
                firsts.append(results[0])
            for number in [number for number in values if self.last_reads.get(number, place) <= place]:
                del values[number]
        return firsts


class NodeBuilder:
    """Makes modules of a graph whose constants have been folded. The model's inputs get the first numbers."""

    def __init__(self, inputs: Sequence[ir.Value], opset: int) -> None:
        self._opset = opset
        self._numbers: dict[ir.Value, int] = defaultdict(count(len(inputs)).__next__, zip(inputs, count()))
        self._matrices: dict[ir.Value, nn.Parameter] = {}  # one that several nodes read is a tied weight

    def nodes(self, graph: ir.Graph) -> Nodes:
        computed = [node for node in graph if any(value.const_value is None for value in _results(node))]
        made = [self._node(node) for node in computed]
        for value in graph.outputs:
            made.append(output := Node("output", "Identity", {}, [], self._opset))
            output.sources.append(self._source(output, "x", value))
        return Nodes(made, len(graph.outputs))

    def _node(self, node: ir.Node) -> Node:
        name, results = node_name(node), [self._numbers[value] for value in _results(node)]
        with blaming(name, node.op_type):
            kind = Choice if node.op_type == "If" else Node
            made = kind(name, node.op_type, attributes_of(node), results, self._opset)
            if node.op_type == "If":
                for branch in ("then_branch", "else_branch"):
                    made.add_module(branch, self.nodes(node.attributes[branch].as_graph()))
                slots = ["condition"]
            else:
                check_arguments(node)
                slots = OPERATORS[node.op_type].slots(len(node.inputs))
            made.sources = [self._source(made, *pair) for pair in zip(slots, node.inputs, strict=False)]
        return made

    def _source(self, node: Node, slot: str, value: ir.Value | None) -> int | np.ndarray | str | None:
        if value is None or (array := constant_of(value)) is None:
            return None if value is None else self._numbers[value]
        if node.op_type == "If" or not OPERATORS[node.op_type].takes_tensor(slot):
            return array
        trains = _trains(node.op_type, slot, array)
        if not trains and slot not in _STATISTICS and array.size <= _MOST_KNOWN:
            return array
        key = free_key(slot, node)
        if not trains:
            node.register_buffer(key, torch.tensor(array), persistent=slot in _STATISTICS)
        elif value in self._matrices:
            node.register_parameter(key, self._matrices[value])
        else:
            node.register_parameter(key, parameter := nn.Parameter(torch.tensor(array)))
            if array.ndim > 1:  # vectors are shared only because exporters merge those that happen to be equal
                self._matrices[value] = parameter
        return key


def _results(node: ir.Node) -> list[ir.Value]:
    """Up to the last one that is used; a Split has them all, since their number says how it cuts."""
    used = [index for index, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
    return list(node.outputs if used and node.op_type == "Split" else node.outputs[: max(used, default=-1) + 1])


def _trains(op_type: str, slot: str, array: np.ndarray) -> bool:
    """ONNX does not say what was a parameter. Masks, grids and tables of positions must stay as they are."""
    if slot in ("weight", "bias", "weights"):
        return True
    is_vector = 1 < array.size == max(array.shape, default=0)
    is_matrix = array.ndim > 1 and op_type in ("Gather", "MatMul", "Gemm", "Einsum")
    may_be_learnt = is_matrix or (is_vector and op_type in ("Add", "Mul", "Gemm"))
    return bool(may_be_learnt and array.dtype.kind == "f" and np.abs(array).max() < _MASK and (array % 1).any())
