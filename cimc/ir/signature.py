"""A model's call and its result, as data, around the flat lists of tensors that a graph takes and returns."""

import dataclasses
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from cimc.errors import CimcError, suggest
from cimc.inputs.specs import InputSpec
from cimc.ir.hugging_face import HuggingFace
from cimc.settings import Record

Constant = bool | int | float | str | None
_IMPORTABLE = ("torch", "torchvision", "timm", "transformers")  # other classes must be imported by the user


class Tree(Record):
    """Nested tuples, lists and dicts, with a hole for each tensor."""

    kind: Literal["tensor", "constant", "tuple", "list", "dict"]
    value: Constant = None
    keys: tuple[Constant, ...] = ()
    items: tuple["Tree", ...] = ()
    origin: str | None = None  # "module:Class", for a named tuple, a dataclass or a kind of dict

    @classmethod
    def of(cls, value: Any, tensors: list[Tensor], where: str) -> "Tree":
        """The structure of `value`. Its tensors are appended to `tensors`."""
        kind = type(value)
        origin = None if kind in (tuple, list, dict) else f"{kind.__module__}:{kind.__qualname__}"
        if isinstance(value, Tensor):
            tensors.append(value)
            return cls(kind="tensor")
        if value is None or isinstance(value, bool | int | float | str):
            return cls(kind="constant", value=value)
        if isinstance(value, tuple | list):
            items = tuple(cls.of(item, tensors, where) for item in value)
            return cls(kind="tuple" if isinstance(value, tuple) else "list", items=items, origin=origin)
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            entries = value if isinstance(value, Mapping) else vars(value)
            items = tuple(cls.of(item, tensors, where) for item in entries.values())
            return cls(kind="dict", keys=tuple(entries), items=items, origin=origin)
        raise CimcError(
            f"{where} holds a {kind.__name__}, which a graph cannot carry",
            "use tensors, numbers, strings and None, in tuples, lists, dicts or dataclasses",
        )

    def fill(self, tensors: Iterator[Tensor]) -> Any:
        if self.kind == "tensor":
            return next(tensors)
        if self.kind == "constant":
            return self.value
        items = [item.fill(tensors) for item in self.items]
        kind = _find_class(self.origin)
        if self.kind != "dict":
            if kind is not None and issubclass(kind, tuple) and hasattr(kind, "_fields"):
                return tuple.__new__(kind, items)
            return tuple(items) if self.kind == "tuple" else items
        entries: dict[Any, Any] = dict(zip(self.keys, items, strict=True))
        if kind is None or not dataclasses.is_dataclass(kind):
            return entries
        if issubclass(kind, dict):
            return kind(**entries)
        record = object.__new__(kind)
        vars(record).update(entries)
        return record

    def names(self, stem: str) -> list[str]:
        """A name for each tensor."""
        keys = self.keys if self.kind == "dict" else range(len(self.items))
        inner = (item.names(f"{stem}_{key}" if stem else str(key)) for key, item in zip(keys, self.items, strict=True))
        return [stem] if self.kind == "tensor" else [name for names in inner for name in names]

    def take(self, value: Any, where: str) -> list[Tensor]:
        """The tensors of a value that must have this structure."""
        if self.kind == "tensor" and isinstance(value, Tensor):
            return [value]
        if self.kind == "constant" and isinstance(value, Constant) and value == self.value:
            return []
        if self.kind in ("tuple", "list") and isinstance(value, tuple | list) and len(value) == len(self.items):
            return [each for item, part in zip(self.items, value, strict=True) for each in item.take(part, where)]
        entries: Any = vars(value) if dataclasses.is_dataclass(value) else value
        if self.kind == "dict" and isinstance(entries, Mapping) and set(entries) == set(self.keys):
            return [
                each for key, item in zip(self.keys, self.items, strict=True) for each in item.take(entries[key], where)
            ]
        captured = repr(self.value) if self.kind == "constant" else f"a {self.kind}"
        given = repr(value) if isinstance(value, Constant) else f"a {type(value).__name__}"
        raise CimcError(
            f"{where} was {captured} when the model was compiled, and is now {given}",
            f"pass {where} as it was, or compile again with the new value among the example inputs",
        )


class Signature(Record):
    positional: tuple[str, ...]  # the names that positional arguments go to
    arguments: dict[str, Tree]  # as captured; defaults that were left out stand here as constants
    result: Tree
    inputs: tuple[InputSpec, ...]
    macs: int  # multiplications for one sample, at the captured size
    training_result: Tree | None = None  # where train mode returns other values than eval mode
    independent_rows: bool = True  # false where axis 0 is not the samples, as in a sequence-first LSTM
    hugging_face: HuggingFace | None = None
    output_name: str = "output"  # of a result that is no dict, or the stem of its names

    def model_post_init(self, _: Any) -> None:
        if self.hugging_face:
            self.forward_signature()  # refuses names that no function could have

    def forward_signature(self) -> inspect.Signature:
        """That of a method which takes the model's arguments, and any further keywords."""
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        named = [inspect.Parameter(name, kind, default=None) for name in self.positional]
        rest = inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
        return inspect.Signature([inspect.Parameter("self", kind), *named, rest])

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        if len(args) > len(self.positional):
            raise CimcError(
                f"the model takes {len(self.positional)} arguments, not {len(args)}", "leave the others out"
            )
        return dict(zip(self.positional, args, strict=False)) | dict(kwargs)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
        """A call's tensors, in the graph's order."""
        given = self.named(args, kwargs)
        for name in sorted(given.keys() - self.arguments.keys()):
            hint = f"compile again with it among the example inputs; or {suggest(name, self.arguments)}"
            raise CimcError(f"the model was compiled without the argument {name}", hint)
        tensors = []
        for name, tree in self.arguments.items():
            if name in given:
                tensors += tree.take(given[name], name)
            elif tree.names(name):
                raise CimcError(f"the input {name} is missing", "pass every tensor that the model was compiled with")
        for tensor, spec in zip(tensors, self.inputs, strict=True):
            spec.check(tensor.shape)
            if spec.dtype == "float32" and not tensor.is_floating_point():
                raise CimcError(f"input {spec.name} is {tensor.dtype}, not float", "normalise it as the model expects")
        return tuple(each.to(getattr(torch, spec.dtype)) for each, spec in zip(tensors, self.inputs, strict=True))

    def input_names(self) -> list[str]:
        return [spec.name for spec in self.inputs]

    def output_names(self) -> list[str]:
        names = self.result.names("" if self.result.kind == "dict" else self.output_name)
        taken = self.input_names()
        return [f"output_{name}" if name in taken else name for name in names]


def _find_class(origin: str | None) -> type | None:
    module, _, name = (origin or ":").partition(":")
    package = module.partition(".")[0]
    if (
        module not in sys.modules
        and package in _IMPORTABLE
        and "__" not in module
        and importlib.util.find_spec(package)
    ):
        try:
            importlib.import_module(module)
        except ImportError:
            return None
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None
