"""A layer on arrays: the chip's arithmetic forward, and proxy gradients backward."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cimc.errors import CimcError
from cimc.hardware.target import MOST_BITS, AnalogTarget
from cimc.kernels import product
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches, code_type, patches_of
from cimc.kernels.programming import programmed
from cimc.kernels.tiling import Tile, diagonal, split_cells, spread, weights_of
from cimc.ops import gpu_product
from cimc.ops.gains import Gains
from cimc.ops.layer import Layer
from cimc.ops.memo import Memo
from cimc.ops.proxy import ChipProduct, GainResiduals, Residuals
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale, with_gradient
from cimc.ops.rounding import encoded

_LISTED_TILES = 12  # in IR text


class Place(NamedTuple):
    array: int
    row: int
    column: int


@dataclass
class Chip:
    """One layer's share of a programmed chip: the seed of its cells' errors, and its stream of read noise."""

    seed: tuple[int, ...]
    share: float = 1.0  # of the target's noise
    age: float | None = None  # in seconds; None is the target's
    reads: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.reads = np.random.default_rng([*self.seed, 1])


@dataclass
class _Programmed:
    arrays: Arrays
    integers: IntegerRescale | None = None  # folded when eval mode first needs them


@dataclass(eq=False, repr=False, kw_only=True)
class ArrayLayer(Layer):
    """Until it is `bit_aligned`, it computes the ideal product of its codes, as it does during QAT."""

    kind = "array_layer"

    target: AnalogTarget
    source: Quantizer = field()
    weight_quantizer: Quantizer = field()
    gains: Gains | None = None
    rescale: Rescale | None = None
    places: tuple[Place, ...] = ()  # of its tiles
    bit_aligned: bool = False

    def __post_init__(self) -> None:
        self.noise_share = 1.0  # of the target's noise, in training
        self.chip: Chip | None = None
        self._kept = Memo[_Programmed]()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"chip": None}  # no block would ever take a copy off the chip

    def tiles(self) -> list[Tile]:
        return self.gains.tiles(self.blocks(self.target), self.weight_quantizer.bits) if self.gains else []

    def set_bits(self, input_bits: int | None = None, weight_bits: int | None = None) -> None:
        if self.gains and self.bit_aligned and weight_bits and weight_bits != self.weight_quantizer.bits:
            self.gains.follow_weight_bits(self.weight_quantizer.bits, weight_bits)
        if self.gains and self.bit_aligned and input_bits and input_bits != self.source.bits:
            # Pulses shrink only once the whole input is narrower than one of them.
            widest = MOST_BITS if self.target.encoding.conversion == "once" else self.target.dac.bits
            old, new = (min(bits - self.source.signed, widest) for bits in (self.source.bits, input_bits))
            for cell in range(len(self.gains.copies)):
                self.gains.scale(cell, old - new)
        super().set_bits(input_bits, weight_bits)

    def forward(self, x: Tensor, as_codes: bool = False) -> Tensor:
        """`x` is in real units, or codes as integers. `as_codes` allows the result to be codes, which saves time."""
        if self.training or not (self.rescale and self.bit_aligned):
            return self.in_float(x)
        kept, noise = self._as_programmed()
        kept.integers = kept.integers or self.integers()
        arrays, integers = kept.arrays, kept.integers
        if on_gpu := self._on_gpu(x):
            exact = on_gpu.adopt(arrays, noise).rescaled(integers) * self.rescale.step()
        else:
            patches = self.patches(x)
            step = 0 if as_codes and x.is_cpu else self.rescale.step()
            rows = product.rescaled(arrays, patches, integers, noise, torch.get_num_threads(), step)
            exact = self._as_output(rows, patches, x.device)
        return with_gradient(exact, self.in_float(x)) if torch.is_grad_enabled() else exact

    def in_float(self, x: Tensor) -> Tensor:
        """With the rescale in float."""
        value = self.accumulated(x.float() if x.is_floating_point() else x * self.source.step())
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
        if self.training:
            self.gains.keep_in_range()
        compute, errors, residuals = self._on_chip(x, filters)
        if errors is not None:  # a cell's error scales with the step, so the step's gradient feels it
            filters = torch.addcmul(filters, errors, step)
        trained = self.gains.log_dac.requires_grad or self.gains.log_adc.requires_grad
        latents = self.gains.log_dac, self.gains.log_adc
        sampled = residuals() if trained and torch.is_grad_enabled() else None
        value = ChipProduct.apply(x, filters, *latents, compute, self.product_gradients, sampled, self.channel_axis)
        return value if self.bias is None else value + self.per_channel(self.bias)

    def _on_chip(
        self, x: Tensor, filters: Tensor
    ) -> tuple[Callable[[], Tensor], Tensor | None, Callable[[], Residuals]]:
        """What computes the product; the cells' errors, where gradients need them; and what samples the residuals."""
        on_gpu = self._on_gpu(x)
        if on_gpu and self.training and not self.chip:
            return on_gpu.weighted, on_gpu.program(filters, self.noise_share), lambda: on_gpu
        # Seeded from torch, so that torch.manual_seed governs the noise.
        rng = np.random.default_rng(int(torch.randint(2**62, ())) if self.training else 0)
        if self.training and not self.chip:
            codes = self.weight_codes()
            arrays = programmed(self.arrays(codes), self.rows, rng, self.noise_share)
            noise = ReadNoise.drawn(self.target.noise.read * self.noise_share, rng)
        else:
            kept, noise = self._as_programmed()
            arrays, codes = kept.arrays, None
        errors = self._cell_errors(arrays, codes).to(x.device) if torch.is_grad_enabled() else None
        if on_gpu:
            return on_gpu.adopt(arrays, noise).weighted, errors, lambda: on_gpu
        patches = self.patches(x)
        units = self.units(arrays.tiles).astype(np.float32)

        def compute() -> Tensor:
            rows = product.weighted(arrays, patches, units, noise, torch.get_num_threads())
            return self._as_output(rows, patches, x.device)

        return compute, errors, lambda: GainResiduals(arrays, patches, noise, units, rng)

    def _on_gpu(self, x: Tensor) -> gpu_product.Product | None:
        if not (self.gains and gpu_product.takes(self.target, self.source.bits, x.device)):
            return None
        self.check_input(x)
        return gpu_product.Product(
            x.float(), self.source, self.weight_quantizer, self.gains, self.window, self.blocks(self.target), self.rows
        )

    def patches(self, x: Tensor) -> Patches:
        self.check_input(x)
        source, x = self.source, x.detach().movedim(self.channel_axis, -1)
        if not x.is_floating_point():
            return patches_of(x.numpy(), self.window)
        kind = code_type(source.bits, source.signed)
        codes = encoded(x.float().contiguous(), source.step().detach(), *source.codes, kind)
        if codes is None:
            raise CimcError(f"the input of {self.name} holds NaN", "check the data, and the layers before it")
        return patches_of(codes, self.window)

    @torch.no_grad()
    def weight_codes(self) -> np.ndarray:
        """int16 [column, row], with rows by kernel position and then by channel."""
        filters, quantizer = self.filters(), self.weight_quantizer
        codes = encoded(filters.movedim(1, -1).contiguous(), quantizer.step_for(filters), *quantizer.codes, np.int16)
        if codes is None:
            raise CimcError(f"the weights of {self.name} hold NaN", "go back to weights from before they diverged")
        return codes.reshape(self.columns, self.rows)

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
            units[tile.part, tile.column_slice] = steps[tile.column_slice] / tile.gain(self.target)
        return units

    def integers(self) -> IntegerRescale:
        if self.rescale is None:
            raise CimcError(f"{self.name} has no rescale yet", "run the passes through fold-gains")
        return self.rescale.folded(torch.from_numpy(self.units(self.tiles())).to(self.weight.device), self.bias)

    def _as_programmed(self) -> tuple[_Programmed, ReadNoise]:
        """On the programmed chip or, where there is none, without noise."""
        if (chip := self.chip) is None:
            return self._kept.get(lambda: _Programmed(self.arrays()), self), product.QUIET

        def program() -> _Programmed:
            rng = np.random.default_rng([*chip.seed, 0])
            return _Programmed(programmed(self.arrays(), self.rows, rng, chip.share, chip.age))

        noise = ReadNoise.drawn(self.target.noise.read * chip.share, chip.reads)
        return self._kept.get(program, self, chip.seed, chip.share, chip.age), noise

    def _cell_errors(self, arrays: Arrays, codes: np.ndarray | None) -> Tensor:
        """How far the weights that the cells hold are from their codes, shaped as filters."""
        errors = torch.from_numpy(self.weight_codes() if codes is None else codes).float().neg_()
        for index, (tile, cells) in enumerate(zip(arrays.tiles, arrays.cells, strict=True)):
            place = 2 ** (tile.cell * self.target.cell.bits)
            part = errors[weights_of(tile.block, self.rows)]
            factor = place * float(arrays.peripheries[index].compensation if arrays.peripheries else 1) / arrays.steps
            part.add_(torch.from_numpy(diagonal(cells, -(-tile.block.rows // self.rows))), alpha=factor)
            if tile.zero:
                part.sub_(place * tile.zero)
        return errors.view(self.columns, *self.window.kernel, -1).movedim(-1, 1)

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
            blocks, cells = self.blocks(self.target), tiles[-1].cell + 1
            row_tiles = blocks[-1].row_tile + 1
            lines[0] += f" tiles={row_tiles}x{len(blocks) // row_tiles}" + f"x{cells}" * (cells > 1)
        for tile, (array, row, column) in zip(tiles[:_LISTED_TILES], self.places, strict=False):
            rows, columns = tile.row_slice, tile.column_slice
            place = f"rows={rows.start}:{rows.stop} columns={columns.start}:{columns.stop} cell={tile.cell}"
            gains = f" dac_level={tile.dac_level} adc_level={tile.adc_level}" * self.bit_aligned
            corner = f" at {row},{column}" * bool(row or column)
            lines.append(f"array {array}{corner}: {place} copies={tile.copies}{gains}")
        if len(tiles) > _LISTED_TILES:
            lines.append(f"... and {len(tiles) - _LISTED_TILES} more tiles")
        if self.rescale:
            integers = self.integers()
            multipliers = f"multiplier={integers.multiplier.min()}..{integers.multiplier.max()}"
            lines.append(
                f"rescale: {self.rescale.chain()} {multipliers} shift={integers.shift.min()}..{integers.shift.max()}"
            )
        return lines
