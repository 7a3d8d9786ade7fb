"""Operators that read or write at indices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.table import Operand, Unsupported, operator


@operator("Gather")
def gather(x: Tensor, indices: Operand, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return x.select(axis, indices)  # type: ignore[arg-type]
    if isinstance(x, torch.nn.Parameter) and x.ndim == 2 and axis == 0:
        return functional.embedding(indices.long(), x)
    before: list[Any] = [slice(None)] * (axis % x.ndim)
    return x[(*before, indices.long())]


def _from_the_start(indices: Tensor, size: int) -> Tensor:
    """ONNX counts negative indices from the end."""
    return torch.where(indices < 0, indices + size, indices)


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_the_start(indices.long(), x.shape[axis]))


def counters(sizes: Sequence[int], count: int) -> list[Tensor]:
    """For each of the first `count` axes of a shape, the place along it of every element."""
    rank = len(sizes)
    return [torch.arange(sizes[axis]).reshape(-1, *[1] * (rank - 1 - axis)).expand(sizes) for axis in range(count)]


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x[(*counters(indices.shape[:-1], batch_dims), *indices.long().unbind(-1))]


def _adds(reduction: str) -> bool:
    if reduction not in ("none", "add"):
        raise Unsupported(f"the reduction {reduction}")
    return reduction == "add"


@operator("ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    scatter = x.scatter_add if _adds(reduction) else x.scatter
    return scatter(axis, _from_the_start(indices.long(), x.shape[axis]), updates)


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return x.index_put(indices.long().unbind(-1), updates, _adds(reduction))


@operator("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(depth[0] if isinstance(depth, list) else depth)
    hot = _from_the_start(indices.long(), count).unsqueeze(-1) == torch.arange(count)
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)
