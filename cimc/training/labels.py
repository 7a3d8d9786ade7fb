"""What labels say about a model's outputs.

Labels stay on the host until they are used, so that checking them waits for no GPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor
from torch.nn import functional

from cimc.errors import CimcError
from cimc.ir.graph import Graph, first_input
from cimc.ir.operators import base_name
from cimc.ir.values import RESHAPES
from cimc.ops.devices import sent_to

Wanted = Literal["auto", "classes", "values"]
IGNORED = -100  # as cross-entropy has it

_LEAST_EVIDENCE = 16  # samples
_TINY = 1e-30
_HINT = f"count classes from 0, mark places to ignore with {IGNORED}, and save regression targets as floats"


@dataclass(frozen=True)
class Reading:
    """`numbers` are classes, `shares` give each class a weight, `flags` are 0 or 1, and `values` are to be matched."""

    kind: Literal["numbers", "shares", "flags", "values"]
    output: int  # the one that they describe
    axis: int = -1  # of the classes
    squashed: str = ""  # "softmax" or "sigmoid", where that output is probabilities

    def scores(self, outputs: Sequence[Tensor]) -> Tensor:
        """Logits as [place, class]. One logit stands for two classes."""
        scores = outputs[self.output]
        if self.squashed:
            scores = scores.logit(1e-7) if self.squashed == "sigmoid" else scores.clamp(min=_TINY).log()
        if self.kind == "flags":
            return functional.pad(scores.reshape(-1, 1), [1, 0])
        return scores.movedim(self.axis, -1).flatten(0, -2)

    def classes(self, outputs: Sequence[Tensor], labels: Tensor) -> Tensor:
        """One for each place, on the host."""
        output = outputs[self.output]
        if self.kind == "shares":
            return self.shares(outputs, labels).argmax(1)
        count = 2 if self.kind == "flags" else output.shape[self.axis]
        places = output.shape if self.kind == "flags" else output.movedim(self.axis, -1).shape[:-1]
        labels = _shaped(labels, places, output).flatten()
        if labels.is_floating_point() and not labels.equal(labels.round()):
            raise CimcError(
                "some labels are not whole numbers, and they are read as classes", "use mse to score and train"
            )
        if labels.max() >= count:
            model = "one score for each" if self.kind == "flags" else f"{count} classes"
            takes = ", so it takes 0 or 1" if self.kind == "flags" else ""
            raise CimcError(f"a label is {labels.max().item():g}, and the model has {model}{takes}", _HINT)
        return labels.long().masked_fill(labels < 0, IGNORED)

    def shares(self, outputs: Sequence[Tensor], labels: Tensor) -> Tensor:
        """[place, class], on the host."""
        output = outputs[self.output]
        shares = _shaped(labels, output.shape, output).float().movedim(self.axis, -1).flatten(0, -2)
        if ((shares.sum(1) - 1).abs() > 0.01).any():
            raise CimcError(
                "the labels of some samples do not add up to 1", "give one class each, or use a loss of your own"
            )
        return shares

    def values(self, outputs: Sequence[Tensor], labels: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the labels in its shape."""
        output = outputs[self.output]
        return output, sent_to(output.device, _shaped(labels, output.shape, output)).to(output.dtype)


def main_output(outputs: Sequence[Tensor]) -> int:
    """The first float one."""
    return next((index for index, output in enumerate(outputs) if output.is_floating_point()), 0)


def has_classes(output: Tensor) -> bool:
    return output.ndim == 2 and output.shape[1] > 1


def read_labels(
    graph: Graph, outputs: Sequence[Tensor], labels: Tensor, wanted: Wanted = "auto", every: Tensor | None = None
) -> Reading:
    """Judged on one batch of the float model, and on `every` label where those are at hand.

    The labels describe the first float output that they suit.
    """
    faults = []
    for index in [index for index, output in enumerate(outputs) if output.is_floating_point()] or [0]:
        start = Reading("values", index, squashed=_squashing(graph, index))
        try:
            return _reading(start, outputs, labels, labels if every is None else every, wanted)
        except CimcError as error:
            faults.append(error)
    others = f"; they suit none of the {len(faults)} outputs" if len(faults) > 1 else ""
    raise CimcError(faults[0].message + others, faults[0].hint)


def _reading(start: Reading, outputs: Sequence[Tensor], labels: Tensor, every: Tensor, wanted: Wanted) -> Reading:
    output = outputs[start.output]
    if wanted == "values":
        start.values(outputs, labels)
        return start
    if _fitted(labels, output.shape) is None:
        if every.is_floating_point() and not every.equal(every.round()):
            raise _misfit(labels, output)
        axes = [
            axis for axis in _class_axes(output) if _fitted(labels, output.movedim(axis, -1).shape[:-1]) is not None
        ]
        if not axes:
            raise _misfit(labels, output)
        # Where sizes coincide, only the float model's answers tell which axis holds the classes.
        readings = [replace(start, kind="numbers", axis=axis) for axis in axes]
        reading = max(readings, key=lambda candidate: round(_accuracy(candidate, outputs, labels), 1))
        _refuse_counting_from_one(reading, outputs, labels, every)
        return reading
    binary = bool(((every == 0) | (every == 1)).all())
    if binary or wanted == "classes":
        every = _shaped(every, (len(every), *output.shape[1:]), output)
        for axis in _class_axes(output):
            if ((every.sum(axis) - 1).abs() <= 0.01).all():
                return replace(start, kind="shares", axis=axis)
    if every.is_floating_point() and wanted == "auto" and not (binary and _are_logits(start, outputs, labels)):
        return start
    reading = replace(start, kind="flags")
    reading.classes(outputs, labels)
    return reading


def _class_axes(output: Tensor) -> Iterator[int]:
    """The likelier first: pictures have their channels on axis 1, and sequences last."""
    axes = {0: (), 1: (), 2: (-1,), 3: (-1, 1)}.get(output.ndim, (1, -1))
    return (axis for axis in axes if output.shape[axis] > 1)


def _accuracy(reading: Reading, outputs: Sequence[Tensor], labels: Tensor) -> float:
    return (reading.scores(outputs).argmax(1).cpu() == reading.classes(outputs, labels)).float().mean().item()


def _refuse_counting_from_one(reading: Reading, outputs: Sequence[Tensor], labels: Tensor, every: Tensor) -> None:
    if labels.numel() >= _LEAST_EVIDENCE and every.min() >= 1 and len(labels.unique()) > 2:
        shifted = _accuracy(reading, outputs, labels - 1)
        if shifted > max(0.6, 5 * _accuracy(reading, outputs, labels)):
            raise CimcError("the labels are one more than the float model's classes", "count classes from 0")


def _are_logits(reading: Reading, outputs: Sequence[Tensor], labels: Tensor) -> bool:
    """Whether an output for labels of 0 and 1 is to be thresholded, and not a regression onto them."""
    output, wanted = reading.values(outputs, labels)
    as_logits, as_values = (functional.mse_loss(guess, wanted) for guess in (output.sigmoid(), output))
    return reading.squashed == "sigmoid" or bool(as_logits < as_values)


def _squashing(graph: Graph, index: int) -> str:
    returned: Any = graph.fx.output_node().args[0]
    node = returned[index]
    while base_name(node.target) in (*RESHAPES, "select", "slice", "to"):
        node = first_input(node)
    return name if (name := base_name(node.target).lstrip("_")) in ("softmax", "sigmoid") else ""


def _fitted(labels: Tensor, shape: Sequence[int]) -> Tensor | None:
    """Labels in a shape, if they differ from it only by axes of size 1 or by having their channels last."""
    for candidate in (labels, labels.movedim(-1, 1)) if labels.ndim == 4 else (labels,):
        if [size for size in candidate.shape if size != 1] == [size for size in shape if size != 1]:
            return candidate.reshape(tuple(shape))
    return None


def _shaped(labels: Tensor, shape: Sequence[int], output: Tensor) -> Tensor:
    if (fitted := _fitted(labels, shape)) is None:
        raise _misfit(labels, output)
    return fitted


def _misfit(labels: Tensor, output: Tensor) -> CimcError:
    kind = "float labels" if labels.is_floating_point() else "labels"
    return CimcError(
        f"for a batch, the output is {list(output.shape)} and the {kind} {list(labels.shape)}",
        "give one class number a sample, or regression targets in the output's shape",
    )
