"""The tips of `cimc diff`. Each is tried on a copy of the model before it is given."""

import copy
import json
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from cimc.analysis.costs import estimate
from cimc.analysis.distance import distance_of, float_outputs
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph
from cimc.ir.inspection import Inspection
from cimc.ir.mapping import arrays_in, placement
from cimc.ir.model import CompiledModel
from cimc.ops.adc_error import OutputImportance
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.plan import MOST_COLUMN_COPIES
from cimc.passes.calibrate.calibration import calibrate_layer
from cimc.passes.calibrate.importance import importance_of
from cimc.passes.plan.budget import follow_plan
from cimc.passes.plan.tile import give_tiles
from cimc.progress import Track

MARK = "# Written by cimc diff."
_TRIED_LAYERS = 6
_LEAST_GAIN = 0.05  # of the harm; less could be chance

Change = dict[str, int | None]  # of a layer's pins; None takes one away


def add_tips(model: CompiledModel, records: list[dict[str, Any]], batches: Sequence[Batch], track: Track) -> None:
    """Give each record of the diagnosis its `tip` and its `advice`, which are None and "" where nothing helped.

    The worst layers come first, and each tip is measured on top of those before it.
    """
    graph, wanted = model.graph, float_outputs(model.reference, batches)
    harm = start = distance_of(graph, batches, wanted).harm
    for record in records:
        record["tip"], record["advice"] = None, ""
    for record in track(records[:_TRIED_LAYERS], "trying tips", min(len(records), _TRIED_LAYERS)):
        for change in _changes(graph.ops[record["key"]], record["cause"], graph):
            try:
                trial = _with_change(graph, record["key"], change, batches)
            except CimcError:  # it does not fit the chips
                continue
            if (found := distance_of(trial, batches, wanted).harm) < (1 - _LEAST_GAIN) * harm:
                arrays, energy = (new - old for new, old in zip(_cost(trial), _cost(graph), strict=True))
                record["tip"] = {"pins": change, "gain": (harm - found) / start, "arrays": arrays, "energy_pj": energy}
                record["advice"], graph, harm = _in_words(record["tip"]), trial, found
                break


def layers_file(model: CompiledModel, records: list[dict[str, Any]]) -> str:
    """The model's pins and mapping with the tips applied, for `cimc compile --layers`."""
    tips = {record["key"]: record["tip"]["pins"] for record in records if record["tip"]}
    tables: dict[str, Change] = {}
    # Layers of one name share a table, in which a tip has the last word.
    for node, layer in sorted(model.graph.calls(Layer), key=lambda call: call[0].target in tips):
        planned = {"input_bits", "weight_bits"}
        if isinstance(layer, ArrayLayer):
            planned |= {"tile_rows", "column_copies"}
            planned |= layer.plan.model_dump(
                include={"positions", "replicas", "array_kind"}, exclude_defaults=True
            ).keys()
        pins = layer.plan.model_dump(include=planned) | layer.pins.model_dump(exclude_none=True)
        tables[layer.name] = pins | tips.get(str(node.target), {})
    lines = [MARK]
    for name, pins in tables.items():
        pattern = "".join(f"[{letter}]" if letter in "*?[" else letter for letter in name)
        if keys := [f"{key} = {json.dumps(value)}" for key, value in pins.items() if value is not None]:
            lines += ["", f"[{json.dumps(pattern, ensure_ascii=False)}]", *keys]
    return "\n".join(lines) + "\n"


def _changes(layer: Any, cause: str, graph: Graph) -> Iterator[Change]:
    """What might help, the likeliest first."""
    precision, plan, on_arrays = layer.target_in(graph.target).precision, layer.plan, isinstance(layer, ArrayLayer)
    if on_arrays and (layer.pins.adc_level or layer.pins.dac_level):
        yield {"adc_level": None, "dac_level": None}
    wider: list[Change] = []
    if plan.weight_bits and plan.weight_bits < precision.weight_bits.max:
        wider.append({"weight_bits": min(plan.weight_bits + 2, precision.weight_bits.max)})
    if on_arrays and 2 * plan.column_copies <= MOST_COLUMN_COPIES:
        wider.insert(int(cause == "weight_rounding"), {"column_copies": 2 * plan.column_copies})
    if plan.input_bits and plan.input_bits < (widest := precision.input_bits.max - plan.centred):
        wider.insert(0 if cause == "input_rounding" else len(wider), {"input_bits": min(plan.input_bits + 2, widest)})
    yield from wider[:2]


class _Recalibration(Inspection):
    def __init__(self, graph: Graph, layers: list[Layer], importance: dict[Layer, OutputImportance]) -> None:
        super().__init__(graph)
        self.layers, self.importance = layers, importance

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        if isinstance(layer, ArrayLayer) and layer in self.layers:
            calibrate_layer(layer, inputs, "least-error", self.importance[layer])


def _with_change(graph: Graph, key: str, change: Change, batches: Sequence[Batch]) -> Graph:
    trial = copy.deepcopy(graph).eval()
    layer: Any = trial.ops[key]
    layer.pins = layer.pins.model_copy(update=change)
    layer.replan(**{name: value for name, value in change.items() if value})
    changed = [
        other for other in trial.every(Layer) if other is layer or (layer.source and other.source is layer.source)
    ]
    for other in changed:
        other.replan(input_bits=layer.input_bits)
        other.set_bits(input_bits=layer.input_bits)
    follow_plan(layer, trial)
    if isinstance(layer, ArrayLayer):
        layer.tile_map = None
        give_tiles(trial)
        _Recalibration(trial, changed, importance_of(trial, batches)).run(batches)
    return trial


def _cost(graph: Graph) -> tuple[int, float]:
    """Its arrays, and its energy."""
    if not (places := placement(graph)):
        return 0, 0.0
    return len(arrays_in(places)), estimate(graph, places).total["energy_pj"]


def _in_words(tip: dict[str, Any]) -> str:
    pins = ", ".join(f"{name} = {value}" for name, value in tip["pins"].items() if value) or "unpin its gains"
    costs = [f"{tip['arrays']:+} arrays"] if tip["arrays"] else []
    if tip["energy_pj"]:
        costs.append(f"{tip['energy_pj'] / 1e6:+.2g} µJ")
    return f"{pins}: {tip['gain']:.0%} less harm" + (f" for {' and '.join(costs)}" if costs else "")
