"""Video generation: the next four frames of two moving digits."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.ops.randomness import own_randomness
from cimc.zoo.tasks.base import Task, normed, outputs, pick, psnr
from cimc.zoo.tasks.datasets import labelled_pictures
from cimc.zoo.tasks.sheets import grid, sheet

_SIZE, _DIGIT, _FRAMES, _SPEED = 32, 14, 4, 2  # pixels, pixels, given and predicted, pixels a frame


def next_frames() -> nn.Module:
    """From [batch, 1, frame, height, width] to the same."""
    layers: list[Any] = [
        nn.Conv3d(1, 24, (3, 4, 4), (1, 2, 2), (0, 1, 1), bias=False),
        nn.Conv3d(24, 48, (2, 3, 3), (1, 2, 2), (0, 1, 1), bias=False),
        nn.Conv3d(48, 64, (1, 3, 3), 1, (0, 1, 1), bias=False),
        nn.Conv3d(64, 64, (1, 3, 3), 1, (0, 1, 1), bias=False),
        nn.ConvTranspose3d(64, 32, (1, 2, 2), (1, 2, 2), bias=False),
    ]
    body = [normed(layer, layer.out_channels, nn.BatchNorm3d) for layer in layers]
    return nn.Sequential(*body, nn.Conv3d(32, 4 * _FRAMES, (1, 3, 3), 1, (0, 1, 1)), _Unfold())


class _Unfold(nn.Module):
    """Channels become frames and pixels."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x.squeeze(2), 2).unsqueeze(1).sigmoid()


class Video(Task):
    name, metric, network = "video", "PSNR in dB", next_frames
    options: ClassVar = {"input_bits": 6}
    recipe: ClassVar = {"epochs": 6, "bat": {"copies": 6}, "optimizer": {"rate": 0.006}}
    compares_qat = True

    def __init__(self, folders: Sequence[Path]) -> None:
        self.digits, unseen = (
            functional.avg_pool2d(labelled_pictures("mnist", folders, split)[0] / 255, 2)[:, 0]
            for split in ("train", "test")
        )
        with own_randomness(0):
            self.given, self.wanted = _clips(unseen, 500)

    def draw(self) -> Labelled:
        given, wanted = _clips(self.digits, 32)
        return (given,), wanted

    def score(self, run: Run) -> float:
        return psnr(outputs(run, self.given), self.wanted)

    def baselines(self) -> dict[str, float]:
        return {"the last frame, repeated": psnr(self.given[:, :, -1:].expand_as(self.wanted), self.wanted)}

    def example(self, run: Run) -> Tensor:
        return run((self.given[:6],))[0]

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        clips = {
            caption: torch.cat([self.given[:6], each], 2)
            for caption, each in {"truth": self.wanted[:6], **examples}.items()
        }
        first, *others = (
            sheet({caption: grid(clip[:, :, frame], 2, 3) for caption, clip in clips.items()})
            for frame in range(2 * _FRAMES)
        )
        first.save(folder / "video.gif", save_all=True, append_images=others, duration=400, loop=0)
        return [folder / "video.gif"]


def _clips(digits: Tensor, count: int) -> tuple[Tensor, ...]:
    """Digits that glide and bounce off the edges: the given frames, and the next ones."""
    room, frames = _SIZE - _DIGIT, torch.arange(2 * _FRAMES)
    sprites = functional.pad(pick(2 * count, digits)[0], [room] * 4).unfold(1, _SIZE, 1).unfold(2, _SIZE, 1)
    path = torch.randint(room + 1, (2, 2 * count, 1)) + torch.randint(-_SPEED, _SPEED + 1, (2, 2 * count, 1)) * frames
    down, across = (path % (2 * room) - room).abs()
    clips = sprites[torch.arange(2 * count)[:, None], down, across].unflatten(0, (count, 2)).amax(1, keepdim=True)
    return tuple(each.contiguous() for each in clips.chunk(2, 2))
