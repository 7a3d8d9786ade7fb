"""How input codes become pulses. Every engine takes its slicing from these tables."""

from functools import lru_cache

import numpy as np

from cimc.hardware.target import AnalogTarget, code_range


def pulse_table(
    target: AnalogTarget, bits: int, signed: bool, level: int | None, drop_limited: bool = False
) -> np.ndarray:
    """int32 [conversion, code]: what drives a row for each code. Negative codes count from the end.

    Without a level, these are the bare digits. With `drop_limited`, pulses that the limit cuts count as 0.
    """
    peak = target.dac.peak(level) if level else 2**target.dac.bits
    places = tuple(target.pulse_places(bits, signed))
    once = target.encoding.conversion == "once"
    return _table(places, target.dac.bits, code_range(bits, signed), level or 1, peak, drop_limited, once)


@lru_cache(maxsize=256)
def _table(
    places: tuple[int, ...], width: int, limits: tuple[int, int], level: int, peak: int, drop: bool, once: bool
) -> np.ndarray:
    codes = np.concatenate([np.arange(limits[1] + 1), np.arange(limits[0], 0)])
    complement = places[-1] < 0
    magnitudes = codes % -places[-1] if complement else np.abs(codes)
    digits = np.stack([codes < 0 if place < 0 else magnitudes // place % 2**width for place in places]) * level
    pulses = np.where(digits > peak, 0 if drop else peak, digits) * (1 if complement else np.sign(codes))
    return (np.array([places]) @ pulses if once else pulses).astype(np.int32)
