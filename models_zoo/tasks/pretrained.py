"""What the tasks with a Hugging Face model share."""

from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from cimc.api.sources import open_source
from cimc.data.batches import Data, Labelled
from cimc.data.dataset import Dataset, load_data
from cimc.zoo.tasks.base import Task


class Pretrained(Task):
    """These are calibrated and not trained, unless the user asks for epochs."""

    repository: ClassVar[str]
    batch_size: ClassVar[int]
    chips = 2
    train: Dataset

    def open(self) -> None:
        self.source = open_source(f"hf:{self.repository}")
        self.preprocessing = self.source.preprocessing

    def read(self, *paths: Path) -> Dataset:
        return load_data(paths, self.source.inputs, self.preprocessing)

    def model(self) -> nn.Module:
        return self.source.module

    def calibration(self) -> Data:
        return self.train

    def draw(self) -> Labelled:
        return self.train.batch(torch.randint(len(self.train), (self.batch_size,)).numpy())


def part(data: Dataset, rows: np.ndarray) -> Dataset:
    inputs = {name: each[rows] for name, each in data.inputs.items()}
    return Dataset(inputs, None if data.labels is None else data.labels[rows], data.specs, data.preprocessing)
