"""Folders of pictures, with or without one subfolder for each class."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cimc.data.large_files import room_for
from cimc.data.picture_labels import listed_pictures
from cimc.errors import CimcError, first_line, suggest
from cimc.inputs.preprocessing import Preprocessing, Resize
from cimc.inputs.specs import InputSpec

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
# Pillow goes by a file's content, and for some other formats it would start a program, such as Ghostscript.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by number of channels


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def read_pictures(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """All pictures as one uint8 NCHW array, and their classes from a table or from the subfolders."""
    tables = [listed_pictures(path, preprocessing.classes) for path in paths]
    if all(tables):
        listed = [pair for table in tables for pair in table or ()]
        return _pixels(paths[0], [file for file, _ in listed], specs, preprocessing), np.array(
            [label for _, label in listed]
        )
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
    return _pixels(paths[0], [file for file, _ in files], specs, preprocessing), labels


def _pixels(
    root: Path, pictures: list[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> dict[str, np.ndarray]:
    name, (channels, height, width) = _layout(root, pictures, specs, preprocessing)
    pixels = room_for((len(pictures), channels, height, width), np.uint8)
    for index, file in enumerate(pictures):
        with _opened(file) as stored:
            if stored.mode.startswith(("I", "F")):  # Pillow would clip these at 255
                raise CimcError(f"{file} has more than 8 bits a pixel", "scale the data and save it as a float .npz")
            picture = _fit(
                ImageOps.exif_transpose(stored).convert(_MODES[channels]), height, width, preprocessing.resize
            )
        pixels[index] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return {name: pixels}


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


def _layout(
    root: Path, files: list[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[str, tuple[int, ...]]:
    """The input's name, and its channels, height and width."""
    if specs is not None:
        shape = specs[0].shape
        if len(specs) != 1 or len(shape) not in (2, 4) or (len(shape) == 4 and shape[1] not in _MODES):
            takes = ", ".join(f"{spec.name} {spec.pattern()}" for spec in specs)
            raise CimcError(f"{root} holds pictures, and the model takes {takes}", "save the data as an .npz file")
        if len(shape) == 4:
            return specs[0].name, shape[1:]
    sizes, grey = {}, True
    for file in files:
        with _opened(file) as picture:
            sizes[picture.height, picture.width] = file
            grey &= picture.mode in ("1", "L", "LA")
    if preprocessing.resize is None and len(sizes) > 1:
        first, second, *_ = sizes.values()
        raise CimcError(
            f"{first} and {second} differ in size", "give the size to scale them to, such as --input-shape 1,3,224,224"
        )
    size = preprocessing.resize.crop if preprocessing.resize else next(iter(sizes))
    return "x" if specs is None else specs[0].name, (1 if grey else 3, *size)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as picture:
            yield picture
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise CimcError(f"cannot read the picture {file}: {first_line(error)}", "remove or replace it") from None


def _fit(picture: Image.Image, height: int, width: int, resize: Resize | None) -> Image.Image:
    if picture.size == (width, height) and (resize is None or resize.crop != (height, width)):
        return picture
    if resize is None or resize.crop != (height, width):
        return ImageOps.fit(picture, (width, height), Image.Resampling.BILINEAR)
    if isinstance(resize.size, int):
        shorter = min(picture.size)
        scaled = (picture.width * resize.size // shorter, picture.height * resize.size // shorter)
    else:
        scaled = (resize.size[1], resize.size[0])
    left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
    return picture.resize(scaled, resize.resample).crop((left, top, left + width, top + height))
