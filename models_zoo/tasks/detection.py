"""Detection of digits that were placed on photos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import ImageDraw
from torch import Tensor, nn
from torch.nn import functional

from cimc.api.engines import Run
from cimc.data.batches import Labelled
from cimc.ops.randomness import own_randomness
from cimc.zoo.tasks.base import Task, normed, outputs, pick
from cimc.zoo.tasks.datasets import crops, labelled_pictures, photos
from cimc.zoo.tasks.sheets import grid, sheet

_SIZE, _CELL, _CLASSES = 64, 8, 10
_CELLS = _SIZE // _CELL
_TYPICAL = 20  # pixels; a box's side is predicted as the logarithm of its share of this
_KEPT = 10  # detections a picture


def detector() -> nn.Module:
    """For each cell: a logit a class, then the centre's offset within the cell, and the side."""
    plan = [(3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
    body = [normed(nn.Conv2d(inputs, width, 3, stride, 1, bias=False), width) for inputs, width, stride in plan]
    head = nn.Conv2d(64, _CLASSES + 3, 1)
    nn.init.constant_(head.bias[:_CLASSES], -4.0)  # type: ignore[index]  # most cells are empty
    return nn.Sequential(*body, head)


class Detection(Task):
    name, metric, network = "detection", "mAP at an IoU of 0.5", detector
    recipe: ClassVar = {"epochs": 6, "distillation": {"weight": 0.5}, "bat": {"copies": 6}}

    def __init__(self, folders: Sequence[Path]) -> None:
        self.photos, unseen = photos(folders, 2 * _SIZE)
        self.digits = labelled_pictures("mnist", folders, "train")
        with own_randomness(0):
            self.scenes, self.truth = _scenes(unseen, labelled_pictures("mnist", folders, "test"), 1000)

    def draw(self) -> Labelled:
        scenes, truth = _scenes(self.photos, self.digits, 32)
        return (scenes,), truth

    def loss(self, output: Tensor, truth: Any) -> Tensor:
        centres = truth[:, :_CLASSES].sum(1, keepdim=True)
        classes = functional.binary_cross_entropy_with_logits(
            output[:, :_CLASSES], truth[:, :_CLASSES], reduction="sum"
        )
        return (classes + 2 * ((output - truth)[:, _CLASSES:].abs() * centres).sum()) / centres.sum()

    def score(self, run: Run) -> float:
        return mean_average_precision(_detections(outputs(run, self.scenes)), _objects(self.truth))

    def example(self, run: Run) -> Tensor:
        return _detections(run((self.scenes[:6],))[0])

    def show(self, examples: Mapping[str, Any], folder: Path) -> list[Path]:
        panels, zoom = {}, 2
        for caption, found in examples.items():
            panels[caption] = grid(self.scenes[:6], 2, zoom)
            pen = ImageDraw.Draw(panels[caption])
            for scene, digit, left, top, right, bottom, _ in found[found[:, -1] > 0.3].tolist():
                down, across = (each * (_SIZE + 1) for each in divmod(scene, 2))
                box = [zoom * each for each in (left + across, top + down, right + across, bottom + down)]
                pen.rectangle(box, outline="yellow")
                pen.text((box[0] + 2, box[1]), f"{digit:.0f}", fill="yellow")
        sheet(panels).save(folder / "detection.png")
        return [folder / "detection.png"]


def mean_average_precision(found: Tensor, objects: Tensor) -> float:
    """Rows are (picture, class, left, top, right, bottom), and those of `found` end with a confidence."""
    precisions = []
    for digit in objects[:, 1].unique():
        truth = objects[objects[:, 1] == digit]
        guesses = found[found[:, 1] == digit]
        guesses = guesses[guesses[:, -1].argsort(descending=True, stable=True), None]
        overlap = (
            (guesses[..., 4:6].minimum(truth[:, 4:6]) - guesses[..., 2:4].maximum(truth[:, 2:4])).clamp(min=0).prod(-1)
        )
        areas = sum((each[..., 4:6] - each[..., 2:4]).prod(-1) for each in (guesses, truth))
        ratio, nearest = (overlap / (areas - overlap) * (guesses[..., 0] == truth[:, 0])).max(1)
        first_hits = {index: rank for rank, index in reversed(list(enumerate(nearest.tolist()))) if ratio[rank] >= 0.5}
        hits = torch.zeros(len(guesses)).index_fill(0, torch.tensor(list(first_hits.values()), dtype=torch.long), 1)
        envelope = (hits.cumsum(0) / torch.arange(1, len(hits) + 1)).flip(0).cummax(0).values.flip(0)
        precisions.append((envelope * hits).sum().item() / len(truth))
    return sum(precisions) / len(precisions)


def _rows(maps: Tensor, places: Tensor) -> Tensor:
    """The boxes at some (picture, class, row, column) places."""
    scene, digit, row, column = places.T
    across, down, side = maps[scene, _CLASSES:, row, column].T
    x = (column + 0.5 + across) * _CELL
    y = (row + 0.5 + down) * _CELL
    half = side.exp() * _TYPICAL / 2
    return torch.stack([scene, digit, x - half, y - half, x + half, y + half], 1)


def _objects(truth: Tensor) -> Tensor:
    return _rows(truth, truth[:, :_CLASSES].nonzero())


def _detections(maps: Tensor) -> Tensor:
    """Each picture's most confident local peaks."""
    confidence = maps[:, :_CLASSES].sigmoid()
    peaks = confidence * (confidence == functional.max_pool2d(confidence, 3, 1, 1))
    best, where = peaks.flatten(1).topk(_KEPT)
    scenes = torch.arange(len(maps)).repeat_interleave(_KEPT)
    places = torch.stack([scenes, *torch.unravel_index(where.flatten(), peaks.shape[1:])], 1)
    return torch.cat([_rows(maps, places), best.view(-1, 1)], 1)


def _scenes(backgrounds: Tensor, digits: tuple[Tensor, Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Pictures with one to four digits, each centred in a quarter of its own, and what the detector should say."""
    scenes = crops(backgrounds, count, _SIZE)
    truth = torch.zeros(count, _CLASSES + 3, _CELLS, _CELLS)
    first, everyone = torch.randint(4, (count,)), torch.arange(count)
    for quarter in range(4):
        sprites, classes = pick(count, *digits)
        present = (first == quarter) | (torch.rand(count) < 0.4)
        side = 16 + 12 * torch.rand(count)
        centre = torch.tensor(divmod(quarter, 2)) * _SIZE / 2 + 8 + 16 * torch.rand(count, 2)
        placing = torch.cat(
            [torch.eye(2) * _SIZE / side.view(-1, 1, 1), ((_SIZE - 2 * centre) / side[:, None])[..., None]], 2
        )
        places = functional.affine_grid(placing, [count, 1, _SIZE, _SIZE], align_corners=False)
        ink = functional.grid_sample(sprites / 255 * present.view(-1, 1, 1, 1), places, align_corners=False)
        # Each digit takes a colour far from that of the photo beneath it.
        beneath = (scenes * ink).sum((2, 3), keepdim=True) / ink.sum((2, 3), keepdim=True).clamp(min=1)
        scenes = scenes.lerp((beneath < 0.5).float(), ink)
        column, row = (centre // _CELL).long().T
        box = torch.cat([centre / _CELL % 1 - 0.5, (side[:, None] / _TYPICAL).log()], 1)
        truth[everyone, :, row, column] = torch.cat([functional.one_hot(classes, _CLASSES), box], 1) * present[:, None]
    return scenes, truth
