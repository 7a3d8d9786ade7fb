"""Makes the context of a compile or of a replay."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from cimc.analysis.distance import Distance, distance_of, float_outputs
from cimc.data.calibration_sample import CalibrationSample, inputs_on
from cimc.ir.graph import Batch, Graph
from cimc.pipeline.manager import run_passes
from cimc.pipeline.passes import Context, Pass

_TRIAL_BATCHES = 24


def context_for(
    passes: Sequence[Pass],
    sample: CalibrationSample,
    example: Batch,
    float_model: Callable[[], Graph],
    device: torch.device,
    **fields: Any,
) -> Context:
    """`float_model` returns the original, of which the passes get copies. `fields` are the others of `Context`."""
    context = Context(
        example=example,
        batches=inputs_on(device, sample.batches),
        labels=[None if labels is None else labels.to(device) for _, labels in sample.batches],
        float_model=lambda: copy.deepcopy(float_model()).to(device).eval(),
        more_batches=inputs_on(device, sample.more),
        held_out=inputs_on(device, sample.held_out),
        **fields,
    )

    def try_out(step: Pass, graph: Graph) -> Distance:
        trial, later = copy.deepcopy(graph), passes[[each is step for each in passes].index(True) + 1 :]
        trial.stage = step.leaves
        quiet = replace(context, notes=[], findings={})
        run_passes(trial, [each for each in later if not each.slow], quiet)
        batches = [*context.held_out, *context.more_batches[::-1]][:_TRIAL_BATCHES]
        return distance_of(trial, batches, float_outputs(context.float_model(), batches))

    if not context.guessed:
        context.try_out = try_out
    return context


def distance_from_float(graph: Graph, context: Context) -> tuple[Distance, dict[str, Any]]:
    """On the held-out samples or, where there are none, on those of the calibration; and the same as a finding."""
    batches = context.held_out or context.batches
    distance = distance_of(graph, batches, float_outputs(context.float_model(), batches))
    return distance, asdict(distance) | {"held_out": bool(context.held_out)}
