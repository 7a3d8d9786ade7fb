"""Accuracy against cost, over the values of some target fields."""

import copy
import itertools
import math
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from cimc import limits
from cimc.analysis.summaries import summary
from cimc.api.evaluation import evaluate
from cimc.data.batches import Data
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Target, target_from
from cimc.ir.graph import Graph, Stage
from cimc.ir.model import CompiledModel
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.randomness import own_randomness
from cimc.ops.rescale import Rescale
from cimc.passes.calibrate.error_model import weight_noise
from cimc.passes.plan.fit import NO_ROOM
from cimc.passes.plan.overrides import check_pins
from cimc.passes.plan.tile import give_tiles
from cimc.progress import Track, silently
from cimc.settings import merged
from cimc.training import stages


def parse_variation(text: str) -> tuple[str, list[Any]]:
    """`adc.bits=3,4` as its field and values. A value that is not TOML is a word."""
    field, _, values = text.partition("=")
    if not (field.strip() and all(word.strip() for word in values.split(","))):
        raise CimcError(f"cannot read --vary {text}", "give a field and its values, such as adc.bits=3,4,5")

    def value(word: str) -> Any:
        try:
            return tomllib.loads(f"value = {word}")["value"]
        except tomllib.TOMLDecodeError:
            return word.strip()

    return field.strip(), list(map(value, values.split(",")))


def sweep(
    model: CompiledModel,
    vary: Mapping[str, Sequence[Any]],
    data: Data,
    calibration: Data | None = None,
    trials: int = 3,
    track: Track = silently,
    metric: str = "auto",
) -> list[dict[str, Any]]:
    """One row for each combination of values. Each is calibrated again, on the inputs of `calibration` or `data`."""
    limits.SWEEP.check(math.prod(map(len, vary.values())), "the sweep")
    if {"array.max_chips", "array.per_chip"} & set(vary) and any(
        NO_ROOM in each.reason for each in model.graph.every(Layer)
    ):
        raise CimcError(
            "some layers of this build did not fit, and a sweep moves none onto arrays",
            "compile once for each number of chips",
        )
    points = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    targets = [_changed(model.graph.target, point) for point in points]
    rows = []
    for point, target in track(zip(points, targets, strict=True), "points", len(points)):
        with own_randomness(0):
            other = retargeted(model, target, data if calibration is None else calibration)
        scores = evaluate(other, data, trials, track=track, metric=metric)
        facts = summary(other)
        rows.append(
            point
            | {key: scores[key] for key in ("metric", "float", "noise_free", "mean", "std")}
            | {"arrays": facts["arrays"], **facts["cost"]}
        )
    return rows


def retargeted(model: CompiledModel, target: Target, data: Data) -> CompiledModel:
    """A copy for another chip of the same kind. It keeps trained weights, and their steps unless widths change."""
    other = copy.deepcopy(model).eval()
    graph, old = other.graph, other.graph.target
    graph.target = other.reference.target = target
    for op in graph.ops.values():
        if isinstance(op, ArrayLayer) and isinstance(target, AnalogTarget):
            op.target, op.gains = target, None
        if isinstance(op, Rescale) and isinstance(target, AnalogTarget):
            op.widths = target.rescale
    _plan_again(graph, old)
    if graph.stage == Stage.FOLDED:
        give_tiles(graph)
    if model.provenance.trained and old.precision == target.precision:
        stages.map_to_chip(other, data)
    else:
        stages.calibrate(other, data)
    return other


def _changed(target: Target, point: Mapping[str, Any]) -> Target:
    values = target.model_dump(mode="json")
    for field, value in point.items():
        if field.partition(".")[0] in AnalogTarget.model_fields.keys() - values.keys():
            raise CimcError(
                f"{target.name} has no arrays, and so no {field}", "vary its precision, or compile for a chip"
            )
        value = [value] if field.endswith(".levels") and isinstance(value, int) else value
        for key in reversed(field.split(".")):
            value = {key: value}
        values = merged(values, value)
    return target_from(values, "--vary")


def _plan_again(graph: Graph, old: Target) -> None:
    """A layer that had the low, the high or the greatest width gets the new one of that kind."""
    layers = [layer for _, layer in graph.calls(Layer)]
    for layer in layers:
        check_pins(layer.name, layer.pins, graph.target)
        kinds = ["high", "low"] if (layer.sensitivity or 0) >= 1 else ["low", "high"]
        kinds = ["max"] if layer in (layers[0], layers[-1]) else kinds
        for name in ("input_bits", "weight_bits"):
            before, now = getattr(old.precision, name), getattr(graph.target.precision, name)
            if (bits := getattr(layer, name)) and not getattr(layer.pins, name):
                same_kind = (getattr(now, kind) or bits for kind in kinds if getattr(before, kind) == bits)
                setattr(layer, name, next(same_kind, min(bits, now.max)))
    for layer in layers:
        if layer.source:
            layer.input_bits = max(each.input_bits or 0 for each in layers if each.source is layer.source)
        layer.set_bits(layer.input_bits, layer.weight_bits)
        if layer.weight_quantizer:
            layer.weight_quantizer.noise = weight_noise(layer, graph.target)
