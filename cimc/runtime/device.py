"""What the runtime needs of a chip, and the simulator that provides it."""

from collections import Counter
from dataclasses import replace
from typing import Protocol

import numpy as np

from cimc.hardware.costs import Load, cost_of_windows
from cimc.hardware.target import AnalogTarget
from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.devices import check_age
from cimc.kernels.library import default_threads
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Window, code_type, patches_of
from cimc.kernels.programming import programmed
from cimc.runtime.program import TileRecord


class Device(Protocol):
    """A chip's driver."""

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        """Write `cells[rows, columns]` into an array, `tile.copies` times, and set the tile's gains."""

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        """Drive `codes[M, rows]` into a tile pulse by pulse, and return the shift-added ADC codes as `[M, columns]`.

        Drift compensation, taking off the share of `tile.zero`, and `tile.shift_add`, are the driver's work too.
        """


class Simulator:
    """The bit-level device, on the kernel that training uses. With a seed it is one noisy chip, and without, ideal."""

    def __init__(self, target: AnalogTarget, seed: int | None = None, age: float | None = None) -> None:
        check_age(target, age)
        self.target, self.age = target, age
        self.tally: Counter[str] = Counter()  # of the conversions, array reads and row drives so far
        self._rng = None if seed is None else np.random.default_rng(seed % 2**64)
        self._programmed: dict[tuple[int, TileRecord], Arrays] = {}
        self._beside: Counter[tuple[int, int, int]] = Counter()  # by the place of a first digit: how many follow it

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        target = self.target.of_kind(self.target.chip_and_kind(array)[1])
        shared = not (self._rng or cells.flags.writeable)  # faultless cells that nobody can change need no copy
        held = cells.T if shared else cells.T.astype(np.int16, order="C")
        arrays = Arrays(target, 8, False, tile.alone(), np.split(held, tile.column_copies))
        if self._rng:
            arrays = programmed(arrays, tile.rows // tile.groups, self._rng, age=self.age, shifts=tile.shifts)
        self._programmed[array, tile] = arrays if shared else arrays.compact()
        if tile.shares_read:
            first = array, tile.array_row, tile.array_column - tile.cell * tile.columns
            self._beside[first] = max(self._beside[first], tile.cell)

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        arrays = self._programmed[array, tile]
        if (arrays.input_bits, arrays.signed) != (input_bits, signed):
            arrays = self._programmed[array, tile] = replace(arrays, input_bits=input_bits, signed=signed)
        if codes.shape[1:] != (tile.rows,):
            raise ValueError(f"array {array} takes {tile.rows} inputs, not codes of shape {codes.shape}")
        self._count(array, tile, len(codes), arrays)
        noise = ReadNoise.drawn(arrays.target, self._rng) if self._rng else product.QUIET
        patches = patches_of(codes.astype(code_type(input_bits, signed), copy=False), Window())
        return product.accumulated(arrays, patches, noise, default_threads())

    def _count(self, array: int, tile: TileRecord, windows: int, arrays: Arrays) -> None:
        """Digits that stand side by side are one read, which is counted with the first of them."""
        if tile.shares_read:
            return
        columns = tile.columns * (1 + self._beside[array, tile.array_row, tile.array_column])
        load = Load.of_array(arrays.target, [(tile.rows, tile.copies, columns)])
        cost = cost_of_windows(arrays.target, load, windows, arrays.input_bits, arrays.signed)
        self.tally.update({name: getattr(cost, name) for name in ("conversions", "array_reads", "row_drives")})
