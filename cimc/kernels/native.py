"""The array product in C: lays the cells out for csrc/fused.c, and calls it."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from cimc.kernels import library
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches, runs_of

_WEIGHTED, _RESCALED, _PROBED = range(3)
_LANES = 16

_POINTERS = "codes bases ids tiles factors offset shift out"
_INTEGERS = """mode positions tile_count parts columns most_rows wide is_signed pulses dac_bits max_pulse limited_pulse
    zero_point adc_low adc_high out_low out_high seed threads"""


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int64) for name in _INTEGERS.split()),
        *((name, ctypes.c_double) for name in ("divisor", "cell_unit", "read_step")),
    )


@dataclass(frozen=True)
class _Packed:
    table: np.ndarray  # one C `Tile` a row
    buffers: list[np.ndarray]  # what the table points at
    wide: bool
    zero_point: int


def weighted(arrays: Arrays, patches: Patches, factors: np.ndarray, noise: ReadNoise, threads: int) -> np.ndarray:
    out = np.empty((len(patches.bases), arrays.columns), np.float32)
    _run(arrays, patches, noise, threads, mode=_WEIGHTED, out=out, factors=_with_slack(factors, np.float32))
    return out


def rescaled(arrays: Arrays, patches: Patches, rescale: IntegerRescale, noise: ReadNoise, threads: int) -> np.ndarray:
    out = np.empty((len(patches.bases), arrays.columns), np.int32)
    multiplier, offset, shift = rescale.right_shift_form()
    tables = {"factors": _with_slack(multiplier, np.int32), "offset": offset, "shift": shift}
    _run(arrays, patches, noise, threads, mode=_RESCALED, out=out, out_low=rescale.low, out_high=rescale.high, **tables)
    return out


def probed(arrays: Arrays, patches: Patches, noise: ReadNoise, drop_limited: bool, threads: int) -> np.ndarray:
    out = np.zeros((2, len(patches.bases), arrays.pulses, arrays.parts, arrays.columns), np.float32)
    _run(arrays, patches, noise, threads, mode=_PROBED, out=out, **({"limited_pulse": 0} if drop_limited else {}))
    return out


def _with_slack(table: np.ndarray, kind: type) -> np.ndarray:
    return np.concatenate([table.ravel().astype(kind), np.zeros(_LANES, kind)])


def _run(arrays: Arrays, patches: Patches, noise: ReadNoise, threads: int, **fields: Any) -> None:
    key = patches.offsets.tobytes()
    packed = arrays.packed.get(key)
    if packed is None:
        arrays.packed.clear()
        packed = arrays.packed[key] = _pack(arrays, patches.offsets)
    target = arrays.target
    max_pulse = target.dac.peak(max(tile.dac_level for tile in arrays.tiles))
    fields = {
        "codes": patches.codes,
        "bases": patches.bases,
        "ids": patches.ids,
        "tiles": packed.table,
        "positions": len(patches.bases),
        "tile_count": len(arrays.tiles),
        "parts": arrays.parts,
        "columns": arrays.columns,
        "most_rows": max(tile.block.rows for tile in arrays.tiles),
        "wide": packed.wide,
        "is_signed": arrays.signed,
        "pulses": arrays.pulses,
        "dac_bits": target.dac.bits,
        "max_pulse": max_pulse,
        "limited_pulse": max_pulse,
        "zero_point": packed.zero_point,
        "adc_low": target.adc.codes[0],
        "adc_high": target.adc.codes[1],
        "seed": noise.seed,
        "threads": threads,
        "divisor": target.adc.divisor,
        "cell_unit": 1 / arrays.steps,
        "read_step": noise.step,
    } | fields
    job = _Job(
        **{name: value.ctypes.data if isinstance(value, np.ndarray) else value for name, value in fields.items()}
    )
    if library.function("product", ctypes.POINTER(_Job))(job):
        raise MemoryError("the array kernel could not allocate its buffers")


def _pack(arrays: Arrays, offsets: np.ndarray) -> _Packed:
    peak = arrays.target.dac.peak(max(tile.dac_level for tile in arrays.tiles))
    # The byte instructions take unsigned pulses, so signed ones ride on a zero point; AVX2's saturate above 128.
    wide = peak * (1 + arrays.signed) > 128 or any(max(cells.max(), -cells.min()) > 127 for cells in arrays.cells)
    zero_point = peak if arrays.signed and not wide else 0
    kind, per_word = (np.int16, 2) if wide else (np.int8, 4)
    table, buffers, by_rows = [], [], {}
    for tile, cells in zip(arrays.tiles, arrays.cells, strict=True):
        block = tile.block
        if (block.row, block.rows) not in by_rows:
            by_rows[block.row, block.rows] = runs_of(offsets[tile.row_slice])
        order, runs = by_rows[block.row, block.rows]
        depth = -(-block.rows // per_word)
        padded = np.zeros((-(-block.columns // _LANES) * _LANES, depth * per_word), kind)
        padded[: block.columns, : block.rows] = cells[:, order]
        words = _aligned(padded.view(np.int32).reshape(-1, _LANES, depth).transpose(0, 2, 1))
        start = padded.sum(1, dtype=np.int32) * np.int32(-zero_point)
        buffers += [words, start, runs]
        pointers = (words.ctypes.data, start.ctypes.data, runs.ctypes.data)
        sizes = (len(runs), block.rows, depth, block.column, block.columns, tile.part)
        gains = (tile.cell * arrays.target.cell.bits, tile.dac_level, tile.adc_level, tile.copies)
        table.append((*pointers, *sizes, *gains))
    return _Packed(np.array(table, np.int64), buffers, wide, zero_point)


def _aligned(words: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, so that no vector load straddles two."""
    room = np.empty(words.size + _LANES, np.int32)
    first = -room.ctypes.data % 64 // 4
    copy = room[first : first + words.size].reshape(words.shape)
    copy[...] = words
    return copy
