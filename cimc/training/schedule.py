"""The progressive schedule."""

import math

from cimc.ir.model import CompiledModel
from cimc.ops.layer import Layer


class ProgressiveSchedule:
    """Over `steps` training steps, widths fall from `start_bits` to the plan while noise rises to the target's.

    Call `step()` after each optimizer step. It changes the model in place, in QAT and in BAT alike.
    """

    def __init__(self, model: CompiledModel, steps: int, start_bits: int = 8, taken: int = 0) -> None:
        self.graph = model.graph
        self.layers = [layer for _, layer in model.graph.calls(Layer)]
        self.steps, self.start_bits, self.taken = steps, start_bits, taken
        self._apply()

    @property
    def finished(self) -> bool:
        return self.taken >= self.steps

    def step(self) -> None:
        self.taken += 1
        if self.taken <= self.steps:
            self._apply()

    def _apply(self) -> None:
        progress = 1.0 if self.finished else self.taken / self.steps
        for layer in self.layers:
            layer.set_bits(self._width(layer.input_bits, progress), self._width(layer.weight_bits, progress))
        self.graph.set_mode(noise_share=progress)

    def _width(self, planned: int | None, progress: float) -> int | None:
        return planned and planned + math.ceil(max(0, self.start_bits - planned) * (1 - progress))
