"""model.onnx for an integer processor: standard QuantizeLinear and DequantizeLinear, with packed weights."""

import numpy as np
import onnx
from onnx import TensorProto, helper

from cimc.emit.builder import Builder
from cimc.emit.onnx_host import exported, smoothed
from cimc.ir.model import CompiledModel
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer

# The narrowest ONNX type for a width.
_WEIGHT_TYPES = {2: TensorProto.INT2, 4: TensorProto.INT4, 8: TensorProto.INT8, 16: TensorProto.INT16}
_INT2_OPSET, _INT2_IR_VERSION = 25, 13


def qdq_model(model: CompiledModel) -> onnx.ModelProto:
    def expand(op: Builder, key: str, x: str) -> str:
        module = model.graph.ops[key]
        return _activation(op, module, x) if isinstance(module, Quantizer) else _weights(op, module)  # type: ignore[arg-type]

    proto = exported(model, expand)
    if any(each.data_type == TensorProto.INT2 for each in proto.graph.initializer):
        # From opset 21 to this one, operators only gained types.
        next(each for each in proto.opset_import if not each.domain).version = _INT2_OPSET
        proto.ir_version = _INT2_IR_VERSION
    return proto


def _activation(op: Builder, quantizer: Quantizer, x: str) -> str:
    """Narrow activations ride in bytes, and the Clip holds them to their width."""
    step, (low, high) = np.float32(quantizer.step().item()), quantizer.codes
    zero = np.zeros((), f"{'int' if quantizer.signed else 'uint'}{8 if quantizer.bits <= 8 else 16}")
    clipped = op.Clip(smoothed(op, quantizer, x), low * step, high * step)
    return op.DequantizeLinear(op.QuantizeLinear(clipped, step, zero), step, zero)


def _weights(op: Builder, layer: Layer) -> str:
    quantizer: Quantizer = layer.weight_quantizer  # type: ignore[assignment]
    filters = layer.filters().detach()
    codes = (filters / quantizer.step_for(filters)).round().clamp(*quantizer.codes).cpu().numpy()
    kind = next(kind for bits, kind in _WEIGHT_TYPES.items() if bits >= quantizer.bits)
    packed = codes.astype(np.int16).astype(helper.tensor_dtype_to_np_dtype(kind))
    return op.DequantizeLinear(packed, quantizer.step().detach().cpu().numpy(), axis=0)
