"""Data saved as arrays: .npz, .npy, safetensors, or what `torch.save` wrote."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cimc import limits
from cimc.data.large_files import load_numpy
from cimc.errors import CimcError, first_line
from cimc.inputs.specs import InputSpec
from cimc.torch_files.file_kinds import Kind, identify
from cimc.torch_files.pickles import load_pickle
from cimc.torch_files.state_dicts import load_safetensors

LABEL_NAMES = ("y", "labels", "label", "targets", "target")


def read_arrays(path: Path, specs: Sequence[InputSpec] | None) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The file's arrays by input name, and its labels. Messages leave it to the caller to name the file."""
    return arrays_of(_read(path), None if specs is None else [spec.name for spec in specs])


def arrays_of(content: Any, names: list[str] | None) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The inputs by name and the labels in an array, a tuple, a dict or a `TensorDataset`."""
    if isinstance(content, torch.utils.data.TensorDataset):
        content = content.tensors
    if isinstance(content, Mapping):
        if list(content) != [f"arr_{index}" for index in range(len(content))]:
            return _by_name(content, names)
        content = tuple(content.values())  # np.savez(file, x, y)
    if not isinstance(content, tuple | list):
        content = (content,)
    if len(content) == 2 and isinstance(content[0], Mapping):
        return _by_name(content[0], names)[0], _array(content[1])
    if len(content) == 2 and isinstance(content[0], tuple | list):
        return _by_position(content[0], names), _array(content[1])
    count = len(names) if names else max(1, len(content) - 1)
    if len(content) == count + 1:
        return _by_position(content[:-1], names), _array(content[-1])
    return _by_position(content, names), None


def holds_such_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> bool:
    """Whether a NumPy file's arrays have the names, types and ranks of these."""
    try:
        found = _read(path) if identify(path) is Kind.NUMPY else {}
    except CimcError:
        return False
    found = found if isinstance(found, Mapping) else dict.fromkeys(arrays, found)
    theirs, ours = ({name: (array.dtype, array.ndim) for name, array in each.items()} for each in (found, arrays))
    return theirs == ours


def _read(path: Path) -> Any:
    kind = identify(path)
    if kind is Kind.PICKLE:
        try:
            return load_pickle(path, subject="it")
        except CimcError as error:  # its hints are about models
            raise CimcError(error.message, "save plain tensors: torch.save((inputs, labels), file)") from None
    if kind is Kind.SAFETENSORS:
        return load_safetensors(path, subject="it")[0]
    if kind is not Kind.NUMPY:
        raise CimcError(
            f"it is {kind.value}, not data that cimc reads", "save the data with np.savez(file, x=inputs, y=labels)"
        )
    try:
        return load_numpy(path)
    except CimcError:
        raise
    except Exception as error:  # a damaged header or archive can raise anything
        raise CimcError(
            f"cannot read its arrays: {first_line(error)}", "save it again, with plain numeric arrays of one shape each"
        ) from None


def _by_name(content: Mapping[Any, Any], names: list[str] | None) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    found = {str(key): value for key, value in content.items()}
    spare = [key for key in found if key not in (names or ())]
    labelled = [key for name in LABEL_NAMES for key in spare if key.lower() == name]
    if names is None and labelled[:2] == ["y", "labels"]:  # then y is an input too
        names, labelled = [key for key in found if key != "labels"], ["labels"]
    label = next(iter(labelled), None)
    labels = None if label is None else _array(found.pop(label))
    x = next((key for key in found if key.lower() == "x"), None)
    if names is None:
        names = ["x"] if x else list(found)
    if len(names) == 1 and names[0] not in found and (x or len(found) == 1):
        found[names[0]] = found[x or next(iter(found))]
    if "token_type_ids" in names and "input_ids" in found:  # what the model assumes when they are left out
        found.setdefault("token_type_ids", np.zeros_like(_array(found["input_ids"])))
    if not names or any(name not in found for name in names):
        raise CimcError(
            f"it holds {', '.join(map(str, list(content)[:8])) or 'nothing'}, and the model needs "
            f"{', '.join(names) or 'x'}",
            "name each array after its input, and the labels y",
        )
    return {name: _array(found[name]) for name in names}, labels


def _by_position(content: Sequence[Any], names: list[str] | None) -> dict[str, np.ndarray]:
    if names is None and len(content) == 1:
        names = ["x"]
    if names is None or len(names) != len(content):
        raise CimcError(
            f"it holds {len(content)} unnamed inputs" + (f", and the model takes {', '.join(names)}" if names else ""),
            "stack the samples into one array for each input, and name them: np.savez(file, x=inputs, y=labels)",
        )
    return {name: _array(value) for name, value in zip(names, content, strict=True)}


def _array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        limits.READ_WHOLE.check(value.nbytes, "a tensor")  # with strides of 0, a small file holds any size
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        return np.array(value)
    raise CimcError(f"it holds a {type(value).__name__} where an array belongs", "save a tensor, or (inputs, labels)")
