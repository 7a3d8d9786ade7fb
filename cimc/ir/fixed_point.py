"""Which values of a graph are fixed point, and which of them must share a scale."""

import operator

import networkx as nx
from torch import fx

from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import arguments, base_name
from cimc.ir.values import commutes_with_rounding, rescale_of
from cimc.ops.average import Average
from cimc.ops.host import Dropout
from cimc.ops.training_paths import Passthrough

_SELECTING = {"slice", "select", "narrow", "chunk", "split", "split_with_sizes", "unbind", "expand", "repeat", "flip"}
_SELECTING |= {"roll", "clone", "neg", "abs", "relu6", "amax", "cat", "stack", "add", "sub", "hardtanh"}
_SELECTING |= {f"{stem}{rank}d" for stem in ("upsample_nearest", "adaptive_max_pool") for rank in (1, 2, 3)}


def operands(node: fx.Node) -> list[fx.Node]:
    """A node's inputs, less those that are sizes."""
    return [each for each in node.all_input_nodes if "shape" in each.meta or _holds_several(each)]


def keeps_grid(graph: Graph, node: fx.Node) -> bool:
    """Whether a node maps multiples of a power of two to multiples of it, the same in every engine."""
    name = base_name(node.target)
    if name in ("add", "sub"):
        return arguments(node).get("alpha") == 1 and isinstance(node.args[1], fx.Node)
    if name == "hardtanh":
        return all(float(arguments(node)[bound]).is_integer() for bound in ("min_val", "max_val"))
    if node.target is operator.getitem or name in _SELECTING or commutes_with_rounding(graph, node):
        return True
    return bool(graph.op_of(node, Dropout) or graph.op_of(node, Passthrough) or graph.op_of(node, Average))


class FixedPoint:
    """Fed the nodes in order, it tracks the values that come from a rescale through such operators alone.

    A model input may join them in an add or a concat, since it is the same in every engine too.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.scales: nx.Graph[fx.Node] = nx.Graph()
        self._given: set[fx.Node] = set()

    def __contains__(self, node: fx.Node) -> bool:
        return node in self.scales

    def visit(self, node: fx.Node) -> None:
        rescale = rescale_of(self.graph, node)
        if rescale:
            if not rescale.quantizer:
                self.scales.add_node(node)
        elif node.op in ("placeholder", "get_attr"):
            self._given.add(node)
        elif keeps_grid(self.graph, node) and all(each in self or each in self._given for each in operands(node)):
            fixed = [each for each in operands(node) if each in self]
            self.scales.add_edges_from((node, each) for each in fixed)
            if not fixed:
                self._given.add(node)

    def regions(self) -> list[set[fx.Node]]:
        """The sets of nodes that share a scale."""
        return list(nx.connected_components(self.scales))


def _holds_several(node: fx.Node) -> bool:
    return any(user.target is operator.getitem and first_input(user) is node for user in node.users)
