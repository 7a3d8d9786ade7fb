"""Substitutes for `interpolate`. Each takes the arguments of its ATen operator, by name, with the first as `x`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cimc.ir.operators import aten


def _axes(
    x: Tensor, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None
) -> Iterator[tuple[int, int, Tensor]]:
    """Each spatial axis, its new size, and the input's places to one of the output, in float32 as torch has it."""
    for axis, length in enumerate(x.shape[2:], 2):
        if output_size:
            size = output_size[axis - 2]
            yield axis, size, x.new_ones(()) * length / (x.new_ones(()) * size)
        elif scale_factors:
            factor = scale_factors[axis - 2]
            size = length * int(factor) if float(factor).is_integer() else torch.sym_int(length * factor)
            yield axis, size, x.new_full((), 1 / factor)


def _nearest(offset: float, x: Tensor, **sizes: Any) -> Tensor:
    """torch multiplies by a float32 ratio where ONNX divides by its inverse, and the two can round apart."""
    for axis, size, ratio in _axes(x, **sizes):
        places = ((torch.arange(size) + offset) * ratio).floor().long()
        x = x.index_select(axis, places.clamp(max=x.shape[axis] - 1))
    return x


def _antialiased(kernel: Callable[[Tensor], Tensor], x: Tensor, align_corners: bool, **sizes: Any) -> Tensor:
    """When shrinking, the kernel widens by the ratio. Its weights inside the input add up to 1."""
    for axis, size, ratio in _axes(x, **sizes):
        length = x.shape[axis]
        if align_corners:
            gaps = x.new_ones(()) * (size - 1)
            ratio = x.new_ones(()) * (length - 1) / gaps.clamp(min=1.0) * gaps.sign()
        centres = (torch.arange(size) + 0.5) * ratio
        weights = kernel(((torch.arange(length) + 0.5 - centres[:, None]) / ratio.clamp(min=1.0)).abs())
        x = (x.movedim(axis, -1) @ (weights / weights.sum(1, keepdim=True)).T).movedim(-1, axis)
    return x


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).relu()


def _cubic(distance: Tensor) -> Tensor:
    """Keys' kernel, with a = -0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return torch.where(distance < 1, near, far * (distance < 2))


def _interpolated(linear: bool, x: Tensor, align_corners: bool, **sizes: Any) -> Tensor:
    """ONNX's Resize takes its ratio from the sizes, where torch takes a fractional factor as it is."""
    for axis, size, ratio in _axes(x, **sizes):
        length, numbers = x.shape[axis], torch.arange(size)
        if align_corners:
            places = numbers * (x.new_ones(()) * (length - 1) / (x.new_ones(()) * (size - 1)).clamp(min=1.0))
        else:
            places = (numbers + 0.5) * ratio - 0.5
        below, total = places.floor(), x.new_zeros(())
        for offset in (0, 1) if linear else (-1, 0, 1, 2):
            distance = (below + offset - places).abs()
            weights = _triangle(distance) if linear else _sharper_cubic(distance)
            values = x.index_select(axis, (below.long() + offset).clamp(min=0).clamp(max=length - 1))
            total = total + values * weights.reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = total
    return x


def _sharper_cubic(distance: Tensor) -> Tensor:
    """Keys' kernel, with a = -0.75, up to a distance of 2."""
    near = (1.25 * distance - 2.25) * distance * distance + 1
    return torch.where(distance < 1, near, -0.75 * (((distance - 5) * distance + 8) * distance - 4))


def _smooth(operator: Any, x: Tensor, align_corners: bool, **sizes: Any) -> Tensor:
    if all(float(factor).is_integer() for factor in sizes["scale_factors"] or ()):
        return operator(x, align_corners=align_corners, **sizes)
    return _interpolated("linear" in str(operator), x, align_corners, **sizes)


_SMOOTH = (getattr(aten, f"upsample_{name}").vec for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d"))
RESIZING: dict[Any, Callable[..., Tensor]] = {
    **{getattr(aten, f"upsample_nearest{rank}d").vec: partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{getattr(aten, f"_upsample_nearest_exact{rank}d").vec: partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **{operator: partial(_smooth, operator) for operator in _SMOOTH},
    aten._upsample_bilinear2d_aa.vec: partial(_antialiased, _triangle),
    aten._upsample_bicubic2d_aa.vec: partial(_antialiased, _cubic),
}
