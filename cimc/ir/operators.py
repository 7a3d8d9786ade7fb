"""The host operators that a graph may hold. A saved graph names them, and nothing outside this list is looked up."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

# Arithmetic on sizes, and picking one result of several.
_SCALAR: dict[str, Callable[..., Any]] = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in (
        (operator, "getitem add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_"),
        (torch, "sym_min sym_max sym_float sym_int sym_not sym_ite sym_sum sym_sqrt"),
        (math, "floor ceil trunc"),
    )
    for name in names.split()
}
_SCALAR_NAMES = {function: name for name, function in _SCALAR.items()}

# The export handles all of these. Besides them, every ATen op that torch tags as core or pointwise is allowed.
LISTED = frozenset(
    """
    __and__ __or__ _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _weight_norm adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d addmm all any arange argmax argmin avg_pool1d avg_pool2d
    avg_pool3d baddbmm batch_norm bilinear cat cdist chunk clamp conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d cosine_similarity cumprod cumsum detach diff einsum elu embedding_bag expand_as eye flatten
    fractional_max_pool2d fractional_max_pool3d full_like gelu glu group_norm gru hardsigmoid hardswish hardtanh index
    instance_norm layer_norm leaky_relu linalg_vector_norm linear linspace log_softmax lstm masked_fill matmul max
    max_pool1d max_pool2d max_pool3d max_unpool2d max_unpool3d mean median min mish movedim narrow new_full new_ones
    new_zeros ones ones_like pad pixel_shuffle pixel_unshuffle prelu randn_like relu6 reshape reshape_as rms_norm
    rnn_relu rnn_tanh roll rsub scaled_dot_product_attention silu softmax softplus split squeeze stack std sum sym_numel
    sym_size t to transpose tril triu type_as unbind unflatten unfold upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d var where zeros
    zeros_like
    """.split()  # noqa: SIM905
)
# For the noise of train mode.
_RANDOM = frozenset({"bernoulli", "exponential", "multinomial", "normal", "normal_functional", "poisson", "uniform"})
_RANDOM |= {"rand_like", "randint", "randint_like"}
# These depend on strides, and array layers write channels last.
_STRIDED = frozenset({"as_strided", "empty_strided", "sym_stride", "sym_storage_offset"})


def base_name(target: Any) -> str:
    """`relu` for `aten.relu.default`, and nothing for what is not an ATen op."""
    return target.overloadpacket.__name__ if getattr(target, "namespace", None) == "aten" else ""


def is_allowed(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return target in _SCALAR_NAMES
    name = base_name(target)
    tagged = torch.Tag.core in target.tags or torch.Tag.pointwise in target.tags
    known = tagged or name in LISTED or name in _RANDOM
    return known and bool(name) and name not in _STRIDED and not target._schema.is_mutable


def name_of(target: Any) -> str:
    return _SCALAR_NAMES.get(target) or str(target)


def any_operator(name: str) -> Any:
    """The operator of that name, allowed or not; None where there is none."""
    if name in _SCALAR:
        return _SCALAR[name]
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)


def lookup(name: str) -> Callable[..., Any]:
    """The allowed operator of that name; ValueError where there is none."""
    found: Any = any_operator(name) if name in _SCALAR or name.startswith("aten.") else None
    if not is_allowed(found):
        raise ValueError(f"{name} is not an allowed operator")
    return found


def arguments(node: torch.fx.Node) -> dict[str, Any]:
    """An operator call's arguments by name, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
