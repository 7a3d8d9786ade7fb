"""Where each tile goes, and when it runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import combinations, islice
from typing import NamedTuple

import networkx as nx
from torch import fx

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph
from cimc.kernels.tile_map import Place, TileMap
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer

Placement = dict[ArrayLayer, TileMap]

_OPEN_ARRAYS = 16  # a tile may join only the latest ones, so that neighbouring layers stay on one chip


def dependencies(graph: Graph, counts: Callable[[fx.Node], bool]) -> "nx.DiGraph[fx.Node]":
    """Which of the nodes that count need which. One stands for all tiles of a layer, as each needs all its inputs."""
    needs: nx.DiGraph[fx.Node] = nx.DiGraph()
    nearest: dict[fx.Node, set[fx.Node]] = {}
    for node in graph.fx.nodes:
        nearest[node] = set().union(*(nearest[each] for each in node.all_input_nodes))
        if counts(node):
            needs.add_node(node)
            needs.add_edges_from((earlier, node) for earlier in sorted(nearest[node]))
            nearest[node] = {node}
    return needs


def schedule(graph: Graph, kind: type[Layer] = ArrayLayer) -> list[list[fx.Node]]:
    """The array layers in stages. The tiles of a stage need only earlier stages, so they can run together."""
    needs = dependencies(graph, lambda node: graph.op_of(node, kind) is not None)
    return [sorted(stage) for stage in nx.topological_generations(needs)]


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

    def take(self, height: int, width: int, gains: Hashable) -> Place:
        """The place of a rectangle of cells."""
        size = self.target.array
        gains = gains if size.gain_scope == "array" else None
        for array in (each for each in self._open if each.gains == gains):
            for strip in array.strips:
                if width <= strip[1] and strip[2] + height <= size.rows:
                    strip[2] += height
                    return Place(array.index, strip[2] - height, strip[0])
            if (column := sum(array.strips[-1][:2])) + width <= size.columns:
                array.strips.append([column, width, height])
                return Place(array.index, 0, column)
        if self.packed and (height < size.rows or width < size.columns):
            self._open = [*self._open, _Array(self.used, gains, [[0, width, height]])][-_OPEN_ARRAYS:]
        self.used += 1
        return Place(self.used - 1, 0, 0)


def arrays_needed(layers: Iterable[Layer], target: AnalogTarget, packed: bool) -> int:
    """For the plans of layers in the order of the schedule, whatever gains they may get."""
    floor = Floor(target, packed and target.array.gain_scope == "tile")
    for layer in layers:
        tile_map = layer.planned_tiles(target)
        for tile in tile_map.tiles:
            for _ in range(target.cells(layer.weight_bits or 0)):
                floor.take(*tile.footprint(tile_map.blocks[tile.block], layer.window), None)
    return floor.used


class _Claim(NamedTuple):
    """A rectangle's room, for as many row copies as calibration may choose, so that it outlasts training."""

    place: Place | None
    height: int
    width: int
    gains: tuple[int, int]


def placement(graph: Graph) -> Placement:
    """Each layer's tile map with places: the stored ones as long as they hold, and else new ones.

    Those are taken in the order of the schedule, so that a chip holds neighbouring layers.
    """
    ordered = (graph.op_of(node, ArrayLayer) for stage in schedule(graph) for node in stage)
    maps = {layer: layer.tile_map for layer in ordered if layer and layer.tile_map}
    if not maps:
        return {}
    target = graph.analog_target()
    claims = {layer: _claims(layer) for layer in maps}
    complete = all(sum(len(tile.places) for tile in maps[layer].tiles) == len(claims[layer]) for layer in maps)
    if complete and not _clash([claim for own in claims.values() for claim in own], target):
        return maps
    floor = Floor(target, graph.packed)
    for layer, tile_map in maps.items():
        places = iter([floor.take(claim.height, claim.width, claim.gains) for claim in claims[layer]])
        digits = target.cells(layer.weight_quantizer.bits)
        maps[layer] = tile_map.placed([tuple(islice(places, digits)) for _ in tile_map.tiles])
    return maps


def arrays_of(tile_map: TileMap) -> list[int]:
    """The array of each of a layer's rectangles."""
    return [place.array for tile in tile_map.tiles for place in tile.places]


def place(graph: Graph) -> None:
    """Give each tile its place, within the target's limit."""
    found, used = placement(graph), 0
    for layer, tile_map in found.items():
        before, used = used, max(used, max(arrays_of(tile_map)) + 1)
        if (limit := layer.target.array.most_arrays) and used > limit:
            raise CimcError(
                f"{layer.name} needs {used - before} arrays, and {layer.target.name} has {limit - before} left",
                f"raise array.max_chips in the target, or keep the layer off the arrays with --digital {layer.name}",
            )
    for layer, tile_map in found.items():
        layer.tile_map = tile_map


def _claims(layer: ArrayLayer) -> list[_Claim]:
    claims = []
    for rectangle in layer.rectangles():
        tile = rectangle.copies[0]
        height, width = rectangle.mapped.footprint(tile.block, layer.window)
        claims.append(_Claim(rectangle.place, height, width, (tile.dac_level, tile.adc_level)))
    return claims


def _clash(claims: list[_Claim], target: AnalogTarget) -> bool:
    """Whether any has no place, overlaps another, or needs other gains than its array has."""
    by_array = defaultdict[int, list[tuple[Place, _Claim]]](list)
    for claim in claims:
        if claim.place is None:
            return True
        by_array[claim.place.array].append((claim.place, claim))
    for first, second in (pair for sharing in by_array.values() for pair in combinations(sharing, 2)):
        overlap = all(
            one.row < other.row + size.height and one.column < other.column + size.width
            for (one, _), (other, size) in ((first, second), (second, first))
        )
        if overlap or (target.array.gain_scope == "array" and first[1].gains != second[1].gains):
            return True
    return False
