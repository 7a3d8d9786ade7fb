"""The compiled model, as users hold it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ir.signature import Signature
from cimc.ops.array_layer import ArrayLayer, Chip
from cimc.preprocessing import Preprocessing
from cimc.settings import differences

Calibration = Literal["data", "sample", "batchnorm", "normal"]

# Settings that training changes and that are not tensors. They travel with the state dict.
_LIVE_FIELDS = (
    *("bits", "signed", "smoothed", "noise", "input_bits", "weight_bits", "first_array", "bit_aligned"),
    *("fraction_bits", "input_fraction_bits", "frozen"),
)


class Provenance(BaseModel):
    """Where a compiled model came from, and what it knows of its inputs."""

    model_config = ConfigDict(extra="forbid")

    name: str = "model"
    backend: str
    calibration: Calibration = "data"
    guessed_scales: dict[str, float] = {}  # the root mean square of each float input, while calibration is a guess
    preprocessing: Preprocessing = Preprocessing()
    passes: list[str] = []
    trained: bool = False
    notes: list[str] = []


class CompiledModel(nn.Module):
    """Called like the model that it came from.

    In eval mode it computes the chip's bits without noise. In train mode it draws new noise at every call, and
    has proxy gradients.
    """

    def __init__(self, graph: Graph, reference: Graph, signature: Signature, provenance: Provenance) -> None:
        super().__init__()
        self.graph, self.signature, self.provenance = graph, signature, provenance
        self.backend: Any = None  # the one that compiled it; a loaded model finds it by the name in `provenance`
        # Not a submodule: optimizers and train() must not reach the float model.
        self.reference: Graph
        self.__dict__["reference"] = reference.eval().requires_grad_(False)
        self.register_load_state_dict_pre_hook(_refuse_foreign_state)
        self.train(graph.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.provenance.trained |= self.training and torch.is_grad_enabled()
        outputs = self.graph(*self.signature.flatten(args, kwargs))
        return self.signature.result.fill(each.contiguous() for each in outputs)

    def get_extra_state(self) -> Tensor:
        """JSON in a tensor, so that the state dict suits safetensors too."""
        live = {
            key: {name: getattr(op, name) for name in _LIVE_FIELDS if hasattr(op, name)}
            for key, op in self.graph.ops.items()
        }
        known = self.provenance.model_dump(include={"calibration", "guessed_scales", "trained"})
        state = {"target": self.graph.target.model_dump(mode="json"), "ops": live, "provenance": known}
        return torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        decoded = _decoded(state)
        self.provenance = Provenance.model_validate(self.provenance.model_dump() | decoded["provenance"])
        for key, fields in decoded["ops"].items():
            for name in fields.keys() & set(_LIVE_FIELDS):
                setattr(self.graph.ops[key], name, fields[name])
        self.train(self.training)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients, and afterwards each module's own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def programmed(model: CompiledModel, seed: int = 0) -> Iterator[CompiledModel]:
    """Run on one chip: its programming errors are drawn once from `seed`, and every conversion has read noise."""
    layers = [layer for _, layer in model.graph.calls(ArrayLayer)]
    before = [layer.chip for layer in layers]
    for index, layer in enumerate(layers):
        layer.chip = Chip((seed % 2**64, index))
    try:
        yield model
    finally:
        for layer, chip in zip(layers, before, strict=True):
            layer.chip = chip


def _decoded(state: Tensor) -> dict[str, Any]:
    return json.loads(np.asarray(state.cpu()).tobytes())


def _refuse_foreign_state(model: CompiledModel, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Runs before any tensor is copied, so a refusal leaves the model whole."""
    if prefix + "_extra_state" not in state:
        return
    saved, hint = (
        _decoded(state[prefix + "_extra_state"]),
        "load it into a model compiled with the same target and options",
    )
    for key, theirs, ours in differences(saved["target"], model.graph.target.model_dump(mode="json")):
        if key not in ("name", "description"):
            raise CimcError(f"the state was saved for {key} = {theirs}, and this model has {ours}", hint)
    for key in sorted(saved["ops"].keys() ^ set(model.graph.ops)):
        raise CimcError(f"the state was saved for another graph: only one of the two has {key}", hint)
