"""Super-resolution of photos by a factor of two."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.zoo.tasks.base import Task, outputs, psnr
from cimc.zoo.tasks.datasets import crops, photos
from cimc.zoo.tasks.sheets import grid, sheet

_WIDTH = 32
_DETAIL_GAIN = 8  # brings fine detail to about unit size


class SmallEDSR(nn.Module):
    """Adds detail to the bicubic picture. It sees only the input's detail: a cell's error grows with its input."""

    def __init__(self) -> None:
        super().__init__()
        self.head = _conv(3, _WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), _conv(_WIDTH, _WIDTH), nn.ReLU(), _conv(_WIDTH, _WIDTH)) for _ in range(2)
        )
        self.tail = nn.Sequential(_conv(_WIDTH, 12), nn.PixelShuffle(2))

    def forward(self, x: Tensor) -> Tensor:
        features = self.head((x - functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False)) * _DETAIL_GAIN)
        for block in self.blocks:
            features = features + block(features)
        return _bicubic(x) + self.tail(features) / _DETAIL_GAIN


class SuperResolution(Task):
    name, metric, network = "super-resolution", "PSNR in dB", SmallEDSR
    options: ClassVar = {"input_bits": 6}
    recipe: ClassVar = {"epochs": 6, "optimizer": {"rate": 0.02}}
    compares_qat = True

    def __init__(self, folders: Sequence[Path]) -> None:
        self.train, test = photos(folders, 224)
        self.wanted = test / 255
        self.given = _halved(self.wanted)

    def draw(self) -> Labelled:
        wanted = crops(self.train, 24, 48)
        return (_halved(wanted),), wanted

    def score(self, run: Run) -> float:
        return psnr(outputs(run, self.given, 4), self.wanted)

    def baselines(self) -> dict[str, float]:
        return {"bicubic": psnr(_bicubic(self.given), self.wanted)}

    def example(self, run: Run) -> Tensor:
        return run((self.given[:2],))[0]

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        pictures = {"truth": self.wanted[:2], "bicubic": _bicubic(self.given[:2]), **examples}
        centres = {caption: grid(each[..., 80:144, 80:144], 1, 3) for caption, each in pictures.items()}
        sheet(centres).save(folder / "super-resolution.png")
        return [folder / "super-resolution.png"]


def _conv(inputs: int, channels: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, channels, 3, padding=1)


def _bicubic(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode="bicubic")


def _halved(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=0.5, mode="bicubic", antialias=True).clamp(0, 1)
