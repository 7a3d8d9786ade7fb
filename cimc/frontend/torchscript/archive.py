"""The parts of a TorchScript file: its pickles as inert records, and its code as syntax trees."""

import ast
import io
import math
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cimc import limits
from cimc.frontend.export_graph import Unsupported

_STORAGES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_TYPE_TAGS = ("restore_type_tag", "build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")

Definition = ast.ClassDef | ast.FunctionDef


class Member(NamedTuple):
    """Of one of the file's enums."""

    value: Any


class Stored:
    """An object of one of the file's classes. It only keeps its state."""

    class_name: str
    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


@dataclass(frozen=True)
class Code:
    """The file's classes and functions, by their full names. They are only parsed, never compiled."""

    definitions: dict[str, Definition]

    def __deepcopy__(self, _: Any) -> "Code":
        return self

    def members(self, class_name: str) -> list[ast.stmt]:
        return self.definitions[class_name].body

    def base(self, name: str) -> str:
        """What a class derives from: "Module", "Enum", "NamedTuple" or nothing."""
        return "".join(map(ast.unparse, getattr(self.definitions.get(name), "bases", ())))

    def method(self, class_name: str, name: str) -> ast.FunctionDef | None:
        functions = (member for member in self.members(class_name) if isinstance(member, ast.FunctionDef))
        return next((function for function in functions if function.name == name), None)

    def class_value(self, class_name: str, name: str) -> Any:
        """Such as the list `__parameters__`, or a `Final` attribute."""
        for member in self.members(class_name):
            match member:
                case ast.Assign([ast.Name(found)], value) | ast.AnnAssign(ast.Name(found), _, ast.expr() as value):
                    if found == name:
                        return ast.literal_eval(value)
        raise AttributeError(f"{class_name} has no attribute {name}")


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._root = zipfile.Path(file, file.namelist()[0].partition("/")[0] + "/")
        self._names = [name.partition("/")[2] for name in file.namelist()]
        self._values = 0

    def code(self) -> Code:
        definitions: dict[str, Definition] = {}
        for name in self._names:
            if name.startswith("code/") and name.endswith(".py"):
                source, module = (self._root / name).read_bytes(), name[len("code/") : -len(".py")].replace("/", ".")
                limits.SETTINGS.check(len(source), name)
                found = (part for part in ast.parse(source).body if isinstance(part, Definition))
                definitions |= {f"{module}.{definition.name}": definition for definition in found}
        return Code(definitions)

    def has(self, record: str) -> bool:
        return f"{record}.pkl" in self._names

    def unpickled(self, record: str, only_shapes: bool = False) -> Any:
        """Plain data, tensors and `Stored` objects. Tied weights are one tensor."""

        @cache
        def storage(key: str, dtype: torch.dtype) -> Tensor:
            content = bytearray((self._root / record / key).read_bytes())
            flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
            return flat.float() if flat.is_floating_point() else flat

        @cache
        def tensor(flat: Tensor, offset: int, sizes: tuple[int, ...], strides: tuple[int, ...], trains: bool) -> Tensor:
            if only_shapes:
                return flat.new_empty(sizes, device="meta")
            self._values += math.prod(sizes)
            limits.PARAMETERS.check(self._values, "the file")
            values = flat.as_strided(sizes, strides, offset).clone(memory_format=torch.contiguous_format)
            return values.requires_grad_(trains)

        return _Unpickler((self._root / f"{record}.pkl").read_bytes(), storage, tensor).load()


class _Unpickler(pickle._Unpickler):
    """Imports nothing: each name that it knows gets a new function or class, which the pickle cannot turn on others."""

    def __init__(self, content: bytes, storage: Callable[..., Tensor], tensor: Callable[..., Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._storage, self._tensor = storage, tensor

    def _load_reduce(self: Any) -> None:
        """Torch writes an enum's member as its class and its bare value, which is no valid call."""
        if isinstance(self.stack[-2], type):
            self.stack[-2:] = [Member(self.stack[-1])]
        else:
            self.load_reduce()

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.REDUCE[0]: _load_reduce}

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, *_ = pid
        return self._storage(key, dtype)

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in _STORAGES:
                return _STORAGES[name]
            case "torch", "device":
                return lambda *_: torch.device("cpu")
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: self._tensor(*arguments[:5])
            case "collections", "OrderedDict":
                return lambda: {}
            case "torch.jit._pickle", _ if name in _TYPE_TAGS:
                return lambda value, *_: value
        if module.partition(".")[0] != "__torch__" or module.startswith("__torch__.torch.classes"):
            raise Unsupported(f"{module}.{name}")
        return type("Stored", (Stored,), {"class_name": f"{module}.{name}"})
