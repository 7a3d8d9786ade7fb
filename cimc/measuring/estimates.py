"""Estimates a chip's errors from its answers to the probes.

Each column's answers are regressed on the pulses. That gives its offset, and each of its cells times its gain. The
cells are then explained as a mixture of sound and stuck devices. Read noise follows from the reads made twice.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.kernels.adc import converted
from cimc.measuring.probes import FITTED, HELD_OUT, REPEATED, Probe

_SIGNIFICANT = 3  # standard errors; a smaller estimate is taken for 0
_LEAST_READS = 2  # of a column, for each unknown
_MARGIN = 2  # sigmas from the ADC's ends, within which a read may have clamped
_ITERATIONS, _HALVINGS = 40, 14
_LEAST_COLUMNS = 8


@dataclass(frozen=True)
class Regression:
    """Of one probe. The slopes are in cell units, at the data sheet's gain."""

    slopes: np.ndarray  # [column, row]
    slope_variances: np.ndarray
    offsets: np.ndarray  # [column], in codes
    offset_variances: np.ndarray
    usable: np.ndarray  # [column]: whether enough reads were inside the ADC's range
    analog: np.ndarray  # [read, column]: what it predicts before the conversion


@dataclass(frozen=True)
class CellErrors:
    gain: float  # the ADCs' mean, against the data sheet's
    gain_spread: float
    programming: float  # in cell units
    stuck_low: float
    stuck_high: float
    stuck: np.ndarray  # [column, row]: whether a cell is more likely stuck than not


def regression_of(probe: Probe, answers: np.ndarray, target: AnalogTarget) -> Regression:
    """Reads are left out by what is predicted for them, and not by their answer, so that clamping biases nothing."""
    pulses, (low, high) = probe.pulses(target) * probe.gain(target), target.adc.codes
    inputs = np.concatenate([pulses, np.ones((len(pulses), 1))], 1)
    x, known, y = inputs[:FITTED], ~np.isnan(answers[:FITTED]), np.nan_to_num(answers[:FITTED])
    analog, sigma = pulses @ probe.cells, 0.5
    products = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    for _ in range(3):
        margin = min(_MARGIN * sigma - 0.5, (high - low) / 4)
        counted = known & (analog[:FITTED] >= low + margin) & (analog[:FITTED] <= high - margin)
        moments = (counted.T @ products).reshape(-1, x.shape[1], x.shape[1])
        inverse = np.linalg.inv(moments + 1e-9 * np.diag(np.square(x).sum(0) + 1e-9))
        estimates = np.einsum("cij,cj->ci", inverse, (counted * y).T @ x)
        analog, usable = inputs @ estimates.T, counted.sum(0) >= _LEAST_READS * x.shape[1]
        freedom = (counted.sum(0) - x.shape[1])[usable].sum()
        sigma = math.sqrt((np.square(y - analog[:FITTED]) * counted)[:, usable].sum() / max(freedom, 1))
    variances = max(sigma, 1e-3) ** 2 * inverse.diagonal(0, 1, 2)
    return Regression(estimates[:, :-1], variances[:, :-1], estimates[:, -1], variances[:, -1], usable, analog)


def mean_and_spread(values: np.ndarray, variances: np.ndarray) -> tuple[float, float]:
    """Of true values, from estimates with known variances. Each is 0 unless chance cannot explain it."""
    count, excess = len(values), values.var() - variances.mean()
    mean = float(values.mean()) if abs(values.mean()) > _SIGNIFICANT * values.std() / math.sqrt(count) else 0.0
    # The variances are estimates too, so a tenth of them proves nothing.
    return mean, math.sqrt(excess) if excess > variances.mean() * (0.1 + _SIGNIFICANT * math.sqrt(2 / count)) else 0.0


def cell_errors(cells: np.ndarray, slopes: np.ndarray, variances: np.ndarray, target: AnalogTarget) -> CellErrors:
    """By expectation and maximisation. All three arrays are [column, row], and `cells` are the wanted ones."""
    if len(cells) < _LEAST_COLUMNS:
        raise CimcError(
            "too few answers lie inside the ADC's range to fit anything",
            "fill in the table; if it is full, check the gains and the order of the columns",
        )
    largest, signs, rows = target.cell.largest, np.where(cells < 0, -1, 1), cells.shape[1]
    # A sound cell; its device stuck low; stuck high; and in a pair, the other device stuck high.
    means = np.stack([cells, 0 * cells, signs * largest, cells - signs * largest]).astype(float)
    paired, telling = target.encoding.cells == "differential", np.abs(cells) >= largest / 2
    gains = np.full((len(cells), 1), np.median(slopes[telling] / cells[telling]))
    if not gains[0, 0] > 0:
        raise CimcError("the answers do not rise with the partial sums", "check their signs and their order")
    variance, low, high = (0.1 * largest) ** 2, 0.01, 0.01
    for _ in range(_ITERATIONS):
        spread = variance * gains**2 + variances
        priors = np.array([1 - low - high * (1 + paired), low, high, high * paired]).clip(min=1e-12)
        shares = np.log(priors)[:, None, None] - np.square(slopes - gains * means) / (2 * spread)
        shares = np.exp(shares - shares.max(0))
        shares /= shares.sum(0)
        power = ((shares * means**2).sum(0) / spread).sum(1, keepdims=True).clip(min=1e-9)
        gains = ((shares * means).sum(0) * slopes / spread).sum(1, keepdims=True) / power
        residual = (shares * np.square(slopes - gains * means)).sum(0).mean() * rows / max(rows - 1, 1)
        variance = max(residual - variances.mean(), 0) / np.mean(gains**2)
        low = shares[1][telling].mean()
        high = shares[3].mean() if paired else shares[2][cells <= largest / 2].mean()
    shift, gain_spread = mean_and_spread(gains - 1, 1 / power)
    return CellErrors(
        gain=1 + shift if abs(shift) > 0.005 else 1.0,
        gain_spread=gain_spread / (1 + shift),
        programming=math.sqrt(variance) if variance > 0.1 * variances.mean() else 0.0,
        stuck_low=float(low) if low * telling.sum() > _SIGNIFICANT else 0.0,
        stuck_high=float(high) if high * cells.size > _SIGNIFICANT else 0.0,
        stuck=shares[0] < 0.5,
    )


class Repeats:
    """The reads of some probes that were made twice. Rounding hides faint noise, so it is found by simulating them."""

    def __init__(
        self, measured: Sequence[tuple[Probe, np.ndarray, Regression]], target: AnalogTarget, gain: float
    ) -> None:
        parts = []
        for probe, answers, regression in measured:
            changes = np.square(answers[:REPEATED] - answers[FITTED + HELD_OUT :])
            powers = np.square(probe.pulses(target)[:REPEATED]) @ np.abs(probe.cells) * target.cell.largest
            analog = np.where(
                regression.usable, regression.analog, probe.pulses(target) @ probe.cells * probe.gain(target)
            )
            values = np.broadcast_arrays(changes, powers, analog[:REPEATED], gain * probe.gain(target))
            parts.append(np.array(values)[:, ~np.isnan(changes)])
        self._changes, self._powers, self._analog, self._gains = np.concatenate(parts, 1)
        if not len(self._changes):
            raise CimcError(
                "the answers lack the repeated reads, which show the noise", "fill in every probe's last reads"
            )
        rng = np.random.default_rng(0)
        self._adc, self._draws = target.adc, rng.standard_normal((2, len(self._changes)))
        # A prediction leans toward the code that it was fitted to, and so away from the thresholds.
        self._analog += rng.uniform(-0.5, 0.5, len(self._analog))

    def excess(self, read: float, short_term: float) -> float:
        """By how many standard errors the reads differ more from their repeats than this noise would make them."""
        sigmas = self._gains * np.sqrt(read**2 + short_term**2 * self._powers)
        first, second = converted((self._analog + sigmas * self._draws).astype(np.float32), self._adc).astype(float)
        differences = self._changes - np.square(first - second)
        return float(differences.mean() / max(differences.std(), 1e-9) * math.sqrt(len(differences)))


def read_noise(faint: Repeats, loud: Repeats, largest_read: float) -> tuple[float, float]:
    """The sigma of every sum, which faint inputs show; and that of short-term noise, which grows with the input."""
    read, short_term = _root(partial(faint.excess, short_term=0), largest_read), 0.0
    if loud.excess(1.1 * read, 0) > _SIGNIFICANT:
        for _ in range(4):
            short_term = _root(partial(loud.excess, read), 1.0)
            read = _root(partial(faint.excess, short_term=short_term), largest_read)
    return read, short_term


def _root(falling: Callable[[float], float], high: float) -> float:
    low = 0.0
    if falling(low) <= 0:
        return low
    for _ in range(_HALVINGS):
        low, high = ((low + high) / 2, high) if falling((low + high) / 2) > 0 else (low, (low + high) / 2)
    return (low + high) / 2
