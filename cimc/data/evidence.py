"""What a float model says about some data: how it scores, and whether its first BatchNorm knows such inputs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from cimc.data.batches import Labelled
from cimc.ir.graph import Graph, first_input
from cimc.ir.model import evaluating
from cimc.ops.host import BatchNorm

_LEAST_SAMPLES = 16
_CLEAR_GAIN = 0.08  # in accuracy
_SIGMAS = 3.5


@dataclass(frozen=True)
class Score:
    """The float model's answers, beside the labels."""

    outputs: Tensor  # [sample, class] for classes
    labels: Tensor  # class numbers, or values in the outputs' shape

    @property
    def has_classes(self) -> bool:
        return not self.labels.is_floating_point()

    def hits(self) -> Tensor:
        return self.outputs.argmax(1) == self.labels

    def accuracy(self) -> float:
        return self.hits().float().mean().item()

    def error(self) -> float:
        """The squared error, as a share of what always answering the labels' mean would leave."""
        return ((self.outputs - self.labels).square().mean() / self.labels.var(0).mean()).item()

    def is_good(self) -> bool:
        """Whether only a model that was trained for these labels would answer so."""
        if not self.has_classes:
            return self.error() < 0.3
        commonest = self.labels.unique(return_counts=True)[1].max().item() / len(self.labels)
        sums = self.outputs.sum(1)
        are_probabilities = self.outputs.min() >= 0 and torch.allclose(sums, torch.ones_like(sums), atol=1e-3)
        confidence = (self.outputs if are_probabilities else self.outputs.softmax(1)).amax(1).mean().item()
        chance = 1 / self.outputs.shape[1]
        return self.accuracy() > commonest + 0.45 * (1 - commonest) and confidence > chance + 0.2 * (1 - chance)

    def beats(self, other: "Score") -> bool:
        """By more than chance would explain."""
        if not self.has_classes:
            return self.error() < other.error() / 4
        won, lost = (self.hits() & ~other.hits()).sum().item(), (~self.hits() & other.hits()).sum().item()
        return won - lost > max(_CLEAR_GAIN * len(self.labels), _SIGMAS * math.sqrt(won + lost))

    def __str__(self) -> str:
        return f"{self.accuracy():.0%}" if self.has_classes else f"a relative squared error of {self.error():.2g}"


def main_outputs(graph: Graph, batches: Sequence[Labelled]) -> list[Tensor]:
    """Each batch's first float output, on the host."""
    with evaluating(graph):
        results = [graph(*(tensor.to(graph.device) for tensor in batch)) for batch, _ in batches]
    return [next((each for each in outputs if each.is_floating_point()), outputs[0]).cpu() for outputs in results]


def score_on(graph: Graph, batches: Sequence[Labelled]) -> Score | None:
    """None unless there are enough labels, and they are one class a sample or values in the output's shape."""
    parts = [labels.cpu() for _, labels in batches if labels is not None and labels.ndim]
    if (
        len(parts) < len(batches)
        or len({part.shape[1:] for part in parts}) > 1
        or sum(map(len, parts)) < _LEAST_SAMPLES
    ):
        return None
    labels = torch.cat(parts)
    if labels.ndim > 2 and not labels.is_floating_point():
        return None
    results = main_outputs(graph, batches)
    if len({result.shape[1:] for result in results}) > 1 or not results[0].ndim:
        return None
    outputs = torch.cat(results).float()
    with_classes = outputs.ndim == 2 and outputs.shape[1] > 1
    binary = bool(((labels == 0) | (labels == 1)).all())
    if with_classes and labels.shape == outputs.shape and binary and (labels.sum(1) == 1).all():
        return Score(outputs, labels.float().argmax(1))
    if len(outputs) != len(labels):
        return None
    if with_classes and labels.numel() == len(labels) and not labels.is_floating_point():
        return Score(outputs, labels.flatten().long())
    if labels.numel() == outputs.numel() == len(labels) and binary:
        logit = outputs.flatten() if outputs.min() < 0 or outputs.max() > 1 else outputs.flatten().logit(1e-6)
        return Score(torch.stack([torch.zeros_like(logit), logit], 1), labels.flatten().long())
    if labels.is_floating_point() and labels.squeeze().shape == outputs.squeeze().shape and not binary:
        return Score(outputs, labels.reshape(outputs.shape))
    return None


class _Reached(Exception):
    """Ends a forward pass early."""


def norm_distance(graph: Graph, batches: Sequence[Labelled]) -> float | None:
    """How far the first BatchNorm's input is from what it saw in training: 0 is alike, and 1 a factor of e in spread.

    A mean that is off by one standard deviation also counts as 1. None without a BatchNorm that has learnt anything.
    """
    found = _first_norm(graph)
    if found is None or len(found[1]) < 4 or not found[1].any():
        return None
    source, running_mean, running_var = found
    seen: list[Tensor] = []

    def note(node: fx.Node, results: list[Tensor]) -> None:
        if node is source:
            seen.extend(result.transpose(0, 1).flatten(1) for result in results)
            raise _Reached

    with evaluating(graph), suppress(_Reached):
        graph.run_nodes([tuple(tensor.to(graph.device) for tensor in batch) for batch, _ in batches[:2]], observe=note)
    if sum(values.shape[1] for values in seen) < _LEAST_SAMPLES:
        return None
    var, mean = torch.var_mean(torch.cat(seen, 1), 1)
    alive = running_var >= 1e-4 * running_var.max()
    spread = ((var + 1e-30) / running_var).log() / 2
    return torch.hypot(spread, (mean - running_mean) / running_var.sqrt())[alive].median().item()


def _first_norm(graph: Graph) -> tuple[fx.Node, Tensor, Tensor] | None:
    """Its input, its running mean and its running variance. In a graph just captured, it is not yet an op."""
    for node in graph.fx.nodes:
        if norm := graph.op_of(node, BatchNorm):
            return first_input(node), norm.running_mean, norm.running_var
        if str(node.target) == "cimc.batch_norm.default":
            stored = [arg for arg in node.args[3:5] if isinstance(arg, fx.Node) and arg.op == "get_attr"]
            if len(stored) == 2:
                mean, var = (getattr(graph.tensors, str(arg.target)) for arg in stored)
                return first_input(node), mean, var
    return None


def is_untrained(graph: Graph) -> bool:
    """Whether most weights still lie within the bounds that torch's layers start from."""
    weights = [each for each in graph.parameters() if each.ndim > 1 and each.numel()]
    fresh = [each.abs().max() <= 1.0001 / math.sqrt(each[0].numel()) for each in weights]
    return 2 * sum(map(bool, fresh)) > len(fresh) and bool(fresh[-1])
