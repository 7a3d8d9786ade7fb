"""The batches of a run. Each follows from the seed and its step alone, so a resumed run sees the same ones."""

import zlib
from collections.abc import Iterator, Sequence, Sized

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.data.batches import Data, Labelled, batches_of, items_of
from cimc.data.dataset import Dataset
from cimc.data.large_files import LARGE
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph
from cimc.ir.signature import Signature
from cimc.ops import ranks
from cimc.ops.devices import sent_to
from cimc.ops.randomness import reseed
from cimc.training.labels import has_classes
from cimc.training.recipe import Augmentation, Recipe

_AGREEMENT = 0.9  # of the classes, before and after a change
_SHIFT = 0.0625


class Feed:
    def __init__(self, data: Data, signature: Signature, recipe: Recipe, device: torch.device) -> None:
        self.signature, self.recipe, self.device = signature, recipe, device
        self.augmentation, first = recipe.augmentation, signature.inputs[0]
        if isinstance(data, Dataset):
            self.data: Data = data
            self.size = min(recipe.batch_size, len(data)) if 0 in first.free else first.shape[0]
            # The ranks share each batch, unless the model fixes its size.
            self.size = max(1, self.size // ranks.count()) if 0 in first.free else self.size
            self.steps = len(data) // (self.size * ranks.count())  # a short last batch would upset BatchNorm
        else:
            items = items_of(data)
            self.data = items = items if isinstance(items, Sized) else list(items)
            self.size, self.steps = 0, min(ranks.gathered(len(items)))
        if not self.steps:
            raise CimcError("the data does not fill one batch", "pass more data")

    def fingerprint(self) -> list[int]:
        """Enough to notice other data on resuming."""
        if not isinstance(self.data, Dataset):
            return [self.steps]
        arrays = [*self.data.inputs.values(), *([] if self.data.labels is None else [self.data.labels])]
        return [
            self.steps,
            *(zlib.crc32(np.ascontiguousarray(array[:: 1 + array.nbytes // LARGE]).data) for array in arrays),
        ]

    @torch.no_grad()
    def choose_augmentation(self, reference: Graph, sample: Sequence[Batch]) -> None:
        """Decide each "auto": a model that was not trained on such changes would only be disturbed by them."""
        wanted = self.recipe.augmentation
        if len(sample[0]) > 1 or not _is_pictures(sample[0][0]) or "auto" not in (wanted.shift, wanted.flip):
            return
        x = torch.cat([inputs for (inputs,) in sample if inputs.shape == sample[0][0].shape])

        def scores(pictures: Tensor) -> Tensor:
            return torch.cat([reference(part)[0] for part in pictures.split(len(sample[0][0]))])

        def harmless(changed: Tensor) -> bool:
            return bool(
                has_classes(plain) and (scores(changed).argmax(1) == plain.argmax(1)).float().mean() >= _AGREEMENT
            )

        plain, down, across = scores(x), *(int(size * _SHIFT) for size in x.shape[2:])
        shifted = functional.pad(x, [across, 0, down, 0], mode="replicate")[..., : x.shape[2], : x.shape[3]]
        self.augmentation = Augmentation(
            shift=(_SHIFT if harmless(shifted) else 0.0) if wanted.shift == "auto" else wanted.shift,
            flip=harmless(x.flip(3)) if wanted.flip == "auto" else wanted.flip,
        )

    def batches(self, first: int, last: int) -> Iterator[Labelled]:
        """The batches of steps `first` to `last`. Each leaves torch seeded for its step."""
        for epoch in range(first // self.steps, -(-last // self.steps)):
            start, order = epoch * self.steps, None
            if isinstance(self.data, Dataset):
                order = np.random.default_rng([self.recipe.seed, epoch]).permutation(len(self.data))
                start = max(start, first)
                order = order[ranks.rank() :: ranks.count()][start % self.steps * self.size : self.steps * self.size]
            batches = batches_of(self.data, self.signature, self.size, order)
            for step in range(start, min(last, (epoch + 1) * self.steps)):
                reseed(self.recipe.seed, 0, step, ranks.rank())
                labelled = next(batches, None)
                if labelled is None:
                    raise CimcError("the data ended before its length said it would", "pass a list or a DataLoader")
                if step >= first:
                    yield self._prepared(*labelled)

    def _prepared(self, batch: tuple[Tensor, ...], labels: Tensor | None) -> Labelled:
        one_class_each = labels is not None and labels.ndim == 1 and not labels.is_floating_point()
        if len(batch) == 1 and _is_pictures(batch[0]):
            pictures = augmented(batch[0], self.augmentation) if one_class_each else batch[0]
            batch = (pictures.contiguous(memory_format=torch.channels_last),)
        return tuple(sent_to(self.device, tensor) for tensor in batch), None if labels is None else labels.cpu()


def _is_pictures(x: Tensor) -> bool:
    return x.ndim == 4 and x.is_floating_point() and x.shape[1] <= 4


def augmented(pictures: Tensor, how: Augmentation) -> Tensor:
    """Each picture shifted, with its edge repeated into the gap, and perhaps mirrored."""
    count, _, height, width = pictures.shape
    down, across = (int(size * (_SHIFT if how.shift == "auto" else how.shift)) for size in (height, width))
    padded = functional.pad(pictures, [across, across, down, down], mode="replicate")
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    moved = windows[
        torch.arange(count), :, torch.randint(2 * down + 1, (count,)), torch.randint(2 * across + 1, (count,))
    ]
    if how.flip is not True:
        return moved
    return torch.where(sent_to(moved.device, torch.rand(count, 1, 1, 1) < 0.5), moved.flip(3), moved)
