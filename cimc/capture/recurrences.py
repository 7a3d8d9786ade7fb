"""Captures LSTM, GRU and RNN layers as a linear layer and one marker, for any length of sequence."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cimc.capture.markers import STATES
from cimc.capture.packing import PACKING, PaddedRows
from cimc.ops.recurrent import hidden_part

_CELLS = {
    form: cell
    for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    for form in (getattr(torch, cell), getattr(torch.ops.aten, cell).input)
}


class SplitRecurrences(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._zeros = WeakIdKeyDictionary()  # among them, the state that a layer starts from if it is given none

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and len(args) == 9 and isinstance(args[3], bool):
            return self._recurrent(_CELLS[func], *args)
        if func in _CELLS and isinstance(args[0], PaddedRows):
            rows, _, *others = args
            output, *states = self._recurrent(_CELLS[func], rows.values, *others, batch_first=False, rows=rows)  # type: ignore[misc]
            return replace(rows, values=output), *states
        if func in PACKING:
            return PACKING[func](*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if func is torch.zeros:
            self._zeros[result] = result._version
        return result

    def _recurrent(
        self,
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
        rows: PaddedRows | None = None,
    ) -> tuple[Tensor, ...]:
        """With `rows`, each sequence has a length of its own. The steps past it are computed, and never read."""
        backwards = rows.backwards if rows else lambda steps: steps.flip(0)
        last = rows.last if rows else lambda steps: steps[-1]
        directions = 2 if both_ways else 1
        projected = len(weights) // (layers * directions) in (3, 5)
        projected_start = None
        if projected:
            # The loop carries the hidden state before its projection, so a given one joins the first step's gates.
            projected_start = None if self._zeros.get(start[0]) == start[0]._version else start[0]
            start = torch.zeros_like(start[1]), start[1]
        start = torch.cat(list(start), -1) if cell == "lstm" else start
        remaining, last_hidden, last_states = iter(weights), list[Tensor](), list[Tensor]()
        x = x.transpose(0, 1) if batch_first else x
        for layer in range(layers):
            x = functional.dropout(x, dropout, training) if layer else x
            results = []
            for backward in range(directions):
                index = layer * directions + backward
                input_weight, hidden_weight = next(remaining), next(remaining)
                input_bias, hidden_bias = (next(remaining), next(remaining)) if biased else (None, None)
                projection = next(remaining) if projected else None
                gates = functional.linear(x, input_weight, input_bias)
                gates = backwards(gates) if backward else gates
                if projected_start is not None:
                    first_step = (torch.arange(gates.shape[0]) == 0).to(gates.dtype)[:, None, None]
                    gates = gates + first_step * functional.linear(projected_start[index], hidden_weight)
                states = STATES(gates, start[index], hidden_weight, hidden_bias, cell, projection)
                hidden = hidden_part(cell, states)
                hidden = hidden if projection is None else functional.linear(hidden, projection)
                last_hidden.append(last(hidden))
                last_states.append(last(states))
                results.append(backwards(hidden) if backward else hidden)
            x = torch.cat(results, -1) if both_ways else results[0]
        memory = [torch.stack(last_states).chunk(2, -1)[1]] if cell == "lstm" else []
        return x.transpose(0, 1) if batch_first else x, torch.stack(last_hidden), *memory
