"""Batches, from a data set or from whatever iterable a user has."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from cimc.data.dataset import Dataset
from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.ir.graph import Batch
from cimc.ir.signature import Signature

Labelled = tuple[Batch, Tensor | None]
Data = Dataset | Iterable[Any]
_Item = TypeVar("_Item")

_CALIBRATION_SAMPLES = 512
_CALIBRATION_ELEMENTS = 6 * 2**20  # all of these are in memory at each layer
_CALIBRATION_MACS = 2.5e11  # each pass that calibrates spends this
_BATCH_ELEMENTS = 2**20
_TOKEN_ELEMENTS = 256  # an integer input becomes a vector


def split_call(item: Any, tensors: int | None = None) -> tuple[tuple[Any, ...], dict[str, Any], Tensor | None]:
    """One item of a user's iterable as arguments, keyword arguments and labels. The model takes `tensors` tensors."""
    labels = None
    if isinstance(item, tuple | list) and len(item) == 2 and not (tensors == 2 and isinstance(item[0], Tensor)):
        item, labels = item
    elif isinstance(item, tuple | list) and tensors and len(item) == tensors + 1:
        *item, labels = item
    if isinstance(item, Mapping):
        named = dict(item)
        found = named.pop("labels", labels)
        return (), named, None if found is None else torch.as_tensor(found)
    args = tuple(item) if isinstance(item, tuple | list) else (item,)
    args = tuple(torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in args)
    return args, {}, None if labels is None else torch.as_tensor(labels)


def items_of(data: Iterable[Any]) -> Iterable[Any]:
    """A lone tensor or dict is one batch, not an iterable of them."""
    return [data] if isinstance(data, Tensor | np.ndarray | Mapping) else data


def first_of(batches: Iterable[_Item]) -> _Item:
    first = next(iter(batches), None)
    if first is None:
        raise CimcError("the data holds no batches", "pass a list or a DataLoader that yields at least one")
    return first


def batch_size(specs: Sequence[InputSpec], most: int) -> int:
    """How many samples to run at once."""
    if 0 not in specs[0].free:
        return specs[0].shape[0]
    return max(1, min(most, _BATCH_ELEMENTS // _elements(specs), specs[0].free[0][1] or most))


def batches_of(data: Data, signature: Signature, size: int, order: np.ndarray | None = None) -> Iterator[Labelled]:
    """A data set's samples in `order` and in batches of `size`, or an iterable's batches as they come."""
    if isinstance(data, Dataset):
        order = np.arange(len(data)) if order is None else order
        starts = list(range(0, len(order), size))
        if size > 2 and len(order) > size and len(order) % size == 1 and 0 in signature.inputs[0].free:
            starts[-1] -= 1  # a bare `squeeze()` would drop the axis of a lone last sample
        yield from (data.batch(order[first:end]) for first, end in pairwise([*starts, len(order)]))
        return
    for item in items_of(data):
        args, kwargs, labels = split_call(item, len(signature.inputs))
        batch = signature.flatten(args, kwargs)
        for spec, tensor in zip(signature.inputs, batch, strict=True):
            if tensor.isnan().any():
                raise CimcError(f"input {spec.name} holds NaN", "remove or repair those samples")
        yield tuple(each.detach() for each in batch), labels


def calibration_batches(data: Data, signature: Signature) -> list[Labelled]:
    """A bounded sample: drawn at random from a data set, and from the start of an iterable."""
    specs = signature.inputs
    affordable = _CALIBRATION_MACS / max(signature.macs, 1)
    size = batch_size(specs, min(64, math.ceil(affordable / 4)))
    wanted = max(size, min(_CALIBRATION_SAMPLES, _CALIBRATION_ELEMENTS // _elements(specs)))
    order = None
    if isinstance(data, Dataset):
        order = torch.randperm(len(data)).numpy()[:wanted]
        order = order if 0 in specs[0].free else np.resize(order, -(-len(order) // size) * size)
    found: list[Labelled] = []
    for batch in islice(batches_of(data, signature, size, order), wanted):
        for piece in pieces(batch, specs, size):
            found.append(piece)
            wanted -= len(piece[0][0]) if piece[0][0].ndim else 1
            affordable -= piece[0][0].numel() / math.prod(specs[0].shape[1:])  # short sentences cost less
            if wanted <= 0 or affordable <= 0:
                return found
    first_of(found)  # refuses empty data
    return found


def some_of(data: Dataset, signature: Signature) -> Dataset:
    """About as many samples as calibration can afford, from all over a data set."""
    count = min(_CALIBRATION_SAMPLES, max(2, int(_CALIBRATION_MACS / 4 / max(signature.macs, 1))))
    step = -(-len(data) // count)
    inputs = {name: each[::step] for name, each in data.inputs.items()}
    return replace(data, inputs=inputs, labels=None if data.labels is None else data.labels[::step])


def pieces(labelled: Labelled, specs: Sequence[InputSpec], size: int) -> Iterator[Labelled]:
    """A batch in parts of at most `size`, where axis 0 is the samples of every input."""
    batch, labels = labelled
    if not all(0 in spec.free and len(each) == len(batch[0]) > size for spec, each in zip(specs, batch, strict=True)):
        yield labelled
        return
    for first in range(0, len(batch[0]), size):
        yield (
            tuple(each[first : first + size] for each in batch),
            None if labels is None else labels[first : first + size],
        )


def _elements(specs: Sequence[InputSpec]) -> int:
    return sum(math.prod(spec.shape[1:]) * (1 if spec.dtype == "float32" else _TOKEN_ELEMENTS) for spec in specs)
