"""The array product in NumPy, for any processor and any widths."""

from collections.abc import Iterator

import numpy as np

from cimc.kernels.adc import converted
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import Tile

_ELEMENTS = 2**20  # of pulses or sums at a time


def weighted(
    arrays: Arrays, patches: Patches, factors: np.ndarray, noise: ReadNoise, clamped: np.ndarray | None
) -> np.ndarray:
    out = np.zeros((len(patches.bases), arrays.columns), np.float32)
    for positions in _spans(arrays, patches):
        for tile, acc in _accumulators(arrays, patches, positions, noise, clamped):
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
    out = np.zeros((2, len(patches.bases), len(arrays.places), arrays.parts, arrays.columns), np.float32)
    for positions in _spans(arrays, patches):
        ids = _ids(patches, positions)
        for index, tile in enumerate(arrays.tiles):
            codes = patches.matrix(positions, tile.row_slice)
            out[0, positions, :, tile.part, tile.column_slice] = _partial_sums(arrays, index, codes, drop_limited)
            out[1, positions, :, tile.part, tile.column_slice] = _errors(arrays, index, codes, ids, noise, drop_limited)
    return out


def _spans(arrays: Arrays, patches: Patches) -> list[slice]:
    widest = max(max(tile.block.rows for tile in arrays.tiles) * len(arrays.places), arrays.columns * arrays.parts)
    count, step = len(patches.bases), max(1, _ELEMENTS // widest)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def _partial_sums(arrays: Arrays, index: int, codes: np.ndarray, drop_limited: bool = False) -> np.ndarray:
    """float32 [position, conversion, column]."""
    tile, cells = arrays.tiles[index], arrays.cells[index]
    table = pulse_table(arrays.target, arrays.input_bits, arrays.signed, tile.dac_level, drop_limited)
    # BLAS multiplies floats only, and these hold every sum exactly.
    exact = np.float32 if tile.block.rows * int(np.abs(table).max()) * int(np.abs(cells).max()) < 2**24 else np.float64
    pulses = np.take(table.astype(exact), codes, axis=1, mode="wrap")

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return (left @ right.T.astype(exact)).astype(np.int32)

    sums = product(pulses, cells)
    if arrays.peripheries and (periphery := arrays.peripheries[index]).load:
        load = np.minimum(product(np.abs(pulses), np.abs(cells)).astype(np.float32) * periphery.load, np.float32(1))
        drop = load * (np.float32(0.5) + load * (load * np.float32(0.05) - np.float32(0.2)))
        sums -= np.rint(drop * product(pulses, periphery.shaded).astype(np.float32)).astype(np.int32)
    return (sums * tile.copies).astype(np.float32).swapaxes(0, 1) / arrays.steps


def _ids(patches: Patches, positions: slice) -> np.ndarray:
    return np.arange(positions.start, positions.stop) if patches.ids is None else patches.ids[positions]


def _errors(
    arrays: Arrays, index: int, codes: np.ndarray, ids: np.ndarray, noise: ReadNoise, drop_limited: bool = False
) -> np.ndarray | np.float32:
    if not (noise.sigma or noise.short_term):
        return np.float32(0)
    tile = arrays.tiles[index]
    step: np.ndarray | np.float32 = np.float32(noise.step)
    if noise.short_term:
        table = pulse_table(arrays.target, arrays.input_bits, arrays.signed, tile.dac_level, drop_limited)
        shift = arrays.square_shift
        squares = np.take((table**2 + (1 << shift >> 1)) >> shift, codes, axis=1, mode="wrap").astype(np.float64)
        powers = (squares @ arrays.magnitudes(index).T.astype(np.float64)).astype(np.int32) * tile.copies
        step = np.sqrt(step * step + powers.swapaxes(0, 1).astype(np.float32) * np.float32(noise.squared_step(shift)))
    return noise.draw(ids, index, len(arrays.places), tile.block.columns, step)


def _accumulators(
    arrays: Arrays, patches: Patches, positions: slice, noise: ReadNoise, clamped: np.ndarray | None = None
) -> Iterator[tuple[Tile, np.ndarray]]:
    target = arrays.target
    ids = _ids(patches, positions)
    for index, tile in enumerate(arrays.tiles):
        inputs = patches.matrix(positions, tile.row_slice)
        periphery = arrays.periphery(index)
        sums = _partial_sums(arrays, index, inputs) + _errors(arrays, index, inputs, ids, noise)
        analog = sums * periphery.gains + periphery.offsets
        if clamped is not None:
            clamped[positions, tile.column_slice] += (analog.clip(*target.adc.codes) != analog).sum(1, dtype=np.float32)
        weights = np.array(arrays.weights(index), np.int32)[:, None]
        acc = (converted(analog, target.adc) * weights).sum(1, dtype=np.int32)
        if periphery.compensation != 1:
            acc = np.rint(acc.astype(np.float32) * periphery.compensation).astype(np.int32)
        if tile.zero:
            driven = inputs.sum(1, dtype=np.int32, keepdims=True).astype(np.float32)
            acc -= np.rint(driven * np.float32(tile.zero * tile.gain(target))).astype(np.int32)
        yield tile, acc << tile.cell * target.cell.bits
