"""The usual mistakes in scaling an input, each with the way to undo it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cimc.inputs.preprocessing import Normalization
from cimc.inputs.specs import InputStatistics

_FAR = 40  # a factor in scale that no change of subject explains
_OUTSIDE = 0.1  # of the values, and of a range's width


@dataclass(frozen=True)
class Mistake:
    cause: str  # completes "input x ..."
    undo: Callable[[Tensor], Tensor]
    evidence: str = ""  # what the values show by themselves; without it, only the float model can tell
    gross: bool = False  # a factor so large that it is wrong even for a model that has not been trained


def statistics_of(values: Tensor) -> InputStatistics:
    std, mean = torch.std_mean(values.double(), correction=0)
    return InputStatistics(mean=mean.item(), std=std.item(), least=values.min().item(), greatest=values.max().item())


def possible_mistakes(
    values: Tensor, normalization: Normalization | None, calibrated: InputStatistics | None
) -> Iterator[Mistake]:
    """What may have happened to an input, those with evidence first.

    Args:
        values: a sample of the input, with any channels on axis 1.
        normalization: what the model is known to take, if it takes pixels.
        calibrated: the input as the build was calibrated on it.
    """
    found = statistics_of(values)
    if not found.std > 0:
        return
    channels = values.shape[1] if values.ndim > 2 else 1
    scales_pixels = normalization is not None and normalization.divisor != 1  # with `none`, integers may be counts
    if normalization and scales_pixels and max(len(normalization.mean), len(normalization.std)) in (1, channels):
        yield from _against_normalization(values, found, normalization)
    if calibrated and calibrated.std > 0:
        yield from _against_calibration(found, calibrated)
    yield from _other_conventions(values, found)


def _against_normalization(values: Tensor, found: InputStatistics, normalization: Normalization) -> Iterator[Mistake]:
    def by_channel(numbers: tuple[float, ...], x: Tensor) -> Tensor:
        return x.new_tensor(numbers).view(-1, *[1] * (x.ndim - 2))

    def normalized(shares: Tensor) -> Tensor:
        scaled = shares * (255 / normalization.divisor)
        return (scaled - by_channel(normalization.mean, shares)) / by_channel(normalization.std, shares)

    def as_shares(x: Tensor) -> Tensor:
        """From 0 for black to 1 for white."""
        return (x * by_channel(normalization.std, x) + by_channel(normalization.mean, x)) * normalization.divisor / 255

    shares, ends = as_shares(values), [normalized(torch.full_like(values[:1], end)) for end in (0, 1)]
    takes = f"the model's normalisation gives {ends[0].min().item():.3g} to {ends[1].max().item():.3g}"
    outside = ((shares < -_OUTSIDE) | (shares > 1 + _OUTSIDE)).float().mean() > _OUTSIDE
    if shares.abs().max() < 1 / _FAR:
        yield Mistake("was divided by 255 once too often", lambda x: normalized(as_shares(x) * 255), takes, gross=True)
    elif outside and (as_shares(shares) - 0.5).abs().max() < 0.51:
        yield Mistake("was normalised twice", as_shares, takes)
    elif outside or found.greatest - found.least < (ends[1] - ends[0]).max() / _FAR:
        unit = _to_unit(values, found)
        yield Mistake(f"{_form(found)}, which is not what the model takes", lambda x: normalized(unit(x)), takes)
    elif _is_unit(found) and not (ends[0].abs().max() < 0.01 and (ends[1] - 1).abs().max() < 0.01):
        yield Mistake("was not normalised", normalized)


def _against_calibration(found: InputStatistics, calibrated: InputStatistics) -> Iterator[Mistake]:
    def matched(x: Tensor) -> Tensor:
        return (x - found.mean) * (calibrated.std / found.std) + calibrated.mean

    evidence = f"the build was calibrated on {calibrated}"
    ratio = found.std / calibrated.std
    if ratio < 1 / _FAR:
        cause = (
            "was divided by 255 once too often" if 1 / 600 < ratio < 1 / 100 else f"is {1 / ratio:.0f} times too small"
        )
        yield Mistake(cause, matched, evidence, gross=True)
    elif ratio > _FAR:
        yield Mistake(
            "was not divided by 255" if 100 < ratio < 600 else f"is {ratio:.0f} times too large",
            matched,
            evidence,
            gross=True,
        )
    elif _is_unit(calibrated) and _is_standardised(found):
        yield Mistake("is standardised, and the model takes 0 to 1", matched, evidence)
    elif _is_standardised(calibrated) and _is_unit(found):
        yield Mistake("is 0 to 1, and the model takes standardised values", matched, evidence)
    elif _is_standardised(calibrated) and 2 < ratio < 8:
        yield Mistake("was standardised twice", matched)


def _other_conventions(values: Tensor, found: InputStatistics) -> Iterator[Mistake]:
    unit, form = _to_unit(values, found), _form(found)
    shares = statistics_of(unit(values))
    if not _is_unit(found):
        yield Mistake(f"{form}, and the model takes 0 to 1", unit)
    if not _is_standardised(found):
        yield Mistake(
            f"{form}, and the model takes standardised values", lambda x: (unit(x) - shares.mean) / shares.std
        )
    if not (-1.01 < found.least < -0.5 and 0.5 < found.greatest < 1.01):
        yield Mistake(f"{form}, and the model takes -1 to 1", lambda x: unit(x) * 2 - 1)
    if values.ndim == 4 and not _is_pixels(found):
        yield Mistake(f"{form}, and the model takes 0 to 255", lambda x: unit(x) * 255)


def _to_unit(values: Tensor, found: InputStatistics) -> Callable[[Tensor], Tensor]:
    """What takes the values back to pixels from 0 to 1."""
    if _is_unit(found):
        return lambda x: x
    if _is_pixels(found):
        return lambda x: x / 255
    if _is_divided_twice(found):
        return lambda x: x * 255
    axes = [0, 2, 3] if values.ndim == 4 and values.shape[1] <= 4 else list(range(values.ndim))
    least, greatest = values.amin(axes, keepdim=True)[0], values.amax(axes, keepdim=True)[0]
    return lambda x: (x - least) / (greatest - least).clamp(min=1e-30)


def _form(found: InputStatistics) -> str:
    if _is_unit(found):
        return "is 0 to 1"
    if _is_pixels(found):
        return "was not divided by 255"
    if found.greatest - found.least < 1 / _FAR:
        return "was divided by 255 once too often"
    if _is_standardised(found):
        return "is standardised"
    return "was standardised twice" if found.least < -2 and 2 < found.std < 8 else "has another scale"


def _is_unit(found: InputStatistics) -> bool:
    return found.least >= 0 and 0.1 < found.greatest <= 1.001


def _is_pixels(found: InputStatistics) -> bool:
    return found.least >= 0 and 25 < found.greatest <= 255.1


def _is_divided_twice(found: InputStatistics) -> bool:
    return found.least >= 0 and found.greatest <= 1.001 / 255


def _is_standardised(found: InputStatistics) -> bool:
    return found.least < -0.2 and abs(found.mean) < 0.6 and 0.6 < found.std < 1.6
