"""Runs a program: the device takes the array layers, and ONNX Runtime what lies between."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from cimc.errors import CimcError
from cimc.hardware.target import age_in_seconds
from cimc.inputs.specs import check_guess
from cimc.runtime.device import Device, Simulator
from cimc.runtime.flow import Flow
from cimc.runtime.guard import TIMEOUT, Guarded
from cimc.runtime.layers import ProgrammedLayers
from cimc.runtime.onnx_file import read_model
from cimc.runtime.program import DOMAIN, Program
from cimc.storage.formats import reading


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
        session = Session(program, _without_cells(model))
    if not device:
        for tensor in program.tensors.values():
            tensor.flags.writeable = False  # so that the simulator may share them
    session.attach(Guarded(device, timeout) if device else Simulator(program.plan.target, seed, age_in_seconds(age)))
    return session


def _without_cells(model: onnx.ModelProto) -> onnx.ModelProto:
    """The device gets its cells from the program, so a session need not keep the model's too."""
    products = [node for node in model.graph.node if node.domain == DOMAIN and node.op_type in ("Conv", "Linear")]
    cells = {name for node in products for name in node.input[1:2]}
    for tensor in model.graph.initializer:
        if tensor.name in cells:
            tensor.ClearField("raw_data")
    return copy.deepcopy(model)  # a message frees its memory only as a whole


class Session:
    def __init__(self, program: Program, model: onnx.ModelProto) -> None:
        self.program = program
        self._flow = Flow(model, model.graph, program.plan, self._layer)
        self._ideal: ProgrammedLayers | None = None  # while the chip is being calibrated

    def attach(self, device: Device) -> None:
        """Program every array of a device, and run on it from now on."""
        self.device, self._layers = device, ProgrammedLayers(self.program, device)

    def calibrate(self, batches: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Correct the digital offsets for this one chip, from inputs that are already as the model takes them.

        Each layer is compared with a faultless one on the same input.
        """
        self._ideal = ProgrammedLayers(self.program, Simulator(self.program.plan.target))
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

    def _layer(self, key: str, codes: np.ndarray) -> np.ndarray:
        return self._layers.run(key, codes, self._ideal)
