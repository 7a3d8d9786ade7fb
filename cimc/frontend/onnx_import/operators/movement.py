"""Operators that make, reshape, cut and join tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.table import Operand, is_exactly, operator, torch_dtype

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"


def reshaped(sizes: Sequence[int], shape: list[int], allowzero: int = 0) -> list[int]:
    """The shape that a Reshape asks for, where a 0 stands for the input's size."""
    return [sizes[axis] if is_exactly(size, 0) and not allowzero else size for axis, size in enumerate(shape)]


@operator("Reshape")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(reshaped(x.shape, shape, allowzero))


def flattened(sizes: Sequence[int], axis: int = 1) -> list[int]:
    return [math.prod(sizes[:axis]), math.prod(sizes[axis:])]


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(flattened(x.shape, axis))


@operator("Squeeze")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(axes)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    axes = np.ravel(axes).tolist()
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@operator("Concat")
def concat(tensors: list[Tensor], *, axis: int) -> Tensor:
    return torch.cat(tensors, axis)


@operator("Split")
def split(
    x: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> list[Tensor]:
    return list(x.chunk(outputs, axis) if split is None else x.split(split, axis))


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> tuple[Tensor, ...]:
    """A sequence is a tuple, and several results are a list."""
    return tuple(x.unbind(axis) if split is None and not keepdims else x.split(1 if split is None else split, axis))


@operator("SequenceAt")
def sequence_at(sequence: Tensor, position: int) -> Tensor:
    return sequence[position]


@operator("Slice")
def slice_(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for axis, start, end, step in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        to_the_end = isinstance(end, int) and end >= _FAR
        x = torch.ops.aten.slice.Tensor(x, axis, start, None if to_the_end else end, step)
    return x


@operator("Expand")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    """Unlike torch's, it also lets a 1 in `shape` stand for a longer axis."""
    rank = max(x.ndim, len(shape))
    pairs = zip([1] * (rank - x.ndim) + list(x.shape), [1] * (rank - len(shape)) + shape, strict=True)
    return x.expand([own if is_exactly(wanted, 1) else wanted for own, wanted in pairs])


@operator("Tile")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    return x.repeat(repeats)


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    """With margins for the last axes, in the order of the axes. Negative ones crop."""
    margins = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    if all(is_exactly(side, 0) for side in margins):
        return x
    least = 2 if mode == "constant" else 2 * max(1, x.ndim - 2)  # torch's other modes want every spatial axis
    while len(margins) > least and all(is_exactly(side, 0) for side in margins[-2:]):
        del margins[-2:]
    return functional.pad(x, margins, mode, value if mode == "constant" else None)


@operator("Pad")
def pad(x: Tensor, pads: list[int], value: Any = 0, axes: list[int] | None = None, *, mode: str = "constant") -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(axes or range(x.ndim)):
        before[axis], after[axis] = pads[index], pads[index + len(pads) // 2]
    return padded(x, before, after, _PAD_MODES[mode], next(iter(np.ravel(value).tolist()), 0))


@operator("DepthToSpace", "rows")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


@operator("SpaceToDepth", "rows")
def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    return functional.pixel_unshuffle(x, blocksize).unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


@operator("Trilu")
def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
    return x.triu(k) if upper else x.tril(k)


@operator("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: np.ndarray | None = None) -> Tensor:
    fill = np.float32(0) if value is None else value.flat[0]
    return torch.full(shape, fill.item(), dtype=getattr(torch, fill.dtype.name))


@operator("Range")
def range_(start: Operand, limit: Operand, delta: Operand) -> Tensor:
    return torch.arange(start, limit, delta)  # type: ignore[arg-type]


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    return torch.ones_like(x, dtype=None if dtype is None else torch_dtype(dtype)).triu(k).tril(k)


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(list(x.shape)[start:end], object)


@operator("Size")
def size_of(x: Tensor) -> np.ndarray:
    return np.array(math.prod(x.shape), object)
