"""Calibration inputs for a model that comes without data."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from cimc.capture.gradients import gradients_everywhere
from cimc.capture.markers import BATCH_NORM
from cimc.ir.graph import Batch, Graph, first_input
from cimc.ir.provenance import Calibration
from cimc.progress import Track

_STEPS = 60
_STEP_MACS = 3e9  # of one step of synthesis, as far as the least number of samples allows
_LEAST_SAMPLES, _MOST_SAMPLES = 4, 256
_MOST_ELEMENTS = 2**21


def guessed_inputs(
    graph: Graph, example: Batch, batch_is_free: bool, macs: int, track: Track
) -> tuple[Batch, Calibration]:
    """Inputs that give the BatchNorm layers the statistics that they remember, else unit-normal ones."""
    norms = [node for node in graph.fx.nodes if node.target is BATCH_NORM]
    count = min(_MOST_SAMPLES, _MOST_ELEMENTS // sum(math.prod(tensor.shape[1:]) for tensor in example))
    count = max(min(count, int(_STEP_MACS * (1 if norms else 20) / max(1, macs))), _LEAST_SAMPLES)
    inputs = tuple(_drawn(tensor, count if batch_is_free and tensor.ndim else None) for tensor in example)
    free = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]
    # Statistics that were never updated say nothing about the data.
    norms = [node for node in norms if getattr(graph.tensors, node.args[3].target, torch.ones(1)).any()]
    if not (norms and free):
        return tuple(tensor.detach() for tensor in inputs), "normal"
    optimizer = torch.optim.Adam(free, betas=(0.8, 0.95))
    _fit_scale(graph, inputs, norms)
    for step in track(range(_STEPS), "synthesising inputs", _STEPS):
        # Adam moves each element by about its rate, so the rate follows the inputs' own scale.
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / _STEPS) * free[0].square().mean().sqrt().item()
        loss = _mismatch(graph, inputs, norms)
        if not loss.requires_grad:
            break
        optimizer.zero_grad()
        loss.backward(inputs=free)
        optimizer.step()
    return tuple(tensor.detach() for tensor in inputs), "batchnorm"


@torch.no_grad()
def _fit_scale(graph: Graph, inputs: Batch, norms: list[fx.Node]) -> None:
    """Bring the noise near the size that the first BatchNorm remembers, which small steps would take long to reach."""

    def mismatch(scale: float) -> float:
        scaled = tuple(tensor * scale if tensor.is_floating_point() else tensor for tensor in inputs)
        return _mismatch(graph, scaled, norms[:1]).nan_to_num(torch.inf).item()

    scale = min((4.0**power for power in (0, -1, 1, -2, 2, 3, 4)), key=mismatch)
    for tensor in inputs:
        if tensor.is_floating_point():
            tensor.mul_(scale)


def _drawn(example: Tensor, count: int | None) -> Tensor:
    if count is not None:
        example = example[torch.arange(count) % len(example)]
    return torch.randn_like(example) if example.is_floating_point() else example


def _mismatch(graph: Graph, inputs: Batch, norms: list[fx.Node]) -> Tensor:
    watched = {first_input(node): node for node in norms}
    terms = []

    def compare(node: fx.Node, results: list[Any]) -> None:
        if node in watched:
            mean, var = (getattr(graph.tensors, str(source.target)) for source in watched[node].args[3:5])  # type: ignore[union-attr]
            x, axes = results[0], [0, *range(2, results[0].ndim)]
            seen = x.mean(axes)
            spread = (x.square().mean(axes) - seen.square()).clamp(min=0)
            floor = var.mean() * 1e-2 + 1e-12
            terms.append(
                ((seen - mean).square() / (var + floor) + ((spread + floor) / (var + floor)).log().square() / 4).mean()
            )

    with gradients_everywhere(graph):
        graph.run_nodes([inputs], observe=compare)
    return torch.stack(terms).add(1e-12).sqrt().sum()
