"""Batches, from a data set or from whatever iterable a user has."""

import math
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cimc.data.dataset import Dataset
from cimc.data.padding import Padding
from cimc.data.samples import Part, affordable, drawn, is_divisible, rebatched, single_samples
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
_CALIBRATION_BATCH = 64  # samples
_READ_WHOLE = 2**14, 2**26  # samples and values; a longer DataLoader is asked for random samples instead
_ENDLESS = 2**14, 2**17, 2**28  # batches, samples and values, after which an iterable without a length is left
_BATCH_ELEMENTS = 2**20
_TOKEN_ELEMENTS = 256  # an integer input becomes a vector


def split_call(
    item: Any, tensors: int | None = None, arguments: Container[str] = ()
) -> tuple[tuple[Any, ...], dict[str, Any], Tensor | None]:
    """One item of a user's iterable as arguments, keyword arguments and labels.

    The model takes `tensors` tensors. A key `label` holds the labels, unless it is one of the model's `arguments`.
    """
    labels = None
    if isinstance(item, tuple | list) and len(item) == 2 and not (tensors == 2 and isinstance(item[0], Tensor)):
        item, labels = item
    elif isinstance(item, tuple | list) and tensors and len(item) == tensors + 1:
        *item, labels = item
    if isinstance(item, Mapping):
        named = dict(item)
        found = named.pop("label" if "label" in named and "label" not in arguments else "labels", labels)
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
    for batch, labels in _as_given(data, signature, size, order):
        if signature.hugging_face:
            labels = signature.hugging_face.next_tokens(dict(zip(signature.input_names(), batch, strict=True)), labels)
        yield batch, labels


def _as_given(data: Data, signature: Signature, size: int, order: np.ndarray | None) -> Iterator[Labelled]:
    if isinstance(data, Dataset):
        order = np.arange(len(data)) if order is None else order
        starts = list(range(0, len(order), size))
        if size > 2 and len(order) > size and len(order) % size == 1 and 0 in signature.inputs[0].free:
            starts[-1] -= 1  # a bare `squeeze()` would drop the axis of a lone last sample
        yield from (data.batch(order[first:end]) for first, end in pairwise([*starts, len(order)]))
        return
    for item in items_of(data):
        if isinstance(item, Part):
            yield item.inputs, item.labels
            continue
        args, kwargs, labels = split_call(item, len(signature.inputs), signature.arguments)
        if signature.hugging_face:
            kwargs = signature.hugging_face.of_batch(kwargs, signature.input_names())
        batch = signature.flatten(args, kwargs)
        for spec, tensor in zip(signature.inputs, batch, strict=True):
            if tensor.isnan().any():
                raise CimcError(f"input {spec.name} holds NaN", "remove or repair those samples")
        yield tuple(each.detach() for each in batch), labels


def parts_of(data: Data, signature: Signature, order: np.ndarray | None = None) -> Iterator[Part]:
    """Single samples without their padding or, where a model's batches cannot be taken apart, small batches."""
    specs = signature.inputs
    size, padding = batch_size(specs, _CALIBRATION_BATCH), Padding(specs)
    for labelled in batches_of(data, signature, size, order):
        if is_divisible(signature):
            yield from single_samples(*labelled, padding)
        else:
            yield from (Part(*piece) for piece in pieces(labelled, specs, size))


def calibration_batches(data: Data, signature: Signature) -> list[Labelled]:
    """A bounded random sample of all the data, seeded by torch's seed. Any first few batches are a random sample too.

    It is the same however an iterable orders, batches and pads its samples: sequences lose their padding, and those
    of one length share batches.
    """
    return in_batches(drawn_parts(data, signature, calibration_cost(signature)), signature)


def drawn_parts(data: Data, signature: Signature, cost: Callable[[Part], float]) -> list[Part]:
    """Random samples in a random order, until their costs reach 1. Batches that cannot be taken apart stay whole."""
    specs = signature.inputs
    if isinstance(data, Dataset):
        order = torch.randperm(len(data)).numpy()[:_CALIBRATION_SAMPLES]
        if 0 not in specs[0].free:
            order = np.resize(order, -(-len(order) // specs[0].shape[0]) * specs[0].shape[0])
        chosen = affordable(parts_of(data, signature, order), cost)
    else:
        with torch.random.fork_rng([]):  # a DataLoader draws random numbers, and a list does not
            chosen = drawn(parts_of(_bounded(data, signature), signature), cost, torch.initial_seed())
    first_of(chosen)  # refuses empty data
    return chosen


def in_batches(parts: Sequence[Part], signature: Signature, most: int = _CALIBRATION_BATCH) -> list[Labelled]:
    if is_divisible(signature):
        least = max(spec.free[0][0] for spec in signature.inputs)
        parts = rebatched(parts, lambda sample: min(most, calibration_size(sample, signature)), least)
    return [(part.inputs, part.labels) for part in parts]


def calibration_cost(signature: Signature, room: float = 1) -> Callable[[Part], float]:
    """The share of calibration's samples, memory or time that a part takes, whichever is greatest.

    `room` multiplies the memory and the time.
    """

    def cost(part: Part) -> float:
        samples = len(part.inputs[0]) if part.inputs[0].ndim else 1
        memory = _part_elements(part) / _CALIBRATION_ELEMENTS
        time = _part_macs(part, signature) / _CALIBRATION_MACS
        return max(samples / _CALIBRATION_SAMPLES, memory / room, time / room)

    return cost


def calibration_size(sample: Part, signature: Signature) -> int:
    """How many samples like this one go into one batch."""
    by_time = math.ceil(_CALIBRATION_MACS / 4 / max(_part_macs(sample, signature), 1))
    by_model = min(spec.free[0][1] or _CALIBRATION_BATCH for spec in signature.inputs)
    return max(1, min(_CALIBRATION_BATCH, _BATCH_ELEMENTS // max(_part_elements(sample), 1), by_time, by_model))


def _part_elements(part: Part) -> int:
    return sum(tensor.numel() * (1 if tensor.is_floating_point() else _TOKEN_ELEMENTS) for tensor in part.inputs)


def _part_macs(part: Part, signature: Signature) -> float:
    """Short sentences cost less than those of the captured length."""
    first = signature.inputs[0]
    per_element = max(signature.macs, 1) / max(math.prod(first.shape[1:]), 1)
    if len(signature.inputs) > 1 and 1 in first.free:  # rounded, since it grows a little with the example's padding
        per_element = 2.0 ** round(math.log2(per_element))
    return per_element * part.inputs[0].numel()


def _bounded(data: Iterable[Any], signature: Signature) -> Iterable[Any]:
    """As much of an iterable as can be read in reasonable time."""
    data = items_of(data)
    if isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset):
        return shortened(data, _elements(signature.inputs))
    has_length = isinstance(data.dataset if isinstance(data, DataLoader) else data, Sized)
    return data if has_length else _until_endless(data, signature)


def shortened(loader: DataLoader[Any], elements: int) -> DataLoader[Any]:
    """A long loader's like, which reads only some samples from all over what that one would read."""
    most = max(_CALIBRATION_SAMPLES, min(_READ_WHOLE[0], _READ_WHOLE[1] // max(elements, 1)))
    if loader.batch_sampler is None or not isinstance(loader.batch_sampler, Sized):
        return loader
    indices = sorted(chain.from_iterable(loader.batch_sampler))
    if len(indices) <= most:
        return loader
    chosen = np.random.default_rng(torch.initial_seed()).choice(len(indices), _CALIBRATION_SAMPLES, replace=False)
    return DataLoader(
        loader.dataset,
        batch_size=loader.batch_size or 1,
        sampler=[indices[place] for place in chosen],
        drop_last=loader.drop_last and (loader.batch_size or 1) <= len(chosen),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )


def _until_endless(data: Iterable[Any], signature: Signature) -> Iterator[Part]:
    read = np.zeros(3, np.int64)
    for batch, labels in batches_of(data, signature, 1):
        if (read >= _ENDLESS).any():
            warnings.warn(
                f"the data has no length and may have no end, so calibration drew from its first {read[1]:,} samples",
                stacklevel=2,
            )
            return
        read += 1, len(batch[0]) if batch[0].ndim else 1, sum(tensor.numel() for tensor in batch)
        yield Part(batch, labels)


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
