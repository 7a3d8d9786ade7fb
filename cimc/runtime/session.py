"""Runs a program: the device takes the array layers stage by stage, and ONNX Runtime what lies between."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cimc.errors import CimcError
from cimc.formats import reading
from cimc.inputs import check_guess
from cimc.kernels.patches import code_type, patches_of
from cimc.runtime.device import Device, Simulator
from cimc.runtime.host import Segment, inputs_of, read_model
from cimc.runtime.program import DOMAIN, Program

_CODES_AT_ONCE = 2**22  # sent to one array in one call


def load(folder: str | Path, device: Device | None = None, seed: int | None = None) -> "Session":
    """Program a build onto `device`. The default is the simulator: ideal, or with a seed one noisy chip."""
    folder = Path(folder)
    if (folder / "model.onnx").exists() and not (folder / "program.json").exists():
        raise CimcError(f"{folder} has no program for arrays", "run its model.onnx in ONNX Runtime: --engine onnx")
    program, model = Program.read(folder), read_model(folder / "model.onnx")
    with reading(folder / "model.onnx"):
        session = Session(program, model)
    session.attach(device or Simulator(program.plan.target, seed))
    return session


class Session:
    def __init__(self, program: Program, model: onnx.ModelProto) -> None:
        self.program, self._tiles = program, program.tiles()
        plan = program.plan
        stages = {key: index for index, stage in enumerate(plan.schedule) for key in stage}
        layer_of_rescale = {layer.rescale: key for key, layer in plan.layers.items()}
        self._sources: dict[str, str] = {}  # by layer: the names of its codes and of its rescaled result
        self._results: dict[str, str] = {}
        ready: dict[str, int] = {}  # after how many stages a value exists
        hosted: list[list[onnx.NodeProto]] = [[] for _ in range(len(plan.schedule) + 1)]
        for node in model.graph.node:
            key = next((each.s.decode() for each in node.attribute if each.name == "key" and node.domain == DOMAIN), "")
            if key in plan.layers:
                self._sources[key] = node.input[0]
            elif key in layer_of_rescale:
                self._results[layer_of_rescale[key]] = node.output[0]
                ready[node.output[0]] = stages[layer_of_rescale[key]] + 1
            else:
                stage = max((ready.get(name, 0) for name in inputs_of(node)), default=0)
                hosted[stage].append(node)
                ready |= dict.fromkeys(node.output, stage)
        self._steps: list[tuple[Segment, tuple[str, ...], set[str]]] = []
        needed = set(plan.outputs)
        for nodes, layers in zip(hosted[::-1], (*plan.schedule, ())[::-1], strict=True):
            kept = needed.copy()
            needed |= {self._sources[key] for key in layers}
            outputs = [name for node in nodes for name in node.output if name in needed]
            self._steps.insert(0, (Segment(model, nodes, outputs), layers, kept))
            needed |= {name for node in nodes for name in inputs_of(node)}
        self._constants = {
            each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer if each.name in plan.outputs
        }

    def attach(self, device: Device) -> None:
        """Program every array of a device, and run on it from now on."""
        for tiles in self._tiles.values():
            for array, tile in tiles:
                device.program(array, tile, self.program.tensors[tile.cells])
        self.device = device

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
        values: dict[str, Any] = dict(inputs)
        for segment, layers, kept in self._steps:
            values |= segment.run(values)
            values |= {self._results[key]: self._layer(key, values[self._sources[key]]) for key in layers}
            values = {name: value for name, value in values.items() if name in kept}
        return [(values | self._constants)[name] for name in self.program.plan.outputs]

    def _layer(self, key: str, codes: np.ndarray) -> np.ndarray:
        layer, tiles = self.program.plan.layers[key], self._tiles[key]
        rescale = self.program.rescale(layer.rescale)
        channels_last = np.moveaxis(
            codes.astype(code_type(layer.input_bits, layer.signed)), -1 - len(layer.window.kernel), -1
        )
        patches = patches_of(channels_last, layer.window)
        result = np.empty((len(patches.bases), layer.columns), np.float32)
        step = max(1, _CODES_AT_ONCE // max(layer.columns, *(tile.rows for _, tile in tiles)))
        for first in range(0, len(result), step):
            positions, rows, inputs = slice(first, first + step), slice(0), codes
            acc = np.empty((len(rescale.multiplier), *result[positions].shape), np.int32)
            for array, tile in tiles:
                if rows != (rows := slice(tile.row, tile.row + tile.rows)):
                    inputs = patches.matrix(positions, rows)
                sums = self.device.multiply(array, tile, inputs, layer.input_bits, layer.signed)
                acc[tile.part, :, tile.column : tile.column + tile.columns] = (
                    sums << tile.cell * self.program.plan.target.cell.bits
                )
            result[positions] = rescale.apply(acc)
        return result.reshape(*patches.shape, layer.columns)
