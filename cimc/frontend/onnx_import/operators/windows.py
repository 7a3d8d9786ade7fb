"""Convolutions and pooling, with ONNX's uneven and automatic padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.movement import padded
from cimc.frontend.onnx_import.operators.table import Unsupported, operator

Sizes = list[int]


def _halves(totals: Sizes, auto_pad: str) -> tuple[Sizes, Sizes]:
    """The margins before and after each axis. Only SAME_UPPER puts an odd one at the end."""
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _spans(kernel: Sequence[int], dilations: Sizes | None) -> Sizes:
    return [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def _margins(x: Tensor, spans: Sizes, strides: Sizes | None, pads: Sizes | None, auto_pad: str) -> tuple[Sizes, Sizes]:
    rank = len(spans)
    if not auto_pad.startswith("SAME"):
        pads = pads or [0] * 2 * rank
        return pads[:rank], pads[rank:]
    axes = zip(x.shape[2:], spans, strides or [1] * rank, strict=True)
    totals = [span - 1 if step == 1 else torch.sym_max(span - 1 - (size - 1) % step, 0) for size, span, step in axes]
    return _halves(totals, auto_pad)


def _even_part(before: Sizes, after: Sizes) -> tuple[Sizes, Sizes, Sizes]:
    """The padding that torch's own operator can do, and what is left before and after."""
    even = [min(pair) if all(type(side) is int for side in pair) else 0 for pair in zip(before, after, strict=True)]
    left_before, left_after = (
        [side - part for side, part in zip(sides, even, strict=True)] for sides in (before, after)
    )
    return even, left_before, left_after


@operator("Conv", "rows")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    even, before, after = _even_part(*_margins(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad))
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    return convolve(padded(x, before, after), weight, bias, strides or 1, even, dilations or 1, group)


@operator("ConvTranspose", "rows")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes | None = None,
    group: int = 1,
    kernel_shape: Sizes | None = None,
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    rank = weight.ndim - 2
    strides, extras, pads = strides or [1] * rank, output_padding or [0] * rank, pads or [0] * 2 * rank
    before, after = pads[:rank], pads[rank:]
    if output_shape or auto_pad.startswith("SAME"):
        axes = zip(_spans(weight.shape[2:], dilations), strides, extras, strict=True)
        totals = [span + extra - step for span, step, extra in axes]  # for a result of `step` times the input's size
        if output_shape:
            wanted = zip(totals, x.shape[2:], strides, output_shape[-rank:], strict=True)
            totals = [total + int(size) * step - length for total, size, step, length in wanted]
        extras = [extra + max(-total, 0) for extra, total in zip(extras, totals, strict=True)]
        before, after = _halves([max(total, 0) for total in totals], auto_pad)
    even, before, after = _even_part(before, after)
    convolve = getattr(functional, f"conv_transpose{rank}d")
    result = convolve(x, weight, bias, strides, even, extras, group, dilations or 1)
    return padded(result, [-side for side in before], [-side for side in after])


def _pooling_margins(
    x: Tensor, kernel: Sizes, dilations: Sizes | None, strides: Sizes | None, pads: Sizes | None, auto_pad: str
) -> tuple[Sizes, Sizes] | Sizes:
    """One margin for each axis where torch's pooling can add it, and else those before and after."""
    before, after = _margins(x, _spans(kernel, dilations), strides, pads, auto_pad)
    pairs = zip(before, after, kernel, strict=True)
    is_even = all(type(first) is type(last) is int and first == last <= taps // 2 for first, last, taps in pairs)
    return before if is_even else (before, after)


@operator("MaxPool", "rows")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    storage_order: int = 0,
    strides: Sizes | None = None,
) -> Tensor:
    margins = _pooling_margins(x, kernel_shape, dilations, strides, pads, auto_pad)
    if isinstance(margins, tuple):
        # A repeated edge changes no maximum of a solid window, and it can be added to codes as well as to real values.
        solid = max(dilations or [1]) == 1
        x = padded(x, *margins, "replicate") if solid else padded(x, *margins, value=torch.finfo(x.dtype).min)
        margins = [0] * len(kernel_shape)
    pool = getattr(functional, f"max_pool{len(kernel_shape)}d")
    return pool(x, kernel_shape, strides or 1, margins, dilations or 1, bool(ceil_mode))


@operator("AveragePool", "rows")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes | None = None,
    pads: Sizes | None = None,
    strides: Sizes | None = None,
) -> Tensor:
    if max(dilations or [1]) > 1:
        raise Unsupported("dilations")
    rank = len(kernel_shape)
    pool, window = getattr(functional, f"avg_pool{rank}d"), (kernel_shape, strides or [1] * rank)
    margins = _pooling_margins(x, kernel_shape, None, strides, pads, auto_pad)
    if isinstance(margins, list):
        return pool(x, *window, margins, bool(ceil_mode), bool(count_include_pad))
    mean = pool(padded(x, *margins), *window, 0, bool(ceil_mode))
    if count_include_pad:
        return mean
    return mean / pool(padded(x.new_ones(1, 1, *x.shape[2:]), *margins), *window, 0, bool(ceil_mode))


@operator("GlobalAveragePool", "rows")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True)


@operator("GlobalMaxPool", "rows")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True)
