"""A data set, read from any of the file forms that users have."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cimc.data.array_files import read_arrays
from cimc.data.image_folders import is_picture, read_pictures
from cimc.data.large_files import joined, rows_of
from cimc.data.table_files import is_table, read_tables
from cimc.data.text_files import TEXT_SUFFIXES, read_texts
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing, arrange
from cimc.inputs.specs import InputSpec

_CHECKED_AT_ONCE = 1 << 22  # values; bounds the memory that validation takes


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples by input name. Integer images stay integer until a batch is drawn."""

    inputs: dict[str, np.ndarray]
    labels: np.ndarray | None
    specs: tuple[InputSpec, ...]
    preprocessing: Preprocessing
    ordered_folders: int = 0  # how many subfolders there were, if the labels are their places in sorted order

    def __len__(self) -> int:
        return len(self.inputs[self.specs[0].name])

    def batch(self, indices: np.ndarray) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None]:
        """The model's inputs, in the order of the specs, and the labels of these samples."""
        indices = np.asarray(indices)
        arrays = [self.inputs[spec.name][indices] for spec in self.specs]
        if (length := self._unpadded_length(indices)) is not None:
            arrays = [array[:, :length] for array in arrays]
        inputs = tuple(
            torch.from_numpy(self.preprocessing.prepare(array, _any_count(spec)))
            for array, spec in zip(arrays, self.specs, strict=True)
        )
        return inputs, None if self.labels is None else torch.from_numpy(self.labels[indices])

    def subset(self, indices: np.ndarray) -> "Dataset":
        """These samples, as a data set of their own."""
        inputs = {name: rows_of(array, indices) for name, array in self.inputs.items()}
        return replace(self, inputs=inputs, labels=None if self.labels is None else self.labels[indices])

    def _unpadded_length(self, indices: np.ndarray) -> int | None:
        """Where a batch of labelled sentences can be cut, since the rest is padding."""
        mask = self.inputs.get("attention_mask")
        if mask is None or self.labels is None or self.labels.ndim != 1:
            return None
        if not all(len(spec.shape) == 2 and 1 in spec.free for spec in self.specs):
            return None
        used = np.flatnonzero(mask[indices].any(axis=0))
        return max(int(used.max(initial=0)) + 1, *(spec.free[1][0] for spec in self.specs))


def load_data(paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing) -> Dataset:
    """Read, check and join data files. Without `specs`, the data itself says what the model takes."""
    if not paths:
        raise CimcError("no data file was given", "name one with --data")
    paths = [Path(path) for path in paths]
    for path in paths:
        if not path.exists():
            raise CimcError(
                f"{path} does not exist", "give --data an .npz, .npy, .pt, Parquet or text file, or a folder"
            )
        if paths.count(path) > 1:
            raise CimcError(f"{path} is given twice", "name each data file once")
    tables = [path for path in paths if is_table(path)]
    pictures = [path for path in paths if path not in tables and (path.is_dir() or is_picture(path))]
    texts = [path for path in paths if not path.is_dir() and path.suffix.lower() in TEXT_SUFFIXES]
    parts: dict[Path, Dataset] = {}
    for path in paths:
        # Folders share one numbering of their classes, and texts one padded length, so each kind is read together.
        if path in pictures[1:] or path in texts[1:] or path in tables[1:]:
            continue
        ordered_folders = 0
        if path in pictures:
            inputs, labels, ordered_folders = read_pictures(pictures, specs, preprocessing)
        elif path in tables:
            inputs, labels = read_tables(tables, specs, preprocessing)
        elif path in texts:
            inputs, labels = read_texts(texts, specs, preprocessing)
        else:
            with _naming(path):
                inputs, labels = read_arrays(path, specs)
        with _naming(path):
            parts[path] = replace(make_dataset(inputs, labels, specs, preprocessing), ordered_folders=ordered_folders)
        specs = parts[path].specs
    return _join(parts)


def make_dataset(
    inputs: dict[str, np.ndarray],
    labels: np.ndarray | None,
    specs: Sequence[InputSpec] | None,
    preprocessing: Preprocessing,
) -> Dataset:
    """Check arrays against the model, so that no later batch can fail."""
    counts = {name: len(array) if array.ndim else 0 for name, array in inputs.items()}
    if labels is not None:
        counts["labels"] = len(labels) if labels.ndim else 0
    if not any(counts.values()):
        raise CimcError("there are no samples", "put the samples along the first axis")
    if specs is None:
        specs = [_infer_spec(name, array, preprocessing) for name, array in inputs.items()]
    arranged = {spec.name: arrange(inputs[spec.name], spec) for spec in specs}
    for spec in specs:
        _any_count(spec).check(arranged[spec.name].shape)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise CimcError(f"the numbers of samples differ: {listed}", "give every array one row for each sample")
    for spec in specs:
        array = arranged[spec.name]
        step = max(1, _CHECKED_AT_ONCE // max(1, array[0].size))
        # Every byte is a valid pixel, so the first block speaks for all of them.
        end = 1 if array.dtype == np.uint8 and np.dtype(spec.dtype).kind == "f" else len(array)
        for start in range(0, end, step):
            preprocessing.prepare(array[start : start + step], _any_count(spec))
    labels = None if labels is None else _checked_labels(labels, len(preprocessing.classes))
    return Dataset(arranged, labels, tuple(specs), preprocessing)


def _any_count(spec: InputSpec) -> InputSpec:
    return spec.model_copy(update={"free": {**spec.free, 0: (0, None)}})


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except CimcError as error:
        raise CimcError(f"{path}: {error.message}", error.hint) from None


def _infer_spec(name: str, array: np.ndarray, preprocessing: Preprocessing) -> InputSpec:
    shape = array.shape[1:]
    integers = array.dtype.kind in "iu"
    # Wide integers of low rank are token numbers, unless a normalisation says that they are pixels.
    pixels = integers and (array.dtype == np.uint8 or array.ndim == 4 or preprocessing.normalization is not None)
    if pixels and len(shape) == 2:
        shape = (1, *shape)
    elif len(shape) == 3 and min(shape[:2]) > 4:
        height, width, channels = shape
        if channels == 3 or (channels in (1, 4) and (pixels or height == width)):
            shape = (channels, height, width)
    dtype = "bool" if array.dtype == np.bool_ else "int64" if integers and not pixels else "float32"
    return InputSpec(name=name, dtype=dtype, shape=(1, *shape))


def _checked_labels(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.dtype.kind not in "biuf":
        raise CimcError(
            "the labels are " + ("texts" if labels.dtype.kind in "SU" else f"{labels.dtype.name} values"),
            "save class numbers, counted from 0",
        )
    if not np.isfinite(labels).all():
        raise CimcError("the labels hold NaN or infinite values", "remove or repair those samples")
    one_each = labels.shape[1:] in ((), (1,))
    if labels.dtype.kind == "f" and not (classes > 1 and one_each and np.array_equal(labels, np.rint(labels))):
        return labels.astype(np.float32)
    if one_each:
        labels = labels.reshape(-1)
        if labels.min() < 0 or (classes > 1 and labels.max() >= classes):
            known = f", and the model has {classes} classes" if classes > 1 else ""
            raise CimcError(
                f"the labels run from {labels.min():g} to {labels.max():g}{known}",
                "count classes from 0, and save regression targets as floats",
            )
    return labels.astype(np.int64)


def _join(parts: dict[Path, Dataset]) -> Dataset:
    (first_path, first), *others = parts.items()
    if not others:
        return first

    def describe(part: Dataset) -> str:
        shapes = ", ".join(str(list(array.shape[1:])) for array in part.inputs.values())
        labels = "no labels" if part.labels is None else f"{part.labels.dtype} labels {list(part.labels.shape[1:])}"
        return f"samples of shape {shapes} with {labels}"

    for path, part in others:
        if describe(part) != describe(first):
            raise CimcError(
                f"{path} has {describe(part)}, and {first_path} has {describe(first)}", "give files of one kind"
            )
    inputs = {}
    for spec in first.specs:
        arrays = [part.inputs[spec.name] for part in parts.values()]
        if len({array.dtype for array in arrays}) > 1:  # pixels joined to floats would escape normalisation
            arrays = [first.preprocessing.prepare(array, _any_count(spec)) for array in arrays]
        inputs[spec.name] = joined(arrays)
    labels = [part.labels for part in parts.values() if part.labels is not None]
    ordered_folders = max(part.ordered_folders for part in parts.values())
    return replace(
        first, inputs=inputs, labels=np.concatenate(labels) if labels else None, ordered_folders=ordered_folders
    )
