"""For `reconstruct`: which changes of a column's weights harm the model's output, and which do not.

The second moments of a layer's inputs would say that, if each position's error counted alone. But a change of the
weights shifts all positions of a sample alike, and pooling then adds those shifts up. The second moments of the
weights' gradients have that in them, and so they take the inputs' place.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from cimc.ir.graph import Batch, Graph
from cimc.ops.layer import Layer
from cimc.passes.calibrate.weight_influence import WeightInfluence
from cimc.progress import Track

_BLOCK = 576  # rows that can make up for one another; the work grows with it
_GRADIENTS_A_ROW, _LEAST_GRADIENTS = 16, 256  # wanted for each block
_MOST_POWER = 10  # of one gradient, against the mean
_LEAST_DOUBT, _DOUBT = 0.005, 0.1  # the diagonal's share; the second where there is one gradient for each row
_MOST_OF_MEANS = 100  # against the trace; in float32, more would drown the rest
_LEAST_PASSES = 3
_UNSEEN = 1 / 4  # of the passes: the last ones, which give the probes
_LEAST_POSITIONS = 32
_PROBES = 1024  # of each layer


def in_blocks(rows: Tensor) -> Tensor:
    """From [group, count, row] to [group, block, count, row], filled up with zeros."""
    blocks = -(-rows.shape[-1] // _BLOCK)
    padded = functional.pad(rows, [0, -rows.shape[-1] % blocks])
    return padded.unflatten(-1, (blocks, -1)).transpose(1, 2).contiguous()


class Moments:
    """Of one layer, and shared by its columns. They are what a fit goes by."""

    def __init__(self, layer: Layer, means: Tensor) -> None:
        taps = math.prod(layer.window.kernel)
        self.means = means.view(layer.window.groups, -1).repeat_interleave(taps, 1).cpu()  # [group, row]
        groups, blocks, _, size = in_blocks(self.means[:, None]).shape
        self._sums = torch.zeros(groups, blocks, size, size)
        self._of_means = torch.zeros(groups, 1, 1, 1)  # the squared gradients of the bias
        self._gradients = self.positions = 0

    def add(self, gradients: Tensor, sums: Tensor) -> None:
        """`gradients` are [group, count, row] for centred inputs, and `sums` are those of the bias."""
        powers = gradients.square().sum(2, keepdim=True)
        scales = (_MOST_POWER * powers.mean(1, keepdim=True) / powers.clamp(min=1e-37)).clamp(max=1).sqrt()
        rows = in_blocks(gradients * scales)
        self._sums += (rows.mT @ rows).cpu()
        self._of_means += (sums * scales[..., 0]).square().sum(1).view(-1, 1, 1, 1).cpu()
        self._gradients += gradients.shape[1]

    def suffice(self) -> bool:
        return self.positions >= _LEAST_POSITIONS and self._gradients > 0 and bool(self._sums.isfinite().all())

    def steadied(self, mean_is_free: bool) -> Tensor:
        """[group, block, row, row], with a trace of 1 in each group, and nearer a diagonal the smaller the sample.

        That keeps a fit near the float weights in the directions that the sample hardly covers. Unless a BatchNorm
        will make up for a shift of the output's mean, that shift counts on top.
        """
        traces = self._sums.diagonal(0, -1, -2).sum((1, 2)).view(-1, 1, 1, 1)
        blocks, size = self._sums.shape[1:3]
        # A group that the sample says nothing of is taken to have even and independent inputs.
        moments = (self._sums / traces).where(traces > 0, torch.eye(size) / (blocks * size))
        doubt = _LEAST_DOUBT + _DOUBT * size / min(self._gradients, self.positions)
        diagonal = moments.diagonal(0, -1, -2)
        diagonal.add_(diagonal + 1 / (blocks * size), alpha=doubt / 2)
        moments /= 1 + doubt
        if not mean_is_free:
            means = in_blocks(self.means[:, None])
            most = _MOST_OF_MEANS / means.square().sum((1, 2, 3), keepdim=True).clamp(min=1e-30)
            moments += (self._of_means / traces.clamp(min=1e-30)).minimum(most) * (means.mT @ means)
        return moments


class Probes(NamedTuple):
    """Gradients of single columns on samples that the moments lack, drawn by their size. They judge a fit.

    Shared moments cannot: a large weight often meets its input just where its own column matters.
    """

    columns: Tensor
    gradients: Tensor  # [probe, row], for centred inputs
    sums: Tensor  # those of the bias


class Curvature(WeightInfluence):
    """`moments` has those of each layer with quantized weights that the output depends on."""

    def __init__(self, graph: Graph, batches: Sequence[Batch], track: Track) -> None:
        self.moments: dict[Layer, Moments] = {}
        self.probes = defaultdict[Layer, list[Probes]](list)
        repeats = -(-_LEAST_PASSES // len(batches))  # each has a random gradient of its own
        passes = [batch for batch in batches for _ in range(repeats)]
        self._passes, self._done, self._repeats = len(passes), 0, repeats
        self._probing = max(1, int(_UNSEEN * len(passes)))
        super().__init__(graph, passes, track)

    @property
    def _unseen(self) -> bool:
        return self._done >= self._passes - self._probing

    def measure(self, batch: Batch, share: float) -> None:
        super().measure(batch, share)
        self._done += 1

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        result, means = super().product(node, layer, x), self.layers[layer].means
        if layer.weight_quantizer and means is not None:
            if layer not in self.moments:
                self.moments[layer] = Moments(layer, means)
            if not (self._unseen or self._done % self._repeats):
                self.moments[layer].positions += result.numel() // layer.columns
        return result

    def _wanted(self, layer: Layer) -> int:
        """How many gradients of a column one pass is to give."""
        return -(-max(_GRADIENTS_A_ROW * min(layer.rows, _BLOCK), _LEAST_GRADIENTS) // self._passes)

    def parts_of(self, layer: Layer) -> int:
        return -(-self._wanted(layer) * layer.window.groups // layer.columns)

    def add_gradients(self, layer: Layer, centred: Tensor, sums: Tensor) -> None:
        super().add_gradients(layer, centred, sums)
        if layer.weight_quantizer:
            # A column's errors grow with its step, so that is what it counts by.
            steps = layer.weight_quantizer.step().detach()
            add = self._add_probes if self._unseen else self._add_moments
            add(layer, centred.flatten(2), sums, steps / steps.max())

    def _add_moments(self, layer: Layer, gradients: Tensor, sums: Tensor, scales: Tensor) -> None:
        groups = layer.window.groups
        some = torch.randperm(layer.columns // groups)[: -(-2 * self._wanted(layer) // len(sums))]
        columns = (torch.arange(groups)[:, None] * (layer.columns // groups) + some).to(scales.device)
        gradients, sums = gradients[:, columns] * scales[columns, None], sums[:, columns] * scales[columns]
        self.moments[layer].add(gradients.transpose(0, 1).flatten(1, 2), sums.transpose(0, 1).flatten(1))

    def _add_probes(self, layer: Layer, gradients: Tensor, sums: Tensor, scales: Tensor) -> None:
        sizes = (gradients.norm(dim=2) * scales).square().flatten()
        chances = (sizes / sizes.sum().clamp(min=1e-37) * _PROBES / self._probing).clamp(max=1)
        drawn = (torch.rand(len(chances)).to(chances.device) < chances).nonzero()[:, 0]
        weights = chances[drawn].rsqrt()
        probes = (
            drawn % layer.columns,
            gradients.flatten(0, 1)[drawn] * weights[:, None],
            sums.flatten()[drawn] * weights,
        )
        self.probes[layer].append(Probes(*(each.cpu() for each in probes)))
