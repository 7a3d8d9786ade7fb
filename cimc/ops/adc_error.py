"""What an ADC does to a sample of partial sums, for all who choose gains, ranges or copies."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cimc.hardware.target import Adc, AnalogTarget
from cimc.kernels.devices import cell_error

# Clipping takes from the strongest signals in every layer alike, so its errors add up where random ones do not.
CLIPPING_WEIGHT = 4
_LEAST_CLAMPING_WEIGHT = 2  # the same for the ADC, where the peaks matter no more than other values
_DITHER_VARIANCE = 1 / 6  # between the cells of two column copies, on average


class OutputImportance(NamedTuple):
    """How much errors in a layer's output harm the model's."""

    of_columns: Tensor
    of_peaks: float  # how many times more those of its largest values do, such as the winning class's


class AdcError(NamedTuple):
    """Squared errors after the shift-add, as [gain, column]."""

    shared: Tensor  # what all column copies have in common, with clamping weighted
    own: Tensor  # what averages out over them

    def with_copies(self, column_copies: Tensor | int) -> Tensor:
        return self.shared + self.own / column_copies


def scatter_of(pulses: Tensor, target: AnalogTarget, dithered: bool, row_copies: int) -> Tensor:
    """The variance of a partial sum from copy to copy and from chip to chip, in cell units. Rows are the last axis."""
    of_cells = cell_error(target) ** 2 / row_copies + (_DITHER_VARIANCE if dithered else 0)
    return pulses.square().sum(-1) * of_cells + (target.noise.read / (target.dac.levels[-1] * row_copies)) ** 2


def adc_error(
    sums: Tensor,
    scatter: Tensor,
    places: Tensor,
    gains: Tensor,
    adc: Adc,
    of_peaks: float,
    shares: Tensor | None = None,
) -> AdcError:
    """The error for `sums[pulse, position, column]` at each gain, where `scatter` is their variance over copies.

    Scatter that spans a code makes the rounding error random. With less, every copy rounds the same way.
    `of_peaks` is as in `OutputImportance`, and `shares` weigh the positions, which are otherwise equal.
    """
    shared, own, weight = [], [], max(_LEAST_CLAMPING_WEIGHT, of_peaks)
    shares = sums.new_full(sums.shape[1:2], 1 / sums.shape[1]) if shares is None else shares
    for gain in gains.tolist():
        analog = sums * gain
        inside = analog.clamp(*adc.codes)
        results, squared_widths = _converted(inside, adc)
        sameness = torch.exp(-2 * math.pi**2 * gain**2 * scatter / squared_widths)
        rounding = torch.tensordot(places, results.sub_(inside).mul_(sameness), 1)
        clamping = torch.tensordot(places, inside.sub_(analog), 1)
        shared.append(shares @ rounding.square_().add_(clamping.square_(), alpha=weight) / gain**2)
        random = shares @ torch.tensordot(places.square(), (1 - sameness.square()) * squared_widths, 1) / (12 * gain**2)
        own.append(random.expand_as(shared[-1]))
    return AdcError(torch.stack(shared), torch.stack(own))


def _converted(analog: Tensor, adc: Adc) -> tuple[Tensor, Tensor | float]:
    """The results, and the squared width of each one's code."""
    if not adc.thresholds:
        return analog.round(), 1.0
    results = analog.new_tensor(adc.results())
    codes = torch.bucketize(analog.contiguous(), analog.new_tensor(adc.thresholds), right=True)
    return results[codes], torch.gradient(results)[0].square()[codes]
