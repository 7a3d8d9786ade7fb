"""Keeps what follows from an op's parameters for as long as they stay the same."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cimc.ops.base import Op

Result = TypeVar("Result")

_SMALL = 4096  # elements
_compared: ContextVar[set["Memo"] | None] = ContextVar("compared", default=None)


@contextmanager
def unchanging() -> Iterator[None]:
    """A promise that no op changes meanwhile, so that each memo compares its sources only once.

    Comparing a large layer's weights takes longer than its product with one token.
    """
    token = _compared.set(set())
    try:
        yield
    finally:
        _compared.reset(token)


class Memo(Generic[Result]):
    """It compares values, since parameters change in ways that torch does not count, such as through `.data`."""

    def __init__(self) -> None:
        self._kept: tuple[list[Any], list[Tensor], Result] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()  # a copy starts empty: packed cells hold addresses

    def get(self, make: Callable[[], Result], *sources: Any) -> Result:
        """What `make` returns, where that follows from `sources`: settings, tensors, and ops with all their fields."""
        if (compared := _compared.get()) is not None:
            if self._kept and self in compared:
                return self._kept[2]
            compared.add(self)
        settings, tensors = list[Any](), list[Tensor]()
        _unfold(sources, settings, tensors)
        if not (self._kept and self._kept[0] == settings and all(map(_equal, self._kept[1], tensors))):
            self._kept = None  # the old result can be large
            self._kept = settings, [each.clone() for each in tensors], make()
        return self._kept[2]


def _unfold(values: Iterable[Any], settings: list[Any], tensors: list[Tensor]) -> None:
    for value in values:
        if isinstance(value, Op):
            _unfold(value.field_values().values(), settings, tensors)
        elif not isinstance(value, Tensor):
            settings.append(value)
        elif value.is_cpu and value.numel() <= _SMALL:
            settings.append(value.detach().numpy().tobytes())
        else:
            settings.append(value.device)
            tensors.append(value.detach())


def _equal(one: Tensor, other: Tensor) -> bool:
    # On the CPU, NumPy compares four times as fast.
    return np.array_equal(one.numpy(), other.numpy()) if one.is_cpu else torch.equal(one, other)
