"""Computes, once, all that does not depend on the model's inputs."""

import numpy as np
import onnx_ir as ir
import torch

from cimc.frontend.onnx_import.evaluation import evaluate
from cimc.frontend.onnx_import.graphs import attributes_of, blaming, constant, constant_of, node_name
from cimc.frontend.onnx_import.operators import OPERATORS, Unsupported
from cimc.frontend.onnx_import.sizes import as_tensor


def check_arguments(node: ir.Node) -> None:
    """Refuse inputs and attributes that the node's operator does not take."""
    operator = OPERATORS[node.op_type]
    if any(value is not None for value in node.inputs[len(operator.slots(len(node.inputs))) :]):
        raise Unsupported(f"{len(node.inputs)} inputs")
    for name in node.attributes.keys() - operator.parameters.keys():
        raise Unsupported(f"the attribute {name}")


@torch.no_grad()
def fold_constants(graph: ir.Graph, opset: int) -> None:
    """Give a `const_value` to every result of constants. The nodes stay, so the graph is the same when it is saved."""
    for node in graph.all_nodes():
        is_constant = all(value is None or value.const_value is not None for value in node.inputs)
        if not is_constant or node.outputs[0].const_value is not None:
            continue
        with blaming(node_name(node), node.op_type):
            if node.op_type == "Constant":
                node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
            elif node.op_type in OPERATORS and node.op_type != "SplitToSequence":
                for value, result in zip(node.outputs, _computed(node, opset), strict=False):
                    value.const_value = ir.tensor(result)


def _computed(node: ir.Node, opset: int) -> list[np.ndarray]:
    check_arguments(node)
    operator = OPERATORS[node.op_type]
    arrays = zip(operator.slots(len(node.inputs)), map(constant_of, node.inputs), strict=False)
    operands = [as_tensor(array) if operator.takes_tensor(slot) else array for slot, array in arrays]
    context = {"opset": opset, "training": False, "outputs": len(node.outputs)}
    results = evaluate(node.op_type, operands, attributes_of(node), **context)
    return [as_tensor(result).contiguous().numpy() for result in results]


def scale_to_one_sample(graph: ir.Graph, batch: int) -> None:
    """Take a fixed batch size out of the constants where exporters put it. It is a guess, for the caller to check."""
    for node in graph.all_nodes():
        for index, array in enumerate(map(constant_of, node.inputs)):
            if array is None or not array.ndim or node.outputs[0].const_value is not None:
                continue
            if index == 1 and node.op_type in ("Reshape", "Expand"):
                multiples = np.flatnonzero((array % batch == 0) & (array.min() > 0))
                shape = array.copy()
                shape[[*np.flatnonzero(array == batch), *multiples][:1]] //= batch
                node.replace_input_with(index, constant(shape))
            elif node.op_type == "Concat" and len(array) == batch and array.ndim > 1:  # such as a class token
                node.replace_input_with(index, constant(array[:1]))
            elif node.op_type in ("LSTM", "GRU", "RNN") and index in (2, 3):  # the first states
                node.replace_input_with(index, constant(array[:, :1]))
