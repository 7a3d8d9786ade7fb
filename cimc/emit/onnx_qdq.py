"""model.onnx for an integer processor: standard QuantizeLinear and DequantizeLinear, with packed weights.

ONNX Runtime rewrites such a file as it loads it, and several of its rewrites change the result. The forms here leave
it only those that do not.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper

from cimc.emit.onnx_host import exported
from cimc.emit.writer import OnnxWriter
from cimc.ir.model import CompiledModel
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer

# The narrowest ONNX type for a width, and its zero point. Bytes are unsigned, because the product of an unsigned and
# a signed byte saturates on x86 without VNNI.
_WEIGHT_TYPES = {
    2: (TensorProto.INT2, 0),
    4: (TensorProto.INT4, 0),
    8: (TensorProto.UINT8, 128),
    16: (TensorProto.INT16, 0),
}
_INT2_OPSET, _INT2_IR_VERSION = 25, 13


def qdq_model(model: CompiledModel) -> onnx.ModelProto:
    proto = exported(model, _QdqWriter(model.graph))
    if any(each.data_type == TensorProto.INT2 for each in proto.graph.initializer):
        # From opset 21 to this one, operators only gained types.
        next(each for each in proto.opset_import if not each.domain).version = _INT2_OPSET
        proto.ir_version = _INT2_IR_VERSION
    return proto


class _QdqWriter(OnnxWriter):
    def quantized(self, quantizer: Quantizer, x: str) -> str:
        """Narrow activations ride in unsigned bytes, and Max and Min hold them to their width.

        ONNX Runtime would look through a Clip, and fuse the operator before it into an integer one, which rounds the
        bias, rounds float weights, and cannot take narrow ones.
        """
        step, (low, high) = np.float32(quantizer.step().item()), quantizer.codes
        if quantizer.is_binary:
            x = self.Where(self.Less(x, np.float32(0)), -step, step)
        container_bits = 8 if quantizer.bits <= 8 else 16
        zero = np.array(2 ** (container_bits - 1) if quantizer.signed else 0, f"uint{container_bits}")
        clamped = self.Min(self.Max(x, low * step), high * step)
        return self.DequantizeLinear(self.QuantizeLinear(clamped, step, zero), step, zero)

    def weights(self, layer: Layer) -> str:
        if (quantizer := layer.weight_quantizer) is None:
            return super().weights(layer)
        codes = quantizer.codes_of(layer.filters()).detach().cpu().numpy().astype(np.int16)
        kind, zero = next(form for bits, form in _WEIGHT_TYPES.items() if bits >= quantizer.bits)
        dtype, steps = helper.tensor_dtype_to_np_dtype(kind), quantizer.step().detach().cpu().numpy()
        zeros = [np.full(steps.shape, zero, dtype)] if zero else []
        return self.DequantizeLinear((codes + zero).astype(dtype), steps, *zeros, axis=0)
