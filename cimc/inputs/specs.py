"""What a compiled model takes as input."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from cimc import limits
from cimc.errors import CimcError
from cimc.settings import Record


class InputSpec(Record):
    """One tensor input: its name, its NumPy dtype, the shape it was captured at, and the sizes it may take."""

    name: str
    dtype: Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128))$")] = "float32"
    shape: tuple[int, ...]
    # axis -> least and greatest size; other axes are fixed
    free: dict[int, tuple[int, int | None]] = Field(default_factory=dict)

    def model_post_init(self, _: Any) -> None:
        limits.INPUT.check(math.prod(self.shape[1:]), f"one sample of input {self.name}")

    @property
    def channels_last(self) -> bool:
        """Whether it is a batch of pictures as [batch, height, width, channel], as models from TensorFlow take them."""
        return len(self.shape) == 4 and self.shape[3] in (1, 3, 4) and min(self.shape[1:3]) > 4

    def pattern(self) -> str:
        """The shape, with `?` for a free axis."""
        return "[" + ",".join("?" if axis in self.free else str(size) for axis, size in enumerate(self.shape)) + "]"

    def check(self, shape: Sequence[int]) -> None:
        """Refuse a shape that the model does not take."""
        given = f"input {self.name} has shape {list(shape)}"
        fixed = [axis for axis in range(len(self.shape)) if axis not in self.free]
        if len(shape) != len(self.shape) or any(shape[axis] != self.shape[axis] for axis in fixed):
            order = "after" if self.channels_last else "before"
            raise CimcError(
                f"{given}, and the model takes {self.pattern()}",
                f"put the batch first and channels {order} height and width, or compile for this shape",
            )
        for axis, (least, greatest) in self.free.items():
            if shape[axis] < least or (greatest is not None and shape[axis] > greatest):
                sizes = f"{least} or more" if greatest is None else f"{least} to {greatest}"
                raise CimcError(f"{given}, and axis {axis} must be {sizes}", "compile the model for this shape")


class InputStatistics(Record):
    """Of all the values in a sample of one input."""

    mean: float
    std: float
    least: float
    greatest: float

    def __str__(self) -> str:
        return f"values from {self.least:.3g} to {self.greatest:.3g} (mean {self.mean:.2g}, deviation {self.std:.2g})"


def check_guess(guessed_scales: Mapping[str, float], inputs: Mapping[str, np.ndarray]) -> None:
    """Refuse real inputs that lie far from those that calibration had to make up."""
    for name, guess in guessed_scales.items():
        scale = root_mean_square(inputs[name])
        if scale > 3 * guess or 0 < scale < guess / 8:
            raise CimcError(
                f"input {name} has a root mean square of {scale:.3g}, and calibration without data guessed {guess:.3g}",
                "compile again with --data, or train the build, which recalibrates it",
            )


def root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))
