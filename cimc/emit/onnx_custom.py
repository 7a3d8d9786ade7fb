"""model.onnx for a chip: `ai.cimc` operators that a hardware runtime sees whole, and ONNX Runtime can still run."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from cimc.emit import onnx_functions as bodies
from cimc.emit.builder import Builder
from cimc.emit.onnx_host import OPSET, exported
from cimc.emit.program import layer_record
from cimc.emit.writer import OnnxWriter
from cimc.ir.graph import Graph
from cimc.ir.model import CompiledModel
from cimc.ir.values import read_by_host
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.runtime.program import DOMAIN


def custom_op_model(model: CompiledModel) -> onnx.ModelProto:
    writer = _ChipWriter(model.graph)
    proto = exported(model, writer)
    proto.functions.extend(writer.functions.values())
    proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return proto


class _ChipWriter(OnnxWriter):
    """Codes that only arrays read travel as whole float32 numbers. All else is in real units."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.functions: dict[bytes, onnx.FunctionProto] = {}
        self.in_real_units = read_by_host(graph)
        self.keys = {op: key for key, op in graph.ops.items()}

    def quantized(self, quantizer: Quantizer, x: str) -> str:
        step, low, high = map(np.float32, (quantizer.step().item(), *quantizer.codes))
        codes = self._call("Quantize", quantizer, bodies.QUANTIZE_INPUTS, (x, step, low, high), bodies.quantize)
        return self.Mul(codes, step) if quantizer in self.in_real_units else codes

    def as_codes(self, quantizer: Quantizer, x: str) -> str:
        return self.Round(self.Div(x, np.float32(quantizer.step().item()))) if quantizer in self.in_real_units else x

    def in_units(self, rescale: Rescale, whole: str) -> str:
        if rescale.quantizer and rescale.quantizer not in self.in_real_units:
            return whole
        return self.Mul(whole, np.float32(rescale.step()))

    def rescaled(self, rescale: Rescale, accumulators: str, parts: tuple[int, ...], channels: tuple[int, ...]) -> str:
        layer = self.graph.op_of(self.node, ArrayLayer)
        integers = layer.integers() if layer else rescale.own_integers()
        multiplier = integers.multiplier.astype(np.int64).reshape((*parts, *channels))
        offset, shift = (table.astype(np.int64).reshape(channels) for table in (integers.offset, integers.shift))
        inputs = accumulators, multiplier, offset, shift, np.float32(integers.low), np.float32(integers.high)
        return self._call("Rescale", rescale, bodies.RESCALE_INPUTS, inputs, bodies.rescale)

    def array_product(self, layer: ArrayLayer, codes: str) -> str:
        arrays, groups = layer.arrays(), layer.window.groups
        cells = arrays.dense(layer.rows).astype(np.int8 if layer.target.cell.bits < 8 else np.int16)
        planes, width = len(cells) * cells.shape[1], layer.columns // groups
        cells = cells.reshape(planes, groups, width, -1).transpose(1, 3, 0, 2).reshape(groups, layer.rows, -1)
        tables = np.zeros((3, arrays.parts, layer.columns), np.int32)
        for tile in arrays.tiles:
            tables[:, tile.part, tile.column_slice] = [[tile.dac_level], [tile.adc_level], [tile.copies]]
        tables = tables.reshape(3, -1, planes, groups, width).swapaxes(2, 3).reshape(3, -1, groups, 1, planes * width)
        inputs, zero_points = [codes, cells, *tables], layer.zero_points()
        if zero_points is not None:
            inputs.append(zero_points.int().cpu().numpy())
        return self._call(
            "Conv" if layer.rank else "Linear",
            layer,
            bodies.PRODUCT_INPUTS[: len(inputs)],
            tuple(inputs),
            lambda body: bodies.product(body, layer_record(self.graph, layer), layer.target, arrays.tiles),
        )

    def _call(
        self, name: str, op: Op, formals: list[str], inputs: tuple[Any, ...], write: Callable[[Builder], str]
    ) -> str:
        """Layers of the same geometry share a body, and the others are overloads of the same operator."""
        body = Builder("")
        function = body.function(DOMAIN, name, formals, write(body), OPSET)
        text = function.SerializeToString()
        if text not in self.functions:
            function.overload = str(len(self.functions)) if name in ("Conv", "Linear") else ""
            self.functions[text] = function
        result = getattr(self, name)(*inputs, domain=DOMAIN, key=self.keys[op])
        self.nodes[-1].overload = self.functions[text].overload
        return result
