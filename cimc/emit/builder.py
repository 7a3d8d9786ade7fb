"""Writes ONNX nodes as Python calls: `op.Add(x, np.float32(1))`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Builder:
    """Arguments are value names, or NumPy values and lists of integers, which become constants."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add(*inputs: Any, outputs: int = 0, **attributes: Any) -> Any:
            """The name of the node's output, or with `outputs` a list of that many."""
            name = f"{self.prefix}{op_type}_{len(self.nodes)}"
            results = [f"{name}_{index}" for index in range(outputs)] or [name]
            self.nodes.append(helper.make_node(op_type, list(map(self.named, inputs)), results, name, **attributes))
            return results if outputs else name

        return add

    def named(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.int64 if isinstance(value, list | int) else None)
        self.constants.append(numpy_helper.from_array(array, f"{self.prefix}constant_{len(self.constants)}"))
        return self.constants[-1].name

    def function(self, domain: str, name: str, inputs: list[str], result: str, opset: int) -> onnx.FunctionProto:
        """What was built so far, as a function with a `key` attribute that it does not read."""
        constants = [helper.make_node("Constant", [], [each.name], value=each) for each in self.constants]
        return helper.make_function(
            domain, name, inputs, [result], constants + self.nodes, [helper.make_opsetid("", opset)], ["key"]
        )
