"""Makes a quantized file the float model that it stands for, since cimc chooses the chip's own steps.

Weights keep their rounded values. Activations are no longer rounded.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from cimc.frontend.onnx_import.graphs import added_before, blaming, constant_of, input_at, node_name, rewrite
from cimc.frontend.onnx_import.operators import Unsupported
from cimc.frontend.onnx_import.operators.elementwise import code_range

_INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
REWRITTEN = {"DynamicQuantizeLinear", *_INTEGER_PRODUCTS}

# These do the same to real values as to their codes.
_MOVING = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat", "Tile", "Expand"}
_MOVING |= {"Identity", "Gather", "Pad", "Clip", "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"}
_NEVER_NEGATIVE = {"Relu", "Softmax", "Sigmoid"}
_BYTES = (ir.DataType.INT8, ir.DataType.UINT8)


@dataclass(frozen=True)
class _Grid:
    """The real values that a QuantizeLinear's codes stand for."""

    code_type: int
    scale: np.ndarray
    zero_point: np.ndarray
    real_type: ir.DataType

    def real(self, codes: np.ndarray | int) -> np.ndarray:
        return (np.asarray(codes, np.float32) - self.zero_point) * self.scale


def remove_rounding(graph: ir.Graph) -> bool:
    """Rewrite a graph whose constants have been folded. Returns whether it rounded any activation."""
    grids: dict[ir.Value, _Grid] = {}  # of the values that held codes, and are now real
    rounded = False
    for node in list(graph.all_nodes()):
        if node.outputs[0].const_value is not None:
            continue
        grid = next((grids[value] for value in node.inputs if value in grids), None)
        with blaming(node_name(node), node.op_type):
            if node.op_type == "QuantizeLinear":
                grids[node.outputs[0]], rounded = _keep_only_clipping(node), True
            elif node.op_type == "DynamicQuantizeLinear":
                _bypass(node)
                rounded = True
            elif node.op_type in _INTEGER_PRODUCTS:
                _multiply_in_float(node)
            elif grid and node.op_type == "DequantizeLinear":
                rewrite(node, "Identity", node.inputs[:1])
            elif grid and node.op_type not in ("Shape", "Size"):
                _move_real_values(node, grid)
                grids[node.outputs[0]] = grid
                grids |= dict.fromkeys(node.outputs if node.op_type == "Split" else (), grid)
    for value, grid in grids.items():
        value.dtype = grid.real_type
    return rounded


def _stored(node: ir.Node, array: np.ndarray | float, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
    tensor = ir.tensor(np.asarray(array, dtype.numpy()))
    value = added_before(node, "Constant", [], value=tensor)
    value.const_value = tensor
    return value


def _keep_only_clipping(node: ir.Node) -> _Grid:
    """Quantizers take over the ReLU or ReLU6 before them, so a bound that is a whole number stays.

    Other bounds only record what calibration saw, unless there are so few codes that training relied on them.
    """
    x, step, zero = node.inputs[0], input_at(node, 1), input_at(node, 2)
    scale, zero_point = constant_of(step), np.zeros(()) if zero is None else constant_of(zero)
    if x is None or step is None or step.const_value is None or scale is None or zero_point is None:
        raise Unsupported("a scale that is computed from the data")
    code_type = node.attributes.get_int("output_dtype") or ir.DataType.UINT8
    grid = _Grid(code_type, scale, zero_point, step.const_value.dtype)
    least, greatest = code_range(code_type)
    low, high = float(grid.real(least).min()), float(grid.real(greatest).max())
    whole_low, whole_high = (bound and abs(bound - round(bound)) <= 0.501 * scale.max() for bound in (low, high))
    source = x.producer()
    if greatest - least < 255:
        bounds = [low, high]
    elif source is None or source.op_type in _NEVER_NEGATIVE | {"Clip"}:
        bounds = []
    elif whole_low or whole_high:
        bounds = [round(low) if whole_low else math.floor(low), round(high) if whole_high else math.ceil(high)]
    else:
        bounds = [] if low else [0]
    rewrite(node, "Clip" if bounds else "Identity", [x, *(_stored(node, bound, grid.real_type) for bound in bounds)])
    return grid


def _move_real_values(node: ir.Node, grid: _Grid) -> None:
    if node.op_type == "Cast" and node.attributes.get_int("to") in _BYTES:  # PyTorch writes one after each quantizer
        rewrite(node, "Identity", node.inputs)
    if node.op_type not in _MOVING:
        raise Unsupported("a quantizer's codes as its input")
    for index, value in enumerate(node.inputs):
        if value is not None and value.const_value is not None and value.const_value.dtype == grid.code_type:
            node.replace_input_with(index, _stored(node, grid.real(value.const_value.numpy()), grid.real_type))


def _bypass(node: ir.Node) -> None:
    """Its codes become the real values, at a scale of 1 and a zero point of 0."""
    stand_ins = [node.inputs[0], _stored(node, 1.0), _stored(node, 0.0)]
    for result, stand_in in zip(node.outputs, stand_ins, strict=False):
        if any(user.op_type not in ("Mul", *_INTEGER_PRODUCTS) for user in result.consumers()):
            raise Unsupported("codes that go elsewhere than into a product")
        ir.convenience.replace_all_uses_with(result, stand_in)  # type: ignore[arg-type]
    node.graph.remove(node, safe=True)  # type: ignore[union-attr]


def _multiply_in_float(node: ir.Node) -> None:
    """The weights stay in units of their step, which the file multiplies the result by."""
    weights, zero_point = constant_of(node.inputs[1]), constant_of(input_at(node, 3))
    operand = node.inputs[1]
    if weights is not None:
        by_output = (-1,) if node.op_type == "MatMulInteger" else (-1, *[1] * (weights.ndim - 1))
        operand = _stored(
            node, weights.astype(np.float32) - (0 if zero_point is None else zero_point.reshape(by_output))
        )
    attributes = dict(node.attributes)
    rewrite(node, _INTEGER_PRODUCTS[node.op_type], [node.inputs[0], operand], **attributes)
    node.outputs[0].dtype = ir.DataType.FLOAT
    for user in node.outputs[0].consumers():
        if user.op_type == "Cast":
            rewrite(user, "Identity", user.inputs)
