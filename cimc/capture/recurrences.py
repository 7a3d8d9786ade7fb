"""Captures LSTM, GRU and RNN layers as a linear layer and one marker, for any length of sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cimc.ops.recurrent import float_states, hidden_part

_library = torch.library.Library("cimc", "FRAGMENT")
_library.define("states(Tensor gates, Tensor state, Tensor weight, Tensor? bias, str cell) -> Tensor")
_library.impl("states", float_states, "CompositeExplicitAutograd")
torch.library.register_fake(
    "cimc::states", lambda gates, state, *_: state.new_empty(gates.shape[0], *state.shape), lib=_library
)
STATES = torch.ops.cimc.states.default

_CELLS = {
    form: cell
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in (getattr(torch, cell), getattr(torch.ops.aten, cell).input)
}


class SplitRecurrences(TorchFunctionMode):
    """Packed sequences, and LSTMs with projections, keep torch's own operator."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and len(args) == 9 and isinstance(args[3], bool):
            _, _, weights, biased, layers, _, _, both_ways, _ = args
            if len(weights) == layers * (1 + both_ways) * (2 + 2 * biased):
                return _recurrent(_CELLS[func], *args)
        return func(*args, **(kwargs or {}))


def _recurrent(
    cell: str,
    x: Tensor,
    start: Any,
    weights: list[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    both_ways: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    start = torch.cat(list(start), -1) if cell == "lstm" else start
    remaining, ends = iter(weights), list[Tensor]()
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        x = functional.dropout(x, dropout, training) if layer else x
        results = []
        for backward in range(1 + both_ways):
            of_input, of_hidden = next(remaining), next(remaining)
            biases = (next(remaining), next(remaining)) if biased else (None, None)
            gates = functional.linear(x, of_input, biases[0])
            found = STATES(gates.flip(0) if backward else gates, start[len(ends)], of_hidden, biases[1], cell)
            ends.append(found[-1])
            results.append(hidden_part(cell, found.flip(0) if backward else found))
        x = torch.cat(results, -1) if both_ways else results[0]
    last = torch.stack(ends).chunk(1 + (cell == "lstm"), -1)
    return x.transpose(0, 1) if batch_first else x, *last
