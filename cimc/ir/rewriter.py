"""How passes change a graph's nodes."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import fx

from cimc.errors import CimcError, suggest
from cimc.ir.graph import Graph, Stage, first_input, readers
from cimc.ir.operators import aten, base_name
from cimc.ops.base import Op
from cimc.ops.layer import Layer

# An op, or an ATen operator such as `torch.ops.aten.relu.default`.
Step = Op | Callable[..., Any]


class Rewriter:
    """Finds, replaces, inserts and splits nodes. Each new node keeps the origin of the one that it stands for.

    After the pass, whatever no output needs any more is dropped, and the graph is verified.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def layers(self, pattern: str) -> list[tuple[fx.Node, Layer]]:
        """The layers whose names match a pattern, as in a layers file, with their nodes. No match is an error."""
        every = self.graph.calls(Layer)
        found = [
            (node, layer)
            for node, layer in every
            if fnmatchcase(layer.name, pattern) or fnmatchcase(layer.name, pattern + ".*")
        ]
        if not found:
            names = dict.fromkeys(layer.name for _, layer in every)
            raise CimcError(f"no layer matches {pattern}", suggest(pattern, names))
        return found

    def operators(self, name: str) -> list[fx.Node]:
        """The nodes that call an ATen operator, such as "gelu", in any of its overloads."""
        return [node for node in self.graph.fx.nodes if base_name(node.target) == name]

    def call(self, step: Step, *args: Any, before: fx.Node, role: str = "") -> fx.Node:
        """Add a node that calls `step`, and that nothing reads yet. `role` becomes part of an op's key."""
        graph = self.graph
        with graph.fx.inserting_before(before):
            if isinstance(step, Op):
                key = graph.add_op(step, role)
                node = graph.fx.create_node("call_module", key, args, name=key)
            else:
                node = graph.fx.call_function(step, args)
        node.meta["origin"] = step.name if isinstance(step, Op) else before.meta.get("origin", "")
        return node

    def replace(self, node: fx.Node, *steps: Step) -> fx.Node:
        """Put a chain of steps in a node's place. It starts from the node's first input. Returns its end."""
        value = first_input(node)
        for step in steps:
            value = self.call(step, value, before=node)
        return self.redirect(node, value)

    def redirect(self, old: fx.Node, new: fx.Node) -> fx.Node:
        """Give the readers of `old` the value of `new` instead, and remove `old`. Returns `new`."""
        old.replace_all_uses_with(new)
        new.meta = old.meta | new.meta
        self.graph.fx.erase_node(old)
        return new

    def remove(self, node: fx.Node) -> None:
        """Take a node out, so that its readers get its first input."""
        node.replace_all_uses_with(first_input(node))
        self.graph.fx.erase_node(node)

    def swap(self, node: fx.Node, op: Op) -> None:
        """Give a node another op under the same key, so that the parameters keep their names."""
        self.graph.ops[str(node.target)] = op.train(self.graph.training)

    def insert_after(
        self, node: fx.Node, *steps: Step, only_for: Sequence[fx.Node] | None = None, role: str = ""
    ) -> fx.Node:
        """Pass a node's value through a chain of steps, for all its readers or `only_for` some. Returns its end."""
        users, value = readers(node) if only_for is None else only_for, node
        for step in steps:
            value = self.call(step, value, before=min(users), role=role)
            if not isinstance(step, Op):
                value.meta["origin"] = node.meta.get("origin", "")
        for user in users:
            user.replace_input_with(node, value)
        return value

    def split(self, node: fx.Node, parts: int, along: Literal["columns", "rows"] = "columns") -> list[fx.Node]:
        """Make several layers of one, before `fake-quant`, and return their nodes.

        Args:
            node: that of a layer without groups.
            parts: how many, of sizes as even as possible. Each has its own copy of its weights, and the layer's plan.
            along: "columns" gives each part some outputs, which are concatenated. "rows" gives each some input
                channels, and their results are added.
        """
        layer = self.graph.op_of(node, Layer)
        if layer is None or layer.window.groups > 1 or node in self.graph.loop_nodes():
            raise CimcError(f"%{node.name} cannot be split", "split a layer that has no groups and is not recurrent")
        if self.graph.stage >= Stage.QUANTIZED:
            raise CimcError(f"{layer.name} is quantized already", "split it before the pass fake-quant")
        axis = {"columns": 0, "rows": 1}[along]
        filters, mask, x = layer.filters(), layer.kept(), first_input(node)
        if not 1 <= parts <= filters.shape[axis]:
            raise CimcError(f"{layer.name} cannot have {parts} parts", f"choose 1 to {filters.shape[axis]}")
        nodes, start = [], 0
        for size in map(len, torch.arange(filters.shape[axis]).tensor_split(parts)):
            bias: torch.Tensor | None = layer.bias
            source = x
            if along == "columns":
                bias = None if bias is None else bias[start : start + size]
            else:
                bias = None if start else bias
                source = self.call(aten.slice.Tensor, x, layer.channel_axis, start, start + size, before=node)
            part = layer.derived(filters.narrow(axis, start, size), bias)
            if mask is not None:
                part.prune(mask.narrow(axis, start, size))
            nodes.append(self.call(part, source, before=node))
            start += size
        if along == "columns":
            whole = self.call(aten.cat.default, nodes, layer.channel_axis, before=node)
        else:
            whole = nodes[0]
            for other in nodes[1:]:
                whole = self.call(aten.add.Tensor, whole, other, before=node)
        self.redirect(node, whole)
        return nodes
