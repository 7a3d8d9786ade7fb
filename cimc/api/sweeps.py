"""Accuracy against cost, over the values of some target fields."""

import copy
import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cimc import limits
from cimc.analysis.summaries import summary
from cimc.api.evaluation import evaluate
from cimc.backends.registry import with_changes
from cimc.data.batches import Data
from cimc.data.sample_sets import data_for
from cimc.data.splits import set_aside
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel, check_compiled
from cimc.kernels.devices import check_age
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.ops.rescale import Rescale
from cimc.passes.plan.fit import NO_ROOM
from cimc.passes.plan.overrides import check_pins
from cimc.progress import Track, silently
from cimc.settings import merged, nested
from cimc.training.chosen_metrics import MetricLike
from cimc.training.replay import Replay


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
    metric: MetricLike = "auto",
) -> list[dict[str, Any]]:
    """Score a model, and estimate its cost, for each combination of values of some fields of its target.

    Each point replays the model's own passes with their options; a trained model keeps its weights. The point that
    changes nothing is the model as it is.

    Args:
        model: A compiled model. It is left untouched.
        vary: The values to try for each dotted field, such as `{"adc.bits": [3, 4, 5]}`.
        data: What to score on.
        calibration: Inputs to calibrate on. Without them, a part of `data` is set aside for that, and not scored.
        trials: How many noisy chips to score at each point.
        track: Wraps long loops, to show progress.
        metric: As for `cimc.evaluate`.

    Returns:
        One row a point: its values, the scores `float`, `noise_free`, `mean` and `std`, its `arrays` and costs, and
        whether it is the model `as_built`.
    """
    check_compiled(model, "cimc.sweep")
    limits.SWEEP.check(math.prod(map(len, vary.values())), "the sweep")
    points = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
    targets = [_changed(model.graph.target, point) for point in points]
    data = data_for(model, data)
    data = list(data) if isinstance(data, Iterator) else data
    if calibration is None and set(targets) - {model.graph.target}:
        calibration, data = set_aside(data, model.signature)
    replay, rows = Replay(model, () if calibration is None else calibration, track=track), []
    for point, target in track(zip(points, targets, strict=True), "points", len(points)):
        as_built = target == model.graph.target
        other = model if as_built else retargeted(replay, target)
        scores, facts = evaluate(other, data, trials, track=track, metric=metric), summary(other)
        rows.append(
            point
            | {key: scores[key] for key in ("metric", "float", "noise_free", "mean", "std")}
            | {"arrays": facts["arrays"], **facts["cost"], "as_built": as_built}
        )
    return rows


def retargeted(replay: Replay, target: Target) -> CompiledModel:
    """A copy of the replay's model for another chip of the same kind."""
    model = replay.model
    provenance = model.provenance.model_copy(update={"calibration": "data", "guessed_scales": {}})
    fresh = None if provenance.trained else replay.compiled_afresh(target)
    graph = fresh.to(model.graph.device) if fresh else copy.deepcopy(model.graph).eval()
    other = CompiledModel(graph, model.reference, model.signature, provenance)
    if not fresh:
        old = model.graph.target
        _move_to(graph, target)
        start = "sensitivity" if old.precision != target.precision else "tile" if provenance.trained else "fake-quant"
        replay.of(other).refit(start, provenance.trained, previous=model.graph)
    return other


def _move_to(graph: Graph, target: Target) -> None:
    """Give a finished graph another target. What no longer suits is left for the passes to refit."""
    old, graph.target = graph.target, target
    for _, layer in graph.calls(Layer):
        check_pins(layer.name, layer.pins, target)
    if not (isinstance(old, AnalogTarget) and isinstance(target, AnalogTarget)):
        return
    if old.array.most_arrays != target.array.most_arrays and any(
        NO_ROOM in layer.plan.reason for layer in graph.every(Layer)
    ):
        raise CimcError(
            "some layers of this build did not fit, and a sweep moves no trained layer onto arrays",
            "compile once for each number of chips",
        )
    for rescale in graph.every(Rescale):
        rescale.widths = target.rescale
    for _, layer in graph.calls(ArrayLayer):
        if layer.gains:
            del graph.ops[graph.key_of(layer.gains)]
        if _layout(layer.target) != _layout(layer.target_in(target)) or old.array.per_chip != target.array.per_chip:
            layer.tile_map = None
        layer.gains, layer.centres = None, ()
    graph.assign_kinds()


def _layout(target: AnalogTarget) -> tuple[Any, ...]:
    """What a tile map follows from."""
    return target.array, target.encoding, target.cell.side_by_side and (target.cell, target.precision)


def _changed(target: Target, point: Mapping[str, Any]) -> Target:
    values, changes = target.model_dump(mode="json"), dict[str, Any]()
    for field, value in point.items():
        if field.partition(".")[0] in AnalogTarget.model_fields.keys() - values.keys():
            raise CimcError(
                f"{target.name} has no arrays, and so no {field}", "vary its precision, or compile for a chip"
            )
        value = [value] if field.endswith(".levels") and isinstance(value, int) else value
        changes = merged(changes, nested(field, value))
    changed = with_changes(target, changes, "--vary")
    if "device.age" in point and isinstance(changed, AnalogTarget) and isinstance(target, AnalogTarget):
        check_age(
            changed.model_copy(update={"device": changed.device.model_copy(update={"age": target.device.age})}),
            changed.device.age,
        )
    return changed
