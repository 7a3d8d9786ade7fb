"""What an op is, and how one is found by its kind."""

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn

from cimc.errors import CimcError, first_line
from cimc.hardware.costs import Cost
from cimc.ops.values import Real, ValueType

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

_KINDS: dict[str, type["Op"]] = {}


class Op(nn.Module):
    """A node's operator, with its parameters. A subclass is a `@dataclass(eq=False, repr=False)` with its own `kind`.

    It defines `forward`, and overrides what differs from the defaults: `result_type`, `output_shape`, `check`, `cost`
    and `to_onnx`. Its fields are its stored form: settings that pydantic can write as JSON, tensors, and other ops.

    The graph owns every op. A field that holds another op is a link to it, not a submodule, so each parameter has
    one name. Fields that hold tensors take no plain default, because a class attribute would hide the tensor.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]
    trained_settings: ClassVar[tuple[str, ...]] = ()  # fields that training changes; they travel with a state dict
    name: str  # the user's own module path

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls):
            known = _KINDS.get(cls.kind, cls)
            if known.__module__.startswith("cimc.ops.") and known.__module__ != cls.__module__:
                raise CimcError(f"cimc has an op of kind {cls.kind} already", f"give {cls.__name__} another kind")
            _KINDS[cls.kind] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        op = super().__new__(cls)
        nn.Module.__init__(op)
        return op

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Op):
            self.__dict__[name] = value
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and getattr(self, name, None) is None:
            self.__dict__.pop(name, None)
            self.register_buffer(name, value)
        else:
            super().__setattr__(name, value)

    def field_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def links(self) -> list["Op"]:
        """The ops that its fields hold."""
        return [value for value in self.field_values().values() if isinstance(value, Op)]

    def result_type(self, *inputs: ValueType) -> ValueType:
        """Whether the result is real, codes or fixed point, given the types of the inputs."""
        return Real()

    def output_shape(self, *shapes: Sequence[int]) -> list[int]:
        """The result's shape. An op with its own `to_onnx` overrides this unless that is its first input's."""
        return list(shapes[0])

    def check(self, *inputs: ValueType) -> Iterator[str]:
        """What is wrong with the op or its inputs, a sentence each. It runs after every pass, and on loading."""
        yield from ()

    def cost(self, outputs: int) -> Cost | None:
        """What it takes on the chip to give that many output values, or None where the host runs it."""
        return None

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        """Write the op's ONNX nodes, as in `onnx.Add(x, np.float32(1))`, and return its result's name.

        An op that does not override this is exported by tracing its `forward` in eval mode.
        """
        raise NotImplementedError

    def program_settings(self) -> dict[str, Any]:
        """What program.json says of the op in eval mode: JSON values and tensors. By default, all but its links."""
        return {
            name: value for name, value in self.field_values().items() if name != "name" and not isinstance(value, Op)
        }

    def writes_onnx(self) -> bool:
        """Whether it is exported by `to_onnx`, rather than by tracing."""
        return type(self).to_onnx is not Op.to_onnx

    def label(self) -> str:
        """The op's name in IR text."""
        return self.kind

    def details(self) -> list[str]:
        """Its settings in IR text: the first entry stands on the op's own line, the others on lines below."""
        return []

    def extra_repr(self) -> str:
        return " ".join([self.name, *self.details()[:1]])


def op_class(kind: str) -> type[Op]:
    """The op of a kind: cimc's own, one that is already imported, or one in the entry-point group `cimc.ops`.

    The kind may come from a build, so it is never taken for a module's path.
    """
    if kind not in _KINDS:
        for module in pkgutil.iter_modules(importlib.import_module("cimc.ops").__path__):
            importlib.import_module(f"cimc.ops.{module.name}")
    if kind not in _KINDS:
        load_plug_in("cimc.ops", kind)
    if kind not in _KINDS:
        raise CimcError(
            f"the build uses the op {kind}, which no installed plug-in provides",
            "install that plug-in, or import the module that defines the op",
        )
    return _KINDS[kind]


def load_plug_in(group: str, name: str) -> None:
    """Import what an entry point names, if one of that name is installed."""
    for entry in entry_points(group=group, name=name):
        try:
            entry.load()
        except Exception as error:  # a plug-in may raise anything
            raise CimcError(
                f"the plug-in {name} failed to load: {first_line(error)}", "repair or uninstall its package"
            ) from error


def span(values: Tensor) -> str:
    """The least and greatest of some values, for IR text."""
    low, high = (f"{value.item():.4g}" for value in (values.min(), values.max()))
    return low if low == high else f"{low}..{high}"
