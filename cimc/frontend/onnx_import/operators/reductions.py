"""Operators along axes: sums, extremes, softmax and sorting."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from cimc.frontend.onnx_import.operators.table import operator


def _reduction(op_type: str, function: Callable[[Tensor, list[int], bool], Tensor]) -> None:
    @operator(op_type)
    def compute(
        x: Tensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and noop_with_empty_axes:
            return x
        axes = [axes] if isinstance(axes, int) else axes
        return function(x, axes or list(range(x.ndim)), bool(keepdims))


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    product = reduce(lambda part, axis: part.prod(axis, keepdim=True), axes, x)
    return product if keep else product.squeeze(axes)


_reduction("ReduceSum", lambda x, axes, keep: x.sum(axes, keep))
_reduction("ReduceMean", lambda x, axes, keep: x.mean(axes, keep))
_reduction("ReduceMax", lambda x, axes, keep: x.amax(axes, keep))
_reduction("ReduceMin", lambda x, axes, keep: x.amin(axes, keep))
_reduction("ReduceProd", _product)
_reduction("ReduceL1", lambda x, axes, keep: x.abs().sum(axes, keep))
_reduction("ReduceL2", lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep))
_reduction("ReduceSumSquare", lambda x, axes, keep: x.square().sum(axes, keep))
_reduction("ReduceLogSum", lambda x, axes, keep: x.sum(axes, keep).log())
_reduction("ReduceLogSumExp", lambda x, axes, keep: x.logsumexp(axes, keep))


def _place_of_extreme(op_type: str, function: Callable[[Tensor, int, bool], Tensor]) -> None:
    @operator(op_type)
    def compute(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))


_place_of_extreme("ArgMax", torch.argmax)
_place_of_extreme("ArgMin", torch.argmin)


def _softmax(op_type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(op_type)
    def compute(x: Tensor, *, axis: int = -1, opset: int) -> Tensor:
        """Before opset 13 it runs over all axes from `axis` on, whose default `fill_in_defaults` has set."""
        if opset >= 13 or axis % x.ndim == x.ndim - 1:
            return function(x, axis)
        return function(x.flatten(axis), -1).reshape(x.shape)


_softmax("Softmax", torch.softmax)
_softmax("LogSoftmax", torch.log_softmax)


@operator("CumSum")
def cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    total = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return total - x if exclusive else total


@operator("TopK")
def top_k(x: Tensor, k: list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    return list(x.topk(k[0], axis, bool(largest)))
