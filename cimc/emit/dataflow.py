"""The operations of program.json: all that a model computes in eval mode, from its inputs to its outputs."""

import operator
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import Tensor, fx
from torch.fx.node import map_arg

from cimc.ir.graph import Graph, first_input
from cimc.ir.node_records import encoded
from cimc.ir.operators import arguments, base_name, name_of
from cimc.ir.subgraphs import CustomGradient
from cimc.ir.values import types_of
from cimc.ops.host import Dropout
from cimc.ops.training_paths import Passthrough
from cimc.ops.values import Codes, Fixed, ValueType
from cimc.runtime.program import Operation


class Dataflow:
    """`results` names the operation of each output, and `tensors` are those that the operations name."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._keys, self.tensors = graph, dict[Tensor, str](), dict[str, np.ndarray]()
        outputs = [self._source(node) for node in graph.fx.output_node().args[0]]  # type: ignore[union-attr, arg-type]
        needed = {*outputs, *graph.fx.find_nodes(op="placeholder")}
        for node in reversed(graph.fx.nodes):
            if node in needed:
                needed.update(map(self._source, node.all_input_nodes))
        types = types_of(graph)
        self.operations = tuple(self._operation(node, types[node]) for node in graph.fx.nodes if node in needed)
        self.results = tuple(node.name for node in outputs)

    def _source(self, node: fx.Node) -> fx.Node:
        """The node whose value this one has in eval mode."""
        if self._graph.op_of(node, Passthrough) or self._graph.op_of(node, Dropout):
            return self._source(first_input(node))
        if node.target is operator.getitem and self._graph.op_of(first_input(node), CustomGradient):
            return self._source(first_input(node).args[node.args[1]])  # type: ignore[index, arg-type]
        return node

    def _operation(self, node: fx.Node, value_type: ValueType) -> Operation:
        inputs, settings = [self._source(source) for source in node.all_input_nodes], dict[str, Any]()
        if node.op == "placeholder":
            kind, settings = "input", {"index": self._graph.fx.find_nodes(op="placeholder").index(node)}
        elif node.op == "get_attr":
            kind, settings = "constant", self._stored(node, {"value": getattr(self._graph.tensors, str(node.target))})
        elif node.op == "call_module":
            op, inputs = self._graph.op(node), list(map_arg(node.args, self._source))  # type: ignore[arg-type]
            kind, settings = op.kind, self._stored(node, {"key": node.target} | op.program_settings())
        else:
            name = base_name(node.target)
            given = arguments(node) if name else dict(zip("abc", node.args, strict=False))
            kind = f"aten.{name}" if name else name_of(node.target)
            settings = {key: encoded(map_arg(value, self._source)) for key, value in given.items()}
        return Operation(
            name=node.name,
            op=kind,
            inputs=tuple(source.name for source in inputs),
            arguments=settings,
            shape=node.meta.get("shape"),
            dtype=str(node.meta["dtype"]).removeprefix("torch.") if "shape" in node.meta else None,
            step=_step(value_type),
        )

    def _stored(self, node: fx.Node, settings: dict[str, Any]) -> dict[str, Any]:
        """With each tensor's key in its place. A tensor that several operations share is stored once."""
        found = {}
        for name, value in settings.items():
            if isinstance(value, Tensor):
                key = self._keys.setdefault(value, f"operations.{node.name}.{name}")
                value = value.float() if value.dtype == torch.bfloat16 else value  # NumPy has none
                self.tensors[key], found[name] = value.numpy(force=True), {"tensor": key}
            else:
                found[name] = to_jsonable_python(value, fallback=str)
        return found


def _step(value_type: ValueType) -> float | None:
    if isinstance(value_type, Codes):
        return value_type.quantizer.step().item()
    return 2.0**-value_type.source.fraction_bits if isinstance(value_type, Fixed) and not value_type.joined else None
