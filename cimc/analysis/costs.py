"""Estimates of what one inference costs, from the target's figures: arrays, buffers, links and the host."""

import math
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import fx

from cimc.analysis.host_work import host_operations
from cimc.analysis.timing import Reading, Span, timeline
from cimc.hardware.costs import Cost, bytes_of, cost_of_windows, window_ns
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph, first_input
from cimc.ir.mapping import Placement, arrays_of, dependencies
from cimc.kernels.positions import Shifts
from cimc.kernels.tile_map import TileMap, Turn, load_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.layer import Layer

_SUMMED = ("conversions", "array_reads", "row_drives", "buffer_bytes", "host_operations", "energy_pj")


@dataclass(frozen=True)
class Estimate:
    by_node: dict[fx.Node, dict[str, float]]  # of each op that has any cost on the chip
    total: dict[str, Any]
    readings: dict[fx.Node, Reading]
    spans: dict[fx.Node, Span]


@dataclass(frozen=True)
class _OnArrays:
    """One layer's work for one sample."""

    target: AnalogTarget  # of its kind of array
    input_bits: int
    reading: Reading
    cost: Cost
    busy_ns: dict[int, float]  # by array, on average over the samples
    sums: dict[int, float]  # how many each array gives


def estimate(graph: Graph, places: Placement, planned: bool = False) -> Estimate:
    """The costs with these tile maps: of the layers as they are or, if `planned`, at their planned widths."""
    target = graph.analog_target()
    layers = {node: _on_arrays(graph, node, op, places[op], planned) for node, op in graph.calls(Layer) if op in places}
    others = {node: cost for node, op in graph.calls(Op) if (cost := op.cost(graph.outputs_per_sample(node)))}
    readings = {node: layer.reading for node, layer in layers.items()}
    spans = timeline(graph, readings, {node: cost.latency_ns for node, cost in others.items()})
    busy, areas = defaultdict[int, float](float), dict[int, float]()
    by_node = {node: asdict(cost) | {"area_mm2": 0.0} for node, cost in others.items()}
    for node, layer in layers.items():
        for array, time in layer.busy_ns.items():
            busy[array] += time
            areas[array] = layer.target.cost.array_mm2
        by_node[node] = asdict(layer.cost) | {"area_mm2": len(layer.busy_ns) * layer.target.cost.array_mm2}
    by_node = {node: by_node[node] | spans[node]._asdict() for node in graph.fx.nodes if node in by_node}
    total: dict[str, Any] = {key: sum(cost[key] for cost in by_node.values()) for key in _SUMMED}
    between = sum(host_operations(graph, node) for node in graph.fx.nodes if node not in by_node)
    total["host_operations"] += between
    links, link_bytes = _links(graph, layers)
    parts = {
        "buffers": sum(layer.cost.buffer_bytes * layer.target.cost.buffer_pj for layer in layers.values()),
        "host": sum(layer.cost.host_operations * layer.target.cost.host_pj for layer in layers.values()),
    }
    parts = {"arrays": total["energy_pj"] - sum(parts.values()), **parts, "links": link_bytes * target.cost.link_pj}
    parts["host"] += between * target.cost.host_pj
    serial = {"host": total["host_operations"] * target.cost.host_ns, "links": link_bytes * target.cost.link_ns}
    stages = {"arrays": max([0.0, *busy.values(), *(cost.latency_ns for cost in others.values())]), **serial}
    slowest = max(stages, key=stages.__getitem__)
    total |= {
        "energy_pj": sum(parts.values()),
        "latency_ns": max((span.end_ns for span in spans.values()), default=0) + sum(serial.values()),
        "samples_per_second": 1e9 / stages[slowest] if stages[slowest] else None,
        "bottleneck": slowest if stages[slowest] else None,
        "area_mm2": sum(areas.values()),
        "links_across_chips": links,
        "link_bytes": link_bytes,
    }
    return Estimate(by_node, total | {f"{name}_pj": energy for name, energy in parts.items()}, readings, spans)


def windows_of(graph: Graph, node: fx.Node, shifts: Shifts) -> int:
    """How many times a layer's arrays get inputs for one sample, at the captured size."""
    shape, rank = node.meta["shape"], len(shifts.window.kernel)
    space = list(shape[len(shape) - rank :])
    return math.prod(shape[: -1 - rank]) * math.prod(shifts.reads(space)) // graph.samples


def _on_arrays(graph: Graph, node: fx.Node, layer: Layer, tile_map: TileMap, planned: bool) -> _OnArrays:
    target, shifts = layer.target_in(graph.analog_target()), Shifts(layer.window, tile_map.positions)
    widths, copies = (layer.input_bits or 0, layer.weight_bits or 0), {}
    if isinstance(layer, ArrayLayer) and not planned:
        widths = layer.source.bits, layer.weight_quantizer.bits
        copies = {(tile.number, tile.cell): tile.copies for tile in layer.tiles()}
    drive = widths[0], bool(layer.source and layer.source.signed)
    turns, first_replica = defaultdict[int, list[Turn]](list), set()
    for turn in (turn for stack in tile_map.stacks(layer.window, target, widths[1]) for turn in stack):
        tile, digit = tile_map.tiles[turn.tile], turn.digits[0]
        turns[tile.places[digit].array].append(
            turn._replace(row_copies=copies.get((tile.block, digit), turn.row_copies))
        )
        if not tile.replica:
            first_replica.add(tile.places[digit].array)
    load = load_of((turns[array] for array in first_replica), target)
    windows, replicas, written = windows_of(graph, node, shifts), tile_map.replicas, graph.outputs_per_sample(node)
    reading = Reading(shifts, replicas, windows, window_ns(target, load, *drive), frozenset(arrays_of(tile_map)))
    cost = cost_of_windows(target, load, windows, *drive)
    cost = replace(
        cost,
        latency_ns=-(-windows // replicas) * reading.window_ns,
        buffer_bytes=cost.buffer_bytes + written,
        energy_pj=cost.energy_pj + written * target.cost.buffer_pj,
    )
    loads = {array: load_of([own], target) for array, own in turns.items()}
    busy = {array: windows / replicas * window_ns(target, own, *drive) for array, own in loads.items()}
    sums = {array: windows / replicas * own.columns for array, own in loads.items()}
    return _OnArrays(target, widths[0], reading, cost, busy, sums)


def _links(graph: Graph, layers: dict[fx.Node, _OnArrays]) -> tuple[int, float]:
    """How many pairs of dependent layers span chips, and the bytes that cross.

    A layer's sums meet on the chip of its last array. Its input goes from there to each other chip of the next layer.
    """
    target, needs = graph.analog_target(), dependencies(graph, layers.__contains__)
    chip_of = {array: target.chip_and_kind(array)[0] for layer in layers.values() for array in layer.sums}
    chips = {node: {chip_of[array] for array in layer.sums} for node, layer in layers.items()}
    crossing = 0.0
    for node, layer in layers.items():
        distant = sum(count for array, count in layer.sums.items() if chip_of[array] != max(chips[node]))
        crossing += distant * bytes_of(target.rescale.accumulator_bits)
        if earlier := max(needs.predecessors(node), default=None):
            inputs = graph.outputs_per_sample(first_input(node)) * bytes_of(layer.input_bits)
            crossing += inputs * len(chips[node] - {max(chips[earlier])})
    return sum(len(chips[one] | chips[other]) > 1 for one, other in needs.edges), crossing
