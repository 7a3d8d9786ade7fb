"""The quantizer step with the least squared error."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from cimc.ops.adc_error import CLIPPING_WEIGHT

_BINS = 4096
_TENSOR_SHARES = torch.logspace(0, -7, 57, base=2)  # of the largest magnitude
# From a hair above the largest weight, which at the very edge could round to outside and get no gradient.
_CHANNEL_SHARES = torch.logspace(0, -3, 19, base=2) * 1.0001


def tensor_range(values: Sequence[Tensor], largest_code: int, signed: bool) -> Tensor:
    """The best range for all of `values` together; 0 where they hold nothing to quantize."""
    peak = torch.stack([each.max().maximum(-each.min()) if signed else each.max() for each in values]).max()
    peak = peak.nan_to_num(0, 0, 0).clamp(min=0)
    # histc leaves out what is below 0, and an unsigned quantizer treats that the same at any range.
    counts = sum(torch.histc((each / peak).abs_() if signed else each / peak, _BINS, 0, 1) for each in values)
    shares = _on(peak.device, _TENSOR_SHARES)
    return shares.gather(0, (_bin_errors(largest_code, peak.device) * counts).sum(1).argmin()[None])[0] * peak


def channel_ranges(weight: Tensor, largest_code: int, noise: float) -> Tensor:
    """The best range for each output channel, where every weight also gets an error of `noise` times the range.

    What is cut off counts several times.
    """
    magnitudes = weight.flatten(1).abs()
    peaks = magnitudes.amax(1)
    magnitudes = magnitudes / peaks.clamp(min=1e-30)[:, None]
    errors = []
    for share in _CHANNEL_SHARES.tolist():
        steps = magnitudes * (largest_code / share)
        cut = (steps - largest_code - 0.5).clamp_(min=0).square_().mean(1) * (CLIPPING_WEIGHT - 1)
        rounding = cut + steps.sub_(steps.round().clamp_(max=largest_code)).square_().mean(1)
        errors.append((rounding / largest_code**2 + noise**2) * share**2)
    return _on(peaks.device, _CHANNEL_SHARES)[torch.stack(errors).argmin(0)] * peaks


@cache
def _bin_errors(largest_code: int, device: torch.device) -> Tensor:
    """[share, bin]: the squared error at each bin's centre."""
    centres = (torch.arange(_BINS) + 0.5) / _BINS
    steps = _TENSOR_SHARES[:, None] / largest_code
    return (centres - (centres / steps).round().clamp(max=largest_code) * steps).square().to(device)


@cache
def _on(device: torch.device, table: Tensor) -> Tensor:
    """A copy to a GPU waits for it, so it is made once."""
    return table.to(device)
