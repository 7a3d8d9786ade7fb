"""How a model's outputs are scored."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cimc.errors import CimcError
from cimc.preprocessing import Preprocessing


@dataclass(frozen=True)
class Metric:
    name: str
    terms: Callable[[Tensor, Tensor], Tensor]  # from an output and what it should be; the score is about their mean
    finish: Callable[[float], float] = float


def main_output(outputs: Sequence[Tensor]) -> Tensor:
    """The first float output is the one that labels describe."""
    return next((each for each in outputs if each.is_floating_point()), outputs[0])


def by_class(scores: Tensor, labels: Tensor) -> Tensor:
    """Class scores with the classes on axis 1, as cross-entropy takes them. One logit stands for two classes."""
    if scores.shape in (labels.shape, (*labels.shape, 1)):
        scores = functional.pad(scores.reshape(*labels.shape, 1), [1, 0])
    if scores.shape[:-1] == labels.shape:
        scores = scores.movedim(-1, 1)
    if (*scores.shape[:1], *scores.shape[2:]) != labels.shape:
        raise CimcError(
            f"the output is {list(scores.shape)} and the labels {list(labels.shape)}", "give one class number a sample"
        )
    if labels.max() >= scores.shape[1]:
        raise CimcError(
            f"a label is {labels.max().item()}, and the model has {scores.shape[1]} classes", "count classes from 0"
        )
    return scores


def like(output: Tensor, wanted: Tensor) -> Tensor:
    """Float labels in the output's shape."""
    if wanted.squeeze().shape != output.squeeze().shape:
        raise CimcError(
            f"the output is {list(output.shape)} and the float labels {list(wanted.shape)}",
            "save class labels as integers, and regression targets in the output's shape",
        )
    return wanted.reshape(output.shape).to(output.dtype)


def has_classes(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def choose_metric(output: Tensor, labels: Tensor | None, preprocessing: Preprocessing) -> Metric:
    """Without labels, the float model's output stands for what the output should be."""
    if labels is None and has_classes(output):
        return Metric("agreement", lambda ours, theirs: ours.argmax(1) == theirs.argmax(1))
    if labels is None or labels.is_floating_point():
        return Metric("mse", lambda ours, wanted: (ours - like(ours, wanted)).square())
    if preprocessing.tokenizer and preprocessing.tokenizer.next_token:
        return Metric("perplexity", _surprise, lambda mean: math.exp(min(mean, 700)))
    return Metric("accuracy", lambda ours, wanted: (by_class(ours, wanted).argmax(1) == wanted)[wanted >= 0])


def _surprise(scores: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(scores.flatten(0, -2), labels.flatten(), reduction="none")[labels.flatten() >= 0]


class Tally:
    """A metric's running score."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.total, self.count = metric, 0.0, 0

    @torch.no_grad()
    def add(self, output: Tensor, wanted: Tensor) -> None:
        terms = self.metric.terms(output, wanted.to(output.device))
        self.total += terms.double().sum().item()
        self.count += terms.numel()

    def score(self) -> float:
        return self.metric.finish(self.total / max(self.count, 1))
