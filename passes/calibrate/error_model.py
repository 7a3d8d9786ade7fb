"""What a chip's noise does to a layer, in closed form, for the passes that weigh one error against another."""

import math

from cimc.hardware.target import AnalogTarget, Target
from cimc.kernels.devices import cell_error
from cimc.kernels.tiling import most_copies
from cimc.ops.layer import Layer


def weight_noise(layer: Layer, target: Target) -> float:
    """The error that programming leaves on a weight of the planned width, as a share of the weights' range."""
    if not (isinstance(target, AnalogTarget) and layer.weight_bits):
        return 0.0
    spread = _squared_places(target.cells(layer.weight_bits), target.cell.bits) / _copies(layer, target)
    spread /= layer.plan.column_copies
    return cell_error(target) * math.sqrt(spread) / (2 ** (layer.weight_bits - 1) - 1)


def range_cost(layer: Layer, target: Target, input_power: float, input_step: float) -> float:
    """The variance that a weight range of 1 puts on an output: from rounding, programming errors and read noise.

    `input_power` is the mean of the sum of squares over one output's inputs. The ADC's error is left out: its gain
    follows the sums, so that error does not depend on the range.
    """
    if not layer.weight_quantizer:
        return 0.0
    largest = layer.weight_quantizer.codes[1]
    cost = (layer.weight_quantizer.noise**2 + 1 / (12 * largest**2)) * input_power
    if isinstance(target, AnalogTarget) and layer.source:
        conversion = (target.noise.read / (target.dac.levels[-1] * _copies(layer, target))) ** 2
        pulses = sum(place**2 for place in target.conversion_places(layer.source.bits, layer.source.signed))
        cells = _squared_places(target.cells(layer.weight_quantizer.bits), target.cell.bits)
        parts = (layer.blocks(target)[-1].row_tile + 1) * layer.weight_quantizer.column_copies
        cost += conversion * pulses * cells * parts * (input_step / largest) ** 2
    return cost


def _squared_places(count: int, bits: int) -> int:
    return sum(4 ** (index * bits) for index in range(count))


def _copies(layer: Layer, target: AnalogTarget) -> int:
    return layer.pins.copies or most_copies(layer.blocks(target)[0], target)
