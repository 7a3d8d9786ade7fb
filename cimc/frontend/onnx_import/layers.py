"""Puts together again the layers that exporters take apart."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from cimc.frontend.onnx_import.graphs import attributes_of, blaming, constant, constant_of, input_at, node_name, rewrite
from cimc.frontend.onnx_import.operators import Unsupported
from cimc.frontend.onnx_import.operators.recurrent import RECURRENT

# For each of torch's gates, its place among ONNX's.
_GATE_ORDERS = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}


def gather_layers(graph: ir.Graph) -> None:
    """Give each product with a fixed weight its bias, and each recurrent layer the weights that torch's has."""
    for node in list(graph.all_nodes()):
        if node.outputs[0].const_value is not None:
            continue
        with blaming(node_name(node), node.op_type):
            if node.op_type in ("MatMul", "Gemm"):
                _to_linear(node)
            if node.op_type in ("Linear", "Conv", "ConvTranspose"):
                _absorb_scales_and_biases(node)
            if node.op_type in RECURRENT:
                _to_torchs_weights(node)


def _to_linear(node: ir.Node) -> None:
    x, weight, added = (input_at(node, index) for index in range(3))
    matrix, bias, settings = constant_of(weight), constant_of(added), attributes_of(node)
    if weight is None or matrix is None or matrix.ndim != 2 or matrix.dtype.kind != "f" or settings.get("transA"):
        return
    transposed = not settings.get("transB")
    columns = matrix.shape[transposed]
    is_scaled = settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1
    if is_scaled or (added is not None and (bias is None or bias.shape not in ((columns,), (1, columns)))):
        return
    source = weight.producer()
    if source and source.op_type == "Transpose" and attributes_of(source).get("perm") != [0, 1]:
        weight, transposed = source.inputs[0], not transposed  # which keeps a tie to an embedding
    rewrite(node, "Linear", [x, weight, None if bias is None else constant(bias.ravel())], transposed=int(transposed))


def _absorb_scales_and_biases(node: ir.Node) -> None:
    """What follows a layer, and only multiplies or adds one constant to each of its channels."""
    weights, bias = constant_of(node.inputs[1]), constant_of(input_at(node, 2))
    if weights is None or (bias is None and input_at(node, 2) is not None):
        return
    settings, spatial = attributes_of(node), weights.ndim - 2
    channel_axis = int(node.op_type == "ConvTranspose" or settings.get("transposed", 0))
    channels = weights.shape[channel_axis] * (settings.get("group", 1) if channel_axis else 1)
    may_scale = channels == weights.shape[channel_axis] and len(node.inputs[1].uses()) == 1  # type: ignore[union-attr]
    for user, result, values in _constant_steps(node):
        rank = weights.ndim if spatial else len(result.shape or [1])
        shape = (1,) * (rank - values.ndim) + values.shape
        if len(shape) > rank or values.size not in (1, channels) or values.size != shape[-1 - spatial]:
            break
        values = np.broadcast_to(values.ravel(), channels)
        if user.op_type == "Mul" and may_scale:
            weights = weights * values.reshape(-1, *[1] * (weights.ndim - 1 - channel_axis))
            node.replace_input_with(1, constant(weights))
            bias = None if bias is None else bias * values
        elif user.op_type == "Add":
            bias = values if bias is None else bias + values
        else:
            break
        rewrite(user, "Identity", [result])
    node.resize_inputs(3)
    node.replace_input_with(2, None if bias is None else constant(bias))


def _constant_steps(node: ir.Node) -> Iterator[tuple[ir.Node, ir.Value, np.ndarray]]:
    """Each node of the unbranched chain after `node`, with its input from the chain and the constant beside it."""
    result = node.outputs[0]
    while len(result.uses()) == 1 and not result.is_graph_output():
        ((user, index),) = result.uses()
        if user.op_type != "Identity":
            if len(user.inputs) != 2 or (values := constant_of(user.inputs[1 - index])) is None:
                return
            yield user, result, values
        result = user.outputs[0]


def _to_torchs_weights(node: ir.Node) -> None:
    x, input_weights, hidden_weights, biases, lengths, hidden, memory, peepholes = (input_at(node, i) for i in range(8))
    if peepholes is not None:
        raise Unsupported("peepholes")
    given = [constant_of(value) for value in (input_weights, hidden_weights, biases) if value is not None]
    arrays = [array for array in given if array is not None]
    if len(arrays) < len(given):
        raise Unsupported("weights that are computed from the data")
    arrays[2:] = np.split(arrays[2], 2, axis=1) if biases is not None else []
    order = _GATE_ORDERS[node.op_type]
    weights = [
        constant(np.concatenate([np.split(array[direction], len(order))[gate] for gate in order]))
        for direction in range(len(arrays[0]))
        for array in arrays
    ]
    rewrite(node, node.op_type, [x, lengths, hidden, memory, *weights], **node.attributes)
