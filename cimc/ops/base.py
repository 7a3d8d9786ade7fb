"""What every module of a graph shares."""

from typing import Any, ClassVar, Self

from torch import Tensor, nn


class Op(nn.Module):
    """A leaf of the graph. Subclasses are dataclasses, and their fields are what a build saves.

    The graph owns every op. A field that holds another op is a link to it, not a submodule, so each parameter has
    one name. Fields that hold tensors take no default, because a class attribute would hide the parameter.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    name: str  # the user's own module path

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        op = super().__new__(cls)
        nn.Module.__init__(op)
        return op

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Op):
            self.__dict__[name] = value
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and not hasattr(self, name):
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def field_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def label(self) -> str:
        """The op's name in IR text."""
        return self.kind

    def details(self) -> list[str]:
        """Its settings in IR text: the first entry stands on the op's own line, the others on lines below."""
        return []

    def extra_repr(self) -> str:
        return " ".join([self.name, *self.details()[:1]])


def span(values: Tensor) -> str:
    """The least and greatest of some values, for IR text."""
    low, high = (f"{value.item():.4g}" for value in (values.min(), values.max()))
    return low if low == high else f"{low}..{high}"
