"""The ADC: its gains for a tile, its conversion, and the weights of the shift-add."""

from collections.abc import Sequence

import numpy as np

from cimc.hardware.target import SHIFT_ADD_UNIT, Adc, AnalogTarget
from cimc.kernels.tiling import Tile


def converted(analog: np.ndarray, adc: Adc) -> np.ndarray:
    """The int32 results for float32 sums that have their gain already. A sum on a threshold takes the upper code."""
    if not adc.thresholds:
        return np.rint(analog.clip(*adc.codes)).astype(np.int32)
    return np.array(adc.results(), np.int32)[np.searchsorted(np.array(adc.thresholds, np.float32), analog, "right")]


def adc_levels(tile: Tile, adc: Adc) -> np.ndarray:
    """[conversion, column], where the first axis has size 1 unless each pulse has a level of its own."""
    levels = np.array(tile.adc_levels or [tile.adc_level])
    levels = levels[:, None] if adc.gain_per == "pulse" else levels[None]
    return levels.repeat(tile.block.columns // levels.shape[1], 1)


def shift_add_weights(tile: Tile, places: Sequence[int], adc: Adc) -> Sequence[int]:
    """What each conversion's result is multiplied by: its place value, less what its own gain has added."""
    if not (tile.adc_levels and adc.gain_per == "pulse"):
        return places
    return [
        (2 * SHIFT_ADD_UNIT * place * tile.adc_level + level) // (2 * level)
        for place, level in zip(places, tile.adc_levels, strict=True)
    ]


def accumulator_gain(tile: Tile, target: AnalogTarget) -> float | np.ndarray:
    """From one copy's sum of codes times cells to the tile's accumulators: for all its columns, or for each."""
    if not tile.adc_levels:
        return tile.gain(target)
    if target.adc.gain_per == "pulse":
        return tile.gain(target) * SHIFT_ADD_UNIT
    return tile.gain(target) * np.array(tile.adc_levels) / tile.adc_level
