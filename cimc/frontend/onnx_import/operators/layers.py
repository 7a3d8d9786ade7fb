"""Matrix products, normalisations and attention."""

import torch
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.table import Unsupported, operator


@operator("Linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, transposed: int, axis: int = -1) -> Tensor:
    """What `gather_layers` makes of a product with a fixed matrix. `transposed` is a weight of the form [in, out]."""
    return functional.linear(x, weight.t() if transposed else weight, bias)


@operator("MatMul", "broadcast")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@operator("Gemm", "broadcast")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.transpose(-1, -2) if transA else a) @ (b.transpose(-1, -2) if transB else b)
    product = product if alpha == 1 else alpha * product
    return product if c is None else product + (c if beta == 1 else beta * c)


@operator("Einsum")
def einsum(tensors: list[Tensor], *, equation: str) -> Tensor:
    return torch.einsum(equation, *tensors)


@operator("BatchNormalization", "rows")
def batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    training: bool,
) -> Tensor:
    if training_mode:
        raise Unsupported("the train mode in which the model was exported")
    return functional.batch_norm(x, running_mean, running_var, weight, bias, training, 1 - momentum, epsilon)


@operator("InstanceNormalization", "rows")
def instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, len(weight), weight, bias, epsilon)


@operator("GroupNormalization", "rows")
def group_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1, opset: int
) -> Tensor:
    if opset < 21:  # one scale for each group
        weight, bias = (values[:, None].expand(-1, x.shape[1] // num_groups).flatten() for values in (weight, bias))
    return functional.group_norm(x, num_groups, weight, bias, epsilon)


def _shaped(values: Tensor, shape: torch.Size) -> Tensor:
    """A norm's scale or shift, which in ONNX may broadcast."""
    return values if values.shape == shape else values.expand(shape)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    return functional.layer_norm(
        x, shape, _shaped(weight, shape), None if bias is None else _shaped(bias, shape), epsilon
    )


@operator("RMSNormalization")
def rms_norm(x: Tensor, weight: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), _shaped(weight, x.shape[axis:]), epsilon)


@operator("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    return functional.normalize(x, p, axis)


@operator("LRN", "rows")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    return functional.local_response_norm(x, size, alpha, beta, bias)


def _by_head(x: Tensor, heads: int) -> Tensor:
    """As [batch, head, position, size]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


@operator("Attention", "rows")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Tensor:
    if softcap:
        raise Unsupported("a soft cap")
    queries, keys, values = _by_head(query, q_num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    grouped = queries.shape[1] != keys.shape[1]
    result = functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=bool(grouped)
    )
    return result.transpose(1, 2).flatten(2) if query.ndim == 3 else result


@operator("RotaryEmbedding", "rows")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((table if positions is None else table[positions])[:, None, :, : width // 2] for table in (cos, sin))
    pair_axis = -1 if interleaved else -2
    first, second = heads[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis).flatten(-2)
    result = torch.cat([turned, heads[..., width:]], -1)
    return result.transpose(1, 2).flatten(2) if x.ndim == 3 else result
