"""The `reconstruct` pass."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.graph import Graph, Stage
from cimc.ir.inspection import Inspection
from cimc.kernels.patches import patches_of
from cimc.ops.adc_error import CLIPPING_WEIGHT
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import Statistics, channel_means, correct_norm, norm_statistics
from cimc.passes.calibrate.equalize import widenings
from cimc.passes.calibrate.error_model import range_cost
from cimc.passes.calibrate.influence import Influence, LayerInfluence
from cimc.pipeline.passes import Context, Pass

_DAMPING = 0.05  # as a share of the mean power of a row
_MOST_WEIGHT = 10  # of a position, against the mean
_POSITIONS = 4096  # sampled for each layer; the last quarter only judges the result
_LEAST_POSITIONS = 256
_BLOCK = 576  # rows that can make up for one another; the work grows with it
_ITERATIONS = 10
_STRIP = 48  # rows rounded between two updates of the rest
_WORTHWHILE = 0.97  # of the squared error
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
        if context.guessed:
            return
        # With arrays, `fold-gains` corrects BatchNorm, since only then is the ADC there.
        corrects = any(graph.every(BatchNorm)) and not isinstance(graph.target, AnalogTarget)
        expected = norm_statistics(context.float_model(), context.batches) if corrects else {}
        _Reconstruction(graph, Influence(graph, context.batches, math.inf), expected).run(context.batches)

    def refit(self, graph: Graph, context: Context) -> None:
        """Weights stay as they are."""


class _Reconstruction(Inspection):
    def __init__(self, graph: Graph, influence: Influence, expected: Statistics) -> None:
        super().__init__(graph)
        self.influence, self.expected = influence, expected
        self.owners = Counter(each for _, each in graph.named_parameters(remove_duplicate=False))

    def norm(self, norm: BatchNorm, inputs: list[Tensor]) -> None:
        correct_norm(norm, inputs, self.expected.get(self.graph.key_of(norm)))

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        quantizer, influence = layer.weight_quantizer, self.influence.layers[layer]
        if not quantizer or quantizer.is_binary or len(x := _sampled_rows(layer, inputs, influence)) < _LEAST_POSITIONS:
            return
        fit = _Fit(layer, quantizer, x, _driven_share(layer, inputs), self.graph.target)
        # Tied weights serve other layers too, and pruned ones must stay zero.
        free = self.owners[layer.weight] == 1 and layer.mask is None and fit.matters()
        if free:
            fit.narrow()
        if isinstance(target := layer.target_in(self.graph.target), AnalogTarget):
            weights = fit.filters().movedim(1, -1).flatten(1)
            fit.widen(widenings(layer, weights, fit.steps.flatten() * quantizer.codes[1], inputs, influence, target))
        if free and quantizer.noise < 1 / quantizer.codes[1]:
            fit.round_in_turn()
        if fit.values is not fit.weights:
            layer.set_filters(fit.filters())
        quantizer.log_step.copy_(fit.steps.flatten().log())


class _Fit:
    """One layer's weights and steps. Each change is kept only if it does better on positions that it has not seen.

    Tensors are [group, block, ..., row]: a column's rows come in blocks, and only those of a block interact.
    """

    def __init__(self, layer: Layer, quantizer: Quantizer, x: Tensor, driven: float, target: Target) -> None:
        groups, self._largest, self._shape = layer.window.groups, quantizer.codes[1], layer.filters().shape
        x, self._unseen = _in_blocks(x.transpose(0, 1)).tensor_split([3 * len(x) // 4], 2)
        self.weights = self.values = _in_blocks(layer.filters().reshape(groups, -1, layer.rows))
        self.steps = quantizer.step().view(groups, 1, -1, 1).cpu()
        self._moments = x.mT @ x / x.shape[2]
        self._power = self._moments.diagonal(0, -1, -2).sum((1, 2))
        # Damping keeps the fit near the float weights in directions that the sample hardly covers.
        self._damping = ((_DAMPING + 0.1 * x.shape[3] / x.shape[2]) * self._power / layer.rows).view(-1, 1, 1)
        self._moments.diagonal(0, -1, -2).add_(self._damping)
        step = layer.source.step().item() if layer.source else 0.0
        costs = [range_cost(layer, target, power, step, driven) for power in self._power.tolist()]
        self._cost = torch.tensor(costs).view(-1, 1, 1, 1)

    def filters(self) -> Tensor:
        return self.values.transpose(1, 2).flatten(2)[..., : math.prod(self._shape[1:])].reshape(self._shape)

    def matters(self) -> bool:
        output_power = (self.weights.square() @ self._moments.diagonal(0, -1, -2)[..., None]).sum()
        return bool(self._power.all() and self._error(self.values, self.steps) > _NEGLIGIBLE * output_power)

    def narrow(self) -> None:
        values, ranges = _narrowed(
            self.weights, self._moments, self._cost / CLIPPING_WEIGHT, self.steps * self._largest
        )
        self._keep_if_better(values, (ranges / self._largest).where(ranges > 0, self.steps))

    def widen(self, factors: Tensor) -> None:
        self.steps = _as_stored(self.steps * factors.view(self.steps.shape))

    def round_in_turn(self) -> None:
        self._keep_if_better(_rounded_in_turn(self.values, self._moments, self.steps, self._largest), self.steps)

    def _keep_if_better(self, values: Tensor, steps: Tensor) -> None:
        if self._error(values, steps := _as_stored(steps)) < _WORTHWHILE * self._error(self.values, self.steps):
            self.values, self.steps = values, steps

    def _error(self, values: Tensor, steps: Tensor) -> float:
        """The outputs' squared error: from what the weights have become, and from the noise at these ranges."""
        change = (values / steps).round_().clamp_(-self._largest, self._largest).mul_(steps).sub_(self.weights)
        missed = self._unseen.transpose(1, 2).flatten(2) @ change.transpose(1, 2).flatten(2).mT
        elsewhere = (change.square() * self._damping[..., None]).sum()
        noise = self._cost - self._power.view(-1, 1, 1, 1) / (12 * self._largest**2)
        return (
            missed.square().mean(1).sum() + elsewhere + (noise * (steps * self._largest) ** 2).sum() / CLIPPING_WEIGHT
        ).item()


def _driven_share(layer: Layer, inputs: list[Tensor]) -> float:
    """How much of the input's power meets the cells' errors."""
    if not layer.plan.centred:
        return 1.0
    power = channel_means(layer, [x.square() for x in inputs]).sum().clamp(min=1e-30)
    return max(0.0, 1 - (channel_means(layer, inputs).square().sum() / power).item())


def _as_stored(steps: Tensor) -> Tensor:
    """A quantizer holds the logarithms."""
    return steps.log().double().exp().float()


def _sampled_rows(layer: Layer, inputs: list[Tensor], influence: LayerInfluence) -> Tensor:
    """[position, group, row], in the order of the data, with rows as the filters hold them.

    Each position counts as much as its errors matter to the output: more likely to be drawn, or else scaled.
    """
    rng, found = np.random.default_rng(0), []
    mean = torch.cat([torch.zeros(1), *(call for calls in influence.of_positions for call in calls)]).mean().item()
    for x, calls in zip(inputs, influence.of_positions, strict=True):
        patches = patches_of(x.movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
        count = len(patches.bases)
        weights = torch.cat(calls) / mean if mean and sum(map(len, calls)) == count else torch.ones(count)
        weights = weights.clamp(max=_MOST_WEIGHT)
        chance = (weights * (_POSITIONS / len(inputs)) / weights.sum().clamp(min=1e-30)).clamp(max=1)
        ids = np.flatnonzero(rng.random(count) < chance.numpy())
        rows = torch.from_numpy(patches.sample(ids).matrix(slice(None), slice(None)))
        found.append(rows * (weights[ids] / chance[ids] * len(ids) / count).sqrt()[:, None])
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
