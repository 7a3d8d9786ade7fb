"""The array product and the rescale in C: lays the cells out for csrc/fused.c, and calls it."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cimc.kernels import library
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches, runs_of
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import Tile, diagonal

_WEIGHTED, _RESCALED, _PROBED = range(3)
_LANES = 16

_POINTERS = "codes bases ids tiles tables thresholds results factors out clamped"
_INTEGERS = """mode positions tile_count cell_count parts columns slots most_rows wide is_signed pulses dac_bits
    zero_point shuffles plain adc_low adc_high threshold_count square_shift seed threads"""
_OF_A_TILE = """cells shaded magnitudes whole_magnitudes start runs gains offsets weights
    run_count rows depth column columns part cell_shift table copies is_diagonal slot opens closes next_gains stretch"""
# As `Tile` in csrc/fused.c. A pointer takes 64 bits there, on the processors that have a path in C.
_TILE = np.dtype(
    [(name, np.int64) for name in _OF_A_TILE.split()]
    + [(name, np.float64) for name in ("load", "compensation", "zero_gain")]
)


class _Rescale(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("offset", "shift")),
        *((name, ctypes.c_int64) for name in ("low", "high", "as_bytes")),
        ("step", ctypes.c_double),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int64) for name in _INTEGERS.split()),
        *((name, ctypes.c_double) for name in ("cell_unit", "read_step", "squared_step")),
        ("rescale", _Rescale),
    )


@dataclass(frozen=True)
class _Packed:
    fields: dict[str, Any]  # of the job
    buffers: list[np.ndarray]  # what its tiles point at
    job: _Job  # with those fields


def weighted(
    arrays: Arrays, patches: Patches, factors: np.ndarray, noise: ReadNoise, threads: int, clamped: np.ndarray | None
) -> np.ndarray:
    out, factors = np.empty((len(patches.bases), arrays.columns), np.float32), _with_slack(factors, np.float32)
    _run(arrays, patches, noise, threads, mode=_WEIGHTED, out=out, factors=factors, clamped=clamped)
    return out


def rescaled(
    arrays: Arrays, patches: Patches, rescale: IntegerRescale, noise: ReadNoise, threads: int, step: float
) -> np.ndarray:
    out = np.empty((len(patches.bases), arrays.columns), np.float32 if step else rescale.code_type)
    if "with slack" not in rescale.packed:
        rescale.packed["with slack"] = list(map(_with_slack, rescale.right_shift_form, (np.int32, np.int64, np.int64)))
    factors, *tables = rescale.packed["with slack"]
    settings = _settings(rescale, tables, out, step)
    _run(arrays, patches, noise, threads, mode=_RESCALED, out=out, factors=factors, rescale=settings)
    return out


def rescaled_values(x: np.ndarray, per_unit: float, rescale: IntegerRescale, threads: int, step: float) -> np.ndarray:
    out = np.empty(x.shape, np.float32 if step else rescale.code_type)
    repeats = _LANES // math.gcd(_LANES, len(rescale.shift))
    multiplier, *tables = (each.reshape(1, -1).repeat(repeats, 0) for each in rescale.right_shift_form)
    address, size = ctypes.c_void_p, ctypes.c_int64
    kinds = ctypes.POINTER(_Rescale), address, size, address, address, size, ctypes.c_float, size
    settings = _settings(rescale, tables, out, step)
    threads = library.usable_threads(threads)
    library.call("rescale", kinds, settings, multiplier, multiplier.size, x, out, x.size, per_unit, threads)
    return out


def _settings(rescale: IntegerRescale, tables: Sequence[np.ndarray], out: np.ndarray, step: float) -> _Rescale:
    """It points at the offsets and the shifts, so the caller must keep those."""
    return _Rescale(*map(library.address_of, tables), rescale.low, rescale.high, out.itemsize == 1, step)


def probed(arrays: Arrays, patches: Patches, noise: ReadNoise, drop_limited: bool, threads: int) -> np.ndarray:
    out = np.zeros((2, len(patches.bases), len(arrays.places), arrays.parts, arrays.columns), np.float32)
    changes = {"tables": _tables(arrays, drop_limited=True)} if drop_limited else {}
    _run(arrays, patches, noise, threads, mode=_PROBED, out=out, **changes)
    return out


def _with_slack(table: np.ndarray, kind: type) -> np.ndarray:
    return np.concatenate([table.ravel().astype(kind), np.zeros(_LANES, kind)])


def _run(arrays: Arrays, patches: Patches, noise: ReadNoise, threads: int, **fields: Any) -> None:
    key = library.current_path(), patches.offsets.tobytes()
    packed = arrays.packed.get(key)
    if packed is None:
        arrays.packed.clear()
        packed = arrays.packed[key] = _pack(arrays, patches.offsets)
    inputs = {"codes": patches.codes, "bases": patches.bases, "ids": patches.ids, "positions": len(patches.bases)}
    threads = library.usable_threads(threads)
    fields = inputs | _of_noise(noise, packed) | {"threads": threads} | fields
    job = _filled(_Job.from_buffer_copy(packed.job), fields)
    if library.call("product", (ctypes.POINTER(_Job),), job):
        raise MemoryError("the array kernel could not allocate its buffers")


def _filled(job: _Job, fields: dict[str, Any]) -> _Job:
    """It points at the arrays among the fields, so the caller must keep those."""
    for name, value in fields.items():
        setattr(job, name, library.address_of(value) if isinstance(value, np.ndarray) else value)
    return job


def _of_noise(noise: ReadNoise, packed: _Packed) -> dict[str, Any]:
    squared_step = noise.squared_step(packed.fields["square_shift"])
    return {"seed": noise.seed, "read_step": noise.step, "squared_step": squared_step}


def _tables(arrays: Arrays, drop_limited: bool = False) -> np.ndarray:
    """int16 [DAC level in use, conversion, a code's byte]."""
    as_codes = np.arange(256, dtype=np.uint8).view(np.int8 if arrays.signed else np.uint8)
    levels = sorted({tile.dac_level for tile in arrays.tiles})
    tables = np.stack(
        [pulse_table(arrays.target, arrays.input_bits, arrays.signed, each, drop_limited) for each in levels]
    )
    return np.take(tables, as_codes, axis=2, mode="wrap").astype(np.int16, order="C")


def _pack(arrays: Arrays, offsets: np.ndarray) -> _Packed:
    target = arrays.target
    tables = _tables(arrays)
    levels = sorted({tile.dac_level for tile in arrays.tiles})
    drops = any(each.load for each in arrays.peripheries)
    # x86's byte instructions take unsigned pulses, so signed ones ride on a zero point. Arm's end at 127.
    largest_pulse = int(tables.max()) - int(tables.min())
    largest_cell = max(max(int(each.max()), -int(each.min())) for each in arrays.cells)
    short_term = target.noise.short_term > 0
    wide = drops or short_term or max(largest_pulse, largest_cell) > 127
    stretch = (2**15 - 1) // max(2 * largest_pulse * largest_cell, 1)
    zero_point = 0 if wide else -int(tables.min())
    standard = target.encoding.conversion == "each-pulse" and arrays.places[-1] > 0  # digits by sign and magnitude
    slots, slot_count = _slots(arrays.tiles)
    records, buffers, by_rows = [], [], {}
    for index, (tile, cells) in enumerate(zip(arrays.tiles, arrays.cells, strict=True)):
        block, periphery = tile.block, arrays.periphery(index)
        # Pulses of several bits are no multiples of their digits once the limit cuts them.
        linear = standard and (target.dac.bits == 1 or not target.dac.limits(tile.dac_level))
        taps = _taps(cells, offsets[tile.row_slice]) if linear and not (drops or short_term or tile.zero) else None
        if taps is None:
            if (block.row, block.rows) not in by_rows:
                by_rows[block.row, block.rows] = runs_of(offsets[tile.row_slice])
            order, runs = by_rows[block.row, block.rows]
            words, totals = _words(cells[:, order], wide)
        else:
            (words, totals), runs = _words(diagonal(cells, block.columns), wide=True), taps
        sides = (
            [_words(each[:, order], wide)[0] for each in (periphery.shaded, np.abs(cells))] if drops else [words] * 2
        )
        sides.append(_words(arrays.magnitudes(index)[:, order], wide)[0] if short_term else words)
        held = [words, *sides, totals * np.int32(-zero_point), runs]
        held += [_with_slack(each, np.float32) for each in (periphery.gains, periphery.offsets)]
        held.append(np.array(arrays.weights(index), np.int32))
        buffers += held
        sizes = len(runs), block.rows, words.shape[1], block.column, block.columns, tile.part
        digits = tile.cell * target.cell.bits, levels.index(tile.dac_level), tile.copies, taps is not None
        factors = periphery.load, periphery.compensation, np.float32(tile.zero * tile.gain(target))
        next_gains = block.columns if len(periphery.gains) > 1 else 0
        records.append((*map(library.address_of, held), *sizes, *digits, *slots[index], next_gains, stretch, *factors))
    even = not (short_term or target.adc.thresholds or target.adc.gain_per == "pulse")
    fields = {
        "tiles": np.array(records, _TILE),
        "tables": tables,
        "thresholds": np.array(target.adc.thresholds, np.float32),
        "results": np.array(target.adc.results(), np.int32),
        "threshold_count": len(target.adc.thresholds),
        "square_shift": arrays.square_shift if short_term else 0,
        "tile_count": len(arrays.tiles),
        "cell_count": sum(cells.size for cells in arrays.cells),
        "parts": arrays.parts,
        "slots": slot_count,
        "columns": arrays.columns,
        "most_rows": max(tile.block.rows for tile in arrays.tiles),
        "wide": wide,
        "is_signed": arrays.signed,
        "pulses": len(arrays.places),
        "dac_bits": target.dac.bits,
        "shuffles": standard and target.dac.bits <= 4 and not wide,
        "zero_point": zero_point,
        "plain": even
        and arrays.places[-1] > 0
        and not arrays.peripheries
        and not any(tile.zero for tile in arrays.tiles),
        "adc_low": target.adc.codes[0],
        "adc_high": target.adc.codes[1],
        "cell_unit": 1 / arrays.steps,
    }
    return _Packed(fields, buffers, _filled(_Job(), fields))


def _slots(tiles: Sequence[Tile]) -> tuple[list[tuple[int, bool, bool]], int]:
    """For each tile, where the totals of its columns lie, and whether it is their first and their last tile.

    Each strip of columns starts on a whole vector. The second result is the length of all strips together.
    """
    strips: dict[int, tuple[int, list[int]]] = {}
    length = 0
    for index, tile in enumerate(tiles):
        if tile.block.column not in strips:
            strips[tile.block.column] = length, []
            length += -(-tile.block.columns // _LANES) * _LANES
        strips[tile.block.column][1].append(index)
    own = (strips[tile.block.column] for tile in tiles)
    return [(slot, index == members[0], index == members[-1]) for index, (slot, members) in enumerate(own)], length


def _taps(cells: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
    """The offsets of the first column's rows, filled up to an even number; None unless the tile is depthwise.

    There each column reads the channel after its neighbour's, and its other cells are exactly 0.
    """
    columns, rows = cells.shape
    if columns == 1 or rows % columns or offsets[rows // columns] != offsets[0] + 1:
        return None
    by_column = offsets.reshape(columns, -1)
    if (np.diff(by_column, axis=0) != 1).any() or np.count_nonzero(cells) != np.count_nonzero(diagonal(cells, columns)):
        return None
    return np.resize(by_column[0], -(-by_column.shape[1] // 2) * 2).astype(np.int64)


def _words(cells: np.ndarray, wide: bool) -> tuple[np.ndarray, np.ndarray]:
    """Cells as [block of 16 columns, depth, 16] words that start on a cache line, and each column's total."""
    cells, (columns, rows) = np.ascontiguousarray(cells, np.int16), cells.shape
    shape = -(-columns // _LANES), -(-rows // (2 if wide else 4)), _LANES
    room = np.zeros(shape[0] * shape[1] * _LANES + _LANES, np.int32)
    first = -library.address_of(room) % 64 // 4
    words = room[first : first + len(room) - _LANES].reshape(shape)
    totals = np.zeros(shape[0] * _LANES, np.int32)
    library.call("pack", (*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3), cells, words, totals, columns, rows, wide)
    return words, totals
