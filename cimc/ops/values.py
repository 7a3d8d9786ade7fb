"""What a value of the graph is: real, codes, or fixed point."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from cimc.ops.quantizer import Quantizer


class HasFractionBits(Protocol):
    fraction_bits: int


@dataclass(frozen=True)
class ValueType:
    """Every type travels in real units. It says on which grid the values lie, and which op sets that grid's step."""

    shape: tuple[int, ...] | None = field(default=None, compare=False, kw_only=True)  # at the captured size


@dataclass(frozen=True)
class Real(ValueType):
    """Any float. `given` ones come from inputs or constants by exact steps, and so are equal in every engine."""

    given: bool = False

    def __str__(self) -> str:
        return "real"


@dataclass(frozen=True)
class Codes(ValueType):
    """Whole multiples of a quantizer's step, within its width. Arrays take these."""

    quantizer: "Quantizer"

    def __str__(self) -> str:
        return f"codes<{self.quantizer.type_name()}, step={self.quantizer.step().item():.4g}>"


@dataclass(frozen=True)
class Fixed(ValueType):
    """Whole multiples of a power of two. In a `joined` one, a given value has been added or concatenated."""

    source: HasFractionBits
    joined: bool = False

    def __str__(self) -> str:
        return f"fixed<step=2^{-self.source.fraction_bits}>"
