"""Runs a graph that was written for one sample on a whole batch.

Such a graph has the batch size in its constants, and may move, merge or drop the batch's axis. So the graph goes on
seeing the shapes of one sample, while each tensor holds all samples along a first axis that the graph does not know of.
Where a sample's own first axis has size 1, the two are one axis, and most operators then run just as they are.
"""

import math
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.frontend.onnx_import.operators import OPERATORS
from cimc.frontend.onnx_import.operators.indexing import counters
from cimc.frontend.onnx_import.operators.movement import flattened, reshaped
from cimc.frontend.onnx_import.operators.recurrent import RECURRENT
from cimc.frontend.onnx_import.operators.table import is_exactly

Arguments = dict[str, Any]


@dataclass(frozen=True)
class PerSample:
    """A value of the graph, for every sample."""

    tensor: Tensor
    merged: bool  # whether `tensor` is [batch, *shape[1:]], and not [batch, *shape]

    @classmethod
    def of(cls, stacked: Tensor) -> "PerSample":
        """From [batch, *shape]."""
        merged = stacked.ndim > 1 and is_exactly(stacked.shape[1], 1)
        return cls(stacked.squeeze(1) if merged else stacked, merged)

    @classmethod
    def along(cls, batch: Tensor, axis: int) -> "PerSample":
        """From a tensor that has the batch where one sample has an axis of size 1."""
        return cls.of(batch.movedim(axis, 0).unsqueeze(axis + 1)) if axis else cls(batch, True)

    @staticmethod
    def flat(values: Iterable[Any]) -> list[Any]:
        return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]

    @property
    def shape(self) -> list[int]:
        """As the graph sees it."""
        return [1, *self.tensor.shape[1:]] if self.merged else list(self.tensor.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def alike(self, value: "Tensor | PerSample") -> "PerSample":
        """Another value for the same samples: a tensor that they share is repeated for each."""
        return value if isinstance(value, PerSample) else self.of(value.expand(self.tensor.shape[0], *value.shape))

    def stacked(self) -> Tensor:
        """As [batch, *shape]."""
        return self.tensor.unsqueeze(1) if self.merged else self.tensor

    def joined(self, axis: int | None) -> Tensor:
        """With the batch in the place of an axis of size 1, or for None before all axes."""
        if axis is None:
            return self.stacked()
        return self.tensor if self.merged and not axis else self.stacked().squeeze(axis + 1).movedim(0, axis)


def for_each_sample(op_type: str, arguments: Arguments) -> Any:
    """An operator's results, for arguments of which some are `PerSample`."""
    operator = OPERATORS[op_type]
    rule = _RULES.get(op_type) or {"broadcast": _broadcast, "rows": _rows, "axes": _along_axes}[operator.family]
    return rule(op_type, arguments)


def _samples(arguments: Arguments) -> list[PerSample]:
    return [value for value in PerSample.flat(arguments.values()) if isinstance(value, PerSample)]


def _mapped(function: Callable[[Any], Any], value: Any, kind: Any = PerSample) -> Any:
    """With the function applied to each item of a kind, in arguments or results."""
    if isinstance(value, dict):
        return {name: _mapped(function, item, kind) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, item, kind) for item in value)
    return function(value) if isinstance(value, kind) else value


def _as_it_is(op_type: str, arguments: Arguments) -> Any:
    """Where every value's first axis is the batch, and the operator leaves that axis alone."""
    results = OPERATORS[op_type].compute(**_mapped(lambda value: value.tensor, arguments))
    return _mapped(lambda result: PerSample(result, True), results, Tensor)


def _stacked(op_type: str, arguments: Arguments, **changes: Any) -> Any:
    """With one more axis in front, for which `changes` adapt the other arguments."""
    results = OPERATORS[op_type].compute(**_mapped(PerSample.stacked, arguments) | changes)
    return _mapped(PerSample.of, results, Tensor)


def _for_all(arguments: Arguments) -> Arguments:
    """With the tensors that the samples share repeated for each."""
    return _mapped(_samples(arguments)[0].alike, arguments, Tensor)


def _with_rank(value: PerSample, rank: int) -> Tensor:
    """As [batch, *shape], with axes of size 1 put before the shape."""
    return value.stacked()[(slice(None), *[None] * (rank - value.ndim))] if value.ndim < rank else value.stacked()


def _broadcast(op_type: str, arguments: Arguments) -> Any:
    operands = [value for value in PerSample.flat(arguments.values()) if isinstance(value, Tensor | PerSample)]
    rank = max(value.ndim for value in operands)

    def keeps_first_axis(value: Tensor | PerSample) -> bool:
        if isinstance(value, PerSample):
            return value.merged and value.ndim == rank
        return value.ndim < rank or is_exactly(value.shape[0], 1)

    if all(map(keeps_first_axis, operands)) and (rank > 2 or op_type not in ("MatMul", "Gemm")):
        return _as_it_is(op_type, arguments)
    return _stacked(op_type, _mapped(lambda value: _with_rank(value, rank), arguments))


def _rows(op_type: str, arguments: Arguments) -> Any:
    samples = _samples(arguments)
    if all(value.merged for value in samples):
        return _as_it_is(op_type, arguments)
    result = OPERATORS[op_type].compute(**_mapped(lambda value: value.stacked().flatten(0, 1), arguments))
    return PerSample.of(result.unflatten(0, samples[0].stacked().shape[:2]))


def _along_axes(op_type: str, arguments: Arguments) -> Any:
    parameters, samples = OPERATORS[op_type].parameters, _samples(arguments)
    name = next((name for name in ("axis", "axes") if name in parameters), None)
    if name is None:
        return _stacked(op_type, arguments)
    axes, rank = arguments.get(name, parameters[name].default), samples[0].ndim
    if axes in (None, []):
        if arguments.get("noop_with_empty_axes"):
            return samples[0]
        axes = [axis for axis, size in enumerate(samples[0].shape) if op_type != "Squeeze" or is_exactly(size, 1)]
        axes = axes[: len(arguments["starts"])] if op_type == "Slice" else axes
    listed = np.ravel(axes).astype(int).tolist()
    rank += len(listed) if op_type in ("Unsqueeze", "OneHot") else 0
    if all(value.merged for value in samples) and all(axis % rank for axis in listed):
        return _as_it_is(op_type, arguments | {name: axes})
    shifted = [axis % rank + 1 for axis in listed]
    return _stacked(op_type, arguments, **{name: shifted if name == "axes" else shifted[0]})


def _with_shared_repeated(op_type: str, arguments: Arguments) -> Any:
    return _along_axes(op_type, _for_all(arguments))


def _reshape(op_type: str, arguments: Arguments) -> PerSample:
    x, others = arguments["x"], {name: value for name, value in arguments.items() if name != "x"}
    shape = (reshaped if op_type == "Reshape" else flattened)(x.shape, **others)
    known = math.prod(size for size in shape if not is_exactly(size, -1))
    shape = [math.prod(x.shape) // known if is_exactly(size, -1) else size for size in shape]
    merged = bool(shape) and is_exactly(shape[0], 1)
    return PerSample(x.tensor.reshape(x.tensor.shape[0], *shape[merged:]), merged)


def _transpose(op_type: str, arguments: Arguments) -> PerSample:
    x = arguments["x"]
    perm = arguments.get("perm") or list(reversed(range(x.ndim)))
    if x.merged and not perm[0]:
        return _as_it_is(op_type, arguments)
    return _stacked(op_type, arguments, perm=[0, *(axis + 1 for axis in perm)])


def _pad(op_type: str, arguments: Arguments) -> PerSample:
    x, pads = arguments["x"], arguments["pads"]
    if "axes" not in arguments and x.merged and is_exactly(pads[0], 0) and is_exactly(pads[x.ndim], 0):
        return _as_it_is(op_type, arguments)
    return _along_axes(op_type, arguments)


def _expand(op_type: str, arguments: Arguments) -> PerSample:
    return _stacked(op_type, arguments, x=_with_rank(arguments["x"], len(arguments["shape"])))


def _gather(op_type: str, arguments: Arguments) -> PerSample:
    x, indices = arguments["x"], arguments["indices"]
    axis = arguments.get("axis", 0) % x.ndim
    if not isinstance(indices, PerSample):
        return _along_axes(op_type, arguments)
    if isinstance(x, Tensor) and not axis:
        return _as_it_is(op_type, arguments) if indices.merged else _stacked(op_type, arguments)
    places, source = indices.stacked().long(), _for_all(arguments)["x"].stacked().movedim(axis + 1, 1)
    picked, own = source[(*counters(places.shape, 1), places)], range(1, places.ndim)
    return PerSample.of(picked.movedim(tuple(own), tuple(place + axis for place in own)))


def _gather_nd(op_type: str, arguments: Arguments) -> PerSample:
    return _stacked(op_type, _for_all(arguments), batch_dims=arguments.get("batch_dims", 0) + 1)


def _scatter_nd(op_type: str, arguments: Arguments) -> PerSample:
    arguments = _for_all(arguments)
    indices = arguments["indices"].stacked()
    return _stacked(op_type, arguments, indices=torch.cat([counters(indices.shape[:-1], 1)[0][..., None], indices], -1))


def _einsum(op_type: str, arguments: Arguments) -> PerSample:
    given, arrow, result = arguments["equation"].replace(" ", "").partition("->")
    result = (
        result if arrow else "".join(sorted(letter for letter in given if given.count(letter) == 1 and letter != ","))
    )
    batch = next(letter for letter in string.ascii_letters if letter not in given)
    operands = zip(given.split(","), arguments["tensors"], strict=True)
    terms = [batch + term if isinstance(operand, PerSample) else term for term, operand in operands]
    return _stacked(op_type, arguments, equation=f"{','.join(terms)}->{batch}{result}")


def _recurrent(op_type: str, arguments: Arguments) -> list[PerSample]:
    """The samples join its own batch, which is axis 1; but axis 0 of the lengths, and axis 2 of its first result."""

    def joined(value: PerSample) -> Tensor:
        axis = min(1, value.ndim - 1)
        return value.stacked().movedim(0, axis).flatten(axis, axis + 1)

    def apart(result: Tensor, axis: int) -> PerSample:
        return PerSample.of(result.unflatten(axis, (x.tensor.shape[0], x.shape[1])).movedim(axis, 0))

    arguments = _for_all(arguments | {"weights": None}) | {"weights": arguments["weights"]}
    x = arguments["x"]
    output, *states = OPERATORS[op_type].compute(**_mapped(joined, arguments))
    return [apart(output, 2), *(apart(state, 1) for state in states)]


def _directly(op_type: str, arguments: Arguments) -> Any:
    """For the operators that need no more of a tensor than its shape, and for picking from a sequence."""
    return OPERATORS[op_type].compute(**arguments)


_RULES: dict[str, Callable[[str, Arguments], Any]] = {
    **dict.fromkeys(("Shape", "Size", "SequenceAt"), _directly),
    **dict.fromkeys(("Reshape", "Flatten"), _reshape),
    **dict.fromkeys(("Concat", "GatherElements", "ScatterElements"), _with_shared_repeated),
    **dict.fromkeys(RECURRENT, _recurrent),
    "GridSample": lambda op_type, arguments: _rows(op_type, _for_all(arguments)),
    "Transpose": _transpose,
    "Pad": _pad,
    "Expand": _expand,
    "Tile": lambda op_type, arguments: _stacked(op_type, arguments, repeats=[1, *arguments["repeats"]]),
    "Gather": _gather,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Einsum": _einsum,
}
