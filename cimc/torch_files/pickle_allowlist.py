"""Which classes and functions a `torch.save` file may name."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import inspect
import pathlib
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from cimc import limits
from cimc.torch_files.user_code import is_own

MODEL_PACKAGES = (
    "torch.nn",
    "torch.ao.nn",
    "torch.ao.quantization.stubs",
    "torchvision.models",
    "torchvision.ops",
    "timm.models",
    "timm.layers",
    "transformers",
    "cimc.zoo",
)
_FUNCTION_MODULES = (
    "torch.nn.functional",
    "torch._C._nn",
    "timm.layers.activations",
    "transformers.activations",
    "transformers.loss",
)
_HOOK_MODULES = ("torch.nn.utils.weight_norm", "torch.nn.utils.spectral_norm", "torch.nn.utils.prune")
_SETTINGS_BASES = {"PreTrainedConfig", "PretrainedConfig", "GenerationConfig", "FeatureInfo", "_WrappedHook"}
_TORCH_FUNCTIONS = {
    *("abs", "add", "cat", "celu", "clamp", "cos", "exp", "flatten", "log", "log_softmax", "matmul", "max", "mean"),
    *("mul", "relu", "relu_", "selu", "sigmoid", "sin", "softmax", "sqrt", "square", "sum", "tanh"),
}


class RefusedAttribute(Exception):
    """The file asks for an attribute that no model needs."""


def _bounded_range(*arguments: int) -> range:
    """The file may go on to make a list of it."""
    limits.INPUT.check(len(range(*arguments)), "a range")
    return range(*arguments)


def _plain_data() -> dict[str, Any]:
    """Constructors that only hold values. Checkpoints keep scores, options and paths beside the weights."""
    data: list[Any] = [argparse.Namespace, SimpleNamespace, collections.defaultdict, functools.partial]
    data += [dict, list, tuple, int, float, frozenset, slice, np.dtype, np.ndarray]
    data += [torch.utils.data.TensorDataset, torch.torch_version.TorchVersion]
    named = {f"{value.__module__}.{value.__qualname__}": value for value in data}
    named["builtins.range"] = _bounded_range
    for core in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
        named[f"{core}.multiarray.scalar"] = np.float64().__reduce__()[0]
        named[f"{core}.multiarray._reconstruct"] = np.empty(0).__reduce__()[0]
    for module in ("pathlib", "pathlib._local"):
        named[f"{module}.PosixPath"] = pathlib.PurePosixPath
        named[f"{module}.WindowsPath"] = pathlib.PureWindowsPath
    return named


PLAIN_DATA = _plain_data()
# A pickle never names these, but torch checks the type of each object whose state it sets.
UNNAMED_TYPES = [type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"]


def within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


def resolve(module: str, name: str, called: bool, code: ModuleType | None) -> Any:
    """The object that may stand for `module.name`, or None. `called` says that loading the file would call it."""
    if f"{module}.{name}" in PLAIN_DATA:
        return PLAIN_DATA[f"{module}.{name}"]
    if (module, name) == ("builtins", "getattr"):
        return functools.partial(_model_attribute, code)
    if (module, name) in (("torch._C", "_VariableFunctionsClass"), ("torch", "_VariableFunctionsClass")):
        return None if called else torch._C._VariableFunctionsClass  # type: ignore[attr-defined]
    value = _from_library(module, name) if within(module, MODEL_PACKAGES + _FUNCTION_MODULES) else None
    if value is None and code is not None and not within(module, ("torch",)):
        value = _from_code(module, name, code)
    # Objects are restored from their state. A constructor never runs on the file's arguments, except an enum's.
    return None if called and not isinstance(value, enum.EnumMeta) else value


def _from_library(module: str, name: str) -> Any:
    if "__main__" in module:
        return None
    try:
        value = getattr(sys.modules.get(module) or importlib.import_module(module), name, None)
    except ImportError:
        return None
    home = getattr(value, "__module__", None) or ""  # not `module`, which also holds whatever it imported
    if inspect.isroutine(value):
        return value if within(home, _FUNCTION_MODULES) else None
    if not inspect.isclass(value) or not within(home, MODEL_PACKAGES):
        return None
    settings = dataclasses.is_dataclass(value) or any(base.__name__ in _SETTINGS_BASES for base in value.__mro__)
    return value if issubclass(value, nn.Module | enum.Enum) or settings or home in _HOOK_MODULES else None


def _from_code(module: str, name: str, code: ModuleType) -> Any:
    """Look in the named module if the user's file imported it, then in that file, which may have been renamed."""
    for holder in (None if module == "__main__" else sys.modules.get(module), code):
        value = vars(holder).get(name) if holder else None
        is_layer = inspect.isclass(value) and issubclass(value, nn.Module) and not within(value.__module__, ("torch",))
        if is_layer or is_own(value, code):
            return value
    return None


def _model_attribute(code: ModuleType | None, owner: Any, name: str) -> Any:
    """Stands in for `getattr`, through which pickle stores `torch.tanh` and a module's bound methods."""
    if owner is torch._C._VariableFunctionsClass and name in _TORCH_FUNCTIONS:  # type: ignore[attr-defined]
        return getattr(torch, name)
    if isinstance(owner, nn.Module):
        method: Any = inspect.getattr_static(type(owner), name, None)
        if inspect.isfunction(method) and (name == "forward" or (code is not None and is_own(method, code))):
            return method.__get__(owner)
    raise RefusedAttribute(name)
