"""Picture files as the model's input."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cimc.data.large_files import room_for
from cimc.data.processors import MODES, load_processor, processed
from cimc.errors import CimcError, first_line
from cimc.inputs.preprocessing import ImageProcessor, Preprocessing, Resize
from cimc.inputs.specs import InputSpec

# Pillow goes by a file's content, and for some other formats it would start a program, such as Ghostscript.
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")


@dataclass(frozen=True)
class EmbeddedPicture:
    """The bytes of a picture file that lies in a table."""

    place: str
    content: bytes

    def __str__(self) -> str:
        return self.place


Picture = Path | EmbeddedPicture


def decode_pictures(
    root: Path | str, files: Sequence[Picture], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> dict[str, np.ndarray]:
    """One NCHW array, by the input's name: floats from the model's own processor, and else 8-bit pixels."""
    name, shape = _layout(root, files, specs, preprocessing)
    pictures = (_upright(file, MODES[shape[0]]) for file in files)
    if preprocessing.processor:
        arrays = _through_processor(pictures, shape, preprocessing.processor, preprocessing)
    else:
        arrays = (_channels_first(_fit(picture, shape[1], shape[2], preprocessing.resize)) for picture in pictures)
    stacked = room_for((len(files), *shape), np.float32 if preprocessing.processor else np.uint8)
    for index, array in enumerate(arrays):
        stacked[index] = array
    return {name: stacked}


def _through_processor(
    pictures: Iterator[Image.Image], shape: tuple[int, ...], record: ImageProcessor, preprocessing: Preprocessing
) -> Iterator[np.ndarray]:
    """What the processor gives, unless the user has chosen another size or another normalisation."""
    processor, own, wanted = load_processor(record), record.normalization, preprocessing.normalization
    for picture in pictures:
        values = processed(processor, picture)
        if values.shape == shape and wanted == own:
            yield values
        elif wanted is None:
            raise CimcError(
                f"the model's processor gives pictures of {list(values.shape)}, and the model takes {list(shape)}",
                "compile for the processor's size, or give --normalize",
            )
        elif values.shape == shape and own:
            yield wanted.apply(own.undo(values[None]), "pictures")[0]
        else:
            yield wanted.apply(_channels_first(_fit(picture, shape[1], shape[2], None))[None], "pictures")[0]


def _upright(file: Picture, mode: str) -> Image.Image:
    with _opened(file) as stored:
        if stored.mode.startswith(("I", "F")):  # Pillow would clip these at 255
            raise CimcError(f"{file} has more than 8 bits a pixel", "scale the data and save it as a float .npz")
        return ImageOps.exif_transpose(stored).convert(mode)


def _channels_first(picture: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)


def _layout(
    root: Path | str, files: Sequence[Picture], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[str, tuple[int, ...]]:
    """The input's name, and its channels, height and width."""
    if specs is not None:
        shape = tuple(specs[0].shape[axis] for axis in (0, 3, 1, 2)) if specs[0].channels_last else specs[0].shape
        if len(specs) != 1 or len(shape) not in (2, 4) or (len(shape) == 4 and shape[1] not in MODES):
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
    return "x" if specs is None else specs[0].name, (1 if grey and not preprocessing.processor else 3, *size)


@contextmanager
def _opened(file: Picture) -> Iterator[Image.Image]:
    try:
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file.content), formats=_FORMATS) as picture:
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
