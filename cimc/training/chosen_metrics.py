"""The metric that a user asks for: one of cimc's by name, a function, or an object in the manner of torchmetrics."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.data.batches import Data
from cimc.errors import CimcError, first_line, suggest
from cimc.ir.model import CompiledModel
from cimc.ir.signature import Tree
from cimc.training.labels import IGNORED, Wanted, main_output
from cimc.training.metrics import Metric, choose_metric

MetricLike = str | Callable[..., Any]

_READINGS: dict[str, Wanted] = {"auto": "auto", "mse": "values"}
_READINGS |= dict.fromkeys(("accuracy", "perplexity", "f1"), "classes")
_GATHERED = 2**28  # values of outputs, after which a user's function is called on what there is so far


class Tally(Protocol):
    """A metric over the batches of one pass."""

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        """`teacher` holds the float model's outputs, where there are no labels."""

    def value(self) -> float: ...


@dataclass(frozen=True)
class ChosenMetric:
    name: str
    rises: bool | None  # whether more is better; None where that is not known
    start: Callable[[], Tally]
    reads_labels: bool = True  # if not, it is always against the float model


def chosen_metric(model: CompiledModel, data: Data, metric: MetricLike) -> ChosenMetric:
    """What the `metric` argument of `cimc.evaluate` means for a model and its data."""
    if isinstance(metric, str):
        if metric == "cosine":
            return ChosenMetric("cosine", True, _Cosine, reads_labels=False)
        if metric not in _READINGS:
            raise CimcError(f"there is no metric {metric}", suggest(metric.lower(), [*_READINGS, "cosine"]))
        plain = choose_metric(model, data, _READINGS[metric])
        if metric == "perplexity" and not plain.labelled:
            raise CimcError("perplexity needs labels, and the data has none", "add labels, or use cosine")
        if metric in ("accuracy", "perplexity") and plain.labelled:
            plain = replace(plain, name=metric)
        if metric != "f1":
            return ChosenMetric(plain.name, plain.rises, partial(_Sum, plain))
        if plain.reading.kind == "values":
            raise CimcError("f1 needs classes, and there are no labels to give them", "add labels, or use cosine")
        return ChosenMetric("f1", True, partial(_F1, plain))
    if isinstance(metric, type) or not callable(metric):
        given = f"the class {metric.__name__}" if isinstance(metric, type) else f"of type {type(metric).__name__}"
        raise CimcError(
            f"the metric is {given}", "give a name, a function metric(output, labels), or a torchmetrics object"
        )
    name = getattr(metric.func if isinstance(metric, partial) else metric, "__name__", type(metric).__name__)
    name, rises = name.replace("<lambda>", "metric"), getattr(metric, "higher_is_better", None)
    if all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        return ChosenMetric(name, rises, partial(_Stateful, name, metric))
    return ChosenMetric(name, rises, partial(_Function, name, metric, model.signature.result))


class _Sum:
    def __init__(self, metric: Metric) -> None:
        self.metric, self.total, self.count = metric, 0.0, 0

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        terms, count = self.metric.summed(outputs, labels, teacher)
        self.total, self.count = self.total + terms.item(), self.count + count

    def value(self) -> float:
        return self.metric.score(self.total, self.count)


class _F1:
    """With two classes, that of class 1. With more, the mean over those that occur as a label or as an answer."""

    def __init__(self, metric: Metric) -> None:
        self.reading, self.binary = metric.reading, False
        self.hits, self.mentions = Counter[int](), Counter[int]()

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        scores = self.reading.scores(outputs)
        truth = (
            self.reading.scores(teacher).argmax(1).cpu() if labels is None else self.reading.classes(outputs, labels)
        )
        answers, truth = scores.argmax(1).cpu()[truth != IGNORED], truth[truth != IGNORED]
        self.binary = scores.shape[1] == 2
        self.hits.update(truth[answers == truth].tolist())
        self.mentions.update(truth.tolist() + answers.tolist())

    def value(self) -> float:
        scores = [2 * self.hits[key] / count for key, count in self.mentions.items() if key == 1 or not self.binary]
        return sum(scores) / max(len(scores), 1)


class _Cosine:
    """The mean over the samples, of the first float output."""

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        index = main_output(outputs)
        ours, theirs = (torch.atleast_2d(side[index]).flatten(1).double().cpu() for side in (outputs, teacher))
        cosines = functional.cosine_similarity(ours, theirs, eps=1e-100).masked_fill((ours == theirs).all(1), 1)
        self.total, self.count = self.total + cosines.sum().item(), self.count + len(cosines)

    def value(self) -> float:
        return self.total / self.count


class _Function:
    """It sees all the samples at once, since a metric such as AUC is no mean over batches.

    Outputs that do not stack, or are too many to hold, are scored in parts, each weighted by its samples.
    """

    def __init__(self, name: str, function: Callable[..., Any], result: Tree) -> None:
        self.name, self.function, self.result = name, function, result
        self.by_shape: dict[tuple[object, ...], list[list[Tensor]]] = defaultdict(list)
        self.gathered, self.total, self.count = 0, 0.0, 0

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        tensors = [torch.atleast_1d(each.cpu()) for each in (*outputs, *(teacher if labels is None else [labels]))]
        self.by_shape[len(outputs), labels is None, *(tensor.shape[1:] for tensor in tensors)].append(tensors)
        self.gathered += sum(tensor.numel() for tensor in tensors)
        if self.gathered >= _GATHERED:
            self._score_gathered()

    def _score_gathered(self) -> None:
        for (_, unlabelled, *_), batches in self.by_shape.items():
            joined = [torch.cat(column) for column in zip(*batches, strict=True)]
            tensors = iter(joined)
            output = self.result.fill(tensors)
            with _blaming(self.name):
                value = _number(self.function(output, self.result.fill(tensors) if unlabelled else next(tensors)))
            self.total, self.count = self.total + value * len(joined[0]), self.count + len(joined[0])
        self.by_shape.clear()
        self.gathered = 0

    def value(self) -> float:
        self._score_gathered()
        return self.total / self.count


class _Stateful:
    """A copy of the user's object gets the first float output of each batch."""

    def __init__(self, name: str, metric: Any) -> None:
        self.name, self.metric = name, copy.deepcopy(metric)
        for part in self.metric.cpu().modules() if isinstance(metric, nn.Module) else ():
            # Each rank scores chips of its own, which torchmetrics must not pool.
            vars(part)["distributed_available_fn"] = lambda: False
        self.metric.reset()

    def add(self, outputs: Sequence[Tensor], labels: Tensor | None, teacher: Sequence[Tensor]) -> None:
        index = main_output(outputs)
        output, wanted = outputs[index].cpu(), (teacher[index] if labels is None else labels).cpu()
        with _blaming(self.name):
            self.metric.update(output.view(wanted.shape) if output.shape == (*wanted.shape, 1) else output, wanted)

    def value(self) -> float:
        with _blaming(self.name):
            return _number(self.metric.compute())


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        found = f"values of shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ValueError(f"it gave {found}, not one number") from None


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's code may raise anything
        raise CimcError(
            f"the metric {name} failed: {first_line(error)}",
            "it gets the model's output, and the labels or else the float model's output; it must give one number",
        ) from error
