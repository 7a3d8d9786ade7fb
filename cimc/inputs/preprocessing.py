"""How a user's data becomes what the model takes. A build stores this, and the runtime uses it without torch."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.settings import Record

_NORMALIZE_FORMS = "none, unit, imagenet, or MEAN:STD such as 0.5:0.25 or 0.49,0.48,0.45:0.25,0.24,0.26"


class Normalization(Record):
    """`(pixel / divisor - mean) / std`, with one mean and std for all channels or one for each."""

    divisor: float = 255.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    order: tuple[int, ...] = ()  # the picture's channel for each of the model's, such as (2, 1, 0) for BGR

    @property
    def channels(self) -> int:
        return max(len(self.mean), len(self.std), len(self.order))

    def apply(self, pixels: np.ndarray, name: str) -> np.ndarray:
        """Normalise a batch whose channels come first."""
        if (
            self.divisor == 255
            and pixels.dtype != np.uint8
            and pixels.size
            and not 0 <= pixels.min() <= pixels.max() < 256
        ):
            raise CimcError(
                f"input {name} holds integers from {pixels.min()} to {pixels.max()}, which are not 8-bit pixels",
                "scale the data yourself and save it as float32",
            )
        channels = pixels.shape[1] if pixels.ndim > 2 else 1
        if self.channels not in (1, channels):
            raise CimcError(
                f"the normalisation has {self.channels} channels, and input {name} has {channels}",
                "give --normalize one MEAN:STD pair, or one value for each channel",
            )
        mean, std = self._by_channel(pixels.ndim)
        pixels = pixels[:, list(self.order)] if self.order else pixels
        return (pixels.astype(np.float32) / np.float32(self.divisor) - mean) / std

    def undo(self, values: np.ndarray) -> np.ndarray:
        """The 8-bit pixels of a normalised batch."""
        mean, std = self._by_channel(values.ndim)
        pixels = np.rint((values * std + mean) * self.divisor).clip(0, 255).astype(np.uint8)
        return pixels[:, np.argsort(self.order)] if self.order else pixels

    def _by_channel(self, axes: int) -> list[np.ndarray]:
        return [np.array(values, np.float32).reshape(-1, *[1] * (axes - 2)) for values in (self.mean, self.std)]

    def refuse_raw_pixels(self, values: np.ndarray, name: str) -> None:
        """Floats are used as they are, so they must not be what this would still have to scale."""
        reach = max(255 / self.divisor, *self.mean) / min(self.std)
        if values.size and 8 * reach < values.max() <= 255 and values.min() >= 0:
            raise CimcError(
                f"input {name} holds floats up to {values.max():g}, and normalised pixels end at {reach:.3g}",
                "floats are used as they are: save raw pixels as uint8, or normalise them yourself",
            )


class Resize(Record):
    """How a build of format 1 scales a picture file before it crops the centre. Sizes are in pixels, height first."""

    size: int | tuple[int, int]  # one number is the shorter side, with the aspect ratio kept
    crop: tuple[int, int]
    resample: int = 2  # Pillow's filter number: 2 is bilinear, 3 bicubic


class ImageProcessor(Record):
    """A transformers image processor, which makes the model's input from a picture file."""

    kind: str  # its class in transformers
    settings: str  # its arguments, as JSON
    normalization: Normalization | None = None  # what it does to single pixels


class Tokenizer(Record):
    """A transformers tokenizer, which turns text into token numbers."""

    # What `save_pretrained` writes, by file name; SentencePiece's models in base64.
    files: dict[Annotated[str, Field(pattern=r"^[\w-][\w.-]*\.(json|txt|codes|model|spm)$")], str] = Field(
        default_factory=dict
    )
    definition: str = ""  # a build of format 1 has only this, the text of tokenizer.json
    pad_id: int = 0
    max_length: int | None = None
    next_token: bool = False  # a language model: texts are joined, cut into windows and labelled with the next token


class Preprocessing(Record):
    """What is known about a model's data. The default knows nothing."""

    normalization: Normalization | None = None
    resize: Resize | None = None
    processor: ImageProcessor | None = None
    tokenizer: Tokenizer | None = None
    classes: tuple[str, ...] = ()  # names, in the order of the model's outputs

    def with_normalize(self, spec: str) -> Self:
        """A copy with the normalisation that `--normalize` names."""
        return self.model_copy(update={"normalization": _parse_normalization(spec)})

    def prepare(self, array: np.ndarray, spec: InputSpec) -> np.ndarray:
        """Turn a batch into the layout, dtype and scale that the model takes."""
        array = arrange(np.asarray(array), spec)
        spec.check(array.shape)
        if array.dtype.kind not in "biuf":
            raise CimcError(f"input {spec.name} holds {array.dtype.name} values", "save it as an array of real numbers")
        wanted = np.dtype(spec.dtype)
        if wanted.kind == "f" and array.dtype.kind in "iu":
            if self.normalization is None:
                raise CimcError(
                    f"input {spec.name} holds integers ({array.dtype.name}), and the model takes {spec.dtype}",
                    f"compile with --normalize, as the model was trained: {_NORMALIZE_FORMS}",
                )
            if spec.channels_last and self.normalization.channels != array.shape[1]:
                array = self.normalization.apply(array.swapaxes(1, 3), spec.name).swapaxes(1, 3)
            else:
                array = self.normalization.apply(array, spec.name)
        elif wanted.kind == "f" and self.normalization and len(spec.shape) == 4:
            self.normalization.refuse_raw_pixels(array, spec.name)
        with np.errstate(over="ignore", invalid="ignore"):
            prepared = np.asarray(array, dtype=wanted, order="C")
        if not np.isfinite(prepared if wanted.kind == "f" else array).all():
            raise CimcError(f"input {spec.name} holds NaN or infinite values", "remove or repair those samples")
        if wanted.kind != "f" and array.dtype != wanted and not np.array_equal(prepared, array):
            raise CimcError(
                f"input {spec.name} holds {array.dtype.name} values that are not {spec.dtype}, which the model takes",
                f"save it as {spec.dtype}",
            )
        return prepared


def arrange(array: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Put a batch of images into the model's layout, if it has another one that leaves no doubt."""

    def fits(candidate: np.ndarray) -> bool:
        return candidate.ndim == len(spec.shape) and all(
            axis in spec.free or candidate.shape[axis] == spec.shape[axis] for axis in range(1, candidate.ndim)
        )

    if fits(array) or array.ndim < 2:
        return array
    candidates = []
    if spec.channels_last:
        if array.ndim in (3, 4):
            candidates.append(array[..., None] if array.ndim == 3 else array.transpose(0, 2, 3, 1))
    elif len(spec.shape) == 4:
        if array.ndim == 4 and spec.shape[1] <= 4:
            candidates.append(array.transpose(0, 3, 1, 2))
        if array.ndim == 3 and spec.shape[1] == 1:
            candidates.append(array[:, None])
        if array.ndim == 2 and spec.shape[1] == 1 and array.shape[1] == math.prod(spec.shape[1:]):
            candidates.append(array.reshape(len(array), *spec.shape[1:]))
    # Colours that come last are not flattened: the order that the model expects them in is unknown.
    elif len(spec.shape) == 2 and 1 not in spec.free and array.shape[3:] not in ((3,), (4,)):
        candidates.append(array.reshape(len(array), math.prod(array.shape[1:])))
    return next(filter(fits, candidates), array)


def _parse_normalization(text: str) -> Normalization:
    named = {
        "none": Normalization(divisor=1.0),
        "unit": Normalization(),
        "imagenet": Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    }
    if (word := text.strip().lower()) in named:
        return named[word]
    try:
        mean, std = (tuple(float(value) for value in half.split(",")) for half in text.split(":"))
    except ValueError:
        raise CimcError(f"cannot read --normalize {text}", f"give {_NORMALIZE_FORMS}") from None
    if len(mean) != len(std) and min(len(mean), len(std)) > 1:
        raise CimcError(f"--normalize {text} has {len(mean)} means and {len(std)} deviations", "give as many of each")
    if not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        raise CimcError(f"--normalize {text} needs finite numbers and a STD above 0", f"give {_NORMALIZE_FORMS}")
    if max(mean) > 1:
        raise CimcError(
            f"--normalize {text} has a mean above 1, and it applies after pixels are divided by 255",
            "divide MEAN and STD by 255, and write decimals with a point",
        )
    return Normalization(mean=mean, std=std)
