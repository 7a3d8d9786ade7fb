"""Keeps the best weights of a run, the starting ones included."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cimc.errors import CimcError
from cimc.ir.model import CompiledModel
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.layer import Layer
from cimc.training.snapshot import Snapshot
from cimc.training.validation import Score, Validation

_PREFIX = "best/"  # of its tensors in a checkpoint


def is_exportable(model: CompiledModel) -> bool:
    """Whether every layer computes the chip's arithmetic, at its planned widths."""
    for _, layer in model.graph.calls(Layer):
        planned = (layer.source, layer.input_bits), (layer.weight_quantizer, layer.weight_bits)
        if any(quantizer and quantizer.bits != bits for quantizer, bits in planned):
            return False
        if isinstance(layer, ArrayLayer) and not layer.mode.bit_aligned:
            return False
    return True


@dataclass(frozen=True)
class _Candidate:
    step: int
    loss: float
    state: dict[str, Tensor]


class Selection:
    """Of the exportable states that gain on the start, the one with the lowest held-out loss is the best."""

    def __init__(self, validation: Validation) -> None:
        self.validation, self.model = validation, validation.model
        self._start, self.before = Snapshot(self.model), validation.score()
        self._best: _Candidate | None = None

    def consider(self, step: int) -> Score:
        """Score the model as it is now, and keep a copy if it is the best so far."""
        score = self.validation.score()
        lowest = self._best.loss if self._best else math.inf
        if score.loss < lowest and is_exportable(self.model) and score.gains_on(self.before):
            self._best = self._candidate(step, score)
        return score

    def _candidate(self, step: int, score: Score) -> _Candidate:
        state = {key: tensor.to("cpu", copy=True) for key, tensor in self.model.state_dict().items()}
        return _Candidate(step, score.loss, state)

    def conclude(self, refit: Callable[[], None], last_step: int | None) -> tuple[int | None, Score]:
        """Leave the best weights in the model, and return their step, which is None for the start, and their score.

        `refit` readies a state for export, so each finalist is scored again after it. The model's present state is a
        finalist, unless `last_step` is None because the run failed.
        """
        finalists = []
        if last_step is not None:
            finalists.append(self._refitted(refit, last_step))
        if self._best and self._best.step != last_step:
            self.model.load_state_dict(self._best.state)
            finalists.append(self._refitted(refit, self._best.step))
        if not (passed := [finalist for finalist in finalists if finalist]):
            self.back_to_start()
            return None, self.before
        winner = min(passed, key=lambda finalist: finalist[0].loss)
        candidate, score = winner
        if winner is not finalists[-1]:
            self.model.load_state_dict(candidate.state)
            refit()
        return candidate.step, score

    def _refitted(self, refit: Callable[[], None], step: int) -> tuple[_Candidate, Score] | None:
        with suppress(CimcError):  # wrecked weights may not fit the chip's integers
            refit()
            if (score := self.validation.score()).gains_on(self.before):
                return self._candidate(step, score), score
        return None

    def back_to_start(self) -> None:
        self._start.restore()

    def back_to_best(self) -> bool:
        """Load the best state without any work that other ranks must join. False if there was none to load."""
        if self._best:
            self.model.load_state_dict(self._best.state)
        return self._best is not None

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self._best is None:
            return {"best": None}, {}
        tensors = {_PREFIX + key: tensor for key, tensor in self._best.state.items()}
        return {"best": {"step": self._best.step, "loss": self._best.loss}}, tensors

    def restore(self, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        if best := record.get("best"):
            state = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items() if key.startswith(_PREFIX)}
            self._best = _Candidate(best["step"], best["loss"], state)
