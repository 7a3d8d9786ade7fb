"""Sentiment of film reviews, with DistilBERT fine-tuned on SST-2."""

from collections.abc import Sequence
from pathlib import Path

import torch

from cimc.api.engines import Run
from cimc.zoo.tasks.base import accuracy
from cimc.zoo.tasks.datasets import find
from cimc.zoo.tasks.pretrained import Pretrained


class Sentiment(Pretrained):
    name, metric, batch_size = "sentiment", "accuracy", 16
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def __init__(self, folders: Sequence[Path]) -> None:
        folder = find("sst2", folders)
        self.open()
        self.train = self.read(folder / "train.tsv")
        self.test = self.read(folder / "dev.tsv")

    def score(self, run: Run) -> float:
        by_length = torch.tensor(self.test.inputs["attention_mask"].sum(1)).argsort()  # so that little is padding
        scores = torch.cat([run(self.test.batch(rows.numpy())[0])[0] for rows in by_length.split(64)])
        return accuracy(scores, torch.tensor(self.test.labels)[by_length])
