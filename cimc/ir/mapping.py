"""Where each tile goes, and when it runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain, combinations
from typing import Any, NamedTuple

import networkx as nx
from torch import fx

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph
from cimc.kernels.tile_map import Place, TileMap, Turn, extent
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer

Placement = dict[Layer, TileMap]
GainsOf = Callable[[Layer, Turn], Hashable]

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
    """Hands out places on arrays of one kind, in order. With `packed`, small tiles share arrays."""

    def __init__(self, target: AnalogTarget, packed: bool) -> None:
        self.target, self.packed, self.used = target, packed, 0
        self._open: list[_Array] = []

    def take(self, height: int, width: int, gains: Hashable, alone: bool) -> Place:
        """The place of a rectangle of cells, where arrays count from 0. One that is `alone` gets a whole array."""
        size = self.target.array
        for array in (each for each in self._open if each.gains == gains and not alone):
            for strip in array.strips:
                if width <= strip[1] and strip[2] + height <= size.rows:
                    strip[2] += height
                    return Place(array.index, strip[2] - height, strip[0])
            if (column := sum(array.strips[-1][:2])) + width <= size.columns:
                array.strips.append([column, width, height])
                return Place(array.index, 0, column)
        if self.packed and not alone and (height < size.rows or width < size.columns):
            self._open = [*self._open, _Array(self.used, gains, [[0, width, height]])][-_OPEN_ARRAYS:]
        self.used += 1
        return Place(self.used - 1, 0, 0)


def planned_placement(layers: Iterable[Layer], target: AnalogTarget, packed: bool) -> Placement:
    """For the plans of layers in the order of the schedule, whatever gains they may get."""
    maps = {layer: layer.planned_tiles(target) for layer in layers}
    return _laid_out(maps, target, packed, lambda layer: layer.weight_bits or 0, None)


def arrays_needed(layers: Iterable[Layer], target: AnalogTarget, packed: bool) -> int:
    """By `planned_placement`, of all kinds together."""
    return len(arrays_in(planned_placement(layers, target, packed)))


def _laid_out(
    maps: Placement, target: AnalogTarget, packed: bool, weight_bits: Callable[[Any], int], gains_of: GainsOf | None
) -> Placement:
    """Without `gains_of`, tiles share an array only where they need not share its gains."""
    floors, placed = dict[str | None, Floor](), {}
    for layer, tile_map in maps.items():
        kind, own = layer.plan.array_kind, layer.target_in(target)
        floor = floors.setdefault(kind, Floor(own, packed and bool(gains_of or own.array.gain_scope == "tile")))
        places, alone = [list[Place]() for _ in tile_map.tiles], tile_map.replicas > 1
        for stack in tile_map.stacks(layer.window, own, weight_bits(layer)):
            count, row, column = floor.take(*extent(stack), gains_of and gains_of(layer, stack[0]), alone)
            for turn in stack:
                columns = range(column, column + turn.width, turn.columns)
                places[turn.tile] += [Place(target.array_index(kind, count), row, first) for first in columns]
                row += turn.height
        placed[layer] = tile_map.placed(list(map(tuple, places)))
    return placed


class _Claim(NamedTuple):
    """A rectangle's room, for as many row copies as calibration may choose, so that it outlasts training."""

    place: Place | None
    height: int
    width: int
    gains: Hashable  # what tiles in one array must have in common


def placement(graph: Graph) -> Placement:
    """Each layer's tile map with places: the stored ones as long as they hold, and else new ones.

    Those are taken in the order of the schedule, so that a chip holds neighbouring layers.
    """
    ordered = (graph.op_of(node, ArrayLayer) for stage in schedule(graph) for node in stage)
    claims = {layer: _claims(layer) for layer in ordered if layer and layer.tile_map}
    maps: Placement = {layer: layer.tile_map for layer in claims if layer.tile_map}
    if not maps:
        return {}
    target = graph.analog_target()
    if all(_suits(layer, maps[layer], target) for layer in claims) and not _clash(chain(*claims.values())):
        return maps

    def gains_of(layer: Any, turn: Turn) -> Hashable:
        return claims[layer][turn.tile * layer.target.cells(layer.weight_quantizer.bits) + turn.digits[0]].gains

    return _laid_out(maps, target, graph.packed, lambda layer: layer.weight_quantizer.bits, gains_of)


def arrays_of(tile_map: TileMap) -> list[int]:
    """The array of each of a layer's rectangles."""
    return [place.array for tile in tile_map.tiles for place in tile.places]


def arrays_in(places: Placement) -> set[int]:
    return {array for tile_map in places.values() for array in arrays_of(tile_map)}


def place(graph: Graph) -> None:
    """Give each tile its place, within the target's limit."""
    found, used = placement(graph), defaultdict[str | None, set[int]](set)
    for layer, tile_map in found.items():
        target, kind = graph.analog_target(), layer.plan.array_kind
        before, arrays = len(used[kind]), arrays_of(tile_map)
        used[kind].update(arrays)
        if (chips := target.array.max_chips) and target.chip_and_kind(max(arrays))[0] >= chips:
            left = chips * layer.target_in(target).array.per_chip - before
            raise CimcError(
                f"{layer.name} needs {len(used[kind]) - before} arrays, and {kind or target.name} has {left} left",
                f"raise array.max_chips in the target, or keep the layer off the arrays with --digital {layer.name}",
            )
    for layer, tile_map in found.items():
        if isinstance(layer, ArrayLayer):
            layer.tile_map = tile_map


def _claims(layer: ArrayLayer) -> list[_Claim]:
    claims, target = [], layer.target
    for rectangle in layer.rectangles():
        tile, mapped = rectangle.copies[0], rectangle.mapped
        gains = target.shared_gains(tile.dac_level, tile.adc_level)
        claims.append(_Claim(rectangle.place, rectangle.block.rows * mapped.row_copies, rectangle.columns, gains))
    return claims


def _suits(layer: ArrayLayer, tile_map: TileMap, target: AnalogTarget) -> bool:
    """Whether each digit has a place on the right kind of array, and side by side with the others where it must."""
    cells, together = layer.target.cells(layer.weight_quantizer.bits), layer.target.cell.side_by_side
    return all(
        len(tile.places) == cells
        and all(target.chip_and_kind(place.array)[1] == layer.plan.array_kind for place in tile.places)
        and not (together and len({place[:2] for place in tile.places}) > 1)
        for tile in tile_map.tiles
    )


def _clash(claims: Iterable[_Claim]) -> bool:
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
        if overlap or first[1].gains != second[1].gains:
            return True
    return False
