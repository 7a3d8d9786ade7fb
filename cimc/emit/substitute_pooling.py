"""Substitutes for pooling. Each takes the arguments of its ATen operator, by name, with the first as `x`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from cimc.ir.operators import aten


def _adaptive_average(x: Tensor, output_size: Sequence[int]) -> Tensor:
    """The exporter would keep the windows of the example's size."""
    lengths = x.shape[-len(output_size) :]
    if all(statically_known_true(size == 1) for size in output_size):
        return x.mean(list(range(-len(lengths), 0)), keepdim=True)
    for axis, size in enumerate(output_size, x.ndim - len(lengths)):
        members = _members(*_adaptive_edges(x.shape[axis], size), x.shape[axis])
        x = (x.movedim(axis, -1) @ members.T / members.sum(1)).movedim(-1, axis)
    return x


def _adaptive_maximum(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    windows = []
    for length, size in zip(x.shape[-len(output_size) :], output_size, strict=True):
        starts, ends = _adaptive_edges(length, size)
        widest = length // size + 2
        windows.append((starts[:, None] + torch.arange(widest)).minimum(ends[:, None] - 1))
    return _window_maxima(x, windows)


def _adaptive_edges(length: int, size: int) -> tuple[Tensor, Tensor]:
    edges = torch.arange(size) * length
    return edges // size, (edges + (length + size - 1)) // size


def _members(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """[window, place]: 1 where a place lies in a window."""
    places = torch.arange(length)
    return ((places >= starts[:, None]) & (places < ends[:, None])).float()


def _fractional_maximum(
    x: Tensor, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each channel of each sample has its own draw for each axis. In two dimensions, that for the width comes first."""
    rank, windows = len(output_size), []
    draws = random_samples if x.ndim == rank + 2 else random_samples[0]
    for axis, (length, kernel, size) in enumerate(zip(x.shape[-rank:], kernel_size, output_size, strict=True)):
        draw, numbers = draws[..., 1 - axis if rank == 2 else axis, None], torch.arange(size)
        step = x.new_ones(()) * (length - kernel) / (x.new_ones(()) * (size - 1)).clamp(min=1.0)
        starts = ((numbers + draw) * step).long() - (draw * step).long()
        starts = starts + (numbers == size - 1).long() * (length - kernel - starts)
        places = starts[..., None] + torch.arange(kernel)
        windows.append(places.reshape(*places.shape[:-2], *[1] * (rank - 1), size, kernel))
    return _window_maxima(x, windows)


def _window_maxima(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The greatest value of each window, and its first place in the flattened map.

    `windows` has the places of each window for each of the last axes, as [..., window, member].
    """
    lengths = x.shape[-len(windows) :]
    indices = torch.arange(math.prod(lengths)).reshape(lengths).expand(x.shape)
    for axis, places in reversed(list(enumerate(windows, x.ndim - len(windows)))):
        x, indices = x.movedim(axis, -1), indices.movedim(axis, -1)
        places = places.expand(*x.shape[:-1], *places.shape[-2:])
        members = x.gather(-1, places.flatten(-2)).reshape(places.shape)
        best = places.gather(-1, members.argmax(-1, keepdim=True)).squeeze(-1)
        x, indices = x.gather(-1, best).movedim(-1, axis), indices.gather(-1, best).movedim(-1, axis)
    return x, indices


def _max_pool1d(x: Tensor, kernel_size: list, stride: list, padding: list, dilation: list, ceil_mode: bool) -> Tensor:
    """Tracing the 1-D form would fix the length."""
    sizes = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    return torch.max_pool2d(x.unsqueeze(-2), *sizes, ceil_mode).squeeze(-2)


def _unpool(x: Tensor, indices: Tensor, output_size: Sequence[int], **_: Any) -> Tensor:
    leading = x.shape[: -len(output_size)]
    maps = x.new_zeros(*leading, math.prod(output_size))
    return maps.scatter(-1, indices.flatten(len(leading)), x.flatten(len(leading))).reshape(*leading, *output_size)


def _average(rank: int, x: Tensor, divisor_override: int | None = None, **given: Any) -> Tensor:
    """The exporter leaves a divisor out, and ONNX counts the part of a window that overhangs the padding."""
    pool = getattr(aten, f"avg_pool{rank}d").default
    kernel, stride, padding = (
        list(sizes) * (rank // len(sizes))
        for sizes in (given["kernel_size"], given["stride"] or given["kernel_size"], given["padding"])
    )
    if not given["ceil_mode"]:
        if divisor_override:
            return pool(x, **given | {"count_include_pad": True}) * (math.prod(kernel) / divisor_override)
        return pool(x, **given)
    for axis, size, step, margin in zip(range(x.ndim - rank, x.ndim), kernel, stride, padding, strict=True):
        length = x.shape[axis]
        # A window may overhang the padding, as long as it starts inside the input.
        last_start = length + min(margin - size + step, 0) - 1
        starts = torch.arange((last_start + margin) // step + 1) * step - margin
        ends = (starts + size).clamp(max=length + margin)
        members = _members(starts, ends, length)
        counts = (ends - starts).float() if given["count_include_pad"] else members.sum(1)
        sums = x.movedim(axis, -1) @ members.T
        x = (sums if divisor_override else sums / counts).movedim(-1, axis)
    return x / divisor_override if divisor_override else x


POOLING: dict[Any, Callable[..., Any]] = {
    aten.max_pool1d.default: _max_pool1d,
    **{getattr(aten, f"adaptive_avg_pool{rank}d").default: _adaptive_average for rank in (1, 2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{rank}d").default: _adaptive_average for rank in (2, 3)},
    **{getattr(aten, f"adaptive_max_pool{rank}d").default: _adaptive_maximum for rank in (1, 2, 3)},
    **{getattr(aten, f"avg_pool{rank}d").default: partial(_average, rank) for rank in (1, 2, 3)},
    **{getattr(aten, f"fractional_max_pool{rank}d").default: _fractional_maximum for rank in (2, 3)},
    **{getattr(aten, f"max_unpool{rank}d").default: _unpool for rank in (2, 3)},
}
