"""From format 1 to format 2: the one place that knows how builds and state dicts used to look.

Format 1 kept a layer's plan in loose fields, derived its tiles from its pins, and did not store the passes' options.
Its program.json, and all other records, are valid in format 2 as they are.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor

from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.graph import Graph, samples_in
from cimc.kernels.tile_map import Place, TileMap
from cimc.kernels.tiling import blocks_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer

_PLANNED = ("sensitivity", "input_bits", "weight_bits", "reason")


def upgrade_build(record: dict[str, Any], tensors: Mapping[str, Mapping[str, Tensor]], target: Target) -> None:
    """Change the record of graph.json in place. `tensors` are those of its "graph" and of its "float" model."""
    specs = record["signature"]["inputs"]
    inputs = [torch.empty(spec["shape"], dtype=getattr(torch, spec["dtype"]), device="meta") for spec in specs]
    for name in ("graph", "float"):
        ops = record[name]["ops"].values()
        record[name]["bit_aligned"] = any([op.pop("bit_aligned") for op in ops if op["kind"] == "array_layer"])  # noqa: C419
        record[name]["samples"] = samples_in(inputs)
        for op in ops:
            op.pop("feeds_host", None)
            if op["kind"] in ("layer", "array_layer"):
                op["plan"] = {key: op.pop(key) for key in _PLANNED} | {"tile_rows": op["pins"]["tile_rows"]}
            if op["kind"] == "array_layer" and isinstance(target, AnalogTarget):
                op["tile_map"] = _stored_tiles(op, tensors[name][op["weight"]["tensor"]].shape, target)
    names = [name for name in record["provenance"]["passes"] if name != "capture"]
    record["provenance"]["pipeline"] = {"passes": [{"name": name, "options": None} for name in names]}


def upgrade_state(state: dict[str, Any], graph: Graph, tensors: Mapping[str, Tensor]) -> None:
    """Change the settings of a state dict in place, for `graph`. `tensors` go by their names in that graph."""
    state["bit_aligned"] = any(settings.get("bit_aligned") for settings in state["ops"].values())
    for key, layer in graph.ops.items():
        if not (isinstance(layer, Layer) and key in state["ops"]):
            continue
        settings = state["ops"][key]
        plan = layer.plan.model_dump() | {name: settings[name] for name in _PLANNED if name in settings}
        if isinstance(layer, ArrayLayer) and layer.gains:
            state["ops"][graph.key_of(layer.weight_quantizer)]["column_copies"] = plan["column_copies"] = 1
            plan["centred"], plan["row_copies"], settings["centres"] = False, None, ()
            gains = tensors.get(f"ops.{graph.key_of(layer.gains)}.copies", layer.gains.copies)
            plan["tile_rows"] = _tile_rows(layer, gains.shape[1])
            blocks = blocks_of(*_geometry(layer), layer.target, plan["tile_rows"])
            settings["tile_map"] = _as_record(TileMap.of(blocks, layer.target, row_copies=layer.pins.copies))
        settings["plan"] = plan


def _stored_tiles(op: dict[str, Any], shape: tuple[int, ...], target: AnalogTarget) -> Any:
    groups, pins = op["window"]["groups"], op["pins"]
    columns = shape[0] if op["layout"] == "out_in" else shape[1] * groups
    blocks = blocks_of(math.prod(shape) // columns, columns // groups, groups, target, pins["tile_rows"])
    places = TypeAdapter(tuple[Place, ...]).validate_python(op.pop("places"))
    digits = len(places) // len(blocks)
    by_block = [places[number * digits : (number + 1) * digits] for number in range(len(blocks))]
    return _as_record(TileMap.of(blocks, target, row_copies=pins["copies"]).placed(by_block))


def _tile_rows(layer: ArrayLayer, blocks: int) -> int | None:
    """The tile height that gave this many blocks. A run may have shortened tiles to a whole share of the array."""
    height = layer.target.array.rows
    for rows in (layer.pins.tile_rows, *(height // share for share in range(2, height + 1))):
        if len(blocks_of(*_geometry(layer), layer.target, rows)) == blocks:
            return rows
    raise ValueError(f"no tiles of {layer.name} suit its gains")


def _geometry(layer: Layer) -> tuple[int, int, int]:
    return layer.rows, layer.columns // layer.window.groups, layer.window.groups


def _as_record(tile_map: TileMap) -> Any:
    return TypeAdapter(TileMap).dump_python(tile_map, mode="json")
