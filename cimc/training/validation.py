"""Scores a model on the held-out batches, always on the same noisy chips."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from cimc.data.batches import Labelled
from cimc.ir.graph import Graph, samples_in
from cimc.ir.model import evaluating, programmed
from cimc.ops import ranks
from cimc.ops.randomness import forked_randomness, reseed
from cimc.training.chosen_metrics import ChosenMetric, Tally
from cimc.training.held_out import CHIPS
from cimc.training.labels import IGNORED, Reading
from cimc.training.losses import Objective

_LEAST_CHIPS = 4  # fewer batches than this are scored more than once
_FIRST_CHIP = 2**32  # far from the seeds that `cimc eval` uses
_STANDARD_ERRORS = 2
_TEMPERATURE = 4
_MASKED = -1e4  # stands for a logit of minus infinity


@dataclass(frozen=True)
class Score:
    losses: tuple[float, ...]  # the training objective on each chip, for that chip's share of the samples
    metric: float | None  # over all of them; None for a loss of the user's own
    rises: bool  # whether a higher metric is better
    # Where the metric is accuracy: that of each chip, and its divergence from float at the best scale of the logits.
    accuracies: tuple[float, ...] = ()
    divergences: tuple[float, ...] = ()
    unranked: float | None = None  # a metric of the user's that does not say which way is better; it is only shown

    @property
    def loss(self) -> float:
        mean = sum(self.losses) / len(self.losses)
        return mean if math.isfinite(mean) else math.inf

    @property
    def value(self) -> float:
        """What must not get worse."""
        return self.loss if self.metric is None else self.metric

    @property
    def shown(self) -> float:
        return self.value if self.unranked is None else self.unranked

    def gains_on(self, start: "Score") -> bool:
        """Whether the loss is lower, the metric is no worse, and the gain is more than chance explains."""
        if self.loss == math.inf or start.loss == math.inf:
            return self.loss < start.loss
        no_worse = self.value >= start.value if self.rises else self.value <= start.value
        if not (no_worse and self.loss < start.loss):
            return False
        if not self.accuracies:
            return _clearly_above(start.losses, self.losses)
        # The loss is no evidence here: it also falls when the logits' scale is mended, which changes no answer.
        if self.divergences and _clearly_above(start.divergences, self.divergences):
            return True
        return _clearly_above(self.accuracies, start.accuracies)


def _clearly_above(higher: Sequence[float], lower: Sequence[float]) -> bool:
    """A paired comparison, chip by chip."""
    differences = [high - low for high, low in zip(higher, lower, strict=True)]
    standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
    return min(differences) > 0 or statistics.fmean(differences) > _STANDARD_ERRORS * standard_error


@dataclass
class _Sums:
    """Over the batches of one chip."""

    loss: float = 0.0  # each batch's, times its samples
    samples: int = 0
    terms: float = 0.0  # of the metric
    count: int = 0  # of those terms
    divergence: float | None = None


class Validation:
    """Each chip gets its own share of the batches, so one pass averages over chips as well as over samples."""

    def __init__(self, objective: Objective, batches: Sequence[Labelled], chosen: ChosenMetric | None = None) -> None:
        """`chosen` takes the place of the metric that the labels suggest."""
        self.objective, self.model, self.metric, self.chosen = objective, objective.model, objective.metric, chosen
        self.name = chosen.name if chosen else self.metric.name if self.metric else None
        self.samples = sum(samples_in(batch) for batch, _ in batches)
        chips = min(max(len(batches), _LEAST_CHIPS), CHIPS)
        self._shares = [batches[chip % len(batches) :: chips] for chip in range(chips)]

    def score(self, in_float: bool = False) -> Score:
        """Of the compiled model, or of its float model. Every rank must call this, and gets the same."""
        graph = self.model.reference if in_float else self.model.graph
        results, tally = [], self.chosen.start() if self.chosen else None
        with forked_randomness(graph.device), evaluating(graph), evaluating(self.model.reference):
            for index, batches in enumerate(self._shares):
                reseed(seed := _FIRST_CHIP + ranks.rank() * CHIPS + index)  # a user's loss may draw numbers
                with programmed(self.model, seed):
                    results.append(self._summed(graph, batches, tally))
        score = self._usual_score([sums for of_rank in ranks.gathered(results) for sums in of_rank])
        if not (self.chosen and tally):
            return score
        value = statistics.fmean(ranks.gathered(tally.value()))
        moving_yardstick = self.objective.recipe.stages.float and not self.chosen.reads_labels
        if self.chosen.rises is None or moving_yardstick:
            return replace(score, unranked=value)
        return replace(score, metric=value, rises=self.chosen.rises)

    def _usual_score(self, chips: list[_Sums]) -> Score:
        losses = tuple(chip.loss / chip.samples for chip in chips)
        if self.metric is None:
            return Score(losses, None, rises=False)
        metric = self.metric.score(sum(chip.terms for chip in chips), sum(chip.count for chip in chips))
        if self.metric.name != "accuracy":
            return Score(losses, metric, self.metric.rises)
        accuracies = tuple(chip.terms / max(chip.count, 1) for chip in chips)
        divergences = tuple(chip.divergence / max(chip.count, 1) for chip in chips if chip.divergence is not None)
        return Score(losses, metric, True, accuracies, divergences)

    def _summed(self, graph: Graph, batches: Sequence[Labelled], tally: Tally | None) -> _Sums:
        # A float model that is itself trained is no yardstick, so such a run is judged by the labels alone.
        by_labels = bool(self.objective.recipe.stages.float)
        sums = _Sums()
        for batch, labels in batches:
            batch = tuple(tensor.to(graph.device) for tensor in batch)
            labels = None if labels is None else labels.cpu()
            outputs, own_outputs = self.objective.outputs(graph, batch)
            teacher = None if by_labels else self.objective.teacher(batch, labels)
            sums.loss += self.objective(outputs, labels, teacher, own_outputs).item() * samples_in(batch)
            sums.samples += samples_in(batch)
            if tally and self.chosen and self.chosen.reads_labels and labels is not None:
                tally.add(outputs, labels, ())
            elif tally:
                tally.add(outputs, None, teacher or self.model.reference(*batch))
            if self.metric is None:
                continue
            terms, count = self.metric.summed(outputs, labels, teacher or ())
            sums.terms, sums.count = sums.terms + terms.item(), sums.count + count
            if self.metric.name == "accuracy" and teacher and labels is not None:
                divergence = _rescaled_divergence(self.metric.reading, outputs, labels, teacher)
                sums.divergence = (sums.divergence or 0.0) + divergence
        return sums


def _rescaled_divergence(
    reading: Reading, outputs: Sequence[Tensor], labels: Tensor, teacher: Sequence[Tensor]
) -> float:
    """The summed KL divergence from the float model, once the logits have the size of its own.

    It shows what a count of hits would need thousands of samples for. Both are softened, since the float model is sure
    of the samples that it has learnt, and the few others would decide alone.
    """
    counted = reading.classes(outputs, labels) != IGNORED
    logits = (reading.scores(side).cpu()[counted].double().clamp(min=_MASKED) for side in (outputs, teacher))
    ours, theirs = ((each - each.mean(1, keepdim=True)) / _TEMPERATURE for each in logits)
    ours, theirs = (ours * (theirs.norm() / ours.norm().clamp(min=1e-300))).log_softmax(1), theirs.log_softmax(1)
    return (theirs.exp() * (theirs - ours)).sum().item()
