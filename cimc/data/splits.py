"""Parts of the data: a few samples for a quick score, and some to fit on that are not scored."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass

import numpy as np
import torch

from cimc.data.batches import Data, batches_of, calibration_cost, calibration_size, items_of, parts_of, pieces
from cimc.data.dataset import Dataset
from cimc.data.padding import Padding
from cimc.data.samples import Part, drawn, is_divisible, rebatched, single_samples
from cimc.errors import CimcError
from cimc.ir.graph import samples_in
from cimc.ir.signature import Signature


def set_aside(
    data: Data, signature: Signature, share: float = 0.2, most: int = 512, seed: int = 0
) -> tuple[Data, Data]:
    """A random part of the data, and the rest. No sample is in both, and both can be read again and again.

    Args:
        data: a data set, or an iterable of batches, whose order and batching do not change the choice.
        signature: that of the model which takes the data.
        share: how much of the data to set aside; at least one sample is.
        most: the most samples to set aside. Where a model's batches cannot be taken apart, it counts batches.
        seed: of the choice.
    """
    if isinstance(data, Dataset):
        count = _count(len(data), share, most)
        order = np.random.default_rng(seed).permutation(len(data))
        return data.subset(np.sort(order[:count])), data.subset(np.sort(order[count:]))
    data = items_of(data)
    if not (is_divisible(signature) and isinstance(data, Sized)):
        data = [Part(*labelled).copy() for labelled in batches_of(data, signature, 1)]
    if not is_divisible(signature):
        batches = sorted(data, key=lambda batch: batch.digest(seed))
        count = _count(len(batches), share, most)
        return batches[:count], batches[count:]
    total = 0

    def counted() -> Iterator[Part]:
        nonlocal total
        for sample in parts_of(data, signature):
            total += 1
            yield sample

    cost = calibration_cost(signature)
    chosen = drawn(counted(), lambda sample: max(1 / most, min(cost(sample), 1) / 4), seed)
    chosen = chosen[: _count(total, share, most)]
    least = max(spec.free[0][0] for spec in signature.inputs)
    aside = rebatched(chosen, lambda sample: calibration_size(sample, signature), least)
    return aside, _Without(data, signature, {sample.digest(0) for sample in chosen})


def limited(data: Data, signature: Signature, limit: int) -> Data:
    """The first `limit` samples; or, of a data set that is sorted by class, as many from all over it."""
    if isinstance(data, Dataset):
        if limit >= len(data):
            return data
        spread = data.labels is not None and _is_sorted_by_class(data.labels)
        return data.subset(np.arange(limit) * (len(data) if spread else limit) // limit)
    parts = []
    for batch, labels in batches_of(data, signature, 1):
        if is_divisible(signature):
            batch, labels = next(pieces((batch, labels), signature.inputs, limit))
        parts.append(Part(batch, labels))
        limit -= samples_in(batch)
        if limit <= 0:
            break
    return parts


def _is_sorted_by_class(labels: np.ndarray) -> bool:
    classes = len(np.unique(labels)) if labels.ndim == 1 and labels.dtype.kind == "i" else 0
    return 1 < classes < len(labels) and np.count_nonzero(np.diff(labels)) == classes - 1


def _count(total: int, share: float, most: int) -> int:
    if total < 2:
        raise CimcError("the data is too little to set some of it aside", "give more, or separate data to calibrate on")
    return max(1, min(most, round(share * total), total - 1))


@dataclass(frozen=True)
class _Without:
    """An iterable's batches, less some samples."""

    data: Data
    signature: Signature
    digests: set[bytes]

    def __iter__(self) -> Iterator[Part]:
        padding = Padding(self.signature.inputs)
        for batch, labels in batches_of(self.data, self.signature, 1):
            kept = torch.tensor(
                [sample.digest(0) not in self.digests for sample in single_samples(batch, None, padding)]
            )
            if kept.any():
                yield Part(tuple(tensor[kept] for tensor in batch), None if labels is None else labels[kept])
