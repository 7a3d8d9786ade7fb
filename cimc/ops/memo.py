"""Keeps what follows from an op's parameters for as long as they stay the same."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from cimc.ops.base import Op
from cimc.ops.write_watch import mark_of, watch

Result = TypeVar("Result")

_SMALL = 4096  # elements
_compared: ContextVar[set["Memo"] | None] = ContextVar("compared", default=None)


@contextmanager
def unchanging() -> Iterator[None]:
    """A promise that no op changes meanwhile, so that each memo compares its sources only once.

    On a GPU, and for weights that have other views, comparing takes longer than the product with one token.
    """
    token = _compared.set(set())
    try:
        yield
    finally:
        _compared.reset(token)


class _Snapshot:
    """Knows whether a large tensor still has the values that it has now.

    Where torch can vouch that nothing has written to it, that takes neither time nor memory. Else it takes a copy.
    """

    def __init__(self, tensor: Tensor, in_use: bool) -> None:
        """`in_use` says that others have been taking its address, perhaps only to read, and so may do that again."""
        self._mark = watch(tensor)
        self._copy = tensor.detach().clone() if in_use or self._mark is None else None

    def matches(self, tensor: Tensor) -> bool:
        if self._mark is not None and self._mark is mark_of(tensor):
            self._copy = None
            return True
        if self._copy is None or not _equal(self._copy, tensor.detach()):
            return False
        self._mark = watch(tensor)
        return True


class Memo(Generic[Result]):
    """It goes by values, since parameters change in ways that torch does not count, such as through `.data`."""

    def __init__(self) -> None:
        self._kept: tuple[list[Any], list[_Snapshot], Result] | None = None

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
        same_settings = self._kept is not None and self._kept[0] == settings
        if not (self._kept and same_settings and all(map(_Snapshot.matches, self._kept[1], tensors))):
            self._kept = None  # the old result can be large
            result = make()  # first, as it takes the tensors' addresses
            self._kept = settings, [_Snapshot(tensor, in_use=same_settings) for tensor in tensors], result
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
            settings.append((value.device, value.dtype, value.shape, value.stride(), value.storage_offset()))
            tensors.append(value)


def _equal(one: Tensor, other: Tensor) -> bool:
    # On the CPU, NumPy compares four times as fast.
    return np.array_equal(one.numpy(), other.numpy()) if one.is_cpu else torch.equal(one, other)
