"""Calls of torch's own layers that tracing would refuse, or tie to the example's size, written in another way."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cimc.capture.markers import ADAPTIVE_MAX_POOLS, FRACTIONAL_MAX_POOLS, MAX_POOL1D
from cimc.capture.packing import packed_inputs_unchecked
from cimc.capture.recurrences import SplitRecurrences


@contextmanager
def stand_ins() -> Iterator[None]:
    # A transformer looks at its mask's values only to find out whether it may leave a causal mask to the kernel.
    with (
        patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, is_causal, *__: bool(is_causal)),
        patch.object(nn.CrossMapLRN2d, "forward", _cross_map_norm),
        packed_inputs_unchecked(),
        SplitRecurrences(),
        _StandIns(),
    ):
        yield


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TABLE.get(func, func)(*args, **(kwargs or {}))


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    kernel, padding, dilation = (_each_axis(sizes, 1) for sizes in (kernel_size, padding, dilation))
    if isinstance(kernel[0], torch.SymInt) and statically_known_true(kernel[0] == input.shape[-1]) and padding == [0]:
        return input.max(-1, keepdim=True).values
    strides = [] if stride is None else _each_axis(stride, 1)
    return MAX_POOL1D(input, kernel, strides or kernel, padding, dilation, ceil_mode)


def _lp_pool1d(
    input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor:
    """For an infinite norm, torch calls `max_pool1d` where no stand-in reaches it."""
    if not math.isinf(norm_type):
        return functional.lp_pool1d(input, norm_type, kernel_size, stride, ceil_mode)
    kernel, step = (_each_axis(sizes, 1)[0] for sizes in (kernel_size, stride or kernel_size))
    return functional.lp_pool2d(input.unsqueeze(-2), norm_type, (1, kernel), (1, step), ceil_mode).squeeze(-2)


def _adaptive_max_pool(
    rank: int, with_indices: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """A size of None follows the input's."""
    wanted = zip(_each_axis(output_size, rank), input.shape[-rank:], strict=True)
    values, indices = ADAPTIVE_MAX_POOLS[rank](input, [length if size is None else size for size, length in wanted])
    return (values, indices) if with_indices else values


def _fractional_max_pool(
    rank: int,
    with_indices: bool,
    input: Tensor,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
) -> Any:
    if output_size is None:
        ratios = zip(input.shape[-rank:], _each_axis(output_ratio, rank), strict=True)
        output_size = [torch.sym_int(length * ratio) for length, ratio in ratios]
    if _random_samples is None:
        _random_samples = torch.rand(input.shape[0] if input.ndim == rank + 2 else 1, input.shape[-rank - 1], rank)
    sizes = _each_axis(kernel_size, rank), _each_axis(output_size, rank)
    values, indices = FRACTIONAL_MAX_POOLS[rank](input, *sizes, _random_samples)
    return (values, indices) if with_indices else values


def _each_axis(sizes: Any, rank: int) -> list[Any]:
    return list(sizes) if isinstance(sizes, Sequence) else [sizes] * rank


def _lookup(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """With `max_norm`, torch shortens the rows in the table itself, unseen by autograd. Gradients become dense."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    if given.get("max_norm") is not None:
        weight, limit = given["weight"], given["max_norm"]
        norms = torch.linalg.vector_norm(weight, given.get("norm_type", 2.0), 1, keepdim=True)
        shortened = torch.where(norms > limit, weight * (limit / (norms + 1e-7)), weight)
        given["weight"] = shortened.detach() + (weight - weight.detach())
    return function(**given | {"max_norm": None, "sparse": False})


def _cross_map_norm(layer: nn.CrossMapLRN2d, x: Tensor) -> Tensor:
    """torch's running sum over the channels never drops channel 0."""
    channels, reach = torch.arange(x.shape[1]), (layer.size - 1) // 2
    summed = ((channels - channels[:, None]).abs() <= reach) | (channels == 0)
    sums = torch.einsum("oc,nchw->nohw", summed.to(x.dtype), x.square())
    return x * (layer.k + sums * (layer.alpha / layer.size)).pow(-layer.beta)


_TABLE: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys((functional.max_pool1d, torch.max_pool1d, torch.ops.aten.max_pool1d.default), _max_pool1d),
    functional.lp_pool1d: _lp_pool1d,
    **{
        getattr(functional, f"{kind}_max_pool{rank}d{form}"): partial(pool, rank, bool(form))
        for kind, pool in (("adaptive", _adaptive_max_pool), ("fractional", _fractional_max_pool))
        for rank in (2, 3)
        for form in ("", "_with_indices")
    },
    **{function: partial(_lookup, function) for function in (functional.embedding, functional.embedding_bag)},
}
