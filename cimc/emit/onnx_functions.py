"""The bodies of the `ai.cimc` operators: the chip's arithmetic in standard ONNX."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from cimc.emit.builder import Builder
from cimc.hardware.target import Adc, AnalogTarget
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import Tile
from cimc.runtime.program import LayerRecord

QUANTIZE_INPUTS = ["x", "step", "low", "high"]
_FLOAT_LIMIT = 2**24  # float32 holds every whole number below it
_FEW_CHANNELS = 16  # in a group; gathering so few at a time takes ONNX Runtime longer than a float convolution
RESCALE_INPUTS = ["acc", "multiplier", "offset", "shift", "low", "high"]


def quantize(op: Builder) -> str:
    return op.Clip(op.Round(op.Div("x", "step")), "low", "high")


def sign(op: Builder) -> str:
    return op.Where(op.Less("x", np.float32(0)), np.float32(-1), np.float32(1))


def rescale(op: Builder) -> str:
    """`acc` is [part, ..., channel], and the multipliers broadcast against it."""
    unsigned = {"to": TensorProto.UINT64}
    left, right = (op.Cast(op.Max(each, 0), **unsigned) for each in (op.Neg("shift"), "shift"))

    def shifted(value: Any, by: Any, direction: str) -> str:
        return op.Cast(op.BitShift(value, by, direction=direction), to=TensorProto.INT64)

    factor = shifted(np.uint64(1), left, "LEFT")
    half = op.Div(shifted(np.uint64(1), right, "LEFT"), 2)
    terms = op.Mul(op.Cast("acc", to=TensorProto.INT64), op.Mul("multiplier", factor))
    # ONNX shifts only unsigned numbers, so the sum is lifted by 2^62, and what that became is taken off afterwards.
    lifted = op.Add(_sum_of_parts(op, terms), op.Add(op.Add(op.Mul("offset", factor), half), 2**62))
    result = op.Sub(shifted(op.Cast(lifted, **unsigned), right, "RIGHT"), shifted(np.uint64(2**62), right, "RIGHT"))
    return op.Clip(op.Cast(result, to=TensorProto.FLOAT), "low", "high")


def _sum_of_parts(op: Builder, terms: str) -> str:
    """Over the first axis, as a product with ones: ONNX Runtime's ReduceSum takes three times as long."""
    parts = op.Shape(terms, end=1)
    total = op.MatMul(op.Expand([1], parts), op.Reshape(terms, op.Concat(parts, [-1], axis=0)))
    return op.Reshape(total, op.Shape(terms, start=1), allowzero=1)


def product(op: Builder, layer: LayerRecord, target: AnalogTarget, tiles: list[Tile]) -> str:
    """From codes in the layout of the float layer to accumulators as [part, *positions, column].

    `cells` is [group, row, plane × column], and the three tables are [row tile, group, 1, plane × column]. The planes
    go by column copy, and then by cell. With a gain for each pulse, `adc_level` has the pulses as its third axis, and
    so has the further input `shift_add`. A centred layer has `zero_points` too.
    """
    groups, cells = layer.window.groups, target.cells(layer.weight_bits)
    digits = np.arange(layer.column_copies * cells, dtype=np.int32) % cells  # of each plane
    places = target.conversion_places(layer.input_bits, layer.signed)
    dac_levels = {tile.dac_level for tile in tiles}
    heights = list({tile.block.row_tile: min(tile.block.rows, layer.rows) for tile in tiles}.values())
    convolves = _convolves(layer, target, tiles)
    codes, index, positions = _addressed(op, layer, convolves)
    # A DAC level that never meets the pulse limit only scales the sums, so all such levels share one product.
    limited = sorted(level for level in dac_levels if target.dac.limits(level))
    sums = None
    for level in [None] * (len(limited) < len(dac_levels)) + limited:
        weight = "dac_level" if level is None else np.int32(0)
        for each in limited if level is None else [level]:
            weight = op.Where(op.Equal("dac_level", np.int32(each)), np.int32(level is not None), weight)
        table, factor = pulse_table(target, layer.input_bits, layer.signed, level), op.Mul(weight, "copies")
        if convolves:
            term = _convolved_sums(op, codes, table, factor, layer, len(digits))
        else:
            greatest = max(tile.copies * (1 if level else tile.dac_level) for tile in tiles)
            term = _tile_sums(op, codes, index, table, (factor, greatest), layer, target, heights)
        sums = op.Add(sums, term) if sums else term
    gain = op.Cast(
        op.Div(op.Cast("adc_level", to=TensorProto.DOUBLE), np.float64(target.adc.divisor)), to=TensorProto.FLOAT
    )
    if by_pulse_gains := target.adc.gain_per == "pulse":
        width = len(digits) * layer.columns // groups
        sums, gain = op.Reshape(sums, [len(heights), groups, len(places), -1, width]), op.Unsqueeze(gain, [3])
    results = _converted(op, op.Mul(op.Cast(sums, to=TensorProto.FLOAT), gain), target.adc)
    # The shift-add is one product, in floats that hold it exactly.
    small = not by_pulse_gains and max(map(abs, target.adc.codes)) * sum(map(abs, places)) < _FLOAT_LIMIT
    results = op.Cast(results, to=TensorProto.FLOAT if small else TensorProto.DOUBLE)
    if by_pulse_gains:
        weights = op.Unsqueeze(op.Cast("shift_add", to=TensorProto.DOUBLE), [3])
        results, places = op.Mul(results, weights), [1] * len(places)
    by_pulse = op.Reshape(results, [len(heights) * groups, len(places), -1])
    acc = op.Cast(op.MatMul(np.array([places], np.float32 if small else np.float64), by_pulse), to=TensorProto.INT32)
    if any(tile.zero for tile in tiles):
        zeros = np.repeat(
            [next(each.zero for each in tiles if each.cell == cell) for cell in digits], layer.columns // groups
        )
        levels = op.Cast(op.Mul(op.Mul("dac_level", "copies"), "adc_level"), to=TensorProto.DOUBLE)
        factor = op.Cast(
            op.Mul(op.Div(levels, np.float64(target.adc.divisor)), zeros.astype(np.float64)), to=TensorProto.FLOAT
        )
        rows = _rows(op, op.Unsqueeze(op.Cast(codes, to=TensorProto.DOUBLE), [0]), index, layer, heights)
        driven = op.Concat(*(op.Unsqueeze(op.ReduceSum(each, [2]), [0]) for each in rows), axis=0)
        share = op.Cast(op.Round(op.Mul(op.Cast(driven, to=TensorProto.FLOAT), factor)), to=TensorProto.INT32)
        acc = op.Sub(op.Reshape(acc, op.Shape(share)), share)
    acc = op.Transpose(
        op.Reshape(acc, [len(heights), groups, -1, len(digits), layer.columns // groups]), perm=[0, 3, 2, 1, 4]
    )
    if cells > 1:
        acc = op.Mul(acc, (1 << digits * target.cell.bits).reshape(-1, 1, 1, 1))
    return op.Reshape(acc, op.Concat([len(heights) * len(digits)], positions, [layer.columns], axis=0))


def _converted(op: Builder, analog: str, adc: Adc) -> str:
    """The ADC's results, as whole numbers of some type. Among uneven thresholds, each code is found bit by bit."""
    if not adc.thresholds:
        return op.Clip(op.Round(analog), *map(np.float32, adc.codes))
    thresholds, code = op.named(np.array([-np.inf, *adc.thresholds], np.float32)), op.named(np.int32(0))
    for bit in reversed(range(adc.bits)):
        higher = op.Add(code, np.int32(2**bit))
        code = op.Where(op.Less(analog, op.Gather(thresholds, higher)), code, higher)
    return op.Gather(np.array(adc.results(), np.int32), code)


def _convolves(layer: LayerRecord, target: AnalogTarget, tiles: list[Tile]) -> bool:
    """Whether a layer's sums come from a float convolution: where that is exact, and quicker than byte products."""
    if not layer.window.kernel or any(tile.block.row_tile or tile.zero for tile in tiles):
        return False
    greatest = layer.rows * max(tile.copies for tile in tiles) * target.largest_drive() * target.cell.largest
    return layer.rows // math.prod(layer.window.kernel) <= _FEW_CHANNELS and greatest < _FLOAT_LIMIT


def _addressed(op: Builder, layer: LayerRecord, convolves: bool) -> tuple[str, str | None, str]:
    """The padded codes less their zero points, the places as [position, tap], and the shape of the positions.

    The codes are [batch, place, channel] or, for a layer that `convolves`, in the float layer's layout.
    """
    window, codes = layer.window, op.Cast("codes", to=TensorProto.INT32)
    rank, channels = len(window.kernel), layer.rows // math.prod(window.kernel) * window.groups
    codes = _with_channels(op, codes, channels, axis=-1 - rank)
    if rank:
        codes = op.Pad(codes, [0, 0, *window.padding] * 2)
    if layer.zero_points:
        codes = op.Sub(codes, op.Reshape("zero_points", [-1, *[1] * rank]))
    if not rank:
        return op.Reshape(codes, [1, -1, channels]), None, op.Shape(codes, end=-1)
    index = op.named(np.zeros((1, 1, 1, 1), np.int64))
    sizes = [op.Shape(codes, end=1)]
    for axis, (taps, stride, gap) in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True)):
        size = op.Gather(op.Shape(codes), axis + 2)
        starts = op.Range(0, op.Sub(size, gap * (taps - 1)), stride)
        sizes.append(op.Shape(starts))
        if not convolves:
            along = op.Add(op.Reshape(starts, [1, -1, 1, 1]), np.arange(taps).reshape(1, 1, 1, -1) * gap)
            index = op.Reshape(op.Add(op.Mul(index, size), along), [-1, 1, math.prod(window.kernel[: axis + 1]), 1])
    if convolves:
        return codes, None, op.Concat(*sizes, axis=0)
    by_place = op.Transpose(op.Reshape(codes, [0, channels, -1]), perm=[0, 2, 1])
    return by_place, op.Reshape(index, [0, -1]), op.Concat(*sizes, axis=0)


def _with_channels(op: Builder, codes: str, channels: int, axis: int) -> str:
    """Fails on any other number of channels, which the reshapes that follow would take for more positions."""
    return op.Split(codes, [channels], axis=axis)


def _rows(op: Builder, pulses: str, index: str | None, layer: LayerRecord, heights: list[int]) -> list[str]:
    """From [pulse, batch, place, channel] to each row tile's [group, pulse × position, row]."""
    groups, taps = layer.window.groups, math.prod(layer.window.kernel)
    if index:
        pulses = op.Gather(pulses, index, axis=2)
    if groups > 1:
        pulses = op.Transpose(op.Reshape(pulses, [-1, taps, groups, layer.rows // taps]), perm=[2, 0, 1, 3])
    rows = op.Reshape(pulses, [groups, -1, layer.rows])
    return op.Split(rows, heights, axis=2, outputs=len(heights)) if len(heights) > 1 else [rows]


def _pulses(op: Builder, codes: str, table: np.ndarray) -> str:
    """[pulse, *the shape of the codes]. Gather would do, but ONNX Runtime's calls a function for each element."""
    indices = op.Expand(op.Reshape(codes, [1, -1]), [len(table), 1])
    shape = op.Concat([len(table)], op.Shape(codes), axis=0)
    return op.Reshape(op.GatherElements(table, indices, axis=1), shape, allowzero=1)


def _convolved_sums(op: Builder, codes: str, table: np.ndarray, factor: str, layer: LayerRecord, planes: int) -> str:
    """As `_tile_sums`, in float32, for a layer of one row tile."""
    window, groups = layer.window, layer.window.groups
    width, rank = planes * layer.columns // groups, len(window.kernel)
    cells = op.Mul(op.Cast("cells", to=TensorProto.INT32), op.Squeeze(factor, [0]))
    by_tap = op.Reshape(op.Cast(cells, to=TensorProto.FLOAT), [groups, math.prod(window.kernel), -1, width])
    filters = op.Reshape(op.Transpose(by_tap, perm=[0, 3, 2, 1]), [groups * width, -1, *window.kernel])
    pulses = _pulses(op, codes, table.astype(np.float32))
    images = op.Reshape(pulses, op.Concat([-1], op.Shape(codes, start=-1 - rank), axis=0))
    sums = op.Conv(images, filters, strides=window.stride, dilations=window.dilation, group=groups)
    places = op.ReduceProd(op.Shape(sums, start=2))
    # Axes move one at a time, which ONNX Runtime has quick loops for.
    if groups > 1:
        sums = op.Transpose(op.Reshape(sums, [0, groups, -1]), perm=[1, 0, 2])
    if width > 1:
        sums = op.Transpose(op.Reshape(sums, op.Concat([-1, width], places, axis=0)), perm=[0, 2, 1])
    return op.Reshape(sums, [1, groups, -1, width])


def _tile_sums(
    op: Builder,
    codes: str,
    index: str | None,
    table: np.ndarray,
    factors: tuple[str, int],
    layer: LayerRecord,
    target: AnalogTarget,
    heights: list[int],
) -> str:
    """int32 [row tile, group, pulse × position, plane × column]. `factors` multiply them: a table, and its greatest."""
    zero, groups, (factor, greatest) = -int(table.min()), layer.window.groups, factors
    # On AVX2, ONNX Runtime's byte product saturates above 128.
    narrow = table.max() + zero <= 128 and target.cell.bits < 8
    scales_cells = narrow and greatest * target.cell.largest <= 127  # that is done once, and saves a sweep of the sums
    pulses = _pulses(op, codes, (table + zero).astype(np.uint8) if narrow else table.astype(np.float64))
    rows = _rows(op, pulses, index, layer, heights)
    cells = ["cells" if narrow else op.Cast("cells", to=TensorProto.DOUBLE)]
    if len(heights) > 1:
        cells = op.Split(cells[0], heights, axis=1, outputs=len(heights))
    sums = []
    for row_tile, (left, right) in enumerate(zip(rows, cells, strict=True)):
        if scales_cells:
            scaled = op.Mul(op.Cast(right, to=TensorProto.INT32), op.Gather(factor, row_tile))
            right = op.Cast(scaled, to=TensorProto.INT8)
        right = op.Squeeze(right, [0]) if groups == 1 else right
        exact = (
            op.MatMulInteger(left, right, np.uint8(zero))
            if narrow
            else op.Cast(op.MatMul(left, right), to=TensorProto.INT32)
        )
        sums.append(op.Unsqueeze(exact, [0]))
    joined = op.Concat(*sums, axis=0) if len(sums) > 1 else sums[0]
    return joined if scales_cells else op.Mul(joined, factor)
