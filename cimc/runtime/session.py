"""Runs a program: the device takes the array layers, and ONNX Runtime what lies between."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cimc.errors import CimcError
from cimc.hardware.target import age_in_seconds
from cimc.inputs.specs import check_guess
from cimc.kernels.patches import Patches, code_type, patches_of
from cimc.runtime.device import Device, Simulator
from cimc.runtime.flow import Flow
from cimc.runtime.guard import TIMEOUT, Guarded
from cimc.runtime.onnx_file import read_model
from cimc.runtime.program import Program
from cimc.storage.formats import reading

_CODES_AT_ONCE = 2**22  # sent to one array in one call


def load(
    folder: str | Path,
    device: Device | None = None,
    seed: int | None = None,
    age: str | float | None = None,
    timeout: float = TIMEOUT,
) -> "Session":
    """Program a build onto `device`, whose calls may each take `timeout` seconds.

    The default is the simulator: ideal, or with a seed one noisy chip at an `age`.
    """
    folder = Path(folder)
    if device and age is not None:
        raise CimcError("a driver's chip has the age that it has", "leave out the age, or use the torch engine")
    program, model = Program.read(folder), read_model(folder)
    with reading(folder / "model.onnx"):
        session = Session(program, model)
    session.attach(Guarded(device, timeout) if device else Simulator(program.plan.target, seed, age_in_seconds(age)))
    return session


class Session:
    def __init__(self, program: Program, model: onnx.ModelProto) -> None:
        self.program, self._tiles = program, program.tiles()
        self._flow = Flow(model, model.graph, program.plan, self._layer)
        self._ideal: Device | None = None  # while the chip is being calibrated

    def attach(self, device: Device) -> None:
        """Program every array of a device, and run on it from now on."""
        self.device = self._programmed(device)
        # By layer: what the device fell short of an ideal one, summed for each column, and over how many positions.
        self._shortfalls: dict[str, tuple[np.ndarray, int]] = {}

    def calibrate(self, batches: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Correct the digital offsets for this one chip, from inputs that are already as the model takes them.

        Each layer is compared with a faultless one on the same input.
        """
        self._ideal = self._programmed(Simulator(self.program.plan.target))
        try:
            for inputs in batches:
                self.compute(inputs)
        finally:
            self._ideal = None

    def run(self, *inputs: np.ndarray | Mapping[str, np.ndarray], **named: np.ndarray) -> Any:
        """The model's output, or a dict of them by name where it has several. Inputs go by position or by name."""
        plan = self.program.plan
        names = [spec.name for spec in plan.inputs]
        given: dict[str, Any] = (
            dict(inputs[0]) if inputs and isinstance(inputs[0], Mapping) else dict(zip(names, inputs, strict=False))
        )
        if set(given | named) != set(names) or len(inputs) > len(names):
            raise CimcError(f"the model takes the inputs {', '.join(names)}", "pass each of them once")
        values = {spec.name: plan.preprocessing.prepare((given | named)[spec.name], spec) for spec in plan.inputs}
        check_guess(plan.guessed_scales, values)
        outputs = self.compute(values)
        return outputs[0] if len(outputs) == 1 else dict(zip(plan.outputs, outputs, strict=True))

    def compute(self, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The outputs in order, for inputs that are already as the model takes them."""
        return self._flow.run(inputs)

    def _programmed(self, device: Device) -> Device:
        for tiles in self._tiles.values():
            for array, tile in tiles:
                device.program(array, tile, self.program.tensors[tile.cells])
        return device

    def _layer(self, key: str, codes: np.ndarray) -> np.ndarray:
        layer, tiles = self.program.plan.layers[key], self._tiles[key]
        rescale = self.program.rescale(layer.rescale)
        codes = codes.astype(code_type(layer.input_bits, layer.signed))
        codes, window = np.moveaxis(codes, -1 - len(layer.window.kernel), -1), layer.window
        if codes.shape[-1] * math.prod(window.kernel) != layer.rows * window.groups:
            raise CimcError(
                f"layer {layer.name} cannot take {codes.shape[-1]} channels or features", "check the input's size"
            )
        zero_points = self.program.tensors[layer.zero_points].astype(codes.dtype) if layer.zero_points else None
        patches = patches_of(codes, window, zero_points)
        result = np.empty((len(patches.bases), layer.columns), np.float32)
        step = max(1, _CODES_AT_ONCE // max(layer.columns, *(tile.rows for _, tile in tiles)))
        for first in range(0, len(result), step):
            positions = slice(first, first + step)
            acc = self._accumulators(self.device, key, patches, positions)
            total, count = self._shortfalls.get(key, (np.zeros(layer.columns), 0))
            if self._ideal:
                missing = (self._accumulators(self._ideal, key, patches, positions) - acc).sum(1, dtype=np.float64)
                total, count = self._shortfalls[key] = (
                    total + (missing * rescale.multiplier).sum(0),
                    count + acc.shape[1],
                )
            offset = rescale.offset + np.rint(total / max(count, 1)).astype(np.int64)
            result[positions] = replace(rescale, offset=offset).apply(acc)
        return result.reshape(*patches.shape, layer.columns)

    def _accumulators(self, device: Device, key: str, patches: Patches, positions: slice) -> np.ndarray:
        """int32 [part, position, column]."""
        layer = self.program.plan.layers[key]
        tiles = self._tiles[key]
        rows = slice(0)
        inputs = patches.codes
        target, count = self.program.plan.target, len(patches.bases[positions])
        acc = np.empty((len(self.program.rescale(layer.rescale).multiplier), count, layer.columns), np.int32)
        for array, tile in tiles:
            if rows != (rows := slice(tile.row, tile.row + tile.rows)):
                inputs = patches.matrix(positions, rows)
            sums = device.multiply(array, tile, inputs, layer.input_bits, layer.signed) << tile.cell * target.cell.bits
            by_copy = sums.reshape(count, tile.column_copies, tile.width).swapaxes(0, 1)
            acc[tile.parts(target.cells(layer.weight_bits)), :, tile.column : tile.column + tile.width] = by_copy
        return acc
