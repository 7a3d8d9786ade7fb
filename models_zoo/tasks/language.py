"""Language modelling with DistilGPT2 on WikiText-2."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.dataset import Dataset, make_dataset
from cimc.data.processors import load_tokenizer
from cimc.data.text_files import windows
from cimc.errors import CimcError
from cimc.settings import read_text
from cimc.zoo.tasks.datasets import find
from cimc.zoo.tasks.pretrained import Pretrained

_LENGTH, _TEST_WINDOWS = 128, 64  # the scored windows are spread evenly over the test text
_PROMPT, _NEW_TOKENS = "The history of the computer began", 30


class Language(Pretrained):
    name, metric, repository, batch_size = "language", "perplexity", "distilbert/distilgpt2", 4
    options: ClassVar = {"digital": "lm_head"}  # it is the embedding table, which the host holds anyway

    def __init__(self, folders: Sequence[Path]) -> None:
        folder = find("wikitext2", folders)
        self.open()
        if self.preprocessing.tokenizer is None:
            raise CimcError(f"{self.repository} came without its tokenizer", "check the connection")
        self.tokenizer = load_tokenizer(self.preprocessing.tokenizer)
        self.train = self._split(folder, "valid")
        self.test = self._split(folder, "test")

    def _split(self, folder: Path, name: str) -> Dataset:
        path = min(folder.glob(f"*{name}*"), default=None)
        if path is None:
            raise CimcError(f"{folder} has no {name} text", f"add wiki.{name}.raw")
        ids, labels = windows([read_text(path)], self.tokenizer, _LENGTH, path)
        return make_dataset({"input_ids": ids}, labels, self.source.inputs, self.preprocessing)

    def score(self, run: Run) -> float:
        chosen = np.unique(np.linspace(0, len(self.test) - 1, _TEST_WINDOWS).astype(int))
        surprise = 0.0
        for first in range(0, len(chosen), self.batch_size):
            batch, labels = self.test.batch(chosen[first : first + self.batch_size])
            surprise += functional.cross_entropy(
                run(batch)[0].flatten(0, 1), torch.as_tensor(labels).flatten(), reduction="sum"
            ).item()
        return math.exp(surprise / (len(chosen) * _LENGTH))

    def example(self, run: Run) -> str:
        """The likeliest token each time, of those not yet used."""
        ids = self.tokenizer.encode(_PROMPT)
        for _ in range(_NEW_TOKENS):
            scores = run((torch.tensor([ids]),))[0][0, -1]
            ids.append(int(scores.index_fill(0, torch.tensor(ids), -math.inf).argmax()))
        return self.tokenizer.decode(ids)

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        text = "".join(f"{caption}:\n{each}\n\n" for caption, each in examples.items())
        (folder / "language.txt").write_text(text, encoding="utf-8")
        return [folder / "language.txt"]
