"""Recurrent layers: a loop around the ordinary nodes that multiply the hidden state.

    %h = hidden_states(%gates, %state)
    %p = linear(%h)
    %s = lstm(%p, %gates, %state)

The passes see a plain chain from %h to %p, and calibrate it on a whole sequence. To compute %s, the graph runs
that chain once a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.execution import Chip

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

Cell = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
Body = Sequence[Callable[[Tensor], Tensor]]


def hidden_part(cell: str, state: Tensor) -> Tensor:
    """An LSTM's state holds its hidden values and then its cell values."""
    return state.chunk(2, -1)[0] if cell == "lstm" else state


def states(cell: str, body: Body, gates: Tensor, state: Tensor) -> Tensor:
    """The state after each step, as [step, batch, size]. `gates` is the inputs' share of each step's gates."""
    found = []
    for given in gates.unbind():
        own = hidden_part(cell, state)[None]
        for op in body:
            own = op(own)
        state = _next_state(cell, given, own[0], state)
        found.append(state)
    return torch.stack(found)


def float_states(
    gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, cell: str, projection: Tensor | None = None
) -> Tensor:
    weight = weight if projection is None else weight @ projection
    return states(cell, [lambda hidden: functional.linear(hidden, weight, bias)], gates, state)


def _next_state(cell: str, given: Tensor, own: Tensor, state: Tensor) -> Tensor:
    if cell == "lstm":
        input_gate, forget_gate, cell_gate, output_gate = (given + own).chunk(4, -1)
        memory = forget_gate.sigmoid() * state.chunk(2, -1)[1] + input_gate.sigmoid() * cell_gate.tanh()
        return torch.cat([output_gate.sigmoid() * memory.tanh(), memory], -1)
    if cell == "gru":
        size = state.shape[-1]
        reset_gate, update_gate = (given + own)[..., : 2 * size].sigmoid().chunk(2, -1)
        new_gate = (given[..., 2 * size :] + reset_gate * own[..., 2 * size :]).tanh()
        return new_gate + update_gate * (state - new_gate)
    return (given + own).tanh() if cell == "rnn_tanh" else (given + own).relu()


@dataclass(eq=False, repr=False)
class HiddenStates(Op):
    """The start of a loop. To calibration it gives the hidden state before each step, as the float weights make it."""

    kind = "hidden_states"

    name: str
    cell: Cell
    weight: nn.Parameter
    bias: nn.Parameter | None
    projection: nn.Parameter | None = field(default_factory=lambda: None)  # an LSTM's, which comes before `weight`

    def forward(self, gates: Tensor, state: Tensor) -> Tensor:
        after = float_states(gates, state, self.weight, self.bias, self.cell, self.projection)
        return hidden_part(self.cell, torch.cat([state[None], after[:-1]]))

    def program_settings(self) -> dict[str, Any]:
        return {"cell": self.cell}


@dataclass(eq=False, repr=False)
class Recurrence(Op):
    """The end of a loop. In place of its first argument's value, the graph gives it the ops that lead there."""

    kind = "recurrence"

    name: str
    cell: Cell

    def forward(self, body: Body, gates: Tensor, state: Tensor) -> Tensor:
        # A sequence runs on one chip, so in training too its programming errors are the same at every step.
        unprogrammed = [op for op in body if isinstance(op, ArrayLayer) and op.training and not op.mode.chip]
        for layer in unprogrammed:
            layer.mode = replace(layer.mode, chip=Chip((int(torch.randint(2**62, ())),), layer.mode.noise_share))
        try:
            return states(self.cell, body, gates.float(), state.float())
        finally:
            for layer in unprogrammed:
                layer.mode = replace(layer.mode, chip=None)

    def output_shape(self, *shapes: Sequence[int]) -> list[int]:
        gates, state = shapes
        return [gates[0], *state]

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        return onnx.recurrence(self.cell, *inputs)

    def label(self) -> str:
        return self.cell
