"""For `reconstruct`: weight ranges that see the ADC.

All columns of a tile share one gain, so those with the largest partial sums hold it down for the others. A wider range
makes such a column's codes smaller. That costs it precision, and lets the gain rise.
"""

import numpy as np
import torch
from torch import Tensor

from cimc.hardware.target import AnalogTarget
from cimc.kernels.patches import patches_of
from cimc.kernels.pulses import pulse_table
from cimc.ops.adc_error import adc_error, scatter_of
from cimc.ops.array_layer import driven_codes
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import channel_means, rows_of
from cimc.passes.calibrate.error_model import read_variance, row_copies, top_cell
from cimc.passes.calibrate.weight_influence import LayerInfluence

_PER_OCTAVE = 3
_WIDENINGS, _GAINS = 3 * _PER_OCTAVE + 1, 5 * _PER_OCTAVE  # how many of each are tried
_SUMS = 2**20  # simulated for one layer
_FEW_POSITIONS, _MOST_POSITIONS = 256, 2048
_WORTHWHILE = 0.97  # of a tile's harm


def widenings(
    layer: Layer, weights: Tensor, ranges: Tensor, inputs: list[Tensor], influence: LayerInfluence, target: AnalogTarget
) -> Tensor:
    """For each column, the factor of 1 or more on its range that harms the output least.

    Args:
        layer: with both its quantizers.
        weights: [column, row], with rows in the order of the arrays.
        ranges: the present one of each column.
        inputs: batches of the layer's input, on their steps.
        influence: the layer's.
        target: the chip.
    """
    factors, source, quantizer = torch.ones(layer.columns), layer.source, layer.weight_quantizer
    # The sums of offset cells hardly follow the weights, and a column with a gain of its own holds no other down.
    if not (source and quantizer) or target.encoding.cells == "offset" or target.adc.gain_per == "column":
        return factors
    drive = driven_codes(source.bits, source.signed, layer.plan.centred)
    table = torch.from_numpy(pulse_table(target, *drive, None).astype(np.float32))
    places = torch.tensor(target.conversion_places(*drive), dtype=torch.float32)
    positions = int(np.clip(_SUMS // (len(places) * layer.columns), _FEW_POSITIONS, _MOST_POSITIONS))
    codes, step = _sampled_codes(layer, source, inputs, positions), source.step().item()
    if layer.plan.centred:
        codes -= (rows_of(layer, channel_means(layer, inputs)).flatten() / step).round().long()
    blocks = layer.blocks(target)
    # The harm of each column at its present range, for an error of variance 1 in its sums; and that of all else.
    of_sums = influence.of_outputs * (ranges * step) ** 2 * (blocks[-1].row_tile + 1)
    of_weights = influence.of_centred_weights if layer.plan.centred else influence.of_weights
    of_cells = of_weights * (quantizer.noise**2 + 1 / (12 * quantizer.codes[1] ** 2))
    of_rest = ranges**2 * (of_cells + influence.of_outputs * read_variance(layer, target, step))
    for block in (block for block in blocks if not block.row_tile):
        columns = slice(block.column, block.column + block.columns)
        groups = -(-block.rows // layer.rows)
        pulses = table[:, codes[:, block.row : block.row + block.rows]].unflatten(2, (groups, -1))
        cells = (weights[columns, : pulses.shape[3]] / ranges[columns, None]).clamp(-1, 1).unflatten(0, (groups, -1))
        sums = torch.einsum("spgr,gcr->spgc", pulses, cells).flatten(2)
        scatter = scatter_of(pulses, target, quantizer.column_copies > 1, row_copies(layer, target)).mean(
            2, keepdim=True
        )
        errors = adc_error(
            sums,
            scatter / top_cell(layer, target) ** 2,
            places,
            _gains(sums, layer, target),
            target.adc,
            influence.of_peaks,
        )
        factors[columns] = _best(errors.with_copies(quantizer.column_copies) * of_sums[columns], of_rest[columns])
    return factors


def _sampled_codes(layer: Layer, source: Quantizer, inputs: list[Tensor], positions: int) -> Tensor:
    """[position, row], over all groups."""
    rng, found = np.random.default_rng(0), []
    for x in inputs:
        patches = patches_of(x.movedim(layer.channel_axis, -1).cpu().numpy(), layer.window)
        chosen = patches.sample(rng.permutation(len(patches.bases))[: -(-positions // len(inputs))])
        found.append(torch.from_numpy(chosen.matrix(slice(None), slice(None))))
    return (torch.cat(found) / source.step().item()).round_().clamp_(*source.codes).long()


def _gains(sums: Tensor, layer: Layer, target: AnalogTarget) -> Tensor:
    """Those that the tile may have, for sums in units of the weights' range, and before them lower ones."""
    greatest = top_cell(layer, target) * target.dac.levels[-1] * row_copies(layer, target)
    greatest *= target.adc.levels[-1] / target.adc.divisor
    fitting = max(map(abs, target.adc.codes)) / sums.abs().max().clamp(min=1e-6).item()
    last = min(fitting * 2 ** ((_GAINS - 2) / _PER_OCTAVE), greatest)
    return last * torch.exp2(torch.arange(2 - _GAINS - _WIDENINGS, 1) / _PER_OCTAVE)


def _best(adc_harm: Tensor, other_harm: Tensor) -> Tensor:
    """A range that is k steps wider meets the tile's gain as the present range meets a gain that is k steps lower."""
    factors = torch.exp2(torch.arange(_WIDENINGS) / _PER_OCTAVE)
    harm = adc_harm.unfold(0, _WIDENINGS, 1).flip(2) + other_harm[:, None] * factors**2  # [gain, column, factor]
    least, chosen = harm.min(2)
    gain = least.sum(1).argmin()
    if least[gain].sum() < _WORTHWHILE * harm[:, :, 0].sum(1).min():
        return factors[chosen[gain]]
    return torch.ones(len(other_harm))
