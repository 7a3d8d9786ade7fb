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


@dataclass(frozen=True)
class Score:
    losses: tuple[float, ...]  # the training objective on each chip, for that chip's share of the samples
    metric: float | None  # over all of them; None for a loss of the user's own
    rises: bool  # whether a higher metric is better
    # Where the metric is accuracy: that of each chip, and the accuracy that the float model expects of its answers.
    accuracies: tuple[float, ...] = ()
    expected_accuracies: tuple[float, ...] = ()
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
        if self.expected_accuracies and _clearly_above(self.expected_accuracies, start.expected_accuracies):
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
    expected_hits: float | None = None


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
        expected = tuple(chip.expected_hits / max(chip.count, 1) for chip in chips if chip.expected_hits is not None)
        return Score(losses, metric, True, accuracies, expected)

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
                hits = _expected_hits(self.metric.reading, outputs, labels, teacher)
                sums.expected_hits = (sums.expected_hits or 0.0) + hits
        return sums


def _expected_hits(reading: Reading, outputs: Sequence[Tensor], labels: Tensor, teacher: Sequence[Tensor]) -> float:
    """The sum of the probabilities that the float model gives to the answers in `outputs`.

    It is less noisy than a count of hits, since an answer that flips between two likely classes costs little.
    """
    answers = reading.scores(outputs).argmax(1, keepdim=True)
    probabilities = reading.scores(teacher).softmax(1).gather(1, answers)[:, 0].cpu()
    return probabilities[reading.classes(outputs, labels) != IGNORED].double().sum().item()
