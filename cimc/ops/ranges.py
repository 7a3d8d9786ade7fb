"""The quantizer step with the least squared error."""

from collections.abc import Sequence

import torch
from torch import Tensor

_BINS = 4096
_TENSOR_SHARES = torch.logspace(0, -7, 57, base=2)  # of the largest magnitude
# From a hair above the largest weight, which at the very edge could round to outside and get no gradient.
_CHANNEL_SHARES = torch.logspace(0, -3, 19, base=2) * 1.0001


def tensor_range(values: Sequence[Tensor], largest_code: int, signed: bool) -> Tensor:
    """The best range for all of `values` together; 0 where they hold nothing to quantize."""
    peak = max(float(max(each.max(), -each.min()) if signed else each.max()) for each in values)
    if not 0 < peak < torch.inf:
        return torch.zeros(())
    # histc leaves out what is below 0, and an unsigned quantizer treats that the same at any range.
    counts = sum(torch.histc(each.abs() if signed else each, _BINS, 0, peak).cpu() for each in values)
    centres = (torch.arange(_BINS) + 0.5) / _BINS
    steps = _TENSOR_SHARES[:, None] / largest_code
    errors = (centres - (centres / steps).round().clamp(max=largest_code) * steps).square()
    return _TENSOR_SHARES[(errors * counts).sum(1).argmin()] * peak


def channel_ranges(weight: Tensor, largest_code: int, noise: float) -> Tensor:
    """The best range for each output channel, where every weight also gets an error of `noise` times the range."""
    magnitudes = weight.flatten(1).abs()
    peaks = magnitudes.amax(1)
    magnitudes = magnitudes / peaks.clamp(min=1e-30)[:, None]
    errors = []
    for share in _CHANNEL_SHARES.tolist():
        steps = magnitudes * (largest_code / share)
        rounding = steps.sub_(steps.round().clamp_(max=largest_code)).square_().mean(1)
        errors.append((rounding / largest_code**2 + noise**2) * share**2)
    return _CHANNEL_SHARES.to(peaks.device)[torch.stack(errors).argmin(0)] * peaks
