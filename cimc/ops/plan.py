"""What the user has ordered for a layer, and what the passes have decided."""

from typing import Annotated, Literal

from pydantic import Field

from cimc.hardware.target import Bits, Count
from cimc.settings import Settings

MOST_COLUMN_COPIES = 64

ColumnCopies = Annotated[int, Field(strict=True, ge=1, le=MOST_COLUMN_COPIES)]


class Pins(Settings):
    """What the user fixed for a layer. Neither the passes nor training change it."""

    placed: Literal["array", "digital"] | None = None
    input_bits: Annotated[Bits | Literal["float"] | None, Field(union_mode="left_to_right")] = None
    weight_bits: Annotated[Bits | Literal["float"] | None, Field(union_mode="left_to_right")] = None
    dac_level: Count | None = None
    adc_level: Count | None = None
    copies: Count | None = None  # of its rows
    column_copies: ColumnCopies | None = None
    tile_rows: Count | None = None  # at most; shorter tiles take more arrays, and leave room for more row copies
    positions: tuple[Count, ...] | None = None  # neighbouring outputs that one read gives, along each axis
    replicas: Count | None = None
    array_kind: str | None = None  # one of the target's `kinds`, or "main"


class LayerPlan(Settings):
    """What the passes decided for a layer, its pins included. In training, its quantizers may be wider for a while."""

    sensitivity: float | None = None  # its LGVR
    input_bits: Bits | None = None  # None is float
    weight_bits: Bits | None = None
    reason: str = ""  # why it stays off the arrays
    tile_rows: Count | None = None
    row_copies: Count | None = None  # at most; None is as many as fit
    column_copies: ColumnCopies = 1  # dithered; those that do not fit side by side go to further arrays
    positions: tuple[Count, ...] = ()  # as in the pins; none is one output a read
    replicas: Count = 1  # of all its tiles, which take turns at the reads
    array_kind: str | None = None  # None is the main kind
    centred: bool = False  # its arrays get each channel's codes less their mean
    isolated: bool = False  # it holds another layer's huge channels, and is no part of the plain mapping
    fixed: tuple[str, ...] = ()  # the widths that the search must leave as they are
    budgeted: bool = False  # a budget chose all this, so training may spend no more
