"""What the runtime needs of a chip, and the simulator that provides it."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.library import default_threads
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Window, code_type, patches_of
from cimc.kernels.tiling import Block, Tile
from cimc.runtime.program import TileRecord
from cimc.target import AnalogTarget


class Device(Protocol):
    """A chip's driver."""

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        """Write `cells[rows, columns]` into an array, `tile.copies` times, and set the tile's gains."""

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        """Drive `codes[M, rows]` into a tile pulse by pulse, and return the shift-added ADC codes as `[M, columns]`."""


class Simulator:
    """The bit-level device, on the kernel that training uses. With a seed it is one noisy chip, and without, ideal."""

    def __init__(self, target: AnalogTarget, seed: int | None = None) -> None:
        self.target = target
        self._rng = None if seed is None else np.random.default_rng(seed % 2**64)
        self._programmed: dict[tuple[int, TileRecord], Arrays] = {}

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        alone = Tile(Block(0, tile.rows, 0, tile.columns, 0), 0, 0, tile.dac_level, tile.adc_level, tile.copies)
        arrays = Arrays(self.target, 8, False, [alone], [cells.T.astype(np.int16)])
        if self._rng:
            arrays = arrays.with_errors(self.target.noise.programming, tile.rows // tile.groups, self._rng)
        self._programmed[array, tile] = arrays

    def multiply(self, array: int, tile: TileRecord, codes: np.ndarray, input_bits: int, signed: bool) -> np.ndarray:
        arrays = self._programmed[array, tile]
        if (arrays.input_bits, arrays.signed) != (input_bits, signed):
            arrays = self._programmed[array, tile] = replace(arrays, input_bits=input_bits, signed=signed)
        if codes.shape[1:] != (tile.rows,):
            raise ValueError(f"array {array} takes {tile.rows} inputs, not codes of shape {codes.shape}")
        noise = ReadNoise.drawn(self.target.noise.read, self._rng) if self._rng else product.QUIET
        patches = patches_of(codes.astype(code_type(input_bits, signed), copy=False), Window())
        return product.accumulated(arrays, patches, noise, default_threads())
