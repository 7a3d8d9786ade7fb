"""Estimates of what one inference costs on the chip, from the target's figures. The host's work is left out."""

from collections import Counter, defaultdict
from dataclasses import asdict
from typing import Any

import networkx as nx
from torch import fx

from cimc.ir.graph import Graph
from cimc.ir.mapping import Placement, arrays_of, dependencies
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op

_SUMMED = ("conversions", "array_reads", "row_drives", "energy_pj")


def estimate(graph: Graph, places: Placement) -> tuple[dict[fx.Node, dict[str, float]], dict[str, Any]]:
    """The costs of each op that has any, and the total."""
    target = graph.analog_target()
    costs: dict[fx.Node, dict[str, float]] = {}
    chips: dict[fx.Node, set[int]] = {}
    busy = defaultdict[int | fx.Node, float](float)  # by array, or by op where that has hardware of its own
    for node, op in graph.calls(Op):
        if (cost := op.cost(graph.outputs_per_sample(node))) is None:
            continue
        # Tiles that share an array take turns.
        turns = Counter(arrays_of(places[op]) if isinstance(op, ArrayLayer) else ())
        for unit, count in turns.items() or [(node, 1)]:
            busy[unit] += count * cost.latency_ns
        chips[node] = {array // target.array.per_chip for array in turns}
        costs[node] = asdict(cost) | {
            "latency_ns": cost.latency_ns * max(turns.values(), default=1),
            "area_mm2": len(turns) * target.cost.array_mm2,
        }
    needs, finish = dependencies(graph, costs.__contains__), dict[fx.Node, float]()
    for node in nx.topological_sort(needs):
        finish[node] = costs[node]["latency_ns"] + max((finish[each] for each in needs.predecessors(node)), default=0)
    layer_links = dependencies(graph, lambda node: bool(chips.get(node))).edges
    slowest = max(busy.values(), default=0)
    return costs, {key: sum(cost[key] for cost in costs.values()) for key in _SUMMED} | {
        "latency_ns": max(finish.values(), default=0),
        "samples_per_second": 1e9 / slowest if slowest else None,
        "area_mm2": sum(isinstance(unit, int) for unit in busy) * target.cost.array_mm2,
        "links_across_chips": sum(len(chips[one] | chips[other]) > 1 for one, other in layer_links),
    }
