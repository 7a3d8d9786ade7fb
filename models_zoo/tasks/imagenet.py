"""ImageNet classification with microsoft/resnet-50."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cimc.api.engines import Run
from cimc.errors import CimcError
from cimc.zoo.tasks.base import accuracy
from cimc.zoo.tasks.datasets import find
from cimc.zoo.tasks.pretrained import Pretrained, part


class ImageNet(Pretrained):
    """Of the labelled photos, every second one calibrates, and the others test."""

    name, metric, repository, batch_size = "imagenet", "accuracy", "microsoft/resnet-50", 8
    calibrates_chip = True

    def __init__(self, folders: Sequence[Path]) -> None:
        folder = find("photos", folders)
        self.open()
        photos = self.read(folder)
        if photos.labels is None:
            raise CimcError(f"the photos in {folder} have no classes", "use a subfolder for each class, or labels.tsv")
        self.train, self.test = (part(photos, np.arange(first, len(photos), 2)) for first in (0, 1))

    def score(self, run: Run) -> float:
        rows = torch.arange(len(self.test)).split(self.batch_size)
        scores = torch.cat([run(self.test.batch(each.numpy())[0])[0] for each in rows])
        return accuracy(scores, torch.tensor(self.test.labels))
