"""Where each tile goes, and when it runs."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import networkx as nx
from torch import fx

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph
from cimc.kernels.tiling import Block, most_copies
from cimc.ops.array_layer import ArrayLayer, Place
from cimc.ops.layer import Layer

Placement = dict[ArrayLayer, tuple[Place, ...]]

_OPEN_ARRAYS = 16  # a tile may join only the latest ones, so that neighbouring layers stay on one chip


def dependencies(graph: Graph, kind: type[Layer] = ArrayLayer) -> "nx.DiGraph[fx.Node]":
    """Every tile of a layer needs every tile of the layers that feed it, so one node stands for all of its tiles."""
    needs: nx.DiGraph[fx.Node] = nx.DiGraph()
    nearest: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.fx.nodes:
        nearest[node] = set().union(*(nearest[each] for each in node.all_input_nodes))
        if graph.op_of(node, kind):
            needs.add_node(node)
            needs.add_edges_from((earlier, node) for earlier in sorted(nearest[node]))
            nearest[node] = {node}
    return needs


def schedule(graph: Graph, kind: type[Layer] = ArrayLayer) -> list[list[fx.Node]]:
    """The array layers in stages. The tiles of a stage need only earlier stages, so they can run together."""
    return [sorted(stage) for stage in nx.topological_generations(dependencies(graph, kind))]


@dataclass
class _Array:
    index: int
    gains: Hashable
    strips: list[list[int]] = field(default_factory=list)  # side by side: first column, width and rows taken


class Floor:
    """Hands out places on arrays in order. With `packed`, small tiles stand side by side and one below the other."""

    def __init__(self, target: AnalogTarget, packed: bool) -> None:
        self.target, self.packed, self.used = target, packed, 0
        self._open: list[_Array] = []

    def take(self, block: Block, copies: int | None, gains: Hashable) -> Place:
        """Room is kept for as many copies as calibration may choose, so that a place outlasts training."""
        size = self.target.array
        height = block.rows * (copies or most_copies(block, self.target))
        gains = gains if size.gain_scope == "array" else None
        for array in (each for each in self._open if each.gains == gains):
            for strip in array.strips:
                if block.columns <= strip[1] and strip[2] + height <= size.rows:
                    strip[2] += height
                    return Place(array.index, strip[2] - height, strip[0])
            if (column := sum(array.strips[-1][:2])) + block.columns <= size.columns:
                array.strips.append([column, block.columns, height])
                return Place(array.index, 0, column)
        if self.packed and (height < size.rows or block.columns < size.columns):
            self._open = [*self._open, _Array(self.used, gains, [[0, block.columns, height]])][-_OPEN_ARRAYS:]
        self.used += 1
        return Place(self.used - 1, 0, 0)


def arrays_needed(layers: Iterable[tuple[Layer, int]], target: AnalogTarget, packed: bool) -> int:
    """For layers in the order of the schedule, each with its weights' width, whatever gains they may get."""
    floor = Floor(target, packed and target.array.gain_scope == "tile")
    for layer, weight_bits in layers:
        for block in layer.blocks(target):
            for _ in range(target.cells(weight_bits)):
                floor.take(block, layer.pins.copies, None)
    return floor.used


def placement(graph: Graph) -> Placement:
    """Each layer's tiles' places, taken in the order of the schedule, so that a chip holds neighbouring layers."""
    layers = [each for stage in schedule(graph) for node in stage if (each := graph.op_of(node, ArrayLayer))]
    if not layers:
        return {}
    floor = Floor(graph.analog_target(), graph.packed)
    return {
        layer: tuple(
            floor.take(tile.block, layer.pins.copies, (tile.dac_level, tile.adc_level)) for tile in layer.tiles()
        )
        for layer in layers
    }


def place(graph: Graph) -> None:
    """Give each tile its place, within the target's limit."""
    found, used = placement(graph), 0
    for layer, places in found.items():
        before, used = used, max(used, *(each.array + 1 for each in places))
        if (limit := layer.target.array.most_arrays) and used > limit:
            raise CimcError(
                f"{layer.name} needs {used - before} arrays, and {layer.target.name} has {limit - before} left",
                f"raise array.max_chips in the target, or keep the layer off the arrays with --digital {layer.name}",
            )
    for layer, places in found.items():
        layer.places = places
