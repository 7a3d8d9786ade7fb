"""Host operators that torch's ONNX exporter translates wrongly or not at all, in terms of ones that it gets right."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from cimc.ir.graph import Graph
from cimc.ir.operators import arguments, aten, base_name


def for_export(graph: Graph) -> Graph:
    """A graph with the same ops and tensors, and nodes of its own."""
    twin, feeding = copy.copy(graph), set[fx.Node]()
    for node in reversed(twin.fx.nodes):
        if any(user.op == "call_module" or user in feeding for user in node.users):
            feeding.add(node)
        if substitute := _substitute(node, node in feeding):
            given = {"x" if key in ("self", "input") else key: each for key, each in arguments(node).items()}
            node.target, node.args, node.kwargs = substitute, (), given
    return twin


def _substitute(node: fx.Node, feeds_an_op: bool) -> Callable[..., Any] | None:
    if node.target is aten.squeeze.default and feeds_an_op:
        return _squeeze
    if base_name(node.target).startswith("adaptive_max_pool") and all(user.args[1] == 0 for user in node.users):
        return _adaptive_maximum
    return _TABLE.get(node.target)


def _nearest(x: Tensor, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None) -> Tensor:
    """torch multiplies by a float32 ratio where ONNX divides by its inverse, and the two can round apart."""
    for axis in range(2, x.ndim):
        length = x.shape[axis]
        if output_size:
            size = output_size[axis - 2]
            ratio = x.new_ones(()) * length / (x.new_ones(()) * size)
        elif scale_factors:
            factor = scale_factors[axis - 2]
            size = length * int(factor) if float(factor).is_integer() else torch.sym_int(length * factor)
            ratio = x.new_full((), 1 / factor)
        places = (torch.arange(size) * ratio).floor().long()
        x = x.index_select(axis, places.clamp(max=length - 1))
    return x


def _adaptive_average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    """The exporter would keep the windows of the example's size."""
    lengths = x.shape[-len(output_size) :]
    if all(statically_known_true(each == 1) for each in output_size) or all(type(each) is int for each in lengths):
        return getattr(functional, f"adaptive_avg_pool{len(lengths)}d")(x, output_size)
    for axis, size in enumerate(output_size, x.ndim - len(lengths)):
        members = _members(x.shape[axis], size).to(x.dtype)
        x = (x.movedim(axis, -1) @ members.T / members.sum(1)).movedim(-1, axis)
    return x


def _adaptive_maximum(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor]:
    """Without the indices."""
    for axis, size in enumerate(output_size, x.ndim - len(output_size)):
        windows = x.movedim(axis, -1)[..., None, :].where(_members(x.shape[axis], size), -torch.inf)
        x = windows.amax(-1).movedim(-1, axis)
    return (x,)


def _members(length: int, size: int) -> Tensor:
    """[window, place]: whether a place lies in a window of adaptive pooling."""
    edges, places = torch.arange(size)[:, None] * length, torch.arange(length) * size
    return (places + size > edges) & (places < edges + length)


def _average(rank: int, x: Tensor, divisor_override: int | None, **given: Any) -> Tensor:
    """The exporter leaves a divisor out."""
    pool, kernel = getattr(aten, f"avg_pool{rank}d").default, given["kernel_size"]
    if not divisor_override:
        return pool(x, **given)
    if given["ceil_mode"]:
        raise NotImplementedError("average pooling with both ceil_mode and divisor_override")
    return pool(x, **given | {"count_include_pad": True}) * (
        math.prod(kernel) ** (rank // len(kernel)) / divisor_override
    )


def _max_pool1d(x: Tensor, kernel_size: list, stride: list, padding: list, dilation: list, ceil_mode: bool) -> Tensor:
    """Tracing the 1-D form would fix the length."""
    sizes = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *sizes, ceil_mode).squeeze(-2)


def _attention(attn_mask: Tensor | None, **given: Any) -> Tensor:
    """A position that may attend to nothing, such as padding on the left, gives zeros."""
    result = aten.scaled_dot_product_attention.default(attn_mask=attn_mask, **given)
    if attn_mask is None:
        return result
    open_to = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -torch.inf
    return result.where(open_to.any(-1, keepdim=True), 0.0)


def _clamp(x: Tensor, **bounds: Any) -> Tensor:
    """The exporter finds no overload for one integer bound and one float bound."""
    if any(isinstance(each, float) for each in bounds.values()):
        bounds = {name: float(each) if isinstance(each, int) else each for name, each in bounds.items()}
    return aten.clamp.default(x, **bounds)


def _squeeze(x: Tensor) -> Tensor:
    """A layer's function has a fixed rank, so a free axis stays even where its size is 1."""
    axes = [axis for axis, size in enumerate(x.shape) if statically_known_true(size == 1)]
    return x.squeeze(axes) if axes else x


_TABLE: dict[Any, Callable[..., Tensor]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.clamp.default: _clamp,
    aten.max_pool1d.default: _max_pool1d,
    **{getattr(aten, f"adaptive_avg_pool{rank}d").default: _adaptive_average for rank in (1, 2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{rank}d").default: _adaptive_average for rank in (2, 3)},
    **{getattr(aten, f"avg_pool{rank}d").default: partial(_average, rank) for rank in (2, 3)},
    **{getattr(aten, f"upsample_nearest{rank}d").vec: _nearest for rank in (1, 2, 3)},
}
