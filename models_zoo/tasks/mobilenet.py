"""Mobile classification: MobileNetV2 (Sandler et al., 2018) at half width, on CIFAR-10."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.inputs.preprocessing import Normalization, Preprocessing
from cimc.training.feed import augmented
from cimc.training.recipe import Augmentation
from cimc.zoo.tasks.base import Task, accuracy, outputs, pick
from cimc.zoo.tasks.datasets import labelled_pictures

# Expansion, channels, blocks and stride. For 32×32 pictures, two of the original's four strides are left.
_STAGES = [(1, 8, 1, 1), (6, 16, 2, 1), (6, 16, 3, 2), (6, 32, 4, 2), (6, 48, 3, 1), (6, 80, 3, 1), (6, 160, 1, 1)]
_MEAN, _STD = 0.473, 0.251


def _unit(inputs: int, channels: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, channels, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(channels), nn.ReLU6()]


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, channels: int, expansion: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expansion
        expand = _unit(inputs, wide, 1) if expansion > 1 else []
        self.body = nn.Sequential(*expand, *_unit(wide, wide, 3, stride, wide), *_unit(wide, channels, 1)[:-1])
        self.skips = stride == 1 and inputs == channels

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.skips else self.body(x)


def mobilenet_v2() -> nn.Module:
    layers, inputs = _unit(3, 16, 3, 2), 16
    for expansion, channels, blocks, stride in _STAGES:
        for block in range(blocks):
            layers.append(InvertedResidual(inputs, channels, expansion, 1 if block else stride))
            inputs = channels
    return nn.Sequential(*layers, *_unit(inputs, 640, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(640, 10))


class MobileNet(Task):
    name, metric, network = "mobilenet", "accuracy", mobilenet_v2
    recipe: ClassVar = {"epochs": 6, "augmentation": {"shift": 0.0, "flip": False}}  # `draw` has done that
    chips = 2
    preprocessing = Preprocessing(normalization=Normalization(mean=(_MEAN,), std=(_STD,)))

    def __init__(self, folders: Sequence[Path]) -> None:
        self.train, self.test = (labelled_pictures("cifar10", folders, split) for split in ("train", "test"))

    def draw(self) -> Labelled:
        x, y = pick(128, *self.train)
        return (augmented(_normalized(x), Augmentation(flip=True)),), y

    def score(self, run: Run) -> float:
        return accuracy(outputs(run, _normalized(self.test[0]), 250), self.test[1])


def _normalized(pixels: Tensor) -> Tensor:
    return (pixels / 255 - _MEAN) / _STD
