"""A layer on arrays: its parameters, its plan, its tile map and its mode."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor

from cimc.errors import CimcError
from cimc.hardware.target import MOST_BITS, AnalogTarget, held_bits
from cimc.kernels.adc import accumulator_gain
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.patches import Patches, code_type, patches_of
from cimc.kernels.positions import Shifts
from cimc.kernels.tile_map import MappedTile, Place, TileMap, fits
from cimc.kernels.tiling import Block, Tile, dithered, split_cells, spread, weights_of
from cimc.ops import array_product
from cimc.ops.execution import Mode
from cimc.ops.gains import Gains
from cimc.ops.layer import Layer
from cimc.ops.memo import Memo
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale, with_gradient
from cimc.ops.rounding import encoded
from cimc.ops.values import Real, ValueType

if TYPE_CHECKING:
    from cimc.emit.writer import OnnxWriter

_LISTED_TILES = 12  # in IR text


@dataclass(frozen=True)
class Rectangle:
    """One digit of a mapped tile: cells that are programmed and read together."""

    mapped: MappedTile
    copies: list[Tile]  # side by side
    place: Place | None
    block: Block  # of one copy; with several positions a read, that is larger than the tiles' own

    @property
    def rows(self) -> int:
        return self.block.rows * self.copies[0].copies

    @property
    def columns(self) -> int:
        return self.block.columns * len(self.copies)


@dataclass(eq=False, repr=False, kw_only=True)
class ArrayLayer(Layer):
    """The chip's arithmetic forward, and proxy gradients backward. Its `mode` says how much of the chip it computes."""

    kind = "array_layer"
    trained_settings = ("plan", "tile_map", "centres")  # type: ignore[assignment]

    target: AnalogTarget
    source: Quantizer = field()
    weight_quantizer: Quantizer = field()
    tile_map: TileMap | None = None
    gains: Gains | None = None
    rescale: Rescale | None = None
    centres: tuple[FiniteFloat, ...] = ()  # each input channel's mean, in real units, where the plan is `centred`

    def __post_init__(self) -> None:
        self.mode = Mode()
        self.programmed = Memo[array_product.Programmed]()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"mode": replace(self.mode, chip=None)}  # nothing would take a copy off it

    @property
    def drive(self) -> tuple[int, bool]:
        """The width of the codes that reach its arrays, and whether they are signed."""
        return driven_codes(self.source.bits, self.source.signed, bool(self.centres))

    def zero_points(self) -> Tensor | None:
        """The code that is taken off each input channel, as a float; None where the layer is not centred.

        The rescale adds their exact product with the weights, so the cells' errors meet only what is left.
        """
        if not self.centres:
            return None
        step = self.source.step().detach()
        return (_as_tensor(self.centres, step.device) / step).round().clamp(*self.source.codes)

    def tiles(self) -> list[Tile]:
        """As the kernels take them: one for each block, column copy and digit."""
        if not (self.gains and self.tile_map):
            return []
        weights, conversions = self.weight_quantizer, len(self.target.conversion_places(*self.drive))
        return self.gains.tiles(self.tile_map.blocks, weights.bits, weights.column_copies, conversions)

    @property
    def shifts(self) -> Shifts:
        return Shifts(self.window, self.tile_map.positions if self.tile_map else ())

    @property
    def replicas(self) -> int:
        return self.tile_map.replicas if self.tile_map else 1

    def rectangles(self) -> list[Rectangle]:
        """As the arrays hold them: one for each mapped tile and digit."""
        tiles = {(tile.number, tile.column_copy, tile.cell): tile for tile in self.tiles()}
        found, shifts = [], self.shifts
        for mapped in self.tile_map.tiles if self.tile_map and tiles else ():
            for cell in range(self.target.cells(self.weight_quantizer.bits)):
                copies = [tiles[mapped.block, mapped.first_copy + copy, cell] for copy in range(mapped.column_copies)]
                place = mapped.places[cell] if cell < len(mapped.places) else None
                found.append(Rectangle(mapped, copies, place, shifts.block(copies[0].block)))
        return found

    def set_bits(self, input_bits: int | None = None, weight_bits: int | None = None) -> None:
        if self.gains and self.mode.bit_aligned and weight_bits and weight_bits != self.weight_quantizer.bits:
            self.gains.follow_weight_bits(self.weight_quantizer.bits, weight_bits)
        if self.gains and self.mode.bit_aligned and input_bits and input_bits != self.source.bits:
            # Pulses shrink only once the whole input is narrower than one of them.
            widest = MOST_BITS if self.target.encoding.conversion == "once" else self.target.dac.bits
            signed = self.source.signed
            old, new = (min(held_bits(bits, signed) - signed, widest) for bits in (self.source.bits, input_bits))
            for cell in range(len(self.gains.copies)):
                self.gains.scale(cell, old - new)
        super().set_bits(input_bits, weight_bits)

    def forward(self, x: Tensor, as_codes: bool = False) -> Tensor:
        """`x` is in real units, or codes as integers. `as_codes` allows the result to be codes, which saves time."""
        if self.training or not (self.rescale and self.mode.bit_aligned):
            return self.in_float(x)
        exact = array_product.rescaled(self, self.rescale, x, as_codes)
        return with_gradient(exact, self.in_float(x)) if torch.is_grad_enabled() else exact

    def in_float(self, x: Tensor) -> Tensor:
        """The layer's real output, with the rescale done in float."""
        value = self.accumulated(x.float() if x.is_floating_point() else x * self.source.step())
        return self.rescale.in_float(value) if self.rescale else value

    def accumulated(self, x: Tensor) -> Tensor:
        """The layer's real value, before any BatchNorm or quantizer that folds into its rescale."""
        filters, quantizer = self.quantized_filters(), self.weight_quantizer
        if self.gains and self.mode.bit_aligned:
            return array_product.with_gradients(self, self.gains, x, filters)
        sigma = quantizer.noise * quantizer.codes[1] * self.mode.noise_share
        if not (self.training and sigma):
            return self.product(x, filters, self.bias).float()
        errors = torch.randn_like(filters) * (sigma * quantizer.step_for(filters))
        bias: Tensor | None = self.bias
        if (zero_points := self.zero_points()) is not None:
            spared = self.times_constant(errors, zero_points * self.source.step().detach())
            bias = -spared if bias is None else bias - spared
        return self.product(x, filters + errors, bias).float()

    def patches(self, x: Tensor) -> Patches:
        """As one position a read sees them."""
        codes, zero_points = self.input_codes(x)
        return patches_of(codes, self.window, zero_points)

    def input_codes(self, x: Tensor) -> tuple[np.ndarray, np.ndarray | None]:
        """With their channels last; and the zero points that are yet to be taken off."""
        self.check_input(x)
        source, x = self.source, x.detach().movedim(self.channel_axis, -1)
        given = self.zero_points()
        zero_points = None if given is None else given.cpu().numpy().astype(code_type(*self.drive))
        if not x.is_floating_point():
            return x.numpy(), zero_points
        kind = code_type(source.bits, source.signed)
        codes = encoded(x.float().contiguous(), source.step().detach(), *source.codes, kind)
        if codes is None:
            raise CimcError(f"the input of {self.name} holds NaN", "check the data, and the layers before it")
        return codes, zero_points

    @torch.no_grad()
    def weight_codes(self) -> np.ndarray:
        """[column, row], with rows by kernel position and then by channel. Of column copies, this is the sum."""
        quantizer = self.weight_quantizer
        filters = quantizer.signs(self.filters()) if quantizer.is_binary else self.filters()
        kind = np.int16 if quantizer.codes[1] + quantizer.column_copies <= 2**15 else np.int32
        codes = encoded(filters.movedim(1, -1).contiguous(), quantizer.step_for(filters), *quantizer.codes, kind)
        if codes is None:
            raise CimcError(f"the weights of {self.name} hold NaN", "go back to weights from before they diverged")
        return codes.reshape(self.columns, self.rows)

    def arrays(self, codes: np.ndarray | None = None) -> Arrays:
        """The tiles as they should be programmed."""
        quantizer, tiles = self.weight_quantizer, self.tiles()
        copies = dithered(self.weight_codes() if codes is None else codes, quantizer.column_copies)
        cells = split_cells(copies, quantizer.bits, self.target)
        values = [
            spread(cells[tile.cell, tile.column_copy][weights_of(tile.block, self.rows)], tile.block) for tile in tiles
        ]
        return Arrays(self.target, *self.drive, tiles, values)

    def units(self, tiles: list[Tile]) -> np.ndarray:
        """float64 [part, column]: the real value of one unit of each accumulator."""
        steps = self.weight_quantizer.step().detach().double().cpu().numpy() * self.source.step().item()
        units = np.zeros((max(tile.part for tile in tiles) + 1, self.columns))
        for tile in tiles:
            units[tile.part, tile.column_slice] = steps[tile.column_slice] / accumulator_gain(tile, self.target)
        return units

    def integers(self) -> IntegerRescale:
        if self.rescale is None:
            raise CimcError(f"{self.name} has no rescale yet", "run the passes through fold-gains")
        bias: Tensor | None = self.bias
        if (share := self.share_of_zero_points()) is not None:
            bias = share if bias is None else share + bias
        return self.rescale.folded(torch.from_numpy(self.units(self.tiles())).to(self.weight.device), bias)

    @torch.no_grad()
    def share_of_zero_points(self) -> Tensor | None:
        """float64 [column]: what centring takes out of the arrays' product, in real units."""
        if (zero_points := self.zero_points()) is None:
            return None
        steps, codes = self.weight_quantizer.step(), self.weight_quantizer.codes_of(self.filters())
        return self.times_constant(codes.double(), zero_points.double()) * steps * self.source.step()

    def result_type(self, *inputs: ValueType) -> ValueType:
        return self.rescale.result_type() if self.rescale else Real()

    def check(self, *inputs: ValueType) -> Iterator[str]:
        yield from super().check(*inputs)
        channels = self.rows // math.prod(self.window.kernel) * self.window.groups
        if self.centres and (len(self.centres) != channels or not can_centre(self.target, self.source.signed)):
            yield f"the centres of {self.name} do not suit its input"
        if not self.tile_map:
            return
        for fault in self.tile_map.faults(self.rows, self.columns, self.window, self.target):
            yield f"the tile map of {self.name} is wrong: {fault}"
            return
        stacks = self.tile_map.stacks(self.window, self.target, self.weight_bits or self.weight_quantizer.bits)
        if not all(fits(stack, self.target) for stack in stacks):
            yield f"what must stand in one array of {self.name} does not fit"
        elif self.tile_map.column_copies != self.weight_quantizer.column_copies:
            yield f"the tile map of {self.name} does not have the column copies of its weights"
        elif self.gains and self.gains.copies.shape[1:] != (len(self.tile_map.blocks),):
            yield f"{self.name} does not have one gain for each block"
        elif self.gains and not self.gains.has_its_trims():
            yield f"{self.name} does not have the gains for each pulse or column that its target has"
        else:
            for rectangle in self.rectangles():
                if not 1 <= (copies := rectangle.copies[0].copies) <= rectangle.mapped.row_copies:
                    yield f"a tile of {self.name} has no room for {copies} row copies"

    def program_settings(self) -> dict[str, Any]:
        return {}  # the program has it by its key

    def to_onnx(self, onnx: "OnnxWriter", *inputs: str) -> str:
        if self.rescale is None:
            raise CimcError(f"{self.name} has no rescale yet", "run the passes through fold-gains")
        accumulators = onnx.array_product(self, onnx.as_codes(self.source, inputs[0]))
        result = onnx.rescaled(self.rescale, accumulators, (-1, *[1] * (onnx.rank - 1)), (self.columns,))
        if self.rank:
            result = onnx.Transpose(result, perm=[0, self.rank + 1, *range(1, self.rank + 1)])
        return onnx.in_units(self.rescale, result)

    def label(self) -> str:
        return "cim." + super().label()

    def details(self) -> list[str]:
        lines, rectangles = super().details(), self.rectangles()
        if self.tile_map and rectangles:
            row_tiles = max(block.row_tile for block in self.tile_map.blocks) + 1
            lines[0] += f" tiles={row_tiles}x{len(self.tile_map.blocks) // row_tiles}"
            if (cells := self.target.cells(self.weight_quantizer.bits)) > 1:
                lines[0] += f"x{cells}"
        lines += map(self._line, rectangles[:_LISTED_TILES])
        if len(rectangles) > _LISTED_TILES:
            lines.append(f"... and {len(rectangles) - _LISTED_TILES} more tiles")
        if self.rescale:
            integers = self.integers()
            multipliers = f"multiplier={integers.multiplier.min()}..{integers.multiplier.max()}"
            lines.append(
                f"rescale: {self.rescale.chain()} {multipliers} shift={integers.shift.min()}..{integers.shift.max()}"
            )
        return lines

    def _line(self, rectangle: Rectangle) -> str:
        tile, place = rectangle.copies[0], rectangle.place
        line = f"array {place.array}" if place else "no array yet"
        if place and (place.row or place.column):
            line += f" at {place.row},{place.column}"
        if self.replicas > 1:
            line += f", replica {rectangle.mapped.replica}"
        rows, columns = tile.row_slice, tile.column_slice
        line += f": rows={rows.start}:{rows.stop} columns={columns.start}:{columns.stop} cell={tile.cell}"
        line += f" copies={tile.copies}"
        if self.weight_quantizer.column_copies > 1:
            line += f" column_copies={tile.column_copy}:{tile.column_copy + len(rectangle.copies)}"
        if self.mode.bit_aligned:
            line += f" dac_level={tile.dac_level} adc_level={tile.adc_level}"
            if tile.adc_levels:
                line += f" ({min(tile.adc_levels)}..{max(tile.adc_levels)} by {self.target.adc.gain_per})"
        return line


def can_centre(target: AnalogTarget, signed: bool) -> bool:
    """Unsigned codes, where a sign costs the chip no further pulse."""
    return not signed and target.encoding.inputs == "sign-magnitude" and target.encoding.cells == "differential"


def driven_codes(bits: int, signed: bool, centred: bool) -> tuple[int, bool]:
    """Centred codes need a sign, and have as many pulses as before."""
    return (bits + 1, True) if centred else (held_bits(bits, signed), signed)


@lru_cache(maxsize=1024)
def _as_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """A copy to a GPU waits for it, so it is made once."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32).to(device)
