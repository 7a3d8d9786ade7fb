"""Packed sequences during a capture. How many rows they have depends on the data, so here they stay padded."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.errors import CimcError

# These treat each row by itself, so padding among the rows changes no other.
_BY_ROW = {functional.dropout, functional.linear, functional.layer_norm, functional.embedding, functional.relu}
_BY_ROW |= {functional.gelu, torch.relu, torch.tanh, torch.sigmoid}


@dataclass(frozen=True)
class PaddedRows:
    """In the place of a packed sequence's `data`. It is no tensor, so that no use can take the padding for data."""

    values: Tensor  # [step, batch, ...]
    lengths: Tensor

    def _steps(self) -> Tensor:
        return torch.arange(self.values.shape[0])[:, None]

    def backwards(self, steps: Tensor) -> Tensor:
        """[step, batch, size], with each sequence turned round within its own length."""
        places = torch.where(self._steps() < self.lengths, self.lengths - 1 - self._steps(), self._steps())
        return steps.gather(0, places[..., None].expand_as(steps))

    def last(self, steps: Tensor) -> Tensor:
        """[batch, size], from each sequence's own last step."""
        return steps.gather(0, (self.lengths - 1)[None, :, None].expand(1, -1, steps.shape[2])).squeeze(0)

    def filled(self, value: float) -> Tensor:
        padding = self._steps() >= self.lengths
        return self.values.masked_fill(padding[(..., *[None] * (self.values.ndim - 2))], value)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _BY_ROW or not isinstance(args[0], cls):
            _refuse(func.__name__)
        return replace(args[0], values=func(args[0].values, *args[1:], **(kwargs or {})))

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.values, name)
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(name)


@dataclass(frozen=True)
class _BatchSizes:
    """In the place of `batch_sizes`, with what torch's own code asks of that."""

    batch: int
    device = torch.device("cpu")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """With this method, torch's functions accept it as an argument, and the stand-ins get to see the call."""
        _refuse("its batch_sizes")

    def __getitem__(self, step: int) -> int:
        if step:
            _refuse("its batch_sizes")
        return self.batch

    def size(self, _: int) -> int:
        """No steps, so that only a `total_length` gives `_unpacked` a length."""
        return 0


def _refuse(use: str) -> NoReturn:
    raise CimcError(
        f"the model uses the data of a packed sequence with {use}",
        "do that on the result of pad_packed_sequence",
    )


def _packed(values: Tensor, lengths: Tensor, batch_first: bool) -> tuple[PaddedRows, _BatchSizes]:
    values = values.transpose(0, 1) if batch_first else values
    return PaddedRows(values, lengths), _BatchSizes(values.shape[1])


def _unpacked(rows: PaddedRows, _: Any, batch_first: bool, value: float, total: int) -> tuple[Tensor, Tensor]:
    values = rows.filled(value)
    if isinstance(total, int) and not total:
        longest = rows.lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= values.shape[0])
        values = values.narrow(0, 0, longest)  # type: ignore[arg-type]
    else:
        values = functional.pad(values, [0, 0] * (values.ndim - 1) + [0, total - values.shape[0]], value=value)
    return values.transpose(0, 1) if batch_first else values, rows.lengths


PACKING: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._pack_padded_sequence: _packed,
    torch._pad_packed_sequence: _unpacked,
}


@contextmanager
def packed_inputs_unchecked() -> Iterator[None]:
    """The recurrent layers' own check of a packed input would fix its batch size."""

    def only_for_tensors(check: Callable[..., None]) -> Callable[..., None]:
        return lambda layer, x, *others: None if isinstance(x, PaddedRows) else check(layer, x, *others)

    with ExitStack() as patches:
        for kind in (nn.RNNBase, nn.LSTM):
            patches.enter_context(patch.object(kind, "check_forward_args", only_for_tensors(kind.check_forward_args)))
        yield
