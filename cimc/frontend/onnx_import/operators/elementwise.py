"""Arithmetic, comparisons, activations and casts."""

import operator as python
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from cimc.frontend.onnx_import.operators.table import Operand, Unsupported, operator, torch_dtype


def _unary(op_type: str, function: Callable[[Tensor], Tensor]) -> None:
    @operator(op_type, "broadcast")
    def compute(x: Tensor) -> Tensor:
        return function(x)


def _binary(op_type: str, function: Callable[[Any, Any], Tensor]) -> None:
    @operator(op_type, "broadcast")
    def compute(a: Tensor, b: Operand) -> Tensor:
        return function(a, b)


def _variadic(op_type: str, function: Callable[[list[Tensor]], Tensor]) -> None:
    @operator(op_type, "broadcast")
    def compute(tensors: list[Tensor]) -> Tensor:
        return function(tensors)


COMPARISONS = {
    "Equal": python.eq,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
}
ARITHMETIC = {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "And": python.and_,
    "Or": python.or_,
    "Xor": python.xor,
}
_NAMED_AS_IN_TORCH = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal Relu Round Sigmoid Sign
    Sin Sinh Sqrt Tan Tanh
"""

for _name in _NAMED_AS_IN_TORCH.split():
    _unary(_name, getattr(torch, _name.lower()))
for _name in ("HardSwish", "Mish", "Softplus", "Softsign"):
    _unary(_name, getattr(functional, _name.lower()))
_unary("Identity", lambda x: x)
_unary("Not", torch.logical_not)
_unary("BitwiseNot", torch.bitwise_not)
for _name, _function in (COMPARISONS | ARITHMETIC).items():
    _binary(_name, _function)
for _name in ("And", "Or", "Xor"):
    _binary(f"Bitwise{_name}", ARITHMETIC[_name])
_binary("Div", lambda a, b: a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc"))
_binary("Pow", lambda a, b: (a**b).to(a.dtype))
_variadic("Max", lambda tensors: reduce(torch.maximum, tensors))
_variadic("Min", lambda tensors: reduce(torch.minimum, tensors))
_variadic("Sum", lambda tensors: reduce(torch.add, tensors))
_variadic("Mean", lambda tensors: reduce(torch.add, tensors) / len(tensors))


@operator("Mod", "broadcast")
def mod(a: Tensor, b: Operand, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator("Where", "broadcast")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator("IsInf", "broadcast")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@operator("Clip", "broadcast")
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """In the forms that the passes know: ReLU, and hardtanh."""
    if isinstance(min, float) and isinstance(max, float):
        return functional.hardtanh(x, min, max) if min < max else torch.full_like(x, max)
    if isinstance(min, float) and min == 0 and max is None:
        return x.relu()
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@operator("LeakyRelu", "broadcast")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu", "broadcast")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x < 0, x * weight, x)


@operator("ThresholdedRelu", "broadcast")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.threshold(x, alpha, 0.0)


@operator("Elu", "broadcast")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Celu", "broadcast")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@operator("Selu", "broadcast")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * functional.elu(x, alpha)


@operator("Gelu", "broadcast")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@operator("Swish", "broadcast")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (alpha * x).sigmoid()


@operator("HardSigmoid", "broadcast")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@operator("Shrink", "broadcast")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return (x - bias * x.sign()) * (x.abs() > lambd)


@operator("Dropout", "broadcast")
def dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, training: bool) -> Tensor:
    if training_mode:
        raise Unsupported("the train mode in which the model was exported")
    return functional.dropout(x, ratio, training)


@operator("Cast", "broadcast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == torch_dtype(to) else x.to(torch_dtype(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, shaped to meet `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values.reshape(())


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    x = x.float() if zero_point is None else x.float() - _spread(zero_point.float(), x, axis, block_size)
    return x * _spread(scale, x, axis, block_size)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = TensorProto.UINT8,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    """`output_dtype` is always the codes' own type: `fill_in_defaults` sees to that."""
    codes = (x / _spread(scale, x, axis, block_size)).round()
    codes = codes if zero_point is None else codes + _spread(zero_point.float(), x, axis, block_size)
    return codes.clamp(*code_range(output_dtype)).to(torch_dtype(output_dtype))


def code_range(element_type: int) -> tuple[int, int]:
    """The least and the greatest value of one of ONNX's integer types."""
    sign, _, bits = TensorProto.DataType.Name(element_type).partition("INT")
    if not bits:
        raise Unsupported(f"codes of the type {sign.lower()}")
    count = 2 ** int(bits)
    return (0, count - 1) if sign else (-count // 2, count // 2 - 1)
