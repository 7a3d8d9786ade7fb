"""Weights without a model: finding them in a checkpoint, and fitting them to an architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from cimc.errors import CimcError, first_line

_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "net", "module")
_WRAPPERS = ("module", "_orig_mod")  # DataParallel and torch.compile


def load_safetensors(path: Path, *, subject: str | None = None) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The file's tensors and metadata."""
    try:
        with safe_open(path, "pt") as file:
            # Copies, so that the file may be replaced while they are in use.
            return {key: file.get_tensor(key).clone() for key in list(file.keys())}, file.metadata() or {}
    except SafetensorError as error:
        raise CimcError(
            f"{subject or path} is cut short or damaged: {first_line(error)}", "copy or save it again"
        ) from None


def find_model(content: Any, path: Path) -> nn.Module | dict[str, Any]:
    """The model or the state dict in a checkpoint."""
    if isinstance(content, nn.Module):
        return content
    if not isinstance(content, Mapping):
        raise CimcError(
            f"{path} holds a {type(content).__name__}, not a model", "save one with torch.save(model, file)"
        )
    if _is_state_dict(content):
        return dict(content)
    nested = [key for key, value in content.items() if isinstance(value, nn.Module) or _is_state_dict(value)]
    key = next((key for key in _NESTS if isinstance(content.get(key), nn.Module | Mapping)), None)
    if key is None and len(nested) != 1:
        raise CimcError(
            f"cannot tell where the weights are in {path}, which holds {_some(list(content)) or 'nothing'}",
            "save them alone, or under the key state_dict",
        )
    return find_model(content[nested[0] if key is None else key], path)


def fit_weights(module: nn.Module, weights: dict[str, Any], path: Path, arch: str) -> None:
    """Load every weight, or say how the file and the architecture differ."""
    expected = module.state_dict(keep_vars=True)
    by_plain_name = {_unwrapped(key): key for key in expected}
    plain = {_unwrapped(key): value for key, value in weights.items()}
    if not plain.keys() & by_plain_name.keys() and len({key.partition(".")[0] for key in plain}) == 1:
        inner = {key.partition(".")[2]: value for key, value in plain.items()}  # saved from a training harness
        plain = inner if inner.keys() & by_plain_name.keys() else plain
    if set(weights) != set(expected):
        weights = {by_plain_name.get(key, key): value for key, value in plain.items()}
    # safetensors keeps one name of a tied weight, and old checkpoints lack BatchNorm's step counter.
    filled = {id(expected[key]) for key in weights if key in expected}
    missing = [key for key, value in expected.items() if id(value) not in filled and "num_batches_tracked" not in key]
    unexpected = [key for key in weights if key not in expected]
    reshaped = [
        f"{key} is {list(value.shape)} in the file and {list(expected[key].shape)} in the model"
        for key, value in weights.items()
        if isinstance(expected.get(key), torch.Tensor)
        and not nn.parameter.is_lazy(expected[key])
        and value.shape != expected[key].shape
    ]
    problems = [f"{what} {_some(keys)}" for what, keys in (("it lacks", missing), ("it adds", unexpected)) if keys]
    if problems or reshaped:
        raise CimcError(
            f"{path} does not fit {arch}: {'; '.join(problems + reshaped[:1])}",
            "name the architecture that was trained; if it takes arguments, build it in a function in --code",
        )
    module.load_state_dict(weights, strict=False)


def _is_state_dict(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(
            isinstance(key, str) and (isinstance(item, torch.Tensor) or key.endswith("_extra_state"))
            for key, item in value.items()
        )
    )


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _some(keys: list[Any]) -> str:
    return ", ".join(map(str, keys[:3])) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
