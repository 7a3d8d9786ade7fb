"""How long loops report their progress."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Track(Protocol):
    def __call__(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]: ...


def silently(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    return items
