"""What TorchScript code may call: ATen's operators, and arithmetic on sizes, lists and dicts."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from cimc.frontend.export_graph import FILE_OPERATORS, Unsupported
from cimc.frontend.torchscript import fused_layers

# By TorchScript's numbers for them.
_DTYPES = dict(enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)))
_DTYPES |= {6: torch.float32, 11: torch.bool} | dict.fromkeys((5, 7, 15), torch.float32)
_FLOATS = float, torch.SymFloat


@dataclass(frozen=True)
class Number:
    """A tensor without axes whose value is known. Tracing writes arithmetic on sizes with such tensors."""

    value: Any

    def tensor(self) -> Tensor:
        dtype = torch.bool if isinstance(self.value, bool) else torch.int64
        return torch.scalar_tensor(self.value, dtype=torch.float32 if isinstance(self.value, _FLOATS) else dtype)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Number) else value


def _quotient(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    return a / b if rounding_mode is None else a // b


def _converted(value: Any, *settings: Any, **named: Any) -> Any:
    code = named.get("dtype", next((setting for setting in settings if type(setting) is int), None))
    return value if code is None else (torch.sym_float if _DTYPES[code].is_floating_point else torch.sym_int)(value)


def _raise(message: str, *_: Any) -> None:
    raise ValueError(message)


def _extreme(function: Callable[[Any, Any], Any], of_list: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *values: function(*values) if len(values) == 2 else of_list(*values)


# For arguments among which there is no tensor.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv pow neg eq ne lt le gt ge abs".split()},  # noqa: SIM905
    **{name: getattr(math, name) for name in ("floor", "ceil", "log", "exp")},
    **dict.fromkeys(("detach", "contiguous", "clone", "item"), lambda value, *_, **__: value),
    "add_": operator.add,
    "mul_": operator.mul,
    "rsub": lambda a, b: b - a,
    "div": _quotient,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "reciprocal": lambda value: 1 / value,
    "sqrt": torch.sym_sqrt,
    "to": _converted,
    "min": _extreme(torch.sym_min, min),
    "max": _extreme(torch.sym_max, max),
    "sum": sum,
    "any": any,
    "all": all,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
}
# For a first argument that is a list, a tuple or a dict, whatever that holds.
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "mul", "eq", "ne")},
    **{
        name: lambda items, *arguments, name=name: getattr(items, name)(*arguments)
        for name in ("extend", "insert", "pop", "clear", "reverse", "copy", "get", "update", "index")
    },
    **{name: lambda items, name=name: list(getattr(items, name)()) for name in ("keys", "values", "items")},
    "add_": operator.iadd,
    "append": lambda items, item: items.append(item) or items,
    "_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "__contains__": operator.contains,
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "list": list,
}
_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("is_cuda", "is_nested", "is_quantized", "is_sparse", "is_mkldnn", "is_meta"), lambda _: False),
    "device": lambda *_: torch.device("cpu"),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": operator.not_,
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "len": lambda value: value.shape[0] if isinstance(value, Tensor) else len(value),
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "dim": lambda x: x.ndim,
    "numel": lambda x: x.numel(),
    "dtype": lambda x: next(code for code, dtype in _DTYPES.items() if dtype == x.dtype),
    "layout": lambda _: 0,
    "type": lambda device: device.type,
    "data": lambda x: x.detach(),
    "requires_grad": lambda x: x.requires_grad,
    "is_floating_point": lambda x: x.is_floating_point(),
    "is_grad_enabled": torch.is_grad_enabled,
    "is_autocast_enabled": lambda *_: True,  # which keeps torch's attention off the fused path that hides its weights
    "list_with_default": lambda sizes, own: [
        b if a is None else a for a, b in zip(sizes, own[-len(sizes) :], strict=True)
    ],
    "dict": dict,
    "format": lambda text, *values: text.replace("{}", "%s") % tuple(map(str, values)),
    "warn": lambda *_, **__: None,
    "tensor": lambda values, dtype=None, **_: torch.tensor(values, dtype=_DTYPES.get(dtype)),
    "_unwrap_optional": lambda value: value,
    "NumToTensor": Number,
    "RaiseException": _raise,
    "_native_multi_head_attention": fused_layers.attention,
    "_transformer_encoder_layer_fwd": fused_layers.encoder_layer,
    "_convolution": lambda *arguments: torch.convolution(*arguments[:9]),
    "_convolution_mode": lambda x, weight, *others: getattr(torch, f"conv{weight.ndim - 2}d")(x, weight, *others),
}


def call(name: str, args: list[Any], kwargs: dict[str, Any], training: bool) -> Any:
    """What `torch.NAME`, `ops.aten.NAME` or `ops.prim.NAME` gives."""
    leaves = tree_leaves((args, kwargs))
    if name in _ON_NUMBERS and not any(isinstance(leaf, Tensor) for leaf in leaves):
        result = _ON_NUMBERS[name](*map(plain, args), **kwargs)
        return Number(result) if name != "item" and any(isinstance(each, Number) for each in args) else result
    if name in _ON_CONTAINERS and isinstance(args[0], list | tuple | dict):
        return _ON_CONTAINERS[name](*args, **kwargs)
    args, kwargs = tree_map_only(Number, Number.tensor, (args, kwargs))
    if name in _ON_ANYTHING:
        return _ON_ANYTHING[name](*args, **kwargs)
    return _aten(name, args, kwargs, training)


def _aten(name: str, args: list[Any], kwargs: dict[str, Any], training: bool) -> Any:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket) or name in FILE_OPERATORS:
        raise Unsupported(f"the operator {name}")
    function = getattr(packet, torch._C._jit_resolve_packet(f"aten::{name}", *args, **kwargs))
    parameters = function._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    for parameter in parameters:
        if "ScalarType" in str(parameter.real_type) and given.get(parameter.name) is not None:
            given[parameter.name] = _DTYPES[given[parameter.name]]
    # A trace is frozen in the mode that it was made in, and eval mode must be eval mode.
    if not training and given.get("running_mean", True) is not None:
        given |= dict.fromkeys(given.keys() & {"train", "training"}, False)
        given |= dict.fromkeys(given.keys() & {"dropout_p"}, 0.0)
    values = list(given.items())
    return function(*(value for _, value in values[: len(args)]), **dict(values[len(args) :]))
