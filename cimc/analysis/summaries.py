"""What was compiled, as plain data."""

import math
from collections.abc import Mapping
from typing import Any

from cimc.analysis.costs import estimate
from cimc.hardware.target import AnalogTarget
from cimc.ir.graph import Graph, Stage
from cimc.ir.mapping import arrays_in, arrays_of, placement
from cimc.ir.model import CompiledModel
from cimc.ir.operators import base_name
from cimc.kernels.tile_map import TileMap
from cimc.ops.adapter import Adapter
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention", "conv")


def summary(model: CompiledModel) -> dict[str, Any]:
    """The target, the calibration, each layer's placement and widths, and the use of the arrays."""
    graph, provenance = model.graph, model.provenance
    analog = graph.target if isinstance(graph.target, AnalogTarget) else None
    places = placement(graph)
    found = estimate(graph, places) if graph.stage >= Stage.TILED else None
    costs, total = (found.by_node, found.total) if found else ({}, {})
    layers: list[dict[str, Any]] = [
        _layer(layer, places.get(layer)) | {"cost": costs.get(node)} for node, layer in graph.calls(Layer)
    ]
    adapters: list[dict[str, Any]] = [
        {"name": each.name, "rank": len(each.down), "weights": each.down.numel() + each.up.numel(), "macs": each.macs}
        for _, each in graph.calls(Adapter)
    ]
    arrays = arrays_in(places)
    return {
        "model": provenance.name,
        "target": graph.target.name,
        "calibration": provenance.calibration,
        "trained": provenance.trained,
        "per_chip": provenance.per_chip,
        "inputs": {spec.name: f"{spec.dtype}{spec.pattern()}" for spec in model.signature.inputs},
        "outputs": model.signature.output_names(),
        "layers": layers,
        "other_ops": [
            {"name": graph.op(node).name, "kind": graph.op(node).kind, "cost": cost}
            for node, cost in costs.items()
            if not graph.op_of(node, Layer)
        ],
        "adapters": adapters,
        "host_products": _host_products(graph),
        "macs_on_arrays": sum(each["macs"] for each in layers if each["tiles"])
        / max(1, sum(each["macs"] for each in (*layers, *adapters))),
        "arrays": len(arrays),
        "chips": max((analog.chip_and_kind(array)[0] + 1 for array in arrays), default=0) if analog else 0,
        "array_use": sum(each["array_use"] * each["arrays"] for each in layers) / max(len(arrays), 1),
        "cost": total,
        "search": provenance.findings.get("budget"),
        "distance": None if provenance.trained else provenance.findings.get("distance"),
        "passes": [step.name for step in provenance.pipeline.passes],
        "notes": list(provenance.notes),
    }


def cost_lines(cost: Mapping[str, Any]) -> dict[str, str]:
    """The estimates that the target has figures for, as text."""
    units = {
        "energy": ("energy_pj", 1e-6, "µJ"),
        "latency": ("latency_ns", 1e-3, "µs"),
        "throughput": ("samples_per_second", 1, "a second"),
        "area": ("area_mm2", 1, "mm²"),
    }
    return {
        name: f"{float(f'{cost[key] * factor:.3g}'):,.12g} {unit}"
        for name, (key, factor, unit) in units.items()
        if cost.get(key)
    }


def _layer(layer: Layer, tile_map: TileMap | None) -> dict[str, Any]:
    tiles, rectangles, cells, positions, replicas = [], 0, 1, list[int](), 0
    if isinstance(layer, ArrayLayer):
        tiles, rectangles = layer.tiles(), len(layer.rectangles())
        cells, positions, replicas = (
            layer.target.array.rows * layer.target.array.columns,
            list(layer.shifts.counts),
            layer.replicas,
        )
    used = sum(min(tile.block.rows, layer.rows) * tile.block.columns * tile.copies for tile in tiles)
    arrays = len(set(arrays_of(tile_map))) if tile_map else 0
    return {
        "name": layer.name,
        "kind": Layer.label(layer),
        "placed": "array" if isinstance(layer, ArrayLayer) else "digital",
        "reason": layer.plan.reason or ("" if isinstance(layer, ArrayLayer) else "the target has no arrays"),
        "input_bits": layer.source.bits if layer.source else None,
        "weight_bits": layer.weight_quantizer.bits if layer.weight_quantizer else None,
        "lgvr": layer.plan.sensitivity,
        "tiles": rectangles,
        "copies": min((tile.copies for tile in tiles), default=0),
        "column_copies": layer.weight_quantizer.column_copies if layer.weight_quantizer and tiles else 0,
        "positions": positions,
        "replicas": replicas,
        "arrays": arrays,
        "array_kind": layer.plan.array_kind,
        "centred": layer.plan.centred,
        "array_use": used * math.prod(positions) * replicas / (cells * max(arrays, 1)),
        "weights": layer.weight.numel(),
        "macs": layer.macs,
    }


def _host_products(graph: Graph) -> list[dict[str, str]]:
    """Products that are not layers, and why the host runs them."""
    found = []
    for node in graph.fx.nodes:
        name = base_name(node.target)
        if graph.op_of(node, Adapter):
            name, reason = Adapter.kind, "a low-rank adapter"
        elif not (name in _PRODUCTS or name.startswith("conv")):
            continue
        elif any(each.op == "get_attr" for each in node.all_input_nodes):
            reason = "this form of weight product is not mapped to arrays"
        else:
            reason = "a product of two activations"
        found.append({"name": node.meta.get("origin") or node.name, "op": name, "reason": reason})
    return found
