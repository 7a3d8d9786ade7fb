"""Measures, as `importance` does for the columns, how much errors of the inputs harm a graph's output."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, fx

from cimc.ir.graph import Batch, Graph, samples_in
from cimc.kernels.patches import patches_of
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.cliffs import Cliff
from cimc.passes.calibrate.importance import INPUT_CLIPPING_WEIGHT
from cimc.passes.calibrate.weight_influence import WeightInfluence

PER_OCTAVE = 4  # ranges that can be told apart
_BELOW, _ABOVE = 20 * PER_OCTAVE, 8 * PER_OCTAVE  # bins on either side of a quantizer's present range
_MOST_SAMPLES = 256
_POSITIONS = 256  # of each layer's input, kept to simulate its ADC
_LEAST_SHARE = 0.25  # of the harm that errors would do if they were independent
SAMPLED_COLUMNS, _SAMPLED_ROWS = 32, 576


class InputInfluence:
    """A quantizer's input by size, in bins whose edges are the ranges to choose from."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.signed, self.present = quantizer.signed, quantizer.step().item() * quantizer.codes[1]
        self.ranges = self.present * torch.exp2(torch.arange(-_BELOW, _ABOVE + 1).double() / PER_OCTAVE)
        self._power = torch.zeros(len(self.ranges) + 1, dtype=torch.float64)  # Σ g², in each bin
        self._counts = torch.zeros_like(self._power)
        self.cliff = Cliff()
        # The harm of clipping at each range, and of rounding to zero all that lies below it.
        self._clipped, self._crushed = torch.zeros(2, len(self.ranges), dtype=torch.float64)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        """Errors that follow from the values add up over a sample, so each sample is summed before it is squared."""
        x, gradient = (each.reshape(len(each) if each.ndim > 1 else 1, -1) for each in (x, gradient))
        sizes, outward = x.abs() if self.signed else x.clamp(min=0), gradient * x.sign()
        octaves = (sizes / self.present).clamp_(min=2.0**-30).log2_().nan_to_num_(0)
        bins = octaves.mul_(PER_OCTAVE).add_(_BELOW + 1).clamp_(0, len(self.ranges)).long()
        power, pull, moment = (
            values.new_zeros(len(x), len(self._power)).scatter_add_(1, bins, values).double().cpu()
            for values in (outward.square(), outward, outward * sizes)
        )
        self._power += power.sum(0)
        self._counts += bins.flatten().bincount(minlength=len(self._counts)).cpu()
        below = moment.cumsum(1)[:, :-1]
        above, pull_above = (each.flip(1).cumsum(1).flip(1)[:, 1:] for each in (moment, pull))
        self._clipped += (above - pull_above * self.ranges).square().sum(0)
        self._crushed += below.square().sum(0)

    def harm(self, largest_code: int) -> Tensor:
        """For each of `ranges`: of clipping, of values that round to zero, and of the others' rounding."""
        own, running = torch.arange(len(self.ranges)), self._power.cumsum(0)
        half_step = (own - round(PER_OCTAVE * np.log2(2 * largest_code))).clamp(min=0)
        rounding = (running[own] - running[half_step]) * (self.ranges / largest_code) ** 2 / 12
        # Before a normalisation, shrinking all values is harmless to first order. Each one's own error still tells.
        sizes = torch.cat([self.ranges[:1] * 0, self.ranges])  # the least of each bin
        beyond = (sizes - self.ranges[:, None]).clamp(min=0)
        cut = INPUT_CLIPPING_WEIGHT * beyond.square() @ self._power
        of_cliff = self.cliff.harm_of(sizes, beyond, self._counts)
        lost = (self._power * sizes.square()).cumsum(0)[half_step]
        together = INPUT_CLIPPING_WEIGHT * self._clipped + self._crushed[half_step]
        return together.maximum(_LEAST_SHARE * (cut + lost)).maximum(of_cliff) + rounding

    @property
    def present_index(self) -> int:
        return _BELOW


class Influence(WeightInfluence):
    """Of each quantizer's input and of each layer, on a sample of the batches."""

    def __init__(self, graph: Graph, batches: Sequence[Batch]) -> None:
        self.inputs: dict[Quantizer, InputInfluence] = {}
        self.rows = defaultdict[Layer, list[Tensor]](list)  # [position, group, row]: of some groups and rows
        batches = batches[: int(np.searchsorted(np.cumsum(list(map(samples_in, batches))), _MOST_SAMPLES)) + 1]
        self._positions, self._rng = -(-_POSITIONS // len(batches)), np.random.default_rng(0)
        super().__init__(graph, batches)

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        if sum(map(len, self.rows[layer])) < _POSITIONS:
            self.rows[layer].append(self._sample(layer, x))
        return super().product(node, layer, x)

    def before_rounding(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer not in self.inputs:
            self.inputs[quantizer] = InputInfluence(quantizer)
        values, x = x.detach(), x + self._anchor
        x.register_hook(lambda gradient: self.inputs[quantizer].add(values, gradient.nan_to_num(0, 0, 0)))
        return x

    def _sample(self, layer: Layer, x: Tensor) -> Tensor:
        patches = patches_of(x.detach().movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
        chosen = patches.sample(self._rng.permutation(len(patches.bases))[: self._positions])
        groups, rows = sampled_part(layer)
        pieces = [chosen.matrix(slice(None), slice(group * layer.rows, group * layer.rows + rows)) for group in groups]
        return torch.from_numpy(np.stack(pieces, 1))


def sampled_part(layer: Layer) -> tuple[range, int]:
    """The groups that speak for a layer's partial sums, and how many of their first rows."""
    groups = layer.window.groups
    return range(0, groups, -(-groups // SAMPLED_COLUMNS)), min(layer.rows, _SAMPLED_ROWS)
