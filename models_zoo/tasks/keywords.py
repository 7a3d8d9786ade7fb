"""Keyword spotting: spoken digits through an LSTM."""

import re
import wave
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.errors import CimcError
from cimc.zoo.tasks.base import Task, accuracy, outputs, pick
from cimc.zoo.tasks.datasets import find, reading_set

_RATE, _WINDOW, _HOP, _FRAMES, _BANDS = 8000, 512, 256, 24, 32
_TEST_TAKES = 5  # the data set's own split: each speaker's first takes of each digit


class KeywordLSTM(nn.Module):
    """From [batch, frame, band] to the ten digits."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_BANDS, 96, batch_first=True)
        self.classes = nn.Linear(96, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.classes(self.lstm(x)[0].mean(1))


class Keywords(Task):
    name, metric, network = "keywords", "accuracy", KeywordLSTM
    recipe: ClassVar = {"epochs": 3}
    chips = 10

    def __init__(self, folders: Sequence[Path]) -> None:
        folder = find("fsdd", folders)
        digits, takes, sounds = zip(*_recordings(folder), strict=True)
        x = _log_mel(torch.stack(sounds))
        y = torch.tensor(digits)
        test = torch.tensor(takes) < _TEST_TAKES
        if test.all() or not test.any():
            raise CimcError(f"{folder} lacks a split", f"takes below {_TEST_TAKES} test, and the others train")
        self.train, self.test = (x[~test], y[~test]), (x[test], y[test])

    def draw(self) -> Labelled:
        x, y = pick(64, *self.train)
        return (x.roll(int(torch.randint(3, ())), 1) + 0.2 * torch.randn_like(x),), y

    def score(self, run: Run) -> float:
        return accuracy(outputs(run, self.test[0], 300), self.test[1])


def _recordings(folder: Path) -> Iterator[tuple[int, int, Tensor]]:
    """Digit, take and sound of each file, cut or padded to one length."""
    length, root = (_FRAMES - 1) * _HOP, folder / "recordings"
    with reading_set(folder):
        entries: Any = root.iterdir() if root.is_dir() else zipfile.Path(root.with_suffix(".zip")).iterdir()
        named = [(match, each) for each in entries if (match := re.fullmatch(r"(\d)_\w+_(\d+)\.wav", each.name, re.I))]
    if not named:
        raise CimcError(f"{folder} holds no recordings", "name them DIGIT_SPEAKER_TAKE.wav")
    for match, entry in sorted(named, key=lambda pair: pair[1].name):
        with reading_set(entry), entry.open("rb") as file, wave.open(file) as sound:
            if (sound.getnchannels(), sound.getsampwidth(), sound.getframerate()) != (1, 2, _RATE):
                raise CimcError(f"{entry} is not 16-bit mono at {_RATE} Hz", "convert it, or remove it")
            samples = torch.tensor(np.frombuffer(sound.readframes(length), "<i2")).float()
        yield (
            int(match[1]),
            int(match[2]),
            functional.pad(samples / samples.abs().max().clamp(min=1), [0, length - len(samples)]),
        )


def _log_mel(sounds: Tensor) -> Tensor:
    """[sound, frame, band], at about unit size."""
    power = torch.stft(sounds, _WINDOW, _HOP, window=torch.hann_window(_WINDOW), return_complex=True).abs().square()
    pitch = torch.linspace(0, _RATE / 2, _WINDOW // 2 + 1).div(700).log1p()
    triangles = (1 - (pitch[:, None] / pitch[-1] * (_BANDS + 1) - torch.arange(1, _BANDS + 1)).abs()).clamp(min=0)
    return (power.mT @ triangles * 10).log1p() / 4
