"""The `refine` pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from cimc.analysis.blocks import Blocks
from cimc.analysis.distance import distance_of, float_outputs, harm_between
from cimc.capture.gradients import gradients_everywhere
from cimc.ir.graph import Batch, Graph, Stage, samples_in
from cimc.ir.model import evaluating, frozen
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.gains import Gains
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import calibrate_scales
from cimc.pipeline.passes import Context, Pass
from cimc.progress import Track

_WORK, _MOST_WORK = 1.2e12, 6e12  # in float multiplications, for a model of _TYPICAL_MACS; it grows with the root
_TYPICAL_MACS = 4e7
_LEAST_SAMPLES, _LEAST_STEPS = 128, 20
_LEAST_EPOCHS, _MOST_EPOCHS = 2, 8
_LEAST_HARM = 0.05  # below this, too little is to be won for the time
_WEIGHT_RATE, _VECTOR_RATE, _STEP_RATE = 0.002, 0.002, 0.001  # each a share of the tensor's size
_OF_BLOCKS = 15  # the weight of their mean error, against the harm to the output


@dataclass(frozen=True)
class Refine(Pass):
    """Fit each block's output to the float model's by gradients, through the chip's own noisy forward pass.

    A block is a layer with its BatchNorm. The pass needs real data and no labels, and keeps its result only if the
    model's output gets nearer to float on the samples that were held out.
    """

    name = "refine"
    needs: ClassVar[Stage] = Stage.FOLDED
    leaves: ClassVar[Stage] = Stage.FOLDED
    slow = True

    def run(self, graph: Graph, context: Context) -> None:
        batches = context.more_batches
        if not context.held_out or (steps := _affordable_steps(graph, batches)) < _LEAST_STEPS:
            return
        float_graph = context.float_model()
        wanted = float_outputs(float_graph, context.held_out)
        if (before := distance_of(graph, context.held_out, wanted)).harm < _LEAST_HARM:
            return
        state = {key: tensor.clone() for key, tensor in graph.state_dict().items()}
        descend(graph, lambda step: _loss(graph, float_graph, batches[step % len(batches)]), steps, context.track)
        finite = all(parameter.isfinite().all() for parameter in graph.parameters())
        after = distance_of(graph, context.held_out, wanted) if finite else before
        # Harm also falls when only the logits' scale is mended, so the answers must not get worse either.
        if not (after.harm < before.harm and after.points_lost <= before.points_lost):
            after = before
            graph.load_state_dict(state)
        elif graph.stage == Stage.FOLDED:
            calibrate_scales(graph, context.batches)
        context.findings["refine"] = {"steps": steps, "before": before.harm, "after": after.harm}

    def refit(self, graph: Graph, context: Context) -> None:
        """Weights stay as they are."""


@dataclass(frozen=True)
class RefineDigital(Refine):
    """Fit each block's output to the float model's by gradients, through the quantizers. Needs real data."""

    needs = leaves = Stage.QUANTIZED


def descend(graph: Graph, loss_at: Callable[[int], Tensor], steps: int, track: Track, pace: float = 1.0) -> None:
    """Move the layers, steps and BatchNorm a little down a loss, with new noise at each step. `pace` scales rates."""
    optimizer = torch.optim.Adam(_parameter_groups(graph), betas=(0.9, 0.99), eps=1e-12, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: pace * min(1, (step + 1) / 5) * (1 - step / steps)
    )
    with _on_fresh_chips(graph):
        for step in track(range(steps), "refining", steps):
            loss_at(step).backward()
            optimizer.step()
            schedule.step()
            graph.zero_grad()


def _affordable_steps(graph: Graph, batches: list[Batch]) -> int:
    """It follows from the model's size, not from a clock, so that a compile can be repeated."""
    macs = work = 0.0
    for _, layer in graph.calls(Layer):
        reads = 0
        if isinstance(layer, ArrayLayer):
            quantizer = layer.weight_quantizer
            reads = len(layer.target.pulse_places(*layer.drive)) * layer.target.cells(quantizer.bits)
            reads *= quantizer.column_copies
        macs, work = macs + layer.macs, work + layer.macs * (4 + reads / 2)  # the teacher, two gradients, and the chip
    samples = sum(map(samples_in, batches))
    if samples < _LEAST_SAMPLES or not macs:
        return 0
    allowed = min(_WORK * math.sqrt(max(1, macs / _TYPICAL_MACS)), _MOST_WORK)
    epochs = min(_MOST_EPOCHS, allowed / (work * samples))
    return int(len(batches) * epochs) if epochs >= _LEAST_EPOCHS else 0


def _parameter_groups(graph: Graph) -> list[dict[str, Any]]:
    rates: dict[Tensor, float] = {}
    for op in graph.every(Op):
        if isinstance(op, Quantizer):
            rates[op.log_step] = _STEP_RATE
        elif isinstance(op, Layer | BatchNorm):
            for parameter in op.parameters():
                size = parameter.detach().square().mean().sqrt().item()
                rates[parameter] = _WEIGHT_RATE * size if parameter.ndim > 1 else _VECTOR_RATE * max(size, 0.1)
    # A tensor that the host reads too, such as a tied embedding, stays as it is.
    on_host = set(graph.tensors.parameters())
    free = [parameter for parameter in rates if parameter not in on_host and parameter.requires_grad]
    return [{"params": [parameter], "lr": rates[parameter]} for parameter in free]


@contextmanager
def _on_fresh_chips(graph: Graph) -> Iterator[None]:
    """Only the layers are in train mode, so they have new noise at each call, and the gains stay."""
    latents = [latent for gains in graph.every(Gains) for latent in gains.parameters()]
    with evaluating(graph), gradients_everywhere(graph), torch.enable_grad(), frozen(latents):
        for layer in graph.every(Layer):
            layer.train()
        yield


def _loss(graph: Graph, float_graph: Graph, batch: Batch) -> Tensor:
    ours, theirs = Blocks(graph), Blocks(float_graph)
    with torch.no_grad():
        wanted = float_graph(*batch, visit=theirs.visit)
    return harm_between(graph(*batch, visit=ours.visit), wanted) + _OF_BLOCKS * ours.mismatch(theirs)
