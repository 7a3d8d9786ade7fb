"""Reading and editing the nodes of an ONNX graph. A constant is a value that has a `const_value`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from cimc.errors import CimcError, first_line
from cimc.frontend.onnx_import.operators import Unsupported
from cimc.frontend.onnx_import.operators.table import torch_dtype


def node_name(node: ir.Node) -> str:
    return node.name or node.outputs[0].name or node.op_type


@contextmanager
def blaming(name: str, op_type: str) -> Iterator[None]:
    """Name the node in whatever its operator refuses."""
    try:
        yield
    except Unsupported as error:
        raise CimcError(
            f"the {op_type} node {name} has {error}, which cimc does not import",
            "export the model without that part, or compile the PyTorch model that it came from",
        ) from None
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, MemoryError) as error:
        hint = "check the inputs' sizes and values, and that the file is whole"
        raise CimcError(f"the {op_type} node {name} failed: {first_line(error)}", hint) from error


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    """In the type that stands for the tensor's own."""
    return tensor.numpy().astype(str(torch_dtype(tensor.dtype)).removeprefix("torch."), copy=False)


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else array_of(value.const_value)


def constant(array: np.ndarray) -> ir.Value:
    """A constant that no graph lists, so a model with one can no longer be serialised."""
    return ir.Value(const_value=ir.tensor(np.asarray(array)))


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """As numbers, strings, lists and arrays. Branches are left out."""

    def plain(value: Any) -> Any:
        if isinstance(value, ir.TensorProtocol):
            return array_of(value)
        return list(value) if isinstance(value, tuple) else value

    attributes = node.attributes.items()
    return {name: plain(attribute.value) for name, attribute in attributes if attribute.type != ir.AttributeType.GRAPH}


def rewrite(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> None:
    """Make a node another operator, with the same name and results."""
    node.domain, node.op_type = "", op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.clear()
    node.attributes.update({attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)})


def added_before(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
    """The result of a new node."""
    new = ir.node(op_type, inputs, attributes)
    node.prepend(new)
    return new.outputs[0]
