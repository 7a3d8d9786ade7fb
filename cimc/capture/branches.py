"""Branches on a tensor's value in train mode, such as a check for overflow. The example decides which way is traced."""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Branches(TorchFunctionMode):
    """Notes the way that a real call takes at each branch, and then leads a traced call the same way.

    Attributes:
        ways: for each place in the code, the values that its condition had in the real call.
        traced: the place, the way and the condition of each branch of the traced call, which may skip some.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ways: dict[str, list[bool]] = {}
        self.traced: list[tuple[str, bool, Tensor]] = []
        self.tracing = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        place = own_line(reversed(inspect.stack(0)))
        ways = self.ways.setdefault(place, [])
        if not self.tracing:
            ways.append(func(*args))
            return ways[-1]
        visits = sum(earlier == place for earlier, _, _ in self.traced)
        if visits >= len(ways):
            return func(*args)
        self.traced.append((place, ways[visits], args[0]))
        return ways[visits]


def own_line(frames: Iterable[inspect.FrameInfo]) -> str:
    """The innermost line of the user's own code among frames that start with the outermost; empty if there is none."""
    own = [
        frame
        for frame in frames
        if not re.match(r"(torch|cimc|contextlib)\b", frame.frame.f_globals.get("__name__", ""))
    ]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else ""
