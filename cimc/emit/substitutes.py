"""Host operators that torch's ONNX exporter translates wrongly or not at all, in terms of ones that it gets right."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from cimc.emit.substitute_pooling import POOLING
from cimc.emit.substitute_resizing import RESIZING
from cimc.ir.graph import Graph
from cimc.ir.operators import arguments, aten


def for_export(graph: Graph) -> Graph:
    """A graph with the same ops and tensors, and nodes of its own."""
    twin, feeding = copy.copy(graph), set[fx.Node]()
    for node in reversed(twin.fx.nodes):
        if any(user.op == "call_module" or user in feeding for user in node.users):
            feeding.add(node)
        if substitute := _substitute(node, node in feeding):
            given = {"x" if key in ("self", "input") else key: value for key, value in arguments(node).items()}
            node.target, node.args, node.kwargs = substitute, (), given
    return twin


def has_substitute(node: fx.Node) -> bool:
    return node.target in _TABLE


def _substitute(node: fx.Node, feeds_an_op: bool) -> Callable[..., Any] | None:
    if node.target is aten.squeeze.default and feeds_an_op:
        return _squeeze
    return _TABLE.get(node.target)


def _attention(attn_mask: Tensor | None, **given: Any) -> Tensor:
    """A position that may attend to nothing, such as padding on the left, gives zeros."""
    result = aten.scaled_dot_product_attention.default(attn_mask=attn_mask, **given)
    if attn_mask is None:
        return result
    open_to = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -torch.inf
    return result.where(open_to.any(-1, keepdim=True), 0.0)


def _clamp(x: Tensor, **bounds: Any) -> Tensor:
    """The exporter finds no overload for one integer bound and one float bound."""
    if any(isinstance(bound, float) for bound in bounds.values()):
        bounds = {name: float(bound) if isinstance(bound, int) else bound for name, bound in bounds.items()}
    return aten.clamp.default(x, **bounds)


def _squeeze(x: Tensor) -> Tensor:
    """A layer's function has a fixed rank, so a free axis stays even where its size is 1."""
    axes = [axis for axis, size in enumerate(x.shape) if statically_known_true(size == 1)]
    return x.squeeze(axes) if axes else x


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = functional.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (halves * input1.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    """A sum of logarithms, in float64 so that it rounds as the product does."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    sizes = x.double().abs().log().cumsum(dim).exp()
    signs = 1 - 2 * ((x < 0).long().cumsum(dim) % 2)
    return ((sizes if dtype.is_floating_point else (sizes + 0.5).floor()) * signs).to(dtype)


def _median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    """Of two middle values, torch takes the lower."""
    middle = torch.arange(1) + (x.shape[dim] - 1) // 2
    found = (part.index_select(dim, middle) for part in x.sort(dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in found)


def _norm(x: Tensor, ord: float, dim: Sequence[int] | None, keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    sizes, axes = x.to(dtype or x.dtype).abs(), list(dim or range(x.ndim))
    if math.isinf(ord):
        return sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)
    if ord == 0:
        return sizes.sign().sum(axes, keepdim)
    if ord in (1, 2):
        return torch.linalg.vector_norm(x, ord, dim, keepdim, dtype=dtype)
    return sizes.pow(ord).sum(axes, keepdim).pow(1 / ord)


def _distances(x1: Tensor, x2: Tensor, p: float, **_: Any) -> Tensor:
    return _norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, [-1], False)


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    **_: Any,
) -> tuple[Tensor]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. An empty bag gives zeros."""
    rows = functional.embedding(indices, weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    # Past the last bag is one more, for padding and for what lies behind a closing offset.
    count = offsets.shape[0] - 1 if include_last_offset else offsets.shape[0]
    bags = (torch.arange(indices.shape[0])[:, None] >= offsets).sum(1) - 1
    if padding_idx is not None and padding_idx >= 0:
        bags = bags + (indices == padding_idx).long() * (count - bags)
    sizes = weight.new_zeros(count + 1).scatter_add(0, bags, weight.new_ones(bags.shape))[:, None]
    result, places = weight.new_zeros(count + 1, weight.shape[1]), bags[:, None].expand(rows.shape)
    if mode == 2:
        result = (result - torch.inf).scatter_reduce(0, places, rows, "amax").where(sizes > 0, 0.0)
    else:
        result = result.scatter_add(0, places, rows)
    return ((result / sizes.clamp(min=1.0) if mode == 1 else result)[:-1],)


_TABLE: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.clamp.default: _clamp,
    aten.rrelu.default: lambda x, lower, upper, **_: functional.leaky_relu(x, (lower + upper) / 2),
    aten.bilinear.default: _bilinear,
    aten.cumprod.default: _cumprod,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0, False)[0],
    aten.linalg_vector_norm.default: _norm,
    aten.cdist.default: _distances,
    aten._cdist_forward.default: _distances,
    aten.embedding_bag.default: _bags,
    aten.embedding_bag.padding_idx: _bags,
    aten._embedding_bag.default: _bags,
    **POOLING,
    **RESIZING,
}
