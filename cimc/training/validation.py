"""Scores a model on the held-out batches, always on the same noisy chips."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from cimc.data.batches import Labelled
from cimc.ir.graph import Graph, samples_in
from cimc.ir.model import evaluating, programmed
from cimc.ops import ranks
from cimc.ops.randomness import forked_randomness, reseed
from cimc.training.held_out import CHIPS
from cimc.training.losses import Objective

_LEAST_CHIPS = 4  # fewer batches than this are scored more than once
_FIRST_CHIP = 2**32  # far from the seeds that `cimc eval` uses
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Score:
    losses: tuple[float, ...]  # the training objective on each chip, for that chip's share of the samples
    metric: float | None  # over all of them; None for a loss of the user's own
    rises: bool  # whether a higher metric is better

    @property
    def loss(self) -> float:
        mean = sum(self.losses) / len(self.losses)
        return mean if math.isfinite(mean) else math.inf

    @property
    def value(self) -> float:
        """What is shown to the user."""
        return self.loss if self.metric is None else self.metric

    def gains_on(self, start: "Score") -> bool:
        """Whether the loss is lower by more than chance explains, and the metric is no worse."""
        if self.loss == math.inf or start.loss == math.inf:
            return self.loss < start.loss
        if not (self.value >= start.value if self.rises else self.value <= start.value):
            return False
        gains = [before - after for before, after in zip(start.losses, self.losses, strict=True)]
        standard_error = statistics.stdev(gains) / math.sqrt(len(gains))
        return min(gains) > 0 or statistics.fmean(gains) > _STANDARD_ERRORS * standard_error


class Validation:
    """Each chip gets its own share of the batches, so one pass averages over chips as well as over samples."""

    def __init__(self, objective: Objective, batches: Sequence[Labelled]) -> None:
        self.objective, self.model, self.metric = objective, objective.model, objective.metric
        self.samples = sum(samples_in(batch) for batch, _ in batches)
        chips = min(max(len(batches), _LEAST_CHIPS), CHIPS)
        self._shares = [batches[chip % len(batches) :: chips] for chip in range(chips)]

    def score(self, in_float: bool = False) -> Score:
        """Of the compiled model, or of its float model. Every rank must call this, and gets the same."""
        graph = self.model.reference if in_float else self.model.graph
        results = []
        with forked_randomness(graph.device), evaluating(graph), evaluating(self.model.reference):
            for index, batches in enumerate(self._shares):
                reseed(seed := _FIRST_CHIP + ranks.rank() * CHIPS + index)  # a user's loss may draw numbers
                with programmed(self.model, seed):
                    results.append(self._summed(graph, batches))
        losses, terms, counts = zip(*(result for of_rank in ranks.gathered(results) for result in of_rank), strict=True)
        if self.metric is None:
            return Score(losses, None, rises=False)
        return Score(losses, self.metric.score(sum(terms), sum(counts)), self.metric.rises)

    def _summed(self, graph: Graph, batches: Sequence[Labelled]) -> tuple[float, float, int]:
        """The mean loss, the sum of the metric's terms, and how many of those count."""
        # A float model that is itself trained is no yardstick, so such a run is judged by the labels alone.
        by_labels = bool(self.objective.recipe.stages.float)
        losses, sizes, terms, count = [], [], 0.0, 0
        for batch, labels in batches:
            batch, labels = tuple(tensor.to(graph.device) for tensor in batch), None if labels is None else labels.cpu()
            outputs, own_outputs = self.objective.outputs(graph, batch)
            teacher = None if by_labels else self.objective.teacher(batch, labels)
            losses.append(self.objective(outputs, labels, teacher, own_outputs).item())
            sizes.append(samples_in(batch))
            if self.metric:
                summed, counted = self.metric.summed(outputs, labels, teacher or ())
                terms, count = terms + summed.item(), count + counted
        return sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes), terms, count
