"""Tries what clipping the inputs' rare huge values does to a graph's output.

Gradients cannot tell. A huge value often ends in a normalisation, where a small change is harmless and a large one may
be ruin. Several layers may also feed the same one, so that each alone can be clipped, but not all of them. The first
token of a language model is such a case.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cimc.analysis.distance import harm_between
from cimc.ir.graph import Batch, Graph
from cimc.ir.inspection import Unrounded
from cimc.ir.model import evaluating
from cimc.ops.quantizer import Quantizer

HUGE = 2.5  # against the ordinary size
_MOST_TRIALS = 12
_HARMLESS = 0.002


def ordinary_size(peaks: Tensor) -> float:
    """The upper quartile of the positions' largest values."""
    return peaks.kthvalue(1 + 3 * len(peaks) // 4).values.item()


class Cliff(NamedTuple):
    ordinary: float = math.inf
    harm: float = 0.0  # of cutting the huge values down to the ordinary size

    def harm_of(self, sizes: Tensor, cuts: Tensor, counts: Tensor | float = 1) -> Tensor:
        """Of taking `cuts[..., value]` off values of these sizes, each of which stands for `counts`."""
        counts = (sizes > HUGE * self.ordinary) * counts
        tried = ((sizes - self.ordinary).clamp(min=0).square() * counts).sum().clamp(min=1e-30)
        return ((cuts.square() * counts).sum(-1) / tried).square() * self.harm


class _Outliers(Unrounded):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.ordinary: dict[Quantizer, float] = {}
        self.excess: dict[Quantizer, float] = {}  # the largest value against that

    def before_rounding(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if quantizer.factors is not None and x.numel():
            peaks = x.abs().amax(-quantizer.factors.ndim).flatten()
            ordinary = ordinary_size(peaks)
            if 0 < HUGE * ordinary < peaks.max():
                self.ordinary[quantizer], self.excess[quantizer] = ordinary, peaks.max().item() / ordinary
        return x


class _Clipping(Unrounded):
    def __init__(self, graph: Graph, ordinary: Mapping[Quantizer, float]) -> None:
        super().__init__(graph)
        self.ordinary = ordinary

    def before_rounding(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        size = self.ordinary.get(quantizer)
        return x if size is None else torch.where(x.abs() > HUGE * size, x.sign() * size, x)


def cliffs_of(graph: Graph, batches: Sequence[Batch]) -> dict[Quantizer, Cliff]:
    """For the inputs with the hugest values: the harm that clipping each adds, once the others are clipped."""
    batch, outliers = min(batches, key=lambda batch: batch[0].numel()), _Outliers(graph)

    def harm(clipped: Mapping[Quantizer, float]) -> float:
        (outputs,) = graph.run_nodes([batch], _Clipping(graph, clipped).visit)
        return harm_between(outputs, wanted).nan_to_num(1).item()

    with evaluating(graph):
        (wanted,) = graph.run_nodes([batch], outliers.visit)
        hugest = sorted(outliers.excess, key=outliers.excess.__getitem__)[-_MOST_TRIALS:]
        every = {quantizer: outliers.ordinary[quantizer] for quantizer in hugest}
        if not every or (of_all := harm(every)) < _HARMLESS:
            return {}
        return {
            spared: Cliff(size, max(0, of_all - harm({other: every[other] for other in every if other is not spared})))
            for spared, size in every.items()
        }
