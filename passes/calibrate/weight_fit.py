"""For `reconstruct`: one layer's weights, refitted to narrower ranges and rounded so that their errors cancel."""

import math

import torch
from torch import Tensor

from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.curvature import Moments, Probes, in_blocks

_BOLDNESS = (0.07, 0.25, 0.6, 1.5, 4)  # factors on what a range costs, tried in turn
_ITERATIONS, _STIFFNESS = 6, 0.1  # of ADMM; the second is a share of the moments' diagonal
_STRIP = 48  # rows rounded between two updates of the rest
_LEFT_BY_ROUNDING_IN_TURN = 0.4  # of the harm of rounding, typically
_WORTHWHILE = 0.97  # of the harm
_NEGLIGIBLE = 5e-6  # harm to the output, on the probes' quarter of the samples


class WeightFit:
    """`values` and `steps` start as the layer's, and take a change only if the probes show less harm for it.

    Tensors are [group, block, column, row]. `noise` is the variance of a weight's error for a range of 1.
    """

    def __init__(
        self,
        layer: Layer,
        quantizer: Quantizer,
        moments: Moments,
        probes: list[Probes],
        noise: float,
        mean_is_free: bool,
    ) -> None:
        groups, self._largest, self._shape = layer.window.groups, quantizer.codes[1], layer.filters().shape
        self.weights = self.values = in_blocks(layer.filters().reshape(groups, -1, layer.rows).cpu())
        self.steps = quantizer.step().view(groups, 1, -1, 1).cpu()
        self.rounding_matters = quantizer.noise < 1 / self._largest  # else the cells' errors drown it
        self._moments, self._noise = moments.steadied(mean_is_free), noise
        self._narrowing: _Narrowing | None = None
        self._columns, self._probes, sums = map(torch.cat, zip(*probes, strict=True))
        self._powers = self._probes.square().sum(1)
        if not mean_is_free:
            self._probes += sums[:, None] * moments.means[self._columns // (layer.columns // groups)]

    def filters(self) -> Tensor:
        return self._as_matrix(self.values).reshape(self._shape)

    def matters(self) -> bool:
        return self._harm_when_rounded(self.values) > _NEGLIGIBLE

    def narrow(self) -> None:
        """Further and further, for as long as that does better."""
        cost = self._noise + 1 / (12 * self._largest**2)  # of a range of 1, as the moments' trace is 1
        narrowing = _Narrowing(self.weights, self._moments, self.steps * self._largest)
        least = self._expected_harm(self.values, self.steps)
        for boldness in _BOLDNESS:
            values, ranges = narrowing.solved(cost * boldness)
            steps = _as_stored((ranges / self._largest).where(ranges > 0, self.steps))
            if not (harm := self._expected_harm(values, steps)) < _WORTHWHILE * least:
                break
            self.values, self.steps, self._narrowing, least = values, steps, narrowing, harm

    def widen(self, factors: Tensor) -> None:
        """A column with a wider range gets back some of what it had lost."""
        self.steps = _as_stored(self.steps * factors.view(self.steps.shape))
        if self._narrowing and (factors > 1).any():
            self._narrowing.ranges = self.steps * self._largest
            values, _ = self._narrowing.solved(None)
            if self._harm(values, self.steps) < self._harm(self.values, self.steps):
                self.values = values

    def round_in_turn(self) -> None:
        values = _rounded_in_turn(self.values, self._moments, self.steps, self._largest)
        if self._harm_when_rounded(values) < _WORTHWHILE * self._harm_when_rounded(self.values):
            self.values = values

    def _harm(self, values: Tensor, steps: Tensor) -> float:
        """Of what the weights have become, and of the noise at these ranges."""
        ranges = steps * self._largest
        change = self._as_matrix(values.clamp(-ranges, ranges).sub_(self.weights))[self._columns]
        return change.mul_(self._probes).sum(1).square().sum().item() + self._noise * self._harm_of_errors(ranges)

    def _harm_of_errors(self, sigmas: Tensor) -> float:
        """Of independent errors of the weights, with a sigma for each column."""
        return (sigmas.flatten()[self._columns].square() @ self._powers).item()

    def _harm_when_rounded(self, values: Tensor) -> float:
        return self._harm((values / self.steps).round_().mul_(self.steps), self.steps)

    def _expected_harm(self, values: Tensor, steps: Tensor) -> float:
        """Once the values will have been rounded."""
        share = _LEFT_BY_ROUNDING_IN_TURN if self.rounding_matters else 1
        return self._harm(values, steps) + share * self._harm_of_errors(steps) / 12

    def _as_matrix(self, values: Tensor) -> Tensor:
        """[column, row]"""
        return values.transpose(1, 2).flatten(2).flatten(0, 1)[:, : math.prod(self._shape[1:])]


def _as_stored(steps: Tensor) -> Tensor:
    """A quantizer holds the logarithms."""
    return steps.log().double().exp().float()


def _inverse(moments: Tensor) -> Tensor:
    """In float64, as the moments' directions differ in size by millions."""
    return torch.cholesky_inverse(torch.linalg.cholesky(moments.double()))


class _Narrowing:
    """For each column, the v and r that minimise `(v - w)ᵀ moments (v - w) + cost · r²` with `|v| ≤ r`, by ADMM."""

    def __init__(self, weights: Tensor, moments: Tensor, ranges: Tensor) -> None:
        stiffness = _STIFFNESS * moments.diagonal(0, -1, -2)
        self._weights, self.ranges, self._stiffness = weights, ranges, stiffness[..., None]
        self._pull = self._stiffness * _inverse(moments + stiffness.diag_embed()).float()
        self._held, self._debt = weights.clamp(-ranges, ranges), torch.zeros_like(weights)

    def solved(self, cost: float | None) -> tuple[Tensor, Tensor]:
        """v and r, starting from the last solution. Without a cost, r stays as `ranges` has it."""
        for _ in range(_ITERATIONS):
            wanted = (self._held.sub(self._debt).sub_(self._weights) @ self._pull).add_(self._weights).add_(self._debt)
            if cost is not None:
                self._choose_ranges(wanted.abs(), cost)
            self._held = wanted.clamp(-self.ranges, self.ranges)
            self._debt = wanted.sub_(self._held)
        return self._held, self.ranges

    def _choose_ranges(self, sizes: Tensor, cost: float) -> None:
        """Newton's step toward the range at which cutting more costs what it saves."""
        self.ranges = self.ranges.minimum(0.95 * sizes.amax((1, 3), keepdim=True))
        cut = torch.gt(sizes, self.ranges, out=torch.empty_like(sizes))
        count = (cut @ self._stiffness).sum(1, keepdim=True)
        self.ranges = (cut.mul_(sizes) @ self._stiffness).sum(1, keepdim=True) / (cost + count)


def _rounded_in_turn(weights: Tensor, moments: Tensor, steps: Tensor, largest: int) -> Tensor:
    """Round row by row, and let the later rows absorb each error (as GPTQ does). Returns the values before rounding."""
    factor = torch.linalg.cholesky(_inverse(moments), upper=True).float()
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
