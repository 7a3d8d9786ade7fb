"""Small trained models, and data to try them on. Listing them does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from cimc.errors import CimcError, suggest
from cimc.inputs.preprocessing import Normalization, Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.storage.files import write_file

if TYPE_CHECKING:
    from torch import nn

ASSETS = Path(__file__).parent / "assets"
_SAMPLE_SIZE = 512  # training images that a model file carries for calibration


@dataclass(frozen=True)
class Entry:
    """A trained model."""

    name: str
    description: str
    parameters: int
    dataset: str
    accuracy: float  # of the float model, as a fraction
    measured_on: str
    input_shape: tuple[int, ...]
    normalization: Normalization
    classes: tuple[str, ...]
    train_data: str | None = None  # names for `save_data`, where the zoo has this model's data
    test_data: str | None = None


@dataclass(frozen=True)
class DataEntry:
    """A slice of a data set."""

    name: str
    description: str
    samples: int


_Named = TypeVar("_Named", Entry, DataEntry)


def _fashion_model(name: str, description: str, parameters: int, accuracy: float) -> Entry:
    return Entry(
        name,
        description,
        parameters,
        dataset="Fashion-MNIST",
        accuracy=accuracy,
        measured_on="the 10,000 test images",
        input_shape=(1, 1, 28, 28),
        normalization=Normalization(),  # 0..1: the black background stays 0, and the input needs no sign
        classes=("T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
        train_data="fashion-mnist-train",
        test_data="fashion-mnist-test",
    )


def entries() -> list[Entry]:
    return [
        _fashion_model("mlp", "three linear layers", 109_386, accuracy=0.8854),
        _fashion_model("cnn", "two convolutions with BatchNorm, two linear layers", 105_914, accuracy=0.9112),
        Entry(
            "resnet20",
            "ResNet-20",
            parameters=272_464,
            dataset="CIFAR-10",
            accuracy=0.9096,
            measured_on="the 10,000 test images",
            input_shape=(1, 3, 32, 32),
            normalization=Normalization(mean=(0.473,), std=(0.251,)),
            classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        ),
    ]


def data_entries() -> list[DataEntry]:
    return [
        DataEntry("fashion-mnist-train", "the start of Fashion-MNIST's training split", 5000),
        DataEntry("fashion-mnist-test", "the start of Fashion-MNIST's test split", 1000),
    ]


def architectures() -> dict[str, Callable[[], nn.Module]]:
    """Untrained models by name."""
    from cimc.zoo import networks

    return {"mlp": networks.MLP, "cnn": networks.CNN, "resnet20": networks.ResNet20}


def save(name: str, path: str | Path, force: bool = False) -> None:
    """Write a trained model, with its input shape, its preprocessing and any calibration sample, as one file."""
    entry = _find(name, entries(), "model")

    from safetensors.torch import load_file

    from cimc.frontend import zoo_file

    sample, labels, notice = {}, None, ""
    if entry.train_data is not None:
        with np.load(ASSETS / f"{entry.train_data}.npz") as data:
            sample, labels = {"x": data["x"][:_SAMPLE_SIZE]}, data["y"][:_SAMPLE_SIZE]
        notice = (ASSETS / "fashion-mnist-LICENSE.txt").read_text(encoding="utf-8")
    header = zoo_file.Header(
        architecture=name,
        inputs=(InputSpec(name="x", shape=entry.input_shape),),
        preprocessing=Preprocessing(normalization=entry.normalization, classes=entry.classes),
        notice=notice,
    )
    _write(Path(path), zoo_file.encode(header, load_file(ASSETS / f"{name}.safetensors"), sample, labels), force)


def save_data(name: str, path: str | Path, force: bool = False) -> None:
    """Write a data slice as an .npz file with `x` (uint8, NCHW) and `y`."""
    entry = _find(name, data_entries(), "data set")
    _write(Path(path), (ASSETS / f"{entry.name}.npz").read_bytes(), force)


def _find(name: str, choices: Sequence[_Named], kind: str) -> _Named:
    by_name = {choice.name: choice for choice in choices}
    if name not in by_name:
        raise CimcError(f"the zoo has no {kind} {name}", suggest(name, by_name))
    return by_name[name]


def _write(path: Path, content: bytes, force: bool) -> None:
    if path.is_file() and not force:
        if path.stat().st_size == len(content) and path.read_bytes() == content:
            return
        raise CimcError(f"{path} already exists", "choose another name with -o, or replace it with --force")
    write_file(path, content)
