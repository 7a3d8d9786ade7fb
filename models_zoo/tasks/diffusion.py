"""Image generation: a diffusion U-Net for Fashion-MNIST."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.zoo import ASSETS
from cimc.zoo.networks import CNN
from cimc.zoo.tasks.base import Task, pick
from cimc.zoo.tasks.sheets import grid, sheet

_TIME = 64  # width of the time's embedding
_SAMPLING_STEPS = 10
_SAMPLES = 500


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.time = nn.Linear(_TIME, channels)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        inner = self.norm2(self.conv1(self.norm1(x).relu())) + self.time(time)[:, :, None, None]
        return x + self.conv2(inner.relu())


class Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.attention = nn.MultiheadAttention(channels, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        return x + self.attention(tokens, tokens, tokens, need_weights=False)[0].transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    """From `cos(a)·picture + sin(a)·noise` and the angle a, predicts `cos(a)·noise - sin(a)·picture`."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(16, _TIME), nn.ReLU())
        self.stem, self.block1 = nn.Conv2d(1, 32, 4, 2, 1), Block(32)
        self.down, self.block2 = nn.Conv2d(32, 48, 3, 2, 1), Block(48)
        self.attention, self.block3 = Attention(48), Block(48)
        self.up, self.block4 = nn.Conv2d(48, 4 * 32, 1), Block(32)
        self.head = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, x: Tensor, angle: Tensor) -> Tensor:
        phases = angle * torch.arange(1.0, 17.0, 2.0, device=x.device)
        time = self.time(torch.cat([phases.sin(), phases.cos()], 1))
        skip = self.block1(self.stem(x), time)
        low = self.block3(self.attention(self.block2(self.down(skip), time)), time)
        return self.head(self.block4(skip + functional.pixel_shuffle(self.up(low), 2), time))


class Diffusion(Task):
    name, metric, network = "diffusion", "Fréchet distance", UNet
    options: ClassVar = {"input_bits": 6}
    recipe: ClassVar = {"epochs": 6, "bat": {"copies": 6}, "optimizer": {"rate": 0.006}}
    compares_qat, chips = True, 2

    def __init__(self, folders: Sequence[Path]) -> None:
        self.train = torch.tensor(np.load(ASSETS / "fashion-mnist-train.npz")["x"])
        self.judge = CNN().eval()
        self.judge.load_state_dict(load_file(ASSETS / "cnn.safetensors"))
        self.judge.fc2 = nn.ReLU()  # type: ignore[assignment]  # leaves the 64 features before the classes
        self.real = self._moments(self.train / 255)  # as is usual, samples are compared with training images

    def draw(self) -> Labelled:
        pictures = pick(64, self.train)[0] / 127.5 - 1
        noise = torch.randn_like(pictures)
        angle = torch.rand(len(pictures), 1, 1, 1) * math.pi / 2
        noisy = angle.cos() * pictures + angle.sin() * noise
        return (noisy, angle.view(-1, 1)), angle.cos() * noise - angle.sin() * pictures

    def score(self, run: Run) -> float:
        mean, spread = self._moments(_sampled(run, _SAMPLES))
        real_mean, real_spread = self.real
        shared = torch.linalg.eigvals(spread @ real_spread).real.clamp(min=0).sqrt().sum()
        return ((mean - real_mean).square().sum() + spread.trace() + real_spread.trace() - 2 * shared).item()

    def example(self, run: Run) -> Tensor:
        return _sampled(run, 20)

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        sheet({caption: grid(each, 4, 2) for caption, each in examples.items()}).save(folder / "diffusion.png")
        return [folder / "diffusion.png"]

    @torch.no_grad()
    def _moments(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        features = torch.cat([self.judge(each) for each in pictures.split(500)]).double()
        return features.mean(0), features.T.cov()


def _sampled(run: Run, count: int) -> Tensor:
    """Deterministic (DDIM) sampling, from the same noise for every model."""
    finished = []
    for x in torch.randn(count, 1, 28, 28, generator=torch.Generator().manual_seed(0)).split(100):
        for now, then in pairwise(torch.linspace(math.pi / 2, 0, _SAMPLING_STEPS + 1)):
            velocity = run((x, now.expand(len(x), 1)))[0]
            picture = (now.cos() * x - now.sin() * velocity).clamp(-1, 1)
            x = then.cos() * picture + then.sin() * (x - now.cos() * picture) / now.sin()
        finished.append((x + 1) / 2)
    return torch.cat(finished)
