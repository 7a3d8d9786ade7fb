"""LSTM, GRU and RNN, as torch's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from cimc.frontend.onnx_import.operators.table import Unsupported, operator

# By operator: torch's function for each choice of activations. The first is the default.
_CELLS: dict[str, dict[tuple[str, ...], Callable[..., Any]]] = {
    "LSTM": {("sigmoid", "tanh", "tanh"): torch.lstm},
    "GRU": {("sigmoid", "tanh"): torch.gru},
    "RNN": {("tanh",): torch.rnn_tanh, ("relu",): torch.rnn_relu},
}
RECURRENT = tuple(_CELLS)


def _recurrent(op_type: str) -> None:
    @operator(op_type)
    def compute(
        x: Tensor,
        lengths: Tensor | None = None,
        hidden: Tensor | None = None,
        memory: Tensor | None = None,
        weights: list[Tensor] = [],  # noqa: B006 (it is always given)
        *,
        activations: list[str] | None = None,
        direction: str = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        training: bool,
    ) -> list[Tensor]:
        """The inputs are those that `gather_layers` gives the node: the weights come last, in torch's order."""
        both_ways, backward = direction == "bidirectional", direction == "reverse"
        directions, cells = 1 + both_ways, _CELLS[op_type]
        by_activations = {names * directions: cell for names, cell in cells.items()}
        cell = by_activations.get(tuple(map(str.lower, activations))) if activations else next(iter(cells.values()))
        if cell is None:
            raise Unsupported(f"the activations {', '.join(activations or ())}")
        if input_forget or layout:
            raise Unsupported("input_forget = 1" if input_forget else "layout = 1")
        if op_type == "GRU" and not linear_before_reset:
            raise Unsupported("linear_before_reset = 0")
        if backward and lengths is not None:
            raise Unsupported("both sequence lengths and the direction reverse")

        zeros = x.new_zeros(directions, x.shape[1], weights[1].shape[1])
        hidden, memory = (zeros if state is None else state for state in (hidden, memory))
        start = (hidden, memory) if op_type == "LSTM" else (hidden,)
        settings = weights, len(weights) == 4 * directions, 1, 0.0, training, both_ways
        if lengths is None:
            output, *last = cell(x.flip(0) if backward else x, _unwrapped(start), *settings, False)
        else:
            output, *last = _with_lengths(cell, x, lengths, start, settings)
        output = output.flip(0) if backward else output
        return [output.unflatten(2, (directions, -1)).transpose(1, 2), *last]


def _unwrapped(states: tuple[Tensor, ...]) -> Any:
    return states if len(states) > 1 else states[0]


def _with_lengths(
    cell: Callable[..., Any], x: Tensor, lengths: Tensor, start: tuple[Tensor, ...], settings: tuple[Any, ...]
) -> list[Tensor]:
    packed = rnn.pack_padded_sequence(x, lengths.long(), enforce_sorted=False)
    start = tuple(state[:, packed.sorted_indices] for state in start)
    data, *last = cell(packed.data, packed.batch_sizes, _unwrapped(start), *settings)
    output, _ = rnn.pad_packed_sequence(packed._replace(data=data), total_length=x.shape[0])
    return [output, *(state[:, packed.unsorted_indices] for state in last)]


for _name in RECURRENT:
    _recurrent(_name)
