"""Operators that stand in a captured graph, until `canonicalize`, for what tracing would dissolve or lose."""

from collections.abc import Callable
from typing import Any

import torch

from cimc.ops.recurrent import float_states

_library = torch.library.Library("cimc", "DEF")


def _marker(schema: str, compute: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """An operator that computes as eval mode does. `fake` gives its result's shape, where `compute` cannot."""
    name = _library.define(schema)
    _library.impl(name, compute, "CompositeExplicitAutograd" if fake else "CompositeImplicitAutograd")
    if fake:
        torch.library.register_fake(f"cimc::{name}", fake, lib=_library)
    return getattr(torch.ops.cimc, name).default


def is_marker(target: Any) -> bool:
    return getattr(target, "namespace", None) == "cimc"


DROPOUT = _marker("dropout(Tensor x, float rate, str form) -> Tensor", lambda x, rate, form: x.clone())
BATCH_NORM = _marker(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, float momentum, float eps,"
    " bool frozen) -> Tensor",
    lambda x, weight, bias, mean, var, momentum, eps, frozen: torch.batch_norm(
        x, weight, bias, mean, var, False, momentum, eps, False
    ),
)
# In train mode, where it also updates its running statistics.
INSTANCE_NORM = _marker(
    "instance_norm(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor var, float momentum, float eps)"
    " -> Tensor",
    lambda x, weight, bias, mean, var, momentum, eps: torch.instance_norm(
        x, weight, bias, None, None, True, momentum, eps, False
    ),
)
# A recurrent layer's loop.
STATES = _marker(
    "states(Tensor gates, Tensor state, Tensor weight, Tensor? bias, str cell, Tensor? projection) -> Tensor",
    float_states,
    lambda gates, state, *_: state.new_empty(gates.shape[0], *state.shape),
)
# A copy that takes no gradient.
NO_GRADIENT = _marker("no_gradient(Tensor x) -> Tensor", lambda x: x.detach().clone())
# The gradient that the `backward` of an autograd.Function gets for one of its results.
INCOMING = _marker("incoming(Tensor result) -> Tensor", lambda result: result.clone())
# The Function's results, with the gradients that its `backward` computes for its inputs.
WITH_GRADIENT = _marker(
    "with_gradient(Tensor[] results, Tensor[] inputs, Tensor[] incoming, Tensor[] gradients, str name) -> Tensor[]",
    lambda results, *_: [result.clone() for result in results],
)
# A layer's keys or values, behind those of the earlier tokens: `length` tokens in all.
CACHED = _marker(
    "cached(Tensor own, Tensor other_part, SymInt length, int layer, str part) -> Tensor",
    lambda own, other_part, length, *_: torch.constant_pad_nd(own, [0, 0, length - own.shape[-2], 0]),
    lambda own, other_part, length, *_: own.new_empty(*own.shape[:-2], length, own.shape[-1]),
)
OPTIONAL_INPUT = _marker("optional_input(Tensor default, str name) -> Tensor", lambda default, name: default.clone())

# ATen's own forms of these fix a size when they are traced. They take the markers' places afterwards.
MAX_POOL1D = _marker(
    "max_pool1d(Tensor x, int[] kernel, int[] stride, int[] padding, int[] dilation, bool ceil_mode) -> Tensor",
    lambda x, kernel, stride, padding, dilation, ceil_mode: torch.max_pool2d(
        x.unsqueeze(-2), [1, *kernel], [1, *stride], [0, *padding], [1, *dilation], ceil_mode
    ).squeeze(-2),
)


def _pooled(x: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    shape = *x.shape[: -len(sizes)], *sizes
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


ADAPTIVE_MAX_POOLS = {
    rank: _marker(
        f"adaptive_max_pool{rank}d(Tensor x, SymInt[] sizes) -> (Tensor, Tensor)",
        getattr(torch.ops.aten, f"adaptive_max_pool{rank}d").default,
        _pooled,
    )
    for rank in (2, 3)
}
FRACTIONAL_MAX_POOLS = {
    rank: _marker(
        f"fractional_max_pool{rank}d(Tensor x, int[] kernel, SymInt[] sizes, Tensor draws) -> (Tensor, Tensor)",
        getattr(torch.ops.aten, f"fractional_max_pool{rank}d").default,
        lambda x, kernel, sizes, draws: _pooled(x, sizes),
    )
    for rank in (2, 3)
}
