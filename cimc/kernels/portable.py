"""The array product in NumPy, for any processor and any widths."""

from collections.abc import Iterator

import numpy as np

from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches
from cimc.kernels.tiling import Tile

_ELEMENTS = 2**20  # of pulses or sums at a time


def weighted(arrays: Arrays, patches: Patches, factors: np.ndarray, noise: ReadNoise) -> np.ndarray:
    out = np.zeros((len(patches.bases), arrays.columns), np.float32)
    for positions in _spans(arrays, patches):
        for tile, acc in _accumulators(arrays, patches, positions, noise):
            out[positions, tile.column_slice] += acc.astype(np.float32) * factors[tile.part, tile.column_slice]
    return out


def rescaled(arrays: Arrays, patches: Patches, rescale: IntegerRescale, noise: ReadNoise) -> np.ndarray:
    out = np.empty((len(patches.bases), arrays.columns), np.int32)
    for positions in _spans(arrays, patches):
        parts = np.zeros((arrays.parts, *out[positions].shape), np.int32)
        for tile, acc in _accumulators(arrays, patches, positions, noise):
            parts[tile.part, :, tile.column_slice] = acc
        out[positions] = rescale.apply(parts)
    return out


def probed(arrays: Arrays, patches: Patches, noise: ReadNoise, drop_limited: bool) -> np.ndarray:
    out = np.zeros((2, len(patches.bases), arrays.pulses, arrays.parts, arrays.columns), np.float32)
    for positions in _spans(arrays, patches):
        for tile, sums, errors in _partial_sums(arrays, patches, positions, noise, drop_limited):
            out[0, positions, :, tile.part, tile.column_slice] = sums
            out[1, positions, :, tile.part, tile.column_slice] = errors
    return out


def _spans(arrays: Arrays, patches: Patches) -> list[slice]:
    widest = max(max(tile.block.rows for tile in arrays.tiles) * arrays.pulses, arrays.columns * arrays.parts)
    count, step = len(patches.bases), max(1, _ELEMENTS // widest)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def _partial_sums(
    arrays: Arrays, patches: Patches, positions: slice, noise: ReadNoise, drop_limited: bool = False
) -> Iterator[tuple[Tile, np.ndarray, np.ndarray | np.float32]]:
    dac = arrays.target.dac
    ids = np.arange(positions.start, positions.stop) if patches.ids is None else patches.ids[positions]
    shifts = np.arange(arrays.pulses, dtype=np.int32)[:, None] * dac.bits
    for index, (tile, cells) in enumerate(zip(arrays.tiles, arrays.cells, strict=True)):
        codes = patches.matrix(positions, tile.row_slice).astype(np.int32)[:, None]
        pulses, peak = (np.abs(codes) >> shifts & 2**dac.bits - 1) * tile.dac_level, dac.peak(tile.dac_level)
        pulses = np.where(pulses > peak, 0 if drop_limited else peak, pulses) * np.sign(codes)
        # BLAS multiplies floats only, and these hold every sum exactly.
        exact = np.float32 if tile.block.rows * peak * int(np.abs(cells).max()) < 2**24 else np.float64
        sums = (pulses.reshape(-1, tile.block.rows).astype(exact) @ cells.T.astype(exact)).astype(np.int32)
        sums = (sums * tile.copies).astype(np.float32).reshape(len(ids), arrays.pulses, -1) / arrays.steps
        yield tile, sums, noise.draw(ids, index, arrays.pulses, tile.block.columns) if noise.sigma else np.float32(0)


def _accumulators(
    arrays: Arrays, patches: Patches, positions: slice, noise: ReadNoise
) -> Iterator[tuple[Tile, np.ndarray]]:
    target = arrays.target
    shifts = np.arange(arrays.pulses, dtype=np.int32)[:, None] * target.dac.bits
    for tile, sums, errors in _partial_sums(arrays, patches, positions, noise):
        analog = (sums + errors) * np.float32(tile.adc_level / target.adc.divisor)
        codes = np.clip(np.rint(analog), *target.adc.codes).astype(np.int32)
        yield tile, (codes << shifts).sum(1, dtype=np.int32) << tile.cell * target.cell.bits
