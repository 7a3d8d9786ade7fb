"""How a model's outputs are scored. Labels stay on the host until they are used, so checking them waits for no GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from cimc.errors import CimcError
from cimc.ops.devices import sent_to
from cimc.preprocessing import Preprocessing


@dataclass(frozen=True)
class Metric:
    name: str
    terms: Callable[[Tensor, Tensor], Tensor]  # from an output and what it should be; the score is about their mean
    finish: Callable[[float], float] = float
    of_classes: bool = False  # then a negative label marks a place that does not count

    @torch.no_grad()
    def summed(self, output: Tensor, wanted: Tensor) -> tuple[Tensor, int]:
        """The sum of one batch's terms, and how many count."""
        terms = self.terms(output, wanted)
        return terms.double().sum(), int((wanted >= 0).sum()) if self.of_classes else terms.numel()

    def score(self, total: float, count: int) -> float:
        return self.finish(total / max(count, 1))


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
    return sent_to(output.device, wanted).reshape(output.shape).to(output.dtype)


def has_classes(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def choose_metric(output: Tensor, labels: Tensor | None, preprocessing: Preprocessing) -> Metric:
    """Without labels, the float model's output stands for what the output should be."""
    if labels is None and has_classes(output):
        return Metric("agreement", lambda ours, theirs: ours.argmax(1) == theirs.argmax(1))
    if labels is None or labels.is_floating_point():
        return Metric("mse", lambda ours, wanted: (ours - like(ours, wanted)).square())
    if preprocessing.tokenizer and preprocessing.tokenizer.next_token:
        return Metric("perplexity", _surprise, lambda mean: math.exp(min(mean, 700)), of_classes=True)
    return Metric("accuracy", _hits, of_classes=True)


def _hits(scores: Tensor, labels: Tensor) -> Tensor:
    return by_class(scores, labels).argmax(1) == sent_to(scores.device, labels)


def _surprise(scores: Tensor, labels: Tensor) -> Tensor:
    labels = sent_to(scores.device, labels).flatten()
    return functional.cross_entropy(scores.flatten(0, -2), labels, reduction="none")
