"""Programming errors and read noise, as every engine draws them."""

import math
from ctypes import c_float, c_int64, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Self

import numpy as np

from cimc.hardware.target import AnalogTarget
from cimc.kernels import library

_GOLDEN = np.uint32(0x9E3779B9)
_BYTE_SUM_SIGMA = math.sqrt(4 * (256**2 - 1) / 12)
# Rounding adds a variance of 1/12, which can be taken off the draw as long as sigma spans this many steps.
LEAST_STEPS = 0.6


@dataclass(frozen=True)
class ReadNoise:
    """A counter-based stream: each conversion's noise follows from the seed and from where that conversion is.

    A draw is the centred sum of a hash's four bytes, so it is near normal and ends at 3.45 sigma.
    """

    sigma: float = 0.0
    seed: int = 0
    short_term: float = 0.0  # the sigma that a pulse of 1 adds through a cell of 1

    @classmethod
    def drawn(cls, target: AnalogTarget, rng: np.random.Generator, share: float = 1.0) -> Self:
        """With `share` of the target's noise."""
        short_term = share * target.noise.short_term * math.sqrt(target.cell.largest)
        return cls(share * target.noise.read, int(rng.integers(2**63)), short_term)

    @property
    def step(self) -> float:
        return self.sigma / _BYTE_SUM_SIGMA

    def squared_step(self, square_shift: int) -> float:
        """What one unit of a sum of shortened `pulse² · |cell|` adds to the square of the step."""
        return (self.short_term / _BYTE_SUM_SIGMA) ** 2 * 2**square_shift

    def draw(self, ids: np.ndarray, tile: int, pulses: int, columns: int, steps: np.ndarray | np.float32) -> np.ndarray:
        """The noise of one tile at some positions, as [position, pulse, column], with one step or one for each."""
        keys = _mix(ids.astype(np.uint32) + np.uint32(self.seed % 2**32))
        keys = _mix(keys + np.uint32(((self.seed >> 32) + tile * int(_GOLDEN)) % 2**32))
        hashes = _mix(keys[:, None] + np.arange(pulses * columns, dtype=np.uint32) * _GOLDEN)
        return _byte_sums(hashes).reshape(-1, pulses, columns) * steps


def _byte_sums(hashes: np.ndarray) -> np.ndarray:
    halves = (hashes & 0x00FF00FF) + (hashes >> 8 & 0x00FF00FF)
    return ((halves & 0xFFFF) + (halves >> 16)).astype(np.float32) - np.float32(510)


def _mix(hashes: np.ndarray) -> np.ndarray:
    hashes = (hashes ^ hashes >> 16) * np.uint32(0x7FEB352D)
    hashes = (hashes ^ hashes >> 15) * np.uint32(0x846CA68B)
    return hashes ^ hashes >> 16


def fixed_point(sigma: float, copies: int, target: AnalogTarget) -> tuple[int, int]:
    """The steps in a cell unit, and the greatest value, of the fixed point that holds noisy cells.

    `sigma` is one cell's error in cell units. Bytes, which multiply twice as fast, serve where they keep it true.
    """
    reach = target.cell.largest * (1 + 0.4 * target.device.changes_cells) + 2.5 * sigma
    steps = 2 ** math.floor(math.log2(127 / reach))
    if steps >= 1 and steps * sigma / math.sqrt(copies) >= LEAST_STEPS and not target.device.ir_drop:
        return steps, 127
    greatest = min(2**15 - 1, (2**31 - 1) // (target.largest_partial_sum() // target.cell.largest))
    return max(1, 2 ** math.floor(math.log2(greatest / reach))), greatest


def with_errors(
    cells: np.ndarray, sigma: float, copies: int, scale: tuple[int, int], rng: np.random.Generator
) -> np.ndarray:
    """Cells as programmed, in the fixed point `scale`. Of row copies, each with its own error, this is the mean.

    An error is the centred sum of eight bytes of hashes, so it is near normal and ends at 4.9 sigma.
    """
    steps, greatest = scale
    spread = steps * sigma / math.sqrt(copies)
    spread = (spread**2 - (spread >= LEAST_STEPS) / 12) ** 0.5  # so that it is right after rounding
    key, other_key = rng.integers(2**32, size=2, dtype=np.uint32)
    unit = np.float32(spread / _BYTE_SUM_SIGMA / math.sqrt(2))
    if cells.dtype == np.int16 and library.current_path() != "portable":
        cells, out = np.ascontiguousarray(cells), np.empty(cells.shape, np.int16)
        kinds = c_void_p, c_void_p, c_int64, c_uint32, c_uint32, c_float, c_float, c_float
        library.call("program", kinds, cells, out, cells.size, key, other_key, steps, unit, greatest)
        return out
    hashes = _mix(np.arange(cells.size, dtype=np.uint32) * _GOLDEN + key).reshape(cells.shape)
    errors = (_byte_sums(hashes) + _byte_sums(_mix(hashes + other_key))) * unit
    return np.clip(np.rint(cells * np.float32(steps) + errors), -greatest, greatest).astype(np.int16)
