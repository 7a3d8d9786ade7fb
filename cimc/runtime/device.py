"""What the runtime needs of a chip, and the simulator that provides it."""

from collections import Counter
from dataclasses import replace
from typing import Protocol

import numpy as np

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

        Drift compensation, and taking off the share of `tile.zero`, are the driver's work too.
        """


class Simulator:
    """The bit-level device, on the kernel that training uses. With a seed it is one noisy chip, and without, ideal."""

    def __init__(self, target: AnalogTarget, seed: int | None = None, age: float | None = None) -> None:
        check_age(target, age)
        self.target, self.age = target, age
        self.tally: Counter[str] = Counter()  # of the conversions, array reads and row drives so far
        self._rng = None if seed is None else np.random.default_rng(seed % 2**64)
        self._programmed: dict[tuple[int, TileRecord], Arrays] = {}

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        arrays = Arrays(
            self.target, 8, False, tile.alone(), np.split(cells.T.astype(np.int16, order="C"), tile.column_copies)
        )
        if self._rng:
            arrays = programmed(arrays, tile.rows // tile.groups, self._rng, age=self.age)
        self._programmed[array, tile] = arrays

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        arrays = self._programmed[array, tile]
        if (arrays.input_bits, arrays.signed) != (input_bits, signed):
            arrays = self._programmed[array, tile] = replace(arrays, input_bits=input_bits, signed=signed)
        if codes.shape[1:] != (tile.rows,):
            raise ValueError(f"array {array} takes {tile.rows} inputs, not codes of shape {codes.shape}")
        reads = len(codes) * len(self.target.pulse_places(input_bits, signed))
        conversions = len(codes) * len(arrays.places) * tile.columns
        self.tally.update(conversions=conversions, array_reads=reads, row_drives=reads * tile.rows * tile.copies)
        noise = ReadNoise.drawn(self.target.noise.read, self._rng) if self._rng else product.QUIET
        patches = patches_of(codes.astype(code_type(input_bits, signed), copy=False), Window())
        return product.accumulated(arrays, patches, noise, default_threads())
