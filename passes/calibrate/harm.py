"""What each way of mapping a layer would do to the model's output: its measured influence, times the chip's errors."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

import numpy as np
import torch
from torch import Tensor

from cimc.hardware.target import AnalogTarget, Target, code_range
from cimc.ir.graph import Batch, Graph
from cimc.kernels.devices import cell_error
from cimc.kernels.pulses import pulse_table
from cimc.ops.adc_error import CLIPPING_WEIGHT, AdcError, adc_error, scatter_of
from cimc.ops.array_layer import driven_codes
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import rows_of
from cimc.passes.calibrate.cliffs import cliffs_of
from cimc.passes.calibrate.error_model import row_copies, squared_places, tile_read_variance, top_cell
from cimc.passes.calibrate.influence import SAMPLED_COLUMNS, Influence, sampled_part

_RANGE_STEPS = torch.tensor(
    [1, 0, -1, -2, -3, -5, -6, -8, -10]
)  # tried around the best range for an ideal ADC, in its bins
_WEIGHT_RANGES = torch.logspace(1, -2, 13, base=2, dtype=torch.float64)  # against the present one
# Gains are tried in steps, from the one at which a typical column's largest sum just fits.
_PER_OCTAVE, _LOWEST_GAIN, _HIGHEST_GAIN = 2, -2, 5
_OWN_GAINS = 3  # of those, among which a column can choose by widening its range, as `equalize` does


@dataclass(frozen=True)
class Mappings:
    """Ways to map one layer, an entry each."""

    weight_bits: Tensor
    column_copies: Tensor
    row_copies: Tensor
    row_tiles: Tensor

    @property
    def largest_codes(self) -> Tensor:
        return (2.0 ** (self.weight_bits - 1) - 1).clamp(min=1)


class LayerHarm:
    """The harm of one quantized layer. Errors of different causes are taken as independent."""

    def __init__(self, layer: Layer, source: Quantizer, influence: Influence, target: Target) -> None:
        self.layer, self.source, self.target = layer, source, layer.target_in(target)
        self.input, own = influence.inputs[source], influence.layers[layer]
        filters, quantizer = layer.filters().detach().cpu(), layer.weight_quantizer
        ranges = quantizer.step().detach().cpu() * quantizer.codes[1] if quantizer else torch.ones(layer.columns)
        of_columns = own.of_outputs * ranges.double() ** 2  # for errors in units of the weights' range
        self._of_outputs, self._of_peaks = of_columns.sum(), own.of_peaks
        self._of_weights = [(each * ranges.double() ** 2).sum() for each in (own.of_weights, own.of_centred_weights)]
        weights = filters.movedim(1, -1).reshape(layer.columns, -1) / ranges[:, None]
        groups, rows = sampled_part(layer)
        importance = of_columns.view(layer.window.groups, -1)[list(groups)] + 1e-100
        columns = _by_importance(importance, max(1, SAMPLED_COLUMNS // len(groups)))
        chosen = weights.unflatten(0, (layer.window.groups, -1))[torch.tensor(groups)[:, None], columns]
        self._shares = (importance.sum(1) / importance.sum() / columns.shape[1]).repeat_interleave(columns.shape[1])
        cut = (chosen.flatten(0, 1).abs() - _WEIGHT_RANGES[:, None, None]).clamp(min=0).square().mean(2)
        self._cut = CLIPPING_WEIGHT * cut @ self._shares
        self._weights, self._inputs = chosen[:, :, :rows].clamp(-1, 1), torch.cat(influence.rows[layer]).transpose(0, 1)
        means = torch.zeros(layer.window.groups, layer.rows) if own.means is None else rows_of(layer, own.means)
        self._means = means[list(groups), None, :rows]
        self._adc_error = cache(self._simulated_adc)

    def on(self, target: AnalogTarget) -> "LayerHarm":
        """The same layer's, on another kind of array."""
        if target is self.target:
            return self
        other = copy.copy(self)
        other.target, other._adc_error = target, cache(other._simulated_adc)
        return other

    def candidate_ranges(self, input_bits: int) -> Tensor:
        """Indices into `input.ranges`."""
        harm, present = self._of_input(input_bits), self.input.present_index
        best = harm.argmin() if harm.min() < harm[present] else present
        return (best + _RANGE_STEPS).clamp(0, len(self.input.ranges) - 1)

    def of_input(self, input_bits: int, ranges: Tensor) -> Tensor:
        """Of clipping and rounding the input, for each range. Layers that share an input share this too."""
        return self._of_input(input_bits)[ranges]

    def _of_input(self, input_bits: int) -> Tensor:
        return self.input.harm(code_range(input_bits, self.source.signed)[1])

    def of_weights(self, mappings: Mappings, centred: bool) -> Tensor:
        """Of rounding, clipping and programming the weights, at the range that suits each mapping."""
        largest = mappings.largest_codes
        variance = 1 / (12 * (largest * mappings.column_copies) ** 2)
        if isinstance(self.target, AnalogTarget):
            cells = self._squared_cell_places(mappings) / (mappings.row_copies * mappings.column_copies)
            variance = variance + cell_error(self.target) ** 2 * cells / largest**2
        return self._of_weights[centred] * (self._cut + _WEIGHT_RANGES**2 * variance[:, None]).amin(1)

    def of_conversions(self, input_bits: int, ranges: Tensor, mappings: Mappings, centred: bool) -> Tensor:
        """[range, mapping]: of the ADC's rounding and clamping, and of read noise."""
        target = self.target
        if not isinstance(target, AnalogTarget):
            return torch.zeros(len(ranges), len(mappings.weight_bits), dtype=torch.float64)
        steps = self.input.ranges[ranges] / code_range(input_bits, self.source.signed)[1]
        copies = mappings.column_copies
        errors = [self._adc_error(input_bits, step, centred) for step in steps.tolist()]
        counts, which = copies.unique(return_inverse=True)
        by_column = (error.with_copies(counts[:, None, None]).double() for error in errors)
        adc = torch.stack([(each.unfold(1, _OWN_GAINS, 1).amin(3) @ self._shares).amin(1) for each in by_column])[
            :, which
        ]
        read = tile_read_variance(target, input_bits, self.source.signed) / mappings.row_copies**2 * mappings.row_tiles
        read = read * self._squared_cell_places(mappings) / mappings.largest_codes**2
        return self._of_outputs * steps[:, None] ** 2 * (adc + read / copies)

    def _squared_cell_places(self, mappings: Mappings) -> Tensor:
        target = self.target
        if not isinstance(target, AnalogTarget):
            return torch.ones(len(mappings.weight_bits))
        return torch.tensor(
            [squared_places(target.cells(bits), target.cell.bits) for bits in mappings.weight_bits.tolist()]
        )

    def _simulated_adc(self, input_bits: int, step: float, centred: bool) -> AdcError:
        """The squared error of an output as [gain, column], in input steps times the weights' range.

        The top cell stands for the whole weight, and the sampled rows for all of them.
        """
        target, signed = cast(AnalogTarget, self.target), self.source.signed
        codes = (self._inputs / step).round_().clamp_(*code_range(input_bits, signed)).nan_to_num_(0).long()
        if centred:
            codes -= (self._means / step).round().clamp(*code_range(input_bits, signed)).long()
        input_bits, signed = driven_codes(input_bits, signed, centred)
        pulses = torch.from_numpy(pulse_table(target, input_bits, signed, None).astype(np.float32))[:, codes]
        sums = (pulses @ (self._weights + (target.encoding.cells == "offset")).mT).transpose(1, 2).flatten(2)
        scatter = scatter_of(pulses, target, True, row_copies(self.layer, target)) / top_cell(self.layer, target) ** 2
        scatter = scatter.transpose(1, 2).repeat_interleave(self._weights.shape[1], 2) if len(codes) > 1 else scatter.mT
        places = torch.tensor(target.conversion_places(input_bits, signed), dtype=torch.float32)
        peaks = sums.abs().amax((0, 1))
        typical = (peaks @ self._shares.float()).clamp(min=1e-6)
        # A column whose sums are far above the typical ones must be able to fit too.
        lowest = min(_LOWEST_GAIN, -math.ceil(_PER_OCTAVE * math.log2((peaks.max() / typical).clamp(1, 64).item())))
        steps = torch.arange(lowest, _HIGHEST_GAIN + 1)
        gains = torch.exp2(steps / _PER_OCTAVE) * max(map(abs, target.adc.codes)) / typical
        error = adc_error(sums, scatter, places, gains, target.adc, self._of_peaks)
        return AdcError(*(part * self.layer.rows / self._inputs.shape[2] for part in error))


def _by_importance(importance: Tensor, count: int) -> Tensor:
    """[group, count]: columns that each stand for an equal share of their group's importance."""
    running = importance.cumsum(1)
    return torch.searchsorted(running, (torch.arange(count) + 0.5) / count * running[:, -1:])


def harms_of(graph: Graph, batches: Sequence[Batch]) -> dict[Quantizer, list[LayerHarm]]:
    """For each input quantizer that the output depends on, the harms of the layers that it feeds."""
    found: dict[Quantizer, list[LayerHarm]] = {}
    influence, cliffs = Influence(graph, batches), cliffs_of(graph, batches)
    for quantizer, of_input in influence.inputs.items():
        of_input.cliff = cliffs.get(quantizer, of_input.cliff)
    for layer in influence.layers:
        if layer.source and layer.source in influence.inputs:
            found.setdefault(layer.source, []).append(LayerHarm(layer, layer.source, influence, graph.target))
    return found


def present_mapping(layer: Layer, target: Target) -> Mappings:
    """The one that a layer's plan gives."""
    copies = row_tiles = 1
    if isinstance(target, AnalogTarget):
        tile_map = layer.planned_tiles(target)
        copies, row_tiles = min(tile_map.row_copies()), tile_map.blocks[-1].row_tile + 1
    values = layer.weight_bits or 16, layer.plan.column_copies, copies, row_tiles
    return Mappings(*(torch.tensor([value]) for value in values))
