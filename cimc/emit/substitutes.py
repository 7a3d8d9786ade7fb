"""Host operators that torch's ONNX exporter translates wrongly or not at all, in terms of ones that it gets right."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cimc.ir.graph import Graph
from cimc.ir.operators import arguments, aten


def for_export(graph: Graph) -> Graph:
    """A graph with the same ops and tensors, and nodes of its own."""
    twin, feeding = copy.copy(graph), set[fx.Node]()
    for node in reversed(twin.fx.nodes):
        if any(user.op == "call_module" or user in feeding for user in node.users):
            feeding.add(node)
        substitute = _squeeze if node.target is aten.squeeze.default and node in feeding else _TABLE.get(node.target)
        if substitute:
            node.target, node.args, node.kwargs = (
                substitute,
                (),
                {_named(key): each for key, each in arguments(node).items()},
            )
    return twin


def _named(argument: str) -> str:
    return "x" if argument in ("self", "input") else argument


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
    **{getattr(aten, f"upsample_nearest{rank}d").vec: _nearest for rank in (1, 2, 3)},
}
