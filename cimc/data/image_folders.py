"""Folders of pictures, with or without one subfolder for each class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cimc.data.picture_labels import listed_pictures
from cimc.data.pictures import decode_pictures
from cimc.errors import CimcError, suggest
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def read_pictures(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None, int]:
    """All pictures as one NCHW array, and their classes from a table or from the subfolders.

    The third result is the number of subfolders where only their order numbers the classes, and else 0.
    """
    tables = [listed_pictures(path, preprocessing.classes) for path in paths]
    if all(tables):
        listed = [pair for table in tables for pair in table or ()]
        inputs = decode_pictures(paths[0], [file for file, _ in listed], specs, preprocessing)
        return inputs, np.array([label for _, label in listed]), 0
    if any(tables):
        raise CimcError("some of the picture folders have a labels table, and others none", "give folders of one kind")
    files: list[tuple[Path, str | None]] = []
    folders: set[str] = set()
    for path in paths:
        subfolders = [entry for entry in _entries(path) if entry.is_dir()]
        found: list[tuple[Path, str | None]] = [(file, sub.name) for sub in subfolders for file in _pictures(sub)]
        if found:
            folders.update(sub.name for sub in subfolders)
        found += [(file, None) for file in (_entries(path) if path.is_dir() else [path]) if is_picture(file)]
        if not found:
            raise CimcError(f"{path} holds no pictures", "give a folder of PNG or JPEG files, or name the data files")
        files += found
    loose = [file for file, folder in files if folder is None]
    if loose and folders:
        raise CimcError(f"{loose[0]} has no class, and other pictures do", "move it into the subfolder of its class")
    # Where names or numbers give the classes, an empty folder of another name is a stray one.
    known = {name.casefold() for name in preprocessing.classes}
    named = {folder for folder in folders if folder.isdecimal() or folder.casefold() in known}
    if named >= {folder for _, folder in files}:
        folders = named
    numbers = _number_classes(paths[0], sorted(folders), preprocessing.classes) if folders else None
    labels = None if numbers is None else np.array([numbers[str(folder)] for _, folder in files])
    by_order = numbers is not None and not named >= folders
    inputs = decode_pictures(paths[0], [file for file, _ in files], specs, preprocessing)
    return inputs, labels, len(folders) if by_order else 0


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less what file managers and notebooks leave in it."""
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "__pycache__"))]


def _pictures(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if is_picture(entry):
            yield entry
        elif entry.resolve() not in (each.resolve() for each in entry.parents):  # a link may lead back up
            yield from _pictures(entry)


def _number_classes(root: Path, folders: list[str], classes: Sequence[str]) -> dict[str, int] | None:
    known = {name.casefold(): number for number, name in enumerate(classes)}
    if all(folder.casefold() in known for folder in folders):
        return {folder: known[folder.casefold()] for folder in folders}
    by_order = {folder: number for number, folder in enumerate(folders)}
    if all(folder.isdecimal() for folder in folders):
        by_value = {folder: int(folder) for folder in folders}
        values = sorted(by_value.values())
        complete = values in (list(range(len(values))), list(range(1, len(values) + 1)))
        if complete and by_value != by_order and len(classes) <= len(folders):
            folder = next(folder for folder in folders if by_value[folder] != by_order[folder])
            raise CimcError(
                f"{root}: subfolder {folder} may be class {by_value[folder]}, or {by_order[folder]} by sorted order",
                "number the subfolders from 0 with equally many digits (00, 01, ...), as the model counts its classes",
            )
        return by_value
    if len(folders) == 1:  # such as images/: calling it class 0 would give a meaningless accuracy
        return None
    if {"train"} < set(folders) <= {"train", "val", "valid", "validation", "test"}:
        raise CimcError(f"{root} holds splits, not classes", f"give one of them, such as {root / 'train'}")
    if classes and (len(folders) != len(classes) or any(folder.casefold() in known for folder in folders)):
        folder = min((folder for folder in folders if folder.casefold() not in known), key=str.isdecimal)
        raise CimcError(
            f"{root}: subfolder {folder} is not one of the model's {len(classes)} classes",
            f"name subfolders by class number or class name; {suggest(folder, classes)}",
        )
    return by_order
