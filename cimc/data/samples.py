"""Single samples: taken out of batches, drawn by their content, and put together again."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from cimc.data.padding import Padding
from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.ir.graph import Batch, Graph
from cimc.ir.model import evaluating
from cimc.ir.signature import Signature


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a data set, as the graph's flat inputs: one sample, or a batch."""

    inputs: Batch
    labels: Tensor | None

    def digest(self, seed: int) -> bytes:
        """A seeded hash of the inputs."""
        state = hashlib.blake2b(str(seed).encode(), digest_size=12)
        for tensor in self.inputs:
            state.update(tensor.numpy(force=True).tobytes())
        return state.digest()

    def copy(self) -> "Part":
        """Free of the batch that it was cut from."""
        labels = None if self.labels is None else self.labels.detach().clone()
        return Part(tuple(tensor.clone() for tensor in self.inputs), labels)


def has_independent_rows(graph: Graph, specs: Sequence[InputSpec], example: Batch) -> bool:
    """Whether axis 0 counts samples, and not, say, the steps of a sequence: a row's result needs no other row."""
    if not all(0 in spec.free and spec.shape[0] == specs[0].shape[0] for spec in specs):
        return False
    count = max(2, *(spec.free[0][0] for spec in specs))
    if len(example[0]) < count:
        return True
    try:
        with evaluating(graph):
            among_others = graph(*(tensor[:count] for tensor in example))
            among_copies = graph(*(tensor[[count - 1] * count] for tensor in example))
    except CimcError:  # another axis is tied to this one
        return False
    return any(
        bool((ours[-1] - theirs[-1]).norm() <= 1e-4 * ours[-1].norm())
        for ours, theirs in zip(among_others, among_copies, strict=True)
        if ours.is_floating_point() and ours.shape[:1] == (count,) and ours.shape == theirs.shape
    )


def is_divisible(signature: Signature) -> bool:
    """Whether the samples of a batch may be taken apart and put into other batches."""
    return signature.independent_rows and all(0 in spec.free for spec in signature.inputs)


def single_samples(batch: Batch, labels: Tensor | None, padding: Padding) -> Iterator[Part]:
    """Each sample as a batch of one, without its padding."""
    count = len(batch[0])
    if labels is not None and labels.shape[:1] != (count,):
        labels = labels.reshape(1) if count == labels.numel() == 1 else None
    rows = zip(*(tensor.split(1) for tensor in batch), strict=True)
    for inputs, label in zip(rows, [None] * count if labels is None else labels.split(1), strict=True):
        yield Part(*padding.removed(inputs, label))


def drawn(parts: Iterable[Part], cost: Callable[[Part], float], seed: int) -> list[Part]:
    """A random choice whose costs add up to 1, in random order. It does not depend on the order of `parts`.

    Each part's hash is its lot, and the lowest lots win, so only the winners so far stay in memory.
    """
    kept: dict[bytes, Part] = {}
    copies: Counter[bytes] = Counter()
    highest_lot, unsorted_cost = None, 0.0
    for part in parts:
        digest = part.digest(seed)
        copies[digest] += 1  # each copy of a sample gets a lot of its own
        lot = hashlib.blake2b(digest + str(copies[digest]).encode(), digest_size=12).digest()
        if highest_lot is None or lot < highest_lot:
            kept[lot] = part.copy()
            unsorted_cost += cost(part)
        if unsorted_cost > 1:
            lots = sorted(kept)
            kept = dict(zip(lots, affordable((kept[lot] for lot in lots), cost), strict=False))
            highest_lot, unsorted_cost = max(kept), 0.0
    return affordable((kept[lot] for lot in sorted(kept)), cost)


def affordable(parts: Iterable[Part], cost: Callable[[Part], float]) -> list[Part]:
    """The first parts, up to the one with which their costs reach 1."""
    chosen, spent = [], 0.0
    for part in parts:
        chosen.append(part)
        spent += cost(part)
        if spent >= 1 - 1e-9:
            break
    return chosen


def rebatched(samples: Sequence[Part], size_for: Callable[[Part], int], least: int) -> list[Part]:
    """Samples of one shape in batches together, the fullest batches first. A batch has `least` samples or more."""
    by_shape: dict[tuple[object, ...], list[Part]] = defaultdict(list)
    for sample in samples:
        label_shape = None if sample.labels is None else sample.labels.shape
        by_shape[label_shape, *(tensor.shape for tensor in sample.inputs)].append(sample)
    batches = []
    for group in by_shape.values():
        group *= -(-least // len(group))
        size = max(least, size_for(group[0]))
        sizes = [size] * (len(group) // size) + [len(group) % size]
        if len(sizes) > 1 and sizes[-1] < max(2, least):  # a bare `squeeze()` would drop the axis of a lone sample
            moved = max(2, least) - sizes[-1] if sizes[-1] and size > 2 * least else 0
            sizes[-2:] = sizes[-2] - moved, sizes[-1] + moved
        batches += [
            _joined(group[start:end]) for start, end in pairwise([0, *accumulate(sizes)]) if end - start >= least
        ]
    return sorted(batches, key=lambda batch: -sum(tensor.numel() for tensor in batch.inputs))


def _joined(samples: Sequence[Part]) -> Part:
    inputs = tuple(torch.cat(tensors) for tensors in zip(*(sample.inputs for sample in samples), strict=True))
    labels = [sample.labels for sample in samples if sample.labels is not None]
    return Part(inputs, torch.cat(labels) if labels else None)
