"""What a task is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cimc.api.engines import Run
from cimc.data.batches import Data, Labelled
from cimc.inputs.preprocessing import Preprocessing
from cimc.training.losses import UserLoss
from cimc.zoo import ASSETS

EPOCH = 100  # steps; a task draws its batches at random, so an epoch is only a unit


@dataclass(frozen=True)
class Draws:
    """Batches that are drawn as they are needed, from torch's random stream."""

    draw: Callable[[], Labelled]
    count: int = EPOCH

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Labelled]:
        return (self.draw() for _ in range(self.count))


class Task(ABC):
    """Its constructor finds and reads the data, in the folders that the user gave."""

    name: ClassVar[str]
    metric: ClassVar[str]
    network: ClassVar[Callable[[], nn.Module]]
    options: ClassVar[Mapping[str, Any]] = {}  # of cimc.compile, on a chip with arrays
    recipe: ClassVar[Mapping[str, Any]] = {"epochs": 0}
    compares_qat: ClassVar[bool] = False  # with noise-only QAT, at equal steps
    calibrates_chip: ClassVar[bool] = False
    chips: ClassVar[int] = 3
    loss: UserLoss | None = None
    preprocessing = Preprocessing()

    @abstractmethod
    def __init__(self, folders: Sequence[Path]) -> None: ...

    @abstractmethod
    def draw(self) -> Labelled:
        """One training batch."""

    @abstractmethod
    def score(self, run: Run) -> float:
        """The metric on the test split."""

    def model(self) -> nn.Module:
        module = type(self).network()
        module.load_state_dict(load_file(ASSETS / f"{self.name}.safetensors"))
        return module.eval()

    def calibration(self) -> Data:
        return Draws(self.draw, 8)

    def baselines(self) -> dict[str, float]:
        """Scores that a model ought to beat."""
        return {}

    def example(self, run: Run) -> Any:
        """What the model makes of some fixed inputs, for `show`."""
        return None

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        """Write the examples side by side, and return the files."""
        return []


def pick(count: int, *tensors: Tensor) -> list[Tensor]:
    """The same random rows of each tensor."""
    rows = torch.randint(len(tensors[0]), (count,))
    return [each[rows] for each in tensors]


def outputs(run: Run, x: Tensor, size: int = 100) -> Tensor:
    return torch.cat([run((each,))[0] for each in x.split(size)])


def accuracy(scores: Tensor, labels: Tensor) -> float:
    return (scores.argmax(1) == labels).double().mean().item()


def psnr(pictures: Tensor, wanted: Tensor) -> float:
    """The mean over samples, in dB, for values in 0..1."""
    return -10 * (pictures.clamp(0, 1) - wanted).square().flatten(1).mean(1).clamp(min=1e-10).log10().mean().item()


def normed(layer: nn.Module, channels: int, norm: type[nn.Module] = nn.BatchNorm2d) -> nn.Sequential:
    return nn.Sequential(layer, norm(channels), nn.ReLU())
