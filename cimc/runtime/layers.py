"""Runs the array layers of a program on a device."""

import math
from dataclasses import replace

import numpy as np

from cimc.errors import CimcError
from cimc.kernels.patches import Patches, code_type
from cimc.runtime.device import Device
from cimc.runtime.program import Program

_CODES_AT_ONCE = 2**22  # sent to one array in one call


class ProgrammedLayers:
    """Making one programs every tile onto the device."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device, self._tiles = program, device, program.tiles()
        # By layer and replica: what the device fell short of an ideal one in each column, and over how many reads.
        self._shortfalls: dict[tuple[str, int], tuple[np.ndarray, int]] = {}
        for tiles in self._tiles.values():
            for array, tile in tiles:
                device.program(array, tile, program.tensors[tile.cells])

    def run(self, key: str, codes: np.ndarray, ideal: "ProgrammedLayers | None" = None) -> np.ndarray:
        """A layer's whole result as float32, with its channels last, for codes in the layout of the float layer.

        Given `ideal`, the offsets are corrected by what this device falls short of that one, from now on.
        """
        layer = self.program.plan.layers[key]
        shifts, window = layer.shifts, layer.window
        codes = np.moveaxis(codes.astype(code_type(layer.input_bits, layer.signed)), -1 - len(window.kernel), -1)
        if codes.shape[-1] * math.prod(window.kernel) != layer.rows * window.groups:
            raise CimcError(
                f"layer {layer.name} cannot take {codes.shape[-1]} channels or features", "check the input's size"
            )
        zero_points = self.program.tensors[layer.zero_points].astype(codes.dtype) if layer.zero_points else None
        patches, rescale = shifts.patches(codes, zero_points), shifts.rescale(self.program.rescale(layer.rescale))
        result = np.empty((len(patches.bases), len(rescale.offset)), np.float32)
        step = layer.replicas * max(
            1, _CODES_AT_ONCE // max(result.shape[1], *(tile.rows for _, tile in self._tiles[key]))
        )
        for first in range(0, len(result), step):
            for replica in range(min(layer.replicas, len(result) - first)):
                reads = slice(first + replica, first + step, layer.replicas)
                acc = self._accumulators(key, replica, patches, reads)
                total, count = self._shortfalls.get((key, replica), (np.zeros(result.shape[1]), 0))
                if ideal:
                    missing = (ideal._accumulators(key, replica, patches, reads) - acc).sum(1, dtype=np.float64)
                    total, count = total + (missing * rescale.multiplier).sum(0), count + acc.shape[1]
                    self._shortfalls[key, replica] = total, count
                offset = rescale.offset + np.rint(total / max(count, 1)).astype(np.int64)
                result[reads] = replace(rescale, offset=offset).apply(acc)
        return shifts.outputs(result, codes.shape)

    def _accumulators(self, key: str, replica: int, patches: Patches, reads: slice) -> np.ndarray:
        """int32 [part, read, column]."""
        layer = self.program.plan.layers[key]
        tiles = [each for each in self._tiles[key] if each[1].replica == replica]
        target, count = self.program.plan.target.of_kind(layer.array_kind), len(patches.bases[reads])
        parts = len(self.program.rescale(layer.rescale).multiplier)
        acc, rows, inputs = (
            np.empty((parts, count, layer.columns * layer.shifts.count), np.int32),
            slice(0),
            patches.codes,
        )
        for array, tile in tiles:
            if rows != (rows := slice(tile.row, tile.row + tile.rows)):
                inputs = patches.matrix(reads, rows)
            sums = (
                self.device.multiply(array, tile, inputs, layer.input_bits, layer.signed)
                << tile.cell * target.cell.bits
            )
            by_copy = sums.reshape(count, tile.column_copies, tile.width).swapaxes(0, 1)
            acc[tile.parts(target.cells(layer.weight_bits)), :, tile.column : tile.column + tile.width] = by_copy
        return acc
