"""Finds and reads the tasks' data sets, in the forms in which they are published."""

import gzip
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cimc.data.array_files import read_arrays
from cimc.data.image_folders import is_picture, read_pictures
from cimc.errors import CimcError, first_line
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

# The files by which a data set's folder is known, and where users get them.
_SETS = {
    "mnist": (
        ("train-images-idx3-ubyte.gz", "train.npz"),
        "the four IDX files of MNIST, from https://github.com/cvdfoundation/mnist",
    ),
    "cifar10": (
        ("data_batch_1.bin", "train.npz"),
        "CIFAR-10's binary version, from https://www.cs.toronto.edu/~kriz/cifar.html",
    ),
    "fsdd": (
        ("recordings", "recordings.zip"),
        "the Free Spoken Digit Dataset, from https://github.com/Jakobovski/free-spoken-digit-dataset",
    ),
    "sst2": (("dev.tsv",), "SST-2's train.tsv and dev.tsv, from https://gluebenchmark.com/tasks"),
    "wikitext2": (
        ("*valid*",),
        "WikiText-2's valid and test text, from https://huggingface.co/datasets/Salesforce/wikitext",
    ),
    "photos": (
        ("**/*.[jJpP][pPnN]*[gG]",),
        "your own photos; for the imagenet task, ImageNet's validation folder from https://image-net.org",
    ),
}
_SHAPES = {"mnist": (1, 28, 28), "cifar10": (3, 32, 32)}
_MOST_PHOTOS = 1000


def find(name: str, folders: Sequence[Path]) -> Path:
    """A subfolder of that name in one of `folders`, or else the first of them that holds the data set's files."""
    patterns, source = _SETS[name]
    for folder in (*(each / name for each in folders), *folders):
        if any(next(folder.glob(pattern), None) for pattern in patterns):
            return folder
    where = f"is not in {', '.join(map(str, folders))}" if folders else "was not given"
    raise CimcError(f"the data set {name} {where}", f"give --data a folder with {source}")


@contextmanager
def reading_set(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError) as error:
        raise CimcError(f"cannot read {path}: {first_line(error)}", "download the data set again") from error


def labelled_pictures(name: str, folders: Sequence[Path], split: str) -> tuple[Tensor, Tensor]:
    """uint8 pictures and classes of `train` or `test`: from SPLIT.npz, MNIST's IDX files or CIFAR-10's binary ones."""
    folder, shape = find(name, folders), _SHAPES[name]
    with reading_set(folder):
        if (folder / "train.npz").exists():
            inputs, y = read_arrays(folder / f"{split}.npz", [InputSpec(name="x", shape=(1, *shape))])
            x = inputs["x"]
        elif name == "mnist":
            x, y = read_idx(folder, split)
        else:
            files = [f"data_batch_{part}" for part in range(1, 6)] if split == "train" else ["test_batch"]
            rows = np.concatenate([np.fromfile(folder / f"{each}.bin", np.uint8) for each in files]).reshape(-1, 3073)
            x, y = rows[:, 1:].reshape(-1, *shape), rows[:, 0]
    if y is None or x.dtype != np.uint8 or x.shape[1:] != shape:
        raise CimcError(f"{folder} does not hold {name}", f"it needs x as uint8 {list(shape)} pictures, and y")
    return torch.tensor(x), torch.tensor(y).long()


def read_idx(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """A split of MNIST or Fashion-MNIST."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        path = folder / f"{'train' if split == 'train' else 't10k'}-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 1, 28, 28), read("labels-idx1", 8).astype(np.int64)


def photos(folders: Sequence[Path], size: int) -> tuple[Tensor, Tensor]:
    """uint8 squares to train on, and to test on: every tenth file, by name."""
    folder = find("photos", folders)
    files = sorted(each for each in folder.rglob("[!.]*") if is_picture(each))[:_MOST_PHOTOS]
    if len(files) < 10:
        raise CimcError(f"{folder} holds {len(files)} photos", "give at least 10")
    pixels = torch.from_numpy(
        read_pictures(files, [InputSpec(name="x", shape=(1, 3, size, size))], Preprocessing())[0]["x"]
    )
    return pixels[torch.arange(len(files)) % 10 > 0], pixels[::10]


def crops(pictures: Tensor, count: int, size: int) -> Tensor:
    """Random squares of random pictures, in 0..1."""
    windows = pictures.unfold(2, size, 1).unfold(3, size, 1)
    which, down, across = (torch.randint(windows.shape[axis], (count,)) for axis in (0, 2, 3))
    return windows[which, :, down, across] / 255
