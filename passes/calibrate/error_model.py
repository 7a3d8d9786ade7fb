"""What a chip's noise does to a layer, in closed form, for the passes that weigh one error against another."""

import math

import numpy as np
import torch
from torch import Tensor

from cimc.hardware.target import LEAST_BITS, AnalogTarget, Target, code_range
from cimc.kernels.devices import cell_error
from cimc.kernels.positions import Shifts
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import most_copies
from cimc.ops.adc_error import CLIPPING_WEIGHT
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer

_ADC_RANGES = torch.logspace(-1, 3, 9, base=2)  # against the root mean square of the densest pulse's sums


def weight_noise(layer: Layer, target: Target) -> float:
    """The error that programming leaves on a weight of the planned width, as a share of the weights' range."""
    if not (isinstance(target, AnalogTarget) and layer.weight_bits):
        return 0.0
    target = layer.target_in(target)
    spread = squared_places(target.cells(layer.weight_bits), target.cell.bits) / row_copies(layer, target)
    spread /= layer.plan.column_copies
    return cell_error(target) * math.sqrt(spread) / code_range(layer.weight_bits, True)[1]


def range_cost(layer: Layer, target: Target, input_power: float, input_step: float) -> float:
    """The variance that a weight range of 1 puts on an output: from rounding, programming errors and read noise.

    `input_power` is the mean of the sum of squares over one output's inputs. The ADC's error is left out: its gain
    follows the sums, so it depends only on how the ranges compare.
    """
    if not layer.weight_quantizer:
        return 0.0
    largest = layer.weight_quantizer.codes[1]
    cost = (layer.weight_quantizer.noise**2 + 1 / (12 * largest**2)) * input_power
    return cost + read_variance(layer, target, input_step)


def read_variance(layer: Layer, target: Target, input_step: float) -> float:
    """The variance that read noise puts on an output, for a weight range of 1."""
    source, quantizer = layer.source, layer.weight_quantizer
    if not (isinstance(target, AnalogTarget) and source and quantizer):
        return 0.0
    target = layer.target_in(target)
    of_tile = tile_read_variance(target, source.bits, source.signed) / row_copies(layer, target) ** 2
    cells = squared_places(target.cells(quantizer.bits), target.cell.bits)
    parts = (layer.blocks(target)[-1].row_tile + 1) * quantizer.column_copies
    return of_tile * cells * parts * (input_step / quantizer.codes[1]) ** 2


def tile_read_variance(target: AnalogTarget, input_bits: int, signed: bool) -> float:
    """The variance that read noise puts on a tile's sum of codes times cells, without row copies."""
    return (target.noise.read / target.dac.levels[-1]) ** 2 * sum(
        place**2 for place in target.conversion_places(input_bits, signed)
    )


def adc_variance(codes: Tensor, weight_squares: Tensor, source: Quantizer, target: Target) -> float:
    """The variance that the ADC puts on all outputs together, in input steps, at the best gain.

    Each position's partial sums are taken as normal, and as equally large in every column.

    Args:
        codes: [position, channel], a sample of the input.
        weight_squares: the sum of squares of the weights that each channel meets.
        source: the input's quantizer.
        target: the chip.
    """
    if not isinstance(target, AnalogTarget):
        return 0.0
    table = torch.from_numpy(pulse_table(target, source.bits, source.signed, None).astype(np.float32))
    places = torch.tensor(target.conversion_places(source.bits, source.signed), dtype=torch.float32)
    squares = table.square().index_select(1, codes.nan_to_num(0).long().cpu().flatten() % table.shape[1])
    variances = squares.view(len(table), *codes.shape) @ weight_squares.cpu()  # [pulse, position]
    limits = _ADC_RANGES * variances.mean(1).max().sqrt()
    beyond = limits[:, None, None] / variances.sqrt().clamp(min=1e-30)
    beyond = beyond.clamp(max=10)
    density = torch.exp(-beyond.square() / 2) / math.sqrt(2 * math.pi)
    clamping = 2 * variances * ((1 + beyond.square()) * torch.special.ndtr(-beyond) - beyond * density).clamp(min=0)
    rounding = (limits / max(map(abs, target.adc.codes))).square() / 12
    return ((CLIPPING_WEIGHT * clamping.mean(2) + rounding[:, None]) @ places.square()).min().item()


def top_cell(layer: Layer, target: AnalogTarget) -> float:
    """What the most significant cell of a weight at the edge of the range holds. That is nearly all of the weight."""
    bits = layer.weight_bits or LEAST_BITS
    return code_range(bits, True)[1] / 2 ** (target.cell.bits * (target.cells(bits) - 1))


def squared_places(count: int, bits: int) -> int:
    return sum(4 ** (index * bits) for index in range(count))


def row_copies(layer: Layer, target: AnalogTarget) -> int:
    """As many as its plan has room for."""
    block = Shifts(layer.window, layer.plan.positions).block(layer.blocks(target)[0])
    fitting = max(1, most_copies(block, layer.target_in(target)))
    return layer.pins.copies or min(layer.plan.row_copies or fitting, fitting)
