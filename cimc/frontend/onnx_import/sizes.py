"""Arithmetic on shapes, which ONNX writes with the operators that it has for data.

A value that is known without the data is a NumPy array here, so that it can become the sizes of a reshape or a slice.
One that follows the input's size has the dtype `object`, since during a capture its numbers are symbols.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.frontend.onnx_import.operators.elementwise import ARITHMETIC, COMPARISONS
from cimc.frontend.onnx_import.operators.movement import flattened, reshaped
from cimc.frontend.onnx_import.operators.table import torch_dtype

_FLOATS = (float, torch.SymFloat)


def follows_size(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def as_tensor(value: Any) -> Tensor:
    if not isinstance(value, np.ndarray):
        return value
    if not follows_size(value):
        return torch.tensor(value.astype(np.float32) if value.dtype.kind == "f" else value)
    numbers = value.ravel().tolist()
    is_float = any(isinstance(number, _FLOATS) for number in numbers)
    is_bool = any(isinstance(number, bool) for number in numbers)
    dtype = torch.float32 if is_float else torch.bool if is_bool else torch.int64
    if all(isinstance(number, int | float) for number in numbers):
        return torch.tensor(numbers, dtype=dtype).reshape(value.shape)
    return torch.stack([torch.scalar_tensor(number, dtype=dtype) for number in numbers]).reshape(value.shape)


def _each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """A function of Python's numbers, or of symbols, for each element."""
    result = np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
    return result if any(map(follows_size, arrays)) else np.array(result.tolist())


def _quotient(a: Any, b: Any) -> Any:
    if isinstance(a, _FLOATS) or isinstance(b, _FLOATS):
        return a / b
    return -(-a // b) if isinstance(a, int) and isinstance(b, int) and a * b < 0 else a // b


def _cast(x: np.ndarray, to: int, **_: Any) -> np.ndarray:
    dtype = torch_dtype(to)
    return _each(torch.sym_float if dtype.is_floating_point else bool if dtype == torch.bool else torch.sym_int, x)


def _clip(x: np.ndarray, min: Any = None, max: Any = None) -> np.ndarray:
    x = x if min is None else _each(torch.sym_max, x, min)
    return x if max is None else _each(torch.sym_min, x, max)


def _gather(x: np.ndarray, indices: np.ndarray, axis: int = 0) -> Any:
    return NotImplemented if follows_size(indices) else np.asarray(x.take(indices, axis), x.dtype)


def _slice(x: np.ndarray, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> np.ndarray:
    cuts = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes or range(len(starts)), starts, ends, steps or [1] * len(ends), strict=True):
        cuts[axis] = slice(*bounds)
    return x[tuple(cuts)]


def _split(x: np.ndarray, outputs: int, split: Any = None, axis: int = 0, **_: Any) -> list[np.ndarray]:
    return np.array_split(x, outputs if split is None else np.cumsum(split[:-1]), axis)


def _product(x: np.ndarray, axes: Any = None, keepdims: int = 1, **_: Any) -> np.ndarray:
    return np.asarray(x.prod(tuple(axes) if axes else None, keepdims=bool(keepdims)), x.dtype)


def _unary(function: Callable[[Any], Any]) -> Callable[..., np.ndarray]:
    return lambda x: _each(function, x)


def _binary(function: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    return lambda a, b: _each(function, a, b)


def _decided(comparison: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    """The capture then holds for the sizes at which the answer is the same."""
    return _binary(lambda a, b: bool(comparison(a, b)))


def _over_all(function: Callable[[Any, Any], Any]) -> Callable[..., np.ndarray]:
    return lambda tensors: reduce(_binary(function), tensors)


# They take the arguments of the operators for tensors, and leave a case to those by returning NotImplemented.
ON_SIZES: dict[str, Callable[..., Any]] = {
    **{name: _binary(function) for name, function in ARITHMETIC.items()},
    **{name: _decided(function) for name, function in COMPARISONS.items()},
    "Div": _binary(_quotient),
    "Pow": _binary(operator.pow),
    "Mod": lambda a, b, fmod=0: _each(operator.mod, a, b),
    "Max": _over_all(torch.sym_max),
    "Min": _over_all(torch.sym_min),
    "Abs": _unary(abs),
    "Neg": _unary(operator.neg),
    "Not": _unary(operator.not_),
    "Sqrt": _unary(torch.sym_sqrt),
    "Reciprocal": _unary(lambda x: 1 / x),
    "Floor": _unary(lambda x: torch.sym_float(math.floor(x))),
    "Ceil": _unary(lambda x: torch.sym_float(math.ceil(x))),
    "Round": _unary(lambda x: torch.sym_float(round(x))),
    "Clip": _clip,
    "Sum": _over_all(operator.add),
    "Cast": _cast,
    "Where": lambda condition, a, b: np.where(condition.astype(bool), a, b),
    "ReduceProd": _product,
    "Identity": lambda x: x,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size),
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda tensors, axis: np.concatenate(tensors, axis),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(reshaped(x.shape, shape, allowzero)),
    "Flatten": lambda x, axis=1: x.reshape(flattened(x.shape, axis)),
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, axes),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "ConstantOfShape": lambda shape, value=None: np.full(shape, np.float32(0) if value is None else value.flat[0]),
}
