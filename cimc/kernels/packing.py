"""Lays a layer's tiles out as csrc/fused.c reads them."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cimc.kernels import library
from cimc.kernels.arrays import Arrays
from cimc.kernels.patches import runs_of
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import Tile, diagonal

LANES = 16  # of the widest vector

_POINTERS = "cells shaded magnitudes whole_magnitudes start runs gains offsets weights"
_INTEGERS = """run_count rows depth column columns part cell_shift table copies is_diagonal slot opens closes next_gains
    stretch"""
# As `Tile` in csrc/fused.c. A pointer takes 64 bits there, on the processors that have a path in C.
_TILE = np.dtype(
    [(name, np.int64) for name in (*_POINTERS.split(), *_INTEGERS.split())]
    + [(name, np.float64) for name in ("load", "compensation", "zero_gain")]
)
_PACK_ARGUMENTS = (*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 4)


@dataclass(frozen=True)
class Packed:
    fields: dict[str, Any]  # of the job
    buffers: list[np.ndarray]  # what its tiles point at


class _Converters(NamedTuple):
    """What follows one tile's sums, as the fields of its record."""

    pointers: tuple[int, ...]  # to the gains, the offsets and the weights of the shift-add
    next_gains: int
    load: float
    compensation: float


def pack(arrays: Arrays, offsets: np.ndarray) -> Packed:
    """For inputs whose rows lie at these offsets from a position's base."""
    packer, target = _Packer(arrays, offsets), arrays.target
    slots, slot_count = _slots(arrays.tiles)
    even = not (packer.short_term or target.adc.thresholds or target.adc.gain_per == "pulse")
    faultless = not arrays.peripheries and not any(tile.zero for tile in arrays.tiles)
    fields = {
        "tiles": np.array([packer.record(index, slot) for index, slot in enumerate(slots)], _TILE),
        "tables": packer.tables,
        "thresholds": np.array(target.adc.thresholds, np.float32),
        "results": np.array(target.adc.results(), np.int32),
        "threshold_count": len(target.adc.thresholds),
        "square_shift": arrays.square_shift if packer.short_term else 0,
        "tile_count": len(arrays.tiles),
        "cell_count": sum(cells.size for cells in arrays.cells),
        "parts": arrays.parts,
        "columns": arrays.columns,
        "slots": slot_count,
        "most_rows": max(tile.block.rows for tile in arrays.tiles),
        "wide": packer.wide,
        "is_signed": arrays.signed,
        "pulses": len(arrays.places),
        "dac_bits": target.dac.bits,
        "shuffles": packer.plain_digits and target.dac.bits <= 4 and not packer.wide,
        "zero_point": packer.zero_point,
        "plain": even and faultless and arrays.places[-1] > 0,
        "adc_low": target.adc.codes[0],
        "adc_high": target.adc.codes[1],
        "cell_unit": 1 / arrays.steps,
    }
    return Packed(fields, packer.buffers)


def pulse_tables(arrays: Arrays, drop_limited: bool = False) -> np.ndarray:
    """int16 [DAC level in use, conversion, a code's byte]."""
    as_codes = np.arange(256, dtype=np.uint8).view(np.int8 if arrays.signed else np.uint8)
    tables = [
        pulse_table(arrays.target, arrays.input_bits, arrays.signed, level, drop_limited)
        for level in _dac_levels(arrays)
    ]
    return np.take(np.stack(tables), as_codes, axis=2, mode="wrap").astype(np.int16, order="C")


def with_slack(table: np.ndarray, kind: type) -> np.ndarray:
    """Flat, and followed by zeros: the kernel reads whole vectors."""
    return np.concatenate([table.ravel().astype(kind), np.zeros(LANES, kind)])


class _Packer:
    """Makes each tile's record. Training packs at every step, so tiles share what they can, as column copies do."""

    def __init__(self, arrays: Arrays, offsets: np.ndarray) -> None:
        target = arrays.target
        self.arrays, self.offsets, self.tables = arrays, offsets, pulse_tables(arrays)
        self.buffers: list[np.ndarray] = []
        self.drops, self.short_term = any(each.load for each in arrays.peripheries), target.noise.short_term > 0
        self.plain_digits = target.encoding.conversion == "each-pulse" and arrays.places[-1] > 0  # of the magnitude
        # x86's byte instructions take unsigned pulses, so signed ones ride on a zero point. Arm's end at 127.
        largest_pulse = int(self.tables.max()) - int(self.tables.min())
        largest_cell = max(max(int(each.max()), -int(each.min())) for each in arrays.cells)
        self.wide = self.drops or self.short_term or max(largest_pulse, largest_cell) > 127
        self.zero_point = 0 if self.wide else -int(self.tables.min())
        self._stretch = (2**15 - 1) // max(2 * largest_pulse * largest_cell, 1)
        self._dac_levels = _dac_levels(arrays)
        self._runs: dict[tuple[int, int], tuple[np.ndarray | slice, int, int]] = {}
        self._converters: dict[Any, _Converters] = {}

    def record(self, index: int, slot: tuple[int, bool, bool]) -> tuple[Any, ...]:
        """The fields of one `_TILE`."""
        arrays, target = self.arrays, self.arrays.target
        tile, cells, block = arrays.tiles[index], arrays.cells[index], arrays.tiles[index].block
        if (taps := self._taps(tile, cells)) is None:
            order, runs, run_count = self._runs_of(tile)
            words, start, depth = self._words(cells[:, order], self.wide)
        else:
            order, runs, run_count = slice(None), self._kept(taps), len(taps)
            words, start, depth = self._words(diagonal(cells, block.columns), wide=True)
        shaded = magnitudes = whole_magnitudes = words
        if self.drops:
            shaded = self._words(arrays.peripheries[index].shaded[:, order], wide=True)[0]
            magnitudes = self._words(np.abs(cells)[:, order], wide=True)[0]
        if self.short_term:
            whole_magnitudes = self._words(arrays.magnitudes(index)[:, order], wide=True)[0]
        converters = self._converters_of(index)
        zero_gain = np.float32(tile.zero * tile.gain(target)) if tile.zero else 0
        return (
            *(words, shaded, magnitudes, whole_magnitudes, start, runs, *converters.pointers),
            *(run_count, block.rows, depth, block.column, block.columns, tile.part, tile.cell * target.cell.bits),
            *(self._dac_levels.index(tile.dac_level), tile.copies, taps is not None, *slot),
            *(converters.next_gains, self._stretch, converters.load, converters.compensation, zero_gain),
        )

    def _kept(self, buffer: np.ndarray) -> int:
        """The address of an array that is to live as long as the records."""
        self.buffers.append(buffer)
        return library.address_of(buffer)

    def _runs_of(self, tile: Tile) -> tuple[np.ndarray | slice, int, int]:
        """The order of its rows, and the address and number of their runs. The kernel gathers once for one address."""
        rows = tile.block.row, tile.block.rows
        if rows not in self._runs:
            order, runs = runs_of(self.offsets[tile.row_slice])
            self._runs[rows] = order, self._kept(runs), len(runs)
        return self._runs[rows]

    def _converters_of(self, index: int) -> _Converters:
        arrays, tile = self.arrays, self.arrays.tiles[index]
        key = index if arrays.peripheries else (tile.adc_level, tile.adc_levels, tile.block.columns)
        if key not in self._converters:
            periphery = arrays.periphery(index)
            tables = [with_slack(table, np.float32) for table in (periphery.gains, periphery.offsets)]
            pointers = tuple(map(self._kept, [*tables, np.array(arrays.weights(index), np.int32)]))
            next_gains = tile.block.columns if len(periphery.gains) > 1 else 0
            errors = float(periphery.load), float(periphery.compensation)
            self._converters[key] = _Converters(pointers, next_gains, *errors)
        return self._converters[key]

    def _words(self, cells: np.ndarray, wide: bool) -> tuple[int, int, int]:
        """The addresses of the cells as [block of 16 columns, depth, 16] words and of the sums' starts; the depth."""
        cells, (columns, rows) = np.ascontiguousarray(cells, np.int16), cells.shape
        width, depth = -(-columns // LANES) * LANES, -(-rows // (2 if wide else 4))
        room = np.zeros(width * (depth + 1) + LANES, np.int32)
        first = -library.address_of(room) % 64 // 4  # on a cache line
        words = self._kept(room[first : first + width * depth])
        start = self._kept(room[first + width * depth :])
        library.call("pack", _PACK_ARGUMENTS, cells, words, start, columns, rows, wide, self.zero_point)
        return words, start, depth

    def _taps(self, tile: Tile, cells: np.ndarray) -> np.ndarray | None:
        """The offsets of the first column's rows, filled up to an even number; None unless the tile is depthwise.

        There each column reads the channel after its neighbour's, and its other cells are exactly 0.
        """
        (columns, rows), offsets, dac = cells.shape, self.offsets[tile.row_slice], self.arrays.target.dac
        if columns == 1 or rows % columns or offsets[rows // columns] != offsets[0] + 1:
            return None
        # Pulses of several bits are no multiples of their digits once the limit cuts them.
        linear = self.plain_digits and (dac.bits == 1 or not dac.limits(tile.dac_level))
        by_column = offsets.reshape(columns, -1)
        if not linear or self.drops or self.short_term or tile.zero or (np.diff(by_column, axis=0) != 1).any():
            return None
        if np.count_nonzero(cells) != np.count_nonzero(diagonal(cells, columns)):
            return None
        return np.resize(by_column[0], -(-by_column.shape[1] // 2) * 2).astype(np.int64)


def _dac_levels(arrays: Arrays) -> list[int]:
    return sorted({tile.dac_level for tile in arrays.tiles})


def _slots(tiles: Sequence[Tile]) -> tuple[list[tuple[int, bool, bool]], int]:
    """For each tile, where the totals of its columns lie, and whether it is their first and their last tile.

    Each strip of columns starts on a whole vector. The second result is the length of all strips together.
    """
    strips: dict[int, tuple[int, list[int]]] = {}
    length = 0
    for index, tile in enumerate(tiles):
        if tile.block.column not in strips:
            strips[tile.block.column] = length, []
            length += -(-tile.block.columns // LANES) * LANES
        strips[tile.block.column][1].append(index)
    own = (strips[tile.block.column] for tile in tiles)
    return [(slot, index == members[0], index == members[-1]) for index, (slot, members) in enumerate(own)], length
