"""Where each tile goes, and when it runs."""

import networkx as nx
from torch import fx

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ops.array_layer import ArrayLayer


def schedule(graph: Graph) -> list[list[fx.Node]]:
    """The array layers in stages. The tiles of a stage need only earlier stages, so they can run together.

    Every tile of a layer needs every tile of the layers that feed it, so one node stands for all of a layer's tiles.
    """
    needs: nx.DiGraph[fx.Node] = nx.DiGraph()
    nearest: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.fx.nodes:
        nearest[node] = set().union(*(nearest[each] for each in node.all_input_nodes))
        if graph.op_of(node, ArrayLayer):
            needs.add_node(node)
            needs.add_edges_from((earlier, node) for earlier in nearest[node])
            nearest[node] = {node}
    return [sorted(stage) for stage in nx.topological_generations(needs)]


def place(graph: Graph) -> None:
    """Give each tile an array, in the order of the schedule, so that a chip holds neighbouring layers."""
    used = 0
    for layer in (each for stage in schedule(graph) for node in stage if (each := graph.op_of(node, ArrayLayer))):
        array, wanted = layer.target.array, len(layer.tiles())
        if array.max_chips and used + wanted > array.max_chips * array.per_chip:
            left = array.max_chips * array.per_chip - used
            raise CimcError(
                f"{layer.name} needs {wanted} arrays, and {layer.target.name} has {left} left",
                f"raise array.max_chips in the target, or keep the layer off the arrays with --digital {layer.name}",
            )
        layer.first_array = used
        used += wanted
