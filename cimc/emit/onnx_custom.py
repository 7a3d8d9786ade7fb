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
from cimc.kernels.adc import adc_levels
from cimc.kernels.tiling import Tile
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
        if quantizer.is_binary:
            codes = self._call("Binarize", quantizer, ["x"], (x,), bodies.sign)
        else:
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
        adc = layer.target.adc

        def table(values: Callable[[int, Tile], Any], pulses: int = 1) -> np.ndarray:
            """[row tile, group, pulse, plane × column], from each tile's value or its [pulse, column]."""
            found = np.zeros((pulses, arrays.parts, layer.columns), np.int32)
            for index, tile in enumerate(arrays.tiles):
                found[:, tile.part, tile.column_slice] = values(index, tile)
            found = found.reshape(pulses, -1, planes, groups, width).transpose(1, 3, 0, 2, 4)
            return found.reshape(-1, groups, pulses, planes * width)

        pulses = len(arrays.places) if adc.gain_per == "pulse" else 1
        inputs = {
            "codes": codes,
            "cells": cells,
            "dac_level": table(lambda _, tile: tile.dac_level),
            "adc_level": table(lambda _, tile: adc_levels(tile, adc), pulses),
            "copies": table(lambda _, tile: tile.copies),
        }
        if (zero_points := layer.zero_points()) is not None:
            inputs["zero_points"] = zero_points.int().cpu().numpy()
        if adc.gain_per == "pulse":
            inputs["shift_add"] = table(lambda index, _: np.array(arrays.weights(index))[:, None], pulses)
        return self._call(
            "Conv" if layer.rank else "Linear",
            layer,
            list(inputs),
            tuple(inputs.values()),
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
