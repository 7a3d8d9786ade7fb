"""Torch's fused attention, which a trace under `no_grad` records, written out so that its weights become layers."""

import torch
from torch import Tensor
from torch.nn import functional

_KEY_PADDING = 1  # the `mask_type` of a mask that is [batch, key]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`aten._native_multi_head_attention`. Torch takes that path only where query, key and value are one tensor."""
    projected = functional.linear(query, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
    scores = queries @ keys.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0, -torch.inf)
    shares = scores.softmax(-1)
    output = functional.linear((shares @ values).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, shares.mean(1) if average_weights else shares


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    *others: Tensor,
) -> Tensor:
    """`aten._transformer_encoder_layer_fwd`. `others` are two norms' and two layers' tensors, and then any mask."""
    first_norm, second_norm, widening, narrowing = (others[start : start + 2] for start in range(0, 8, 2))
    masking = dict(zip(("mask", "mask_type"), others[8:], strict=False))

    def attended(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, in_weight, in_bias, out_weight, out_bias, **masking)[0]  # type: ignore[arg-type]

    def fed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, *widening)
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *narrowing)

    for block, (weight, bias) in ((attended, first_norm), (fed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, eps)
    return x
