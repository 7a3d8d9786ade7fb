"""A layer on arrays: the chip's arithmetic forward, and proxy gradients backward."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.errors import CimcError
from cimc.kernels import product
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches, code_type, patches_of
from cimc.kernels.tiling import Block, Tile, blocks_of, diagonal, split_cells, spread, weights_of
from cimc.ops.gains import Gains
from cimc.ops.layer import Layer
from cimc.ops.proxy import ChipProduct, GainResiduals
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale, with_gradient
from cimc.ops.rounding import encoded
from cimc.target import AnalogTarget

_LISTED_TILES = 12  # in IR text


@dataclass
class Chip:
    """One layer's share of a programmed chip: the seed of its cells' errors, and its stream of read noise."""

    seed: tuple[int, ...]
    share: float = 1.0  # of the target's noise
    reads: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.reads = np.random.default_rng([*self.seed, 1])


@dataclass(eq=False, repr=False, kw_only=True)
class ArrayLayer(Layer):
    """Until it is `bit_aligned`, it computes the ideal product of its codes, as it does during QAT."""

    kind = "array_layer"

    target: AnalogTarget
    source: Quantizer = field()
    weight_quantizer: Quantizer = field()
    gains: Gains | None = None
    rescale: Rescale | None = None
    first_array: int | None = None  # its tiles take consecutive arrays
    bit_aligned: bool = False

    def __post_init__(self) -> None:
        self.noise_share = 1.0  # of the target's noise, in training
        self.chip: Chip | None = None
        self._kept: tuple[Any, np.ndarray, Arrays] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None}  # packed cells hold addresses

    def blocks(self) -> list[Block]:
        groups = self.window.groups
        return blocks_of(self.rows, self.columns // groups, groups, self.target)

    def tiles(self) -> list[Tile]:
        return self.gains.tiles(self.blocks(), self.target.cells(self.weight_quantizer.bits)) if self.gains else []

    def set_bits(self, input_bits: int | None = None, weight_bits: int | None = None) -> None:
        if self.gains and self.bit_aligned and weight_bits:
            self.gains.follow_weight_bits(self.weight_quantizer.bits, weight_bits)
        if self.gains and self.bit_aligned and input_bits:
            # Pulses shrink only once the whole input is narrower than one of them.
            old, new = (min(bits - self.source.signed, self.target.dac.bits) for bits in (self.source.bits, input_bits))
            for cell in range(len(self.gains.copies)):
                self.gains.scale(cell, old - new)
        super().set_bits(input_bits, weight_bits)

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if self.training or not (self.rescale and self.bit_aligned):
            return self.in_float(x)
        patches, (arrays, noise) = self.patches(x), self._programmed(None)
        integers = product.rescaled(arrays, patches, self.integers(), noise, _threads())
        exact = self._as_output(integers, patches, x.device) * self.rescale.step()
        return with_gradient(exact, self.in_float(x)) if torch.is_grad_enabled() else exact

    def in_float(self, x: Tensor) -> Tensor:
        """With the rescale in float."""
        value = self.accumulated(x)
        return self.rescale.in_float(value) if self.rescale else value

    def accumulated(self, x: Tensor) -> Tensor:
        """The layer's real value, before any BatchNorm or quantizer that folds into its rescale."""
        filters = self.quantized_filters()
        step = self.weight_quantizer.step_for(filters)
        if not (self.gains and self.bit_aligned):
            sigma = self.weight_quantizer.noise * self.weight_quantizer.codes[1] * self.noise_share
            if self.training and sigma:
                filters = filters + torch.randn_like(filters) * (sigma * step)
            return self.product(x, filters, self.bias).float()
        # Seeded from torch, so that torch.manual_seed governs the noise.
        rng = np.random.default_rng(int(torch.randint(2**62, ())) if self.training else 0)
        if self.training:
            self.gains.keep_in_range()
        arrays, noise = self._programmed(rng if self.training else None)
        patches, units = self.patches(x), self.units(arrays.tiles).astype(np.float32)
        residuals = None
        if torch.is_grad_enabled():
            if self.gains.log_dac.requires_grad or self.gains.log_adc.requires_grad:
                residuals = GainResiduals(arrays, patches, noise, units, rng)
            filters = filters + (self._realised_weights(arrays).to(x.device) - (filters / step).detach().round()) * step
        value = ChipProduct.apply(
            x,
            filters,
            self.gains.log_dac,
            self.gains.log_adc,
            lambda: self._as_output(product.weighted(arrays, patches, units, noise, _threads()), patches, x.device),
            self.product_gradients,
            residuals,
            self.channel_axis,
        )
        return value if self.bias is None else value + self.per_channel(self.bias)

    def patches(self, x: Tensor) -> Patches:
        source = self.source
        channels_last = x.detach().movedim(self.channel_axis, -1).contiguous()
        # The C kernel trusts these sizes.
        channels = self.rows // int(np.prod(self.window.kernel)) * self.window.groups
        if channels_last.shape[-1] != channels or min(self.output_shape(x.shape)[self.channel_axis :]) < 1:
            raise CimcError(f"{self.name} cannot take an input of shape {list(x.shape)}", "check the input's size")
        codes = encoded(channels_last, source.step().detach(), *source.codes, code_type(source.bits, source.signed))
        if codes is None:
            raise CimcError(f"the input of {self.name} holds NaN", "check the data, and the layers before it")
        return patches_of(codes, self.window)

    @torch.no_grad()
    def weight_codes(self) -> np.ndarray:
        """int16 [column, row], with rows by kernel position and then by channel."""
        filters, quantizer = self.filters(), self.weight_quantizer
        codes = (filters / quantizer.step_for(filters)).round_().clamp_(*quantizer.codes)
        if codes.sum().isnan():
            raise CimcError(f"the weights of {self.name} hold NaN", "go back to weights from before they diverged")
        return codes.to(torch.int16).movedim(1, -1).flatten(1).cpu().numpy()

    def arrays(self, codes: np.ndarray | None = None) -> Arrays:
        """The tiles as they should be programmed."""
        cells = split_cells(self.weight_codes() if codes is None else codes, self.weight_quantizer.bits, self.target)
        tiles = self.tiles()
        values = [spread(cells[tile.cell][weights_of(tile.block, self.rows)], tile.block) for tile in tiles]
        return Arrays(self.target, self.source.bits, self.source.signed, tiles, values)

    def units(self, tiles: list[Tile]) -> np.ndarray:
        """float64 [part, column]: the real value of one unit of each accumulator."""
        steps = self.weight_quantizer.step().detach().double().cpu().numpy() * self.source.step().item()
        units = np.zeros((tiles[-1].part + 1, self.columns))
        for tile in tiles:
            gain = tile.dac_level * tile.copies * tile.adc_level / self.target.adc.divisor
            units[tile.part, tile.column_slice] = steps[tile.column_slice] / gain
        return units

    def integers(self) -> IntegerRescale:
        if self.rescale is None:
            raise CimcError(f"{self.name} has no rescale yet", "run the passes through fold-gains")
        return self.rescale.folded(torch.from_numpy(self.units(self.tiles())).to(self.weight.device), self.bias)

    def _programmed(self, fresh: np.random.Generator | None) -> tuple[Arrays, ReadNoise]:
        """The arrays of the programmed chip if there is one, else with errors from `fresh`, else without noise."""
        noise, codes = self.target.noise, self.weight_codes()
        if fresh and not self.chip:
            arrays = self.arrays(codes).with_errors(noise.programming * self.noise_share, self.rows, fresh)
            return arrays, ReadNoise.drawn(noise.read * self.noise_share, fresh)
        # Parameters change in ways that torch does not count, so the cache is checked by value.
        key = self.chip and self.chip.seed, self.tiles(), self.source.type_name(), self.weight_quantizer.bits
        if not (self._kept and self._kept[0] == key and np.array_equal(self._kept[1], codes)):
            arrays = self.arrays(codes)
            if self.chip:
                arrays = arrays.with_errors(noise.programming * self.chip.share, self.rows, np.random.default_rng([*self.chip.seed, 0]))
            self._kept = key, codes, arrays
        return self._kept[2], ReadNoise.drawn(noise.read * self.chip.share, self.chip.reads) if self.chip else product.QUIET

    def _realised_weights(self, arrays: Arrays) -> Tensor:
        """The weights that the cells hold, errors included, in steps and shaped as filters."""
        weights = np.zeros((self.columns, self.rows), np.float32)
        for tile, cells in zip(arrays.tiles, arrays.cells, strict=True):
            place = np.float32(2 ** (tile.cell * self.target.cell.bits) / arrays.steps)
            weights[weights_of(tile.block, self.rows)] += diagonal(cells, -(-tile.block.rows // self.rows)) * place
        return torch.from_numpy(weights).view(self.columns, *self.window.kernel, -1).movedim(-1, 1)

    def _as_output(self, rows: np.ndarray, patches: Patches, device: torch.device) -> Tensor:
        # Axes move in NumPy: autograd forbids in-place changes to a view that a Function made.
        return torch.from_numpy(np.moveaxis(rows.reshape(*patches.shape, self.columns), -1, self.channel_axis)).to(
            device
        )

    def label(self) -> str:
        return "cim." + super().label()

    def details(self) -> list[str]:
        lines, tiles = super().details(), self.tiles()
        if tiles:
            blocks, cells = self.blocks(), tiles[-1].cell + 1
            row_tiles = blocks[-1].row_tile + 1
            lines[0] += f" tiles={row_tiles}x{len(blocks) // row_tiles}" + f"x{cells}" * (cells > 1)
        for index, tile in enumerate(tiles[:_LISTED_TILES]):
            rows, columns = tile.row_slice, tile.column_slice
            place = f"rows={rows.start}:{rows.stop} columns={columns.start}:{columns.stop} cell={tile.cell}"
            gains = f" dac_level={tile.dac_level} adc_level={tile.adc_level}" * self.bit_aligned
            lines.append(f"array {(self.first_array or 0) + index}: {place} copies={tile.copies}{gains}")
        if len(tiles) > _LISTED_TILES:
            lines.append(f"... and {len(tiles) - _LISTED_TILES} more tiles")
        if self.rescale:
            integers = self.integers()
            multipliers = f"multiplier={integers.multiplier.min()}..{integers.multiplier.max()}"
            lines.append(
                f"rescale: {self.rescale.chain()} {multipliers} shift={integers.shift.min()}..{integers.shift.max()}"
            )
        return lines


def _threads() -> int:
    return torch.get_num_threads()
