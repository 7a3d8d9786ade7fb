"""Estimates of what one inference costs on the arrays, from the target's figures. The host's work is left out."""

from collections import Counter
from typing import Any

import networkx as nx
from torch import fx

from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph
from cimc.ir.mapping import Placement, dependencies
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer


def counts(
    layer: Layer, target: AnalogTarget, input_bits: int, signed: bool, tiles: list[tuple[int, int]]
) -> dict[str, float]:
    """For one sample, where each of the layer's tiles drives some rows, copies included, and reads some columns."""
    positions = layer.macs // (layer.rows * layer.columns)
    cost = target.cost
    pulses = positions * len(target.pulse_places(input_bits, signed))
    conversions = positions * len(target.conversion_places(input_bits, signed)) * sum(columns for _, columns in tiles)
    reads = pulses * len(tiles)
    drives = pulses * sum(rows for rows, _ in tiles)
    return {
        "conversions": conversions,
        "array_reads": reads,
        "row_drives": drives,
        "energy_pj": conversions * cost.conversion_pj + reads * cost.array_read_pj + drives * cost.row_drive_pj,
        "latency_ns": pulses * cost.pulse_ns,
    }


def estimate(graph: Graph, places: Placement) -> tuple[dict[fx.Node, dict[str, float]], dict[str, Any]]:
    """Each array layer's costs, and the total."""
    target, found, busy = graph.analog_target(), {}, Counter[int]()
    for node, layer in graph.calls(ArrayLayer):
        tiles = [(tile.block.rows * tile.copies, tile.block.columns) for tile in layer.tiles()]
        own = found[node] = counts(layer, target, layer.source.bits, layer.source.signed, tiles)
        # Tiles that share an array take turns.
        turns = Counter(each.array for each in places[layer])
        busy.update({array: count * own["latency_ns"] for array, count in turns.items()})
        own |= {
            "latency_ns": own["latency_ns"] * max(turns.values(), default=1),
            "area_mm2": len(turns) * target.cost.array_mm2,
        }
    needs = dependencies(graph)
    finish = dict[fx.Node, float]()
    crossings = 0
    chips = {
        node: {each.array // target.array.per_chip for each in places[layer]} for node, layer in graph.calls(ArrayLayer)
    }
    for node in nx.topological_sort(needs):
        finish[node] = found[node]["latency_ns"] + max((finish[each] for each in needs.predecessors(node)), default=0)
        crossings += sum(len(chips[each] | chips[node]) > 1 for each in needs.predecessors(node))
    slowest = max(busy.values(), default=0)
    summed = {
        key: sum(each[key] for each in found.values())
        for key in ("conversions", "array_reads", "row_drives", "energy_pj")
    }
    return found, summed | {
        "latency_ns": max(finish.values(), default=0),
        "samples_per_second": 1e9 / slowest if slowest else None,
        "area_mm2": len(busy) * target.cost.array_mm2,
        "links_across_chips": crossings,
    }
