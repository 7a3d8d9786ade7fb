"""One operator on one node's arguments: on sizes where that is possible, and else on tensors."""

from typing import Any

import numpy as np

from cimc.frontend.onnx_import.batching import PerSample, for_each_sample
from cimc.frontend.onnx_import.operators import OPERATORS, Operator, Unsupported
from cimc.frontend.onnx_import.sizes import ON_SIZES, as_tensor, follows_size


def evaluate(op_type: str, operands: list[Any], attributes: dict[str, Any], **context: Any) -> list[Any]:
    """A node's results.

    Args:
        op_type: the operator's name in ONNX.
        operands: for each input a tensor, a `PerSample`, a known NumPy array, or None where it is left out.
        attributes: by their names in ONNX.
        context: `opset`, `training` and `outputs`, for the operators that ask for them.
    """
    operator = OPERATORS[op_type]
    settings = attributes | {name: value for name, value in context.items() if name in operator.parameters}
    tensors: dict[str, Any] = {}
    on_sizes = op_type in ON_SIZES
    for slot, operand in zip(operator.slots(len(operands)), operands, strict=False):
        if operand is None:
            continue
        if operator.takes_tensor(slot):
            tensors[slot] = [*tensors.get(slot, ()), operand] if operator.takes_several(slot) else operand
            on_sizes &= isinstance(operand, np.ndarray)
        elif isinstance(operand, np.ndarray):
            settings[slot] = operand.tolist()
            on_sizes &= not follows_size(operand)
        else:
            raise Unsupported(f"an input `{slot}` that is computed from the data")
    result = ON_SIZES[op_type](**tensors, **settings) if on_sizes else NotImplemented
    if result is NotImplemented:
        arguments = settings | {slot: _argument(operator, slot, value) for slot, value in tensors.items()}
        has_samples = any(isinstance(value, PerSample) for value in PerSample.flat(arguments.values()))
        result = for_each_sample(op_type, arguments) if has_samples else operator.compute(**arguments)
    return result if isinstance(result, list) else [result]


def _argument(operator: Operator, slot: str, value: Any) -> Any:
    if isinstance(value, list):
        return list(map(as_tensor, value))
    if operator.takes_number(slot) and isinstance(value, np.ndarray) and not value.ndim:
        return value.item()
    return as_tensor(value)
