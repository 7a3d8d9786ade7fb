"""Ops that mark where a language model's graph meets its key-value cache and its optional inputs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from cimc.ops.training_paths import Passthrough


@dataclass(eq=False, repr=False)
class Cached(Passthrough):
    """The keys or the values of one attention layer. With a cache, those of earlier tokens go in front."""

    kind = "cached"

    name: str
    layer: Annotated[int, Field(ge=0, lt=2**16)]
    part: Literal["keys", "values"]

    def forward(self, own: Tensor, other_part: Tensor) -> Tensor:
        """A cache takes both parts at once, so the node holds on to the other."""
        return own

    def details(self) -> list[str]:
        return [f"{self.part} layer={self.layer}"]


@dataclass(eq=False, repr=False)
class OptionalInput(Passthrough):
    """The default of an argument such as `attention_mask`, which a call may replace. The export has no such input."""

    kind = "optional_input"

    name: str  # of the argument

    def forward(self, default: Tensor) -> Tensor:
        return default
