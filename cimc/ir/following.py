"""Lets a copy of a model, such as a moving average, follow the settings of the model that it is updated from.

Averaging tools see only tensors: they walk the state dicts or the buffers of two models, and write one into the other.
Widths, plans and tile maps are no tensors, and no mean of two of them makes sense. So a `Messenger` stands for them in
both walks, and writing one model's messenger into another's hands them over.
"""

import weakref
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Follower(Protocol):
    def follow(self, leader: Any) -> None: ...


class Messenger(Tensor):
    """A tensor that knows which models its values come from. Saved or copied deeply, it is a plain tensor."""

    owner: "weakref.ref[Follower] | None" = None  # the model that a write reaches
    senders: "frozenset[weakref.ref[Follower]]" = frozenset()

    @classmethod
    def of(cls, model: Follower, values: Tensor) -> "Messenger":
        messenger = values.as_subclass(cls)
        messenger.owner = weakref.ref(model)
        messenger.senders = frozenset([messenger.owner])
        return messenger

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        senders = frozenset().union(*(messenger.senders for messenger in _messengers(args)))
        name = getattr(func, "__name__", "")
        if args and name.endswith("_") and not name.endswith("__"):  # it writes to its first argument
            for written in _messengers(args[0]):
                written._deliver(senders)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if type(result) is Tensor:
            result = result.as_subclass(cls)
            result.senders = senders
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                result.owner = args[0].owner
        return result

    def _deliver(self, senders: "frozenset[weakref.ref[Follower]]") -> None:
        if self.owner and (model := self.owner()):
            for sender in senders - {self.owner}:
                if leader := sender():
                    model.follow(leader)

    def plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.plain().clone()


class Mailbox(nn.Module):
    """Puts an empty messenger among a model's buffers.

    As an integer buffer of a late submodule, it is reached after a tool has averaged the other integers.
    """

    def __init__(self, model: Follower, device: torch.device) -> None:
        super().__init__()
        empty = torch.zeros(0, dtype=torch.int64, device=device)
        self.register_buffer("messenger", Messenger.of(model, empty), persistent=False)


def _messengers(value: Any) -> Iterator[Messenger]:
    if isinstance(value, Messenger):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _messengers(item)
