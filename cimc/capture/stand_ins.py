"""Calls of torch's own layers that tracing would refuse, or tie to the example's size, written in another way."""

import inspect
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

from cimc.capture.markers import ADAPTIVE_MAX_POOLS, MAX_POOL1D
from cimc.capture.recurrences import SplitRecurrences


@contextmanager
def stand_ins() -> Iterator[None]:
    # A transformer looks at its mask's values only to find out whether it may leave a causal mask to the kernel.
    with (
        patch.object(nn.modules.transformer, "_detect_is_causal_mask", lambda _, is_causal, *__: bool(is_causal)),
        patch.object(nn.CrossMapLRN2d, "forward", _cross_map_norm),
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
    kernel, stride, padding, dilation = (
        list(each) if isinstance(each, Sequence) else [each] for each in (kernel_size, stride or (), padding, dilation)
    )
    if isinstance(kernel[0], torch.SymInt) and statically_known_true(kernel[0] == input.shape[-1]) and padding == [0]:
        return input.max(-1, keepdim=True).values
    return MAX_POOL1D(input, kernel, stride or kernel, padding, dilation, ceil_mode)


def _adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """A size of None follows the input's."""
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    sizes = [length if size is None else size for size, length in zip(sizes, input.shape[-rank:], strict=True)]
    values, indices = ADAPTIVE_MAX_POOLS[rank](input, sizes)
    return (values, indices) if return_indices else values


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
    **{
        getattr(functional, f"adaptive_max_pool{rank}d{form}"): partial(_adaptive_max_pool, rank)
        for rank in (2, 3)
        for form in ("", "_with_indices")
    },
    **{function: partial(_lookup, function) for function in (functional.embedding, functional.embedding_bag)},
}
