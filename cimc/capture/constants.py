"""The part of a captured graph that does not depend on its inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg

from cimc.capture.markers import is_marker
from cimc.ir.graph import Graph
from cimc.ir.subgraphs import CustomGradient


class Constants:
    """The nodes whose values follow from the model's tensors alone, in either mode."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._nodes: set[fx.Node] = set()
        for node in graph.fx.nodes:
            pure = node.op == "call_function" and not is_random(node) and not is_marker(node.target)
            pure = pure or bool(graph.op_of(node, CustomGradient))
            if node.op == "get_attr" or (pure and self._nodes.issuperset(node.all_input_nodes)):
                self._nodes.add(node)

    def __contains__(self, node: Any) -> bool:
        return isinstance(node, fx.Node) and node in self._nodes

    def value(self, node: Any, replaced: Mapping[fx.Node, Tensor] | None = None) -> Any:
        """A constant's value, also for other values of some of the model's tensors."""
        if node.op == "get_attr":
            return (replaced or {}).get(node, getattr(self.graph.tensors, node.target))
        function = self.graph.op(node) if node.op == "call_module" else node.target
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: self.value(source, replaced))
        return function(*args, **kwargs)

    def path(self, node: Any) -> str:
        """The user's name for the tensor that a constant comes from."""
        tensors = [source for source in sorted(ancestors(node)) if source.op == "get_attr"]
        parameters = [tensor for tensor in tensors if tensor.meta.get("parameter")]
        return (parameters or tensors or [node])[0].meta.get("origin", "")


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def ancestors(node: fx.Node) -> set[fx.Node]:
    """The node, and all that it is computed from."""
    found, waiting = {node}, [node]
    while waiting:
        sources = set(waiting.pop().all_input_nodes) - found
        found |= sources
        waiting += sources
    return found
