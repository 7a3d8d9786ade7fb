"""How an operator is declared.

An operator is a function. Its positional parameters are the node's inputs, and attributes come by their ONNX names, so
one parameter serves what was an attribute in one opset and is an input in a later one. A parameter's annotation says
what it gets: a `Tensor`, a `list[Tensor]` of all further inputs, an `Operand`, or else plain numbers and lists of them.
It may also ask for `opset`, `training`, and `outputs`, the number of the node's results.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
from onnx import TensorProto
from torch import Tensor

Operand = Tensor | int | float  # a scalar that is known without the data stays a number

# What an operator does with a batch: its operands broadcast; or it takes axis 0 of the first as independent rows; or
# it works along its `axis` or `axes`, and without these on the last axes.
Family = Literal["broadcast", "rows", "axes"]
Function = TypeVar("Function", bound=Callable[..., Any])

# cimc computes in float32, and torch has few operators for the wider unsigned integers.
_DTYPES = {
    **dict.fromkeys((TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE), torch.float32),
    **dict.fromkeys((TensorProto.INT64, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64), torch.int64),
    **dict.fromkeys((TensorProto.INT8, TensorProto.INT4, TensorProto.INT2), torch.int8),
    **dict.fromkeys((TensorProto.UINT8, TensorProto.UINT4, TensorProto.UINT2), torch.uint8),
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.BOOL: torch.bool,
}


class Unsupported(Exception):
    """Completes the sentence "the node has ..."."""


@dataclass(frozen=True)
class Operator:
    compute: Callable[..., Any]
    family: Family
    parameters: Mapping[str, inspect.Parameter]

    def slots(self, count: int) -> list[str]:
        """The parameter that each of a node's inputs goes to."""
        names = [name for name, parameter in self.parameters.items() if parameter.kind is not parameter.KEYWORD_ONLY]
        if names and self.takes_several(names[-1]):
            names += names[-1:] * count
        return names[:count]

    def takes_several(self, slot: str) -> bool:
        return self.parameters[slot].annotation == list[Tensor]

    def takes_tensor(self, slot: str) -> bool:
        return self.parameters[slot].annotation in (Tensor, Tensor | None, list[Tensor], Operand, Operand | None)

    def takes_number(self, slot: str) -> bool:
        return self.parameters[slot].annotation in (Operand, Operand | None)


OPERATORS: dict[str, Operator] = {}


def operator(op_type: str, family: Family = "axes") -> Callable[[Function], Function]:
    """Register a function as the ONNX operator of that name."""

    def register(compute: Function) -> Function:
        OPERATORS[op_type] = Operator(compute, family, inspect.signature(compute).parameters)
        return compute

    return register


def torch_dtype(element_type: int) -> torch.dtype:
    """What stands for one of ONNX's element types."""
    if element_type not in _DTYPES:
        raise Unsupported(f"values of the type {TensorProto.DataType.Name(element_type).lower()}")
    return _DTYPES[element_type]  # type: ignore[index]


def is_exactly(size: Any, number: int) -> bool:
    """Whether a size is that number at every size of the input. Comparing a free size would fix it in the capture."""
    return isinstance(size, int) and size == number
