"""model.onnx for a chip: `ai.cimc` operators that a hardware runtime sees whole, and ONNX Runtime can still run."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from cimc.emit import onnx_functions as bodies
from cimc.emit.builder import Builder
from cimc.emit.onnx_host import OPSET, exported, smoothed
from cimc.ir.model import CompiledModel
from cimc.kernels.tiling import diagonal
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.runtime.program import DOMAIN, Program


def custom_op_model(model: CompiledModel, program: Program) -> onnx.ModelProto:
    writer = _Writer(model, program)
    proto = exported(model, writer.expand)
    proto.functions.extend(writer.functions.values())
    proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return proto


class _Writer:
    """Codes travel as whole float32 numbers, and fixed-point values in real units, which float32 holds exactly."""

    def __init__(self, model: CompiledModel, program: Program) -> None:
        self.graph = model.graph
        self.program = program
        self.tiles = program.tiles()
        self.functions: dict[bytes, onnx.FunctionProto] = {}
        self.ranks = {node.target: len(node.meta.get("shape", ())) for node in self.graph.fx.nodes}

    def expand(self, op: Builder, key: str, x: str) -> str:
        module = self.graph.ops[key]
        if isinstance(module, Quantizer):
            inputs = smoothed(op, module, x), *np.float32([module.step().item(), *module.codes])  # type: ignore[misc, arg-type]
            codes = self._call(op, "Quantize", key, bodies.QUANTIZE_INPUTS, inputs, bodies.quantize)
            return op.Mul(codes, inputs[1]) if module.feeds_host else codes
        if isinstance(module, Rescale):
            axis = module.channel_axis(self.ranks[key])
            integers = op.Round(op.Mul(x, np.float32(2.0 ** (module.input_fraction_bits or 0))))
            acc = op.Cast(op.Clip(integers, np.float32(-(2**30)), np.float32(2**30)), to=TensorProto.INT32)
            channels = () if axis is None else (-1, *[1] * (self.ranks[key] - 1 - axis))
            return self._in_units(op, key, self._rescale(op, key, op.Unsqueeze(acc, [0]), (), channels))
        layer = self.program.plan.layers[key]
        rank = len(layer.window.kernel)
        parts = (len(self.program.rescale(layer.rescale).multiplier), *[1] * (self.ranks[key] - 1))
        result = self._rescale(op, layer.rescale, self._product(op, key, x), parts, (-1,))
        if rank:
            result = op.Transpose(result, perm=[0, rank + 1, *range(1, rank + 1)])
        return self._in_units(op, layer.rescale, result)

    def _in_units(self, op: Builder, key: str, integers: str) -> str:
        rescale: Any = self.graph.ops[key]
        return (
            integers
            if rescale.quantizer and not rescale.quantizer.feeds_host
            else op.Mul(integers, np.float32(rescale.step()))
        )

    def _rescale(self, op: Builder, key: str, acc: str, leading: tuple[int, ...], channels: tuple[int, ...]) -> str:
        integers = self.program.rescale(key)
        multiplier = integers.multiplier.astype(np.int64).reshape((*leading, *channels))
        offset, shift = (each.astype(np.int64).reshape(channels) for each in (integers.offset, integers.shift))
        inputs = acc, multiplier, offset, shift, np.float32(integers.low), np.float32(integers.high)
        return self._call(op, "Rescale", key, bodies.RESCALE_INPUTS, inputs, bodies.rescale)

    def _product(self, op: Builder, key: str, codes: str) -> str:
        target, layer = self.program.plan.target, self.program.plan.layers[key]
        tiles = [tile for _, tile in self.tiles[key]]
        count = target.cells(layer.weight_bits)
        groups = layer.window.groups
        cells = np.zeros((count, layer.columns, layer.rows), self.program.tensors[tiles[0].cells].dtype)
        tables = np.zeros((3, max(tile.part for tile in tiles) + 1, layer.columns), np.int32)
        for tile in tiles:
            columns = slice(tile.column, tile.column + tile.columns)
            first = tile.row % layer.rows
            cells[tile.cell, columns, first : first + tile.rows] = diagonal(
                self.program.tensors[tile.cells].T, tile.groups
            )
            tables[:, tile.part, columns] = [[tile.dac_level], [tile.adc_level], [tile.copies]]
        width = layer.columns // groups
        cells = cells.reshape(count, groups, width, -1).transpose(1, 3, 0, 2).reshape(groups, layer.rows, -1)
        tables = tables.reshape(3, -1, count, groups, width).swapaxes(2, 3).reshape(3, -1, groups, 1, count * width)
        name = "Conv" if layer.window.kernel else "Linear"
        return self._call(
            op,
            name,
            key,
            bodies.PRODUCT_INPUTS,
            (codes, cells, *tables),
            lambda body: bodies.product(body, layer, target, tiles),
        )

    def _call(self, op: Builder, name: str, key: str, formals: list[str], inputs: tuple[Any, ...], write: Any) -> str:
        """Layers of the same geometry share a body, and the others are overloads of the same operator."""
        body = Builder("")
        function = body.function(DOMAIN, name, formals, write(body), OPSET)
        text = function.SerializeToString()
        if text not in self.functions:
            function.overload = str(len(self.functions)) if name in ("Conv", "Linear") else ""
            self.functions[text] = function
        result = getattr(op, name)(*inputs, domain=DOMAIN, key=key)
        op.nodes[-1].overload = self.functions[text].overload
        return result
