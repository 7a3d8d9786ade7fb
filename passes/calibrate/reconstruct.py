"""The `reconstruct` pass."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.ir.graph import Graph, Stage
from cimc.ir.inspection import Inspection
from cimc.kernels.patches import patches_of
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.error_model import range_cost
from cimc.pipeline.passes import Context, Pass

_POSITIONS = 4096  # sampled for each layer; the last quarter only judges the result
_LEAST_POSITIONS = 256
_BLOCK = 576  # rows that can make up for one another; the work grows with it
_ITERATIONS = 10
_STRIP = 48  # rows rounded between two updates of the rest
_WORTHWHILE = 0.9  # of the squared error
_NEGLIGIBLE = 0.01**2  # as a share of the output's power


@dataclass(frozen=True)
class Reconstruct(Pass):
    """Refit each layer's weights to its float output, under the chip's noise and rounding. Needs real data.

    A narrower range shrinks every cell's error, and the other weights make up for those that it cuts.

    before: %y = linear(%x)   weights: i9 step=0.0008..0.0093
    after:  %y = linear(%x)   weights: i9 step=0.0005..0.0041
    """

    name = "reconstruct"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    def run(self, graph: Graph, context: Context) -> None:
        if not context.guessed:
            _Reconstruction(graph).run(context.batches)

    def refit(self, graph: Graph, context: Context) -> None:
        """Weights stay as they are."""


class _Reconstruction(Inspection):
    """Tensors are [group, block, ..., row]: a column's rows come in blocks, and only those of a block interact."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.owners = Counter(each for _, each in graph.named_parameters(remove_duplicate=False))

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        quantizer = layer.weight_quantizer
        if not quantizer or self.owners[layer.weight] > 1 or layer.mask is not None:
            return
        if len(x := _sampled_rows(layer, inputs)) < _LEAST_POSITIONS:
            return
        groups, filters = layer.window.groups, layer.filters()
        x, unseen = _in_blocks(x.transpose(0, 1)).tensor_split([3 * len(x) // 4], 2)
        weights = _in_blocks(filters.reshape(groups, -1, layer.rows))
        largest = quantizer.codes[1]
        moments = x.mT @ x / x.shape[2]
        power = moments.diagonal(0, -1, -2).sum((1, 2))
        if not power.all():
            return
        # Damping keeps the fit near the float weights in directions that the sample hardly covers.
        damping = (0.01 + 0.1 * x.shape[3] / x.shape[2]) * power / layer.rows
        moments.diagonal(0, -1, -2).add_(damping.view(-1, 1, 1))
        step = layer.source.step().item() if layer.source else 0.0
        cost = torch.tensor([range_cost(layer, self.graph.target, each, step) for each in power.tolist()]).view(
            -1, 1, 1, 1
        )
        old_steps = quantizer.step().view(groups, 1, -1, 1).cpu()
        noise = cost - power.view(-1, 1, 1, 1) / (12 * largest**2)
        before = _error(weights, weights, old_steps, unseen, noise, quantizer)
        if before <= _NEGLIGIBLE * (weights.square() @ moments.diagonal(0, -1, -2)[..., None]).sum():
            return
        fitted, ranges = _narrowed(weights, moments, cost, old_steps * largest)
        steps = (ranges / largest).where(ranges > 0, old_steps).log().double().exp().float()
        if quantizer.noise < 1 / largest:
            fitted = _rounded_in_turn(fitted, moments, steps, largest)
        if _error(weights, fitted, steps, unseen, noise, quantizer) < _WORTHWHILE * before:
            layer.set_filters(fitted.transpose(1, 2).flatten(2)[..., : layer.rows].reshape(filters.shape))
            quantizer.log_step.copy_(steps.flatten().log())


def _sampled_rows(layer: Layer, inputs: list[Tensor]) -> Tensor:
    """[position, group, row], in the order of the data, with rows as the filters hold them."""
    rng, found = np.random.default_rng(0), []
    for x in inputs:
        patches = patches_of(x.movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
        ids = np.sort(rng.permutation(len(patches.bases))[: -(-_POSITIONS // len(inputs))])
        found.append(torch.from_numpy(patches.sample(ids).matrix(slice(None), slice(None))))
    taps = int(np.prod(layer.window.kernel))
    return torch.cat(found).unflatten(1, (layer.window.groups, taps, -1)).mT.flatten(2)


def _in_blocks(rows: Tensor) -> Tensor:
    blocks = -(-rows.shape[-1] // _BLOCK)
    padded = functional.pad(rows.cpu(), [0, -rows.shape[-1] % blocks])
    return padded.unflatten(-1, (blocks, -1)).transpose(1, 2).contiguous()


def _narrowed(weights: Tensor, moments: Tensor, cost: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the v and r that minimise `(v - w)ᵀ moments (v - w) + cost · r²` with `|v| ≤ r`, by ADMM."""
    stiffness = 0.3 * moments.diagonal(0, -1, -2)
    pull = stiffness[..., None] * torch.cholesky_inverse(torch.linalg.cholesky(moments + stiffness.diag_embed()))
    held, debt = weights.clamp(-ranges, ranges), torch.zeros_like(weights)
    for _ in range(_ITERATIONS):
        wanted = ((held - debt - weights) @ pull).add_(weights).add_(debt)
        sizes = wanted.abs()
        ranges = ranges.minimum(0.95 * sizes.amax((1, 3), keepdim=True))
        for _ in range(2):  # Newton's steps toward the range at which cutting more costs what it saves
            cut = (sizes > ranges).float()
            count = (cut @ stiffness[..., None]).sum(1, keepdim=True)
            ranges = (cut.mul_(sizes) @ stiffness[..., None]).sum(1, keepdim=True) / (cost + count)
        held = wanted.clamp(-ranges, ranges)
        debt = wanted.sub_(held)
    return held, ranges


def _rounded_in_turn(weights: Tensor, moments: Tensor, steps: Tensor, largest: int) -> Tensor:
    """Round row by row, and let the later rows absorb each error (as GPTQ does). Returns the values before rounding."""
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True)
    factor = factor / factor.diagonal(0, -1, -2)[..., None]
    values = (weights / steps).mT.contiguous()
    for first in range(0, values.shape[2], _STRIP):
        end = min(first + _STRIP, values.shape[2])
        errors = torch.empty_like(values[:, :, first:end])
        for row in range(first, end):
            errors[:, :, row - first] = error = values[:, :, row] - values[:, :, row].round().clamp_(-largest, largest)
            values[:, :, row + 1 : end].addcmul_(factor[:, :, row, row + 1 : end, None], error[:, :, None], value=-1)
        values[:, :, end:] -= factor[:, :, first:end, end:].mT @ errors
    # Beyond the range, a weight would get no gradient in training.
    return values.clamp_(0.01 - largest, largest - 0.01).mT * steps


def _error(weights: Tensor, values: Tensor, steps: Tensor, x: Tensor, noise: Tensor, quantizer: Quantizer) -> float:
    change = (values / steps).round_().clamp_(*quantizer.codes).mul_(steps).sub_(weights)
    missed = x.transpose(1, 2).flatten(2) @ change.transpose(1, 2).flatten(2).mT
    return (missed.square().mean(1).sum() + (noise * (steps * quantizer.codes[1]) ** 2).sum()).item()
