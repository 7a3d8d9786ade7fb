"""Tasks: a model, its data, a recipe and a metric of its own. Listing them does not import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, NamedTuple

from cimc.errors import CimcError, suggest

if TYPE_CHECKING:
    from cimc.zoo.tasks.base import Task


class TaskEntry(NamedTuple):
    """The module `cimc.zoo.tasks.NAME`, with `_` for `-`, defines the class `kind`."""

    kind: str
    description: str
    data: str


TASKS = {
    "diffusion": TaskEntry("Diffusion", "image generation with a U-Net with attention", "none needed"),
    "video": TaskEntry("Video", "next frames, with 3-D and transposed convolutions", "mnist"),
    "super-resolution": TaskEntry("SuperResolution", "×2 with an EDSR-like network", "photos"),
    "detection": TaskEntry("Detection", "digits on photos, with a one-stage detector", "mnist, photos"),
    "keywords": TaskEntry("Keywords", "spoken digits, with an LSTM", "fsdd"),
    "mobilenet": TaskEntry("MobileNet", "MobileNetV2 at half width", "cifar10"),
    "imagenet": TaskEntry("ImageNet", "microsoft/resnet-50", "photos"),
    "sentiment": TaskEntry("Sentiment", "DistilBERT on SST-2", "sst2"),
    "language": TaskEntry("Language", "DistilGPT2", "wikitext2"),
}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise CimcError(f"the zoo has no task {name}", suggest(name, TASKS))
    return getattr(importlib.import_module(f"{__name__}.{name.replace('-', '_')}"), TASKS[name].kind)
