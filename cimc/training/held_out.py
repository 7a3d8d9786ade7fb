"""Sets samples aside, so that a run is judged on data that it neither trains nor calibrates on."""

import copy
import heapq
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from cimc.data.batches import Data, Labelled, batch_size, batches_of, first_of, items_of
from cimc.data.dataset import Dataset
from cimc.data.samples import is_divisible
from cimc.ir.graph import samples_in
from cimc.ir.signature import Signature
from cimc.ops import ranks

CHIPS = 8  # the held-out samples come in at least as many batches where they can, one or more for each chip
_MOST_MACS = 1e12  # that one pass over the held-out samples may take, within the next two bounds
_FEW_SAMPLES, _MOST_SAMPLES = 64, 1024
_LEAST_SAMPLES = 16  # unless that is more than a quarter of the data
_VAL_FACTOR = 4  # validation data costs no training samples, so more of it is used


@dataclass(frozen=True)
class Split:
    training: Data
    scored: list[Labelled]
    source: str  # of `scored`: "held-out", "val", or "training" where nothing could be held out


def split(data: Data, val: Data | None, signature: Signature, share: float) -> Split:
    """Hold out `share` of `data`, unless there is `val`. The same data always gives the same samples."""
    most = int(np.clip(_MOST_MACS / max(signature.macs, 1), _FEW_SAMPLES, _MOST_SAMPLES))
    data = _repeatable(data)
    if val is not None:
        return Split(data, _sample(_repeatable(val), signature, _VAL_FACTOR * most), "val")

    def count_of(samples: int) -> int:
        count = min(most, max(int(share * samples), min(_LEAST_SAMPLES, samples // 4)))
        return count if share and count > 1 else 0

    if isinstance(data, Dataset):
        training, held_out = _split_dataset(data, signature, count_of(len(data)))
    elif isinstance(data, DataLoader) and data.batch_sampler and not isinstance(data.dataset, IterableDataset):
        training, held_out = _split_loader(data, signature, count_of)
    else:
        training, held_out = _split_by_content(data, signature, most, count_of)
    if held_out:
        return Split(training, held_out, "held-out")
    return Split(training, _sample(data, signature, most), "training")


def _repeatable(data: Data) -> Data:
    if isinstance(data, Dataset):
        return data
    items = items_of(data)
    return items if isinstance(items, Sized) and not isinstance(items, Iterator) else list(items)


def _sample(data: Data, signature: Signature, most: int) -> list[Labelled]:
    """At most that many samples, from all over the data."""
    if isinstance(data, Dataset):
        rows = _shuffled(len(data))[:most]
        if 0 not in signature.inputs[0].free:
            size = signature.inputs[0].shape[0]
            rows = np.resize(rows, -(-len(rows) // size) * size)
        return list(batches_of(data, signature, _scoring_size(signature, len(rows)), rows))
    units, _ = _lowest_hashes(data, signature, most)
    return _stacked(list(units.values()), signature)


def _shuffled(count: int) -> np.ndarray:
    """Not by the recipe's seed: a second run is then judged on samples that the first has not seen either."""
    return np.random.default_rng(0).permutation(count)


def _scoring_size(signature: Signature, samples: int) -> int:
    return batch_size(signature.inputs, int(np.clip(-(-samples // CHIPS), 2, 128)))


@dataclass(frozen=True, eq=False, kw_only=True)
class _Subset(Dataset):
    """Some rows of a data set. Its arrays are not copied, since they may be larger than memory."""

    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: np.ndarray) -> Labelled:
        return super().batch(self.rows[indices])


def _split_dataset(data: Dataset, signature: Signature, count: int) -> tuple[Data, list[Labelled]]:
    if 0 not in signature.inputs[0].free:
        count -= count % signature.inputs[0].shape[0]
    if not count:
        return data, []
    rows = _shuffled(len(data))
    held_out = list(batches_of(data, signature, _scoring_size(signature, count), rows[:count]))
    return _Subset(**vars(data), rows=np.sort(rows[count:])), held_out


@dataclass(frozen=True)
class _Filtered:
    """The batches of `source` without their held-out samples. It keeps its length, so an epoch keeps its steps."""

    source: Any
    remainders: Callable[[Any], Iterable[Any]]  # what is left of each batch, or None

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        owed, last = 0, None  # a batch of which nothing is left repeats its neighbour
        for remainder in self.remainders(self.source):
            owed, last = owed + 1, last if remainder is None else remainder
            if last is not None:
                yield from [last] * owed
                owed = 0


def _split_loader(
    loader: DataLoader[Any], signature: Signature, count_of: Callable[[int], int]
) -> tuple[Data, list[Labelled]]:
    """By index, since a loader may shuffle, pad and augment its samples anew in every epoch."""
    sampler: Any = loader.batch_sampler
    drawn = [list(map(int, indices)) for indices in sampler]
    indices = sorted({index for of_rank in ranks.gathered(drawn) for batch in of_rank for index in batch})
    size, count = len(first_of(drawn)), count_of(len(indices))
    if 0 not in signature.inputs[0].free:
        count -= count % size
    else:
        size = min(size, _scoring_size(signature, count))
    if not count:
        return loader, []
    chosen = [indices[place] for place in _shuffled(len(indices))[:count]]
    excluded = set(chosen)

    def remainders(batches: Iterable[list[int]]) -> Iterator[list[int] | None]:
        for batch in batches:
            left = [index for index in batch if int(index) not in excluded]
            yield list(islice(cycle(left), len(batch))) if left else None  # of the size that the loader promises

    held_out = [part.tolist() for part in np.array_split(chosen, max(1, count // size))]
    scored = list(batches_of(_with_batches(loader, held_out), signature, 0))
    return _with_batches(loader, _Filtered(sampler, remainders)), scored


def _with_batches(loader: DataLoader[Any], batch_sampler: Iterable[list[int]]) -> DataLoader[Any]:
    """A loader with all the settings of another."""
    twin = copy.copy(loader)
    vars(twin).update(batch_sampler=batch_sampler, _iterator=None)
    return twin


def _split_by_content(
    data: Data, signature: Signature, most: int, count_of: Callable[[int], int]
) -> tuple[Data, list[Labelled]]:
    """By a hash of each sample's inputs, which finds it again in whatever batch it comes."""
    units, samples = _lowest_hashes(data, signature, most)
    room, held_out = count_of(samples), {}
    for key, unit in units.items():
        room -= samples_in(unit[0])
        if room >= 0:
            held_out[key] = unit
    excluded = {key for keys in ranks.gathered(list(held_out)) for key in keys}
    if not excluded:
        return data, []

    def remainders(items: Data) -> Iterator[Any]:
        for batch, labels in batches_of(items, signature, 0):
            units = _units((batch, labels), signature)
            rows = [row for row, unit in enumerate(units) if _hash(unit) not in excluded]
            if len(rows) == len(units):
                yield as_item((batch, labels), signature)
            elif rows:
                yield as_item(_rows((batch, labels), rows * 2 if len(rows) == 1 else rows), signature)
            else:
                yield None

    return _Filtered(data, remainders), _stacked(list(held_out.values()), signature)


def _lowest_hashes(data: Data, signature: Signature, most: int) -> tuple[dict[int, Labelled], int]:
    """The units of the `most` samples with the lowest hashes, in order, and the number of distinct samples."""
    heap: list[tuple[int, Labelled]] = []
    sizes: dict[int, int] = {}
    in_heap = 0
    for labelled in batches_of(data, signature, 0):
        for unit in _units(labelled, signature):
            if (key := _hash(unit)) in sizes:
                continue
            sizes[key] = samples_in(unit[0])
            if in_heap < most or key < -heap[0][0]:
                inputs, labels = unit  # copied, or a row would keep its whole batch in memory
                copied = tuple(map(torch.clone, inputs)), None if labels is None else labels.clone()
                heapq.heappush(heap, (-key, copied))
                in_heap += sizes[key]
            while in_heap > most and len(heap) > 1:
                in_heap -= sizes[-heapq.heappop(heap)[0]]
    return {-negated: unit for negated, unit in sorted(heap, reverse=True)}, sum(sizes.values())


def _has_rows(labelled: Labelled, signature: Signature) -> bool:
    """Whether axis 0 counts the samples, in every input and in the labels."""
    batch, labels = labelled
    tensors = batch if labels is None else (*batch, labels)
    return is_divisible(signature) and all(tensor.shape[:1] == (samples_in(batch),) for tensor in tensors)


def _units(labelled: Labelled, signature: Signature) -> list[Labelled]:
    """Each sample of a batch, or the batch as a whole where it cannot be taken apart. Inputs come to the CPU."""
    labelled = tuple(tensor.cpu() for tensor in labelled[0]), labelled[1]
    if not _has_rows(labelled, signature):
        return [labelled]
    return [_rows(labelled, slice(row, row + 1)) for row in range(samples_in(labelled[0]))]


def _rows(labelled: Labelled, rows: slice | list[int]) -> Labelled:
    batch, labels = labelled
    return tuple(tensor[rows] for tensor in batch), None if labels is None else labels[rows]


def _hash(unit: Labelled) -> int:
    value = 0
    for tensor in unit[0]:
        value = zlib.crc32(np.ascontiguousarray(tensor.numpy(force=True)).data, value)
    return value


def as_item(labelled: Labelled, signature: Signature) -> tuple[dict[str, Any], Tensor | None]:
    """A batch as a user's iterable would give it."""
    tensors = iter(labelled[0])
    return {name: tree.fill(tensors) for name, tree in signature.arguments.items() if tree.names(name)}, labelled[1]


def _stacked(units: list[Labelled], signature: Signature) -> list[Labelled]:
    """Samples of equal shapes, joined into batches."""
    batches, by_shape = [], dict[Any, list[Labelled]]()
    for inputs, labels in units:
        if _has_rows((inputs, labels), signature):
            shapes = *(tensor.shape for tensor in inputs), None if labels is None else labels.shape
            by_shape.setdefault(shapes, []).append((inputs, labels))
        else:
            batches.append((inputs, labels))
    size = _scoring_size(signature, len(units))
    for alike in by_shape.values():
        for first in range(0, len(alike), size):
            some = alike[first : first + size]
            some = some * 2 if len(some) == 1 < size else some  # a bare `squeeze()` would drop a lone sample's axis
            joined = tuple(map(torch.cat, zip(*(inputs for inputs, _ in some), strict=True)))
            present = [labels for _, labels in some if labels is not None]
            batches.append((joined, torch.cat(present) if present else None))
    return batches
