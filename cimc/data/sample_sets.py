"""Data sets of PyTorch and of Hugging Face. They yield single samples, where other iterables yield batches."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from cimc.data.array_files import arrays_of
from cimc.data.batches import Data, batch_size
from cimc.data.dataset import make_dataset
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.ir.model import CompiledModel

_BATCH = 64


def data_for(model: CompiledModel, data: Data, size: int = _BATCH, training: bool = False) -> Data:
    """`batchable` for a compiled model."""
    return batchable(data, model.signature.inputs, model.provenance.preprocessing, size, training)


def data_before_capture(module: nn.Module, data: Data, preprocessing: Preprocessing) -> Data:
    """`batchable` for a float model, whose inputs follow from the data and from the arguments of its `forward`."""
    arguments = inspect.signature(module.forward).parameters.values()
    named = [each for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    names = [argument.name for argument in named]
    if not isinstance(data, TensorDataset):
        return batchable(data, None, preprocessing, parameters=names)
    required = max(1, sum(argument.default is argument.empty for argument in named))
    count = len(data.tensors) - (len(data.tensors) > required)
    names = names[:count] if len(names) >= count else [f"x{index}" for index in range(count)]
    inputs, labels = arrays_of(data, names)
    specs = [
        InputSpec(name=name, shape=(1, *array.shape[1:])) for name, array in inputs.items() if array.dtype.kind == "f"
    ]
    # Floats are used as they are. Integers may be pixels or tokens, which `make_dataset` tells apart.
    return make_dataset(inputs, labels, specs if len(specs) == count else None, preprocessing)


def batchable(
    data: Data,
    specs: Sequence[InputSpec] | None,
    preprocessing: Preprocessing,
    size: int = _BATCH,
    training: bool = False,
    parameters: Sequence[str] = (),
) -> Data:
    """Tensors and columns as cimc's own data set, and other sets of samples in a loader. All else is left as it is.

    Args:
        data: what a user has passed as data.
        specs: the model's inputs, where they are known.
        preprocessing: the model's.
        size: of a loader's batches, where the model allows it.
        training: whether a loader is to shuffle, and to leave out a short last batch.
        parameters: without `specs`, the arguments that the model's `forward` has.
    """
    given: Any = data
    if isinstance(given, TensorDataset):
        names = None if specs is None else [spec.name for spec in specs]
        return make_dataset(*arrays_of(given, names), specs, preprocessing)
    if any(_is_hugging_face(given, f"dataset_dict.{kind}") for kind in ("DatasetDict", "IterableDatasetDict")):
        raise CimcError(f"the data holds the splits {', '.join(given)}", "pass one of them, as in data['train']")
    is_table = _is_hugging_face(given, "arrow_dataset.Dataset")
    if is_table and given.format["type"] != "custom":  # else, a transform makes the samples
        from cimc.data.tables import read_table

        table = given.with_format("arrow", columns=given.format["columns"])[:]
        try:
            return make_dataset(*read_table(table, specs, preprocessing, parameters=parameters), specs, preprocessing)
        except CimcError as error:
            raise CimcError(f"the data set: {error.message}", error.hint) from None
    size = batch_size(specs, size) if specs else size
    if _is_hugging_face(given, "iterable_dataset.IterableDataset"):
        return iter(DataLoader(given.with_format("torch"), size))
    indexed = isinstance(given, torch.utils.data.Dataset) and not isinstance(given, IterableDataset)
    if indexed or is_table:
        return DataLoader(given, size, shuffle=training and len(given) > 0, drop_last=training and len(given) > size)
    return data


def _is_hugging_face(data: object, path: str) -> bool:
    """By the class's full name: the library is optional, and many projects have a module `datasets` of their own."""
    return any(f"{kind.__module__}.{kind.__name__}" == f"datasets.{path}" for kind in type(data).__mro__)
