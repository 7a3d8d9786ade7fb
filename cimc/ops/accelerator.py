"""An array layer on a GPU. In training, nothing here reads a value back to the host."""

import importlib.util
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise, fixed_point, spread_before_rounding
from cimc.kernels.patches import Window, addresses
from cimc.kernels.tiling import Block, diagonal, most_copies, tiles_of, weights_of
from cimc.ops.gains import Gains
from cimc.ops.proxy import sampled_positions
from cimc.ops.quantizer import Quantizer
from cimc.target import AnalogTarget, Encoding

DEVICES = ("cuda",)
_HEIGHT, _DEPTH, _WIDEST = 64, 64, 64
_LARGEST_WIDE_CELL = 127 * 257  # that two signed bytes hold


def takes(target: AnalogTarget, input_bits: int, device: torch.device) -> bool:
    """Whether the Triton kernel can run a layer. Any other goes through the CPU's kernel, with the same bits."""
    return device.type in DEVICES and input_bits <= 8 and _suits(target)


@cache
def _suits(target: AnalogTarget) -> bool:
    device = target.device
    physics = (
        device.changes_cells or device.ir_drop or device.adc_gain or device.adc_offset or target.array.noisy_idle_cells
    )
    narrow = target.dac.bits < 8 and target.adc.bits <= 22 and not any(map(target.dac.limits, target.dac.levels))
    return narrow and not physics and target.encoding == Encoding() and importlib.util.find_spec("triton") is not None


@dataclass(frozen=True)
class _Layout:
    """What follows from a layer's shape alone. It is copied to the device once."""

    edges: Tensor
    owners: Tensor  # [part, column]: the tile's entry in the flattened tables of `Gains`
    streams: Tensor
    dac_levels: Tensor
    adc_levels: Tensor
    row_tile_of: Tensor  # for each row


@cache
def _layout(
    blocks: tuple[Block, ...], rows: int, weight_bits: int, target: AnalogTarget, device: torch.device
) -> _Layout:
    tiles, cells = tiles_of(list(blocks), weight_bits, target, lambda cell, block: (1, 1)), target.cells(weight_bits)
    tables = np.zeros((4, tiles[-1].part + 1, tiles[-1].column_slice.stop), np.int64)
    for index, tile in enumerate(tiles):
        width = tile.block.columns
        tables[:, tile.part, tile.column_slice] = np.broadcast_arrays(
            tile.cell * len(blocks) + index // cells, index, np.arange(width), width
        )
    edges = np.array([*sorted({block.row % rows for block in blocks}), rows], np.int32)
    row_tile_of = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    values = edges, tables[0], tables[1:], np.float64(target.dac.levels), np.float64(target.adc.levels), row_tile_of  # type: ignore[arg-type]
    return _Layout(*(torch.from_numpy(np.ascontiguousarray(each)).to(device) for each in values))


@lru_cache(maxsize=256)
def _addresses(
    batch: int, space: tuple[int, ...], channels: int, window: Window, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    bases, offsets, _ = addresses(batch, space, channels, window)
    return (
        torch.from_numpy(bases).to(device),
        torch.arange(len(bases), device=device),
        torch.from_numpy(offsets).to(device),
    )


class Product:
    """One call of a layer: its input codes and its gains, and then the cells that `program` or `adopt` gives it."""

    def __init__(
        self,
        x: Tensor,
        source: Quantizer,
        weights: Quantizer,
        gains: Gains,
        window: Window,
        blocks: list[Block],
        rows: int,
    ) -> None:
        self.target, self.source, self.weights, self.window, self.blocks = gains.target, source, weights, window, blocks
        self.layout = layout = _layout(tuple(blocks), rows, weights.bits, gains.target, x.device)
        rank = len(window.kernel)
        codes = (x.detach().movedim(-1 - rank, -1) / source.step().detach()).round_().clamp_(*source.codes)
        self.poison = codes.sum() * 0  # an integer has no NaN, so this carries one to the output
        sides = [side for pad in reversed(window.padding) for side in (pad, pad)]
        self.codes = functional.pad(codes.to(torch.int8 if source.signed else torch.uint8), [0, 0, *sides]).contiguous()
        leading, space = self.codes.shape[: -1 - rank], tuple(self.codes.shape[codes.ndim - 1 - rank : -1])
        self.bases, self.ids, self.offsets = _addresses(math.prod(leading), space, codes.shape[-1], window, x.device)
        self.shape = (*leading, *window.positions(codes.shape[codes.ndim - 1 - rank : -1]), layout.owners.shape[1])
        dac, adc = (
            _nearest(*each).flatten()[layout.owners]
            for each in ((gains.log_dac, layout.dac_levels), (gains.log_adc, layout.adc_levels))
        )
        self.copies = gains.copies.flatten()[layout.owners]
        self.scales, self.gains = (dac * self.copies).int(), (adc / self.target.adc.divisor).float()
        steps = weights.step().detach().double() * source.step().detach().double()
        self.units = (steps / (dac * self.copies * adc / self.target.adc.divisor)).float()

    @torch.no_grad()
    def program(self, filters: Tensor, share: float) -> Tensor:
        """Draw a chip with `share` of the target's noise. Returns each weight's error in steps, shaped as filters."""
        target, count = self.target, self.target.cells(self.weights.bits)
        codes = (filters / self.weights.step_for(filters)).round_().movedim(1, -1).flatten(1)
        magnitudes, sigma = codes.abs().int(), share * target.noise.programming * target.cell.largest
        cells = torch.stack(
            [(magnitudes >> cell * target.cell.bits & target.cell.largest) * codes.sign() for cell in range(count)]
        )
        self.steps, greatest = 1, target.cell.largest
        if sigma:
            self.steps, greatest = fixed_point(sigma, max(most_copies(block, target) for block in self.blocks), target)
            copies = self.copies.view(-1, count, len(codes)).permute(1, 2, 0)
            spread = spread_before_rounding(self.steps * sigma * copies.rsqrt())[..., self.layout.row_tile_of]
            greatest = min(greatest, _LARGEST_WIDE_CELL)
            cells = (
                torch.addcmul(cells * self.steps, torch.randn_like(cells), spread).round_().clamp_(-greatest, greatest)
            )
        self.cells = cells.to(torch.int8 if greatest < 128 else torch.int16)
        self.read_step, self.seed = (
            ReadNoise(share * target.noise.read).step,
            torch.randint(2**62, (1,), device=codes.device),
        )
        held = sum(cells[cell] * (2 ** (cell * target.cell.bits) / self.steps) for cell in range(count))
        return (held - codes).view(len(codes), *self.window.kernel, -1).movedim(-1, 1)

    def adopt(self, arrays: Arrays, noise: ReadNoise) -> Self:
        """Take a chip that the host has programmed, so that a seed gives the same chip on every device."""
        device, rows = self.codes.device, len(self.layout.row_tile_of)
        if device not in arrays.packed:
            dense = np.zeros((arrays.tiles[-1].cell + 1, arrays.columns, rows), np.int16)
            for tile, cells in zip(arrays.tiles, arrays.cells, strict=True):
                dense[tile.cell][weights_of(tile.block, rows)] = diagonal(cells, -(-tile.block.rows // rows))
            held = dense.astype(np.int8) if np.abs(dense).max() < 128 else dense.clip(max=_LARGEST_WIDE_CELL)
            arrays.packed[device] = torch.from_numpy(held).to(device)
        self.cells, self.steps, self.read_step = arrays.packed[device], arrays.steps, noise.step
        self.seed = torch.full((1,), noise.seed, device=device)
        return self

    def weighted(self) -> Tensor:
        return self._output(0, self.units)

    def rescaled(self, integers: IntegerRescale) -> Tensor:
        multiplier, offset, shift = integers.right_shift_form
        factors, rescale = (
            torch.from_numpy(each).to(self.codes.device) for each in (multiplier, np.stack([offset, shift]))
        )
        return self._output(1, factors, rescale, (integers.low, integers.high))

    def gradients(self, grad: Tensor, shape: torch.Size) -> list[Tensor]:
        """Those of `GainResiduals`."""
        positions, size = len(self.bases), sampled_positions(len(self._places()) * self.units.numel())
        ids = self.ids if positions <= size else torch.randint(positions, (size,), device=grad.device)
        residuals = grad.new_empty(2, len(ids), *self.units.shape)
        self._launch(2, residuals, self.bases[ids], ids, self.units)
        by_column = (residuals * grad.reshape(positions, 1, -1)[ids]).sum(1).flatten(1) * (positions / len(ids))
        return list(
            grad.new_zeros(2, math.prod(shape)).index_add_(1, self.layout.owners.flatten(), by_column).view(2, *shape)
        )

    def _places(self) -> list[int]:
        return self.target.pulse_places(self.source.bits, self.source.signed)

    def _output(
        self, mode: int, factors: Tensor, rescale: Tensor | None = None, limits: tuple[int, int] = (0, 0)
    ) -> Tensor:
        out = self.units.new_empty(self.shape)
        self._launch(mode, out, self.bases, self.ids, factors, rescale, limits)
        return out.movedim(-1, -1 - len(self.window.kernel)) + self.poison

    def _launch(
        self,
        mode: int,
        out: Tensor,
        bases: Tensor,
        ids: Tensor,
        factors: Tensor,
        rescale: Tensor | None = None,
        limits: tuple[int, int] = (0, 0),
    ) -> None:
        target, layout, (cells, columns, rows) = self.target, self.layout, self.cells.shape
        width = columns // self.window.groups
        strip = min(_WIDEST, max(16, 1 << (width - 1).bit_length()))
        programs = -(-len(bases) // _HEIGHT) * self.window.groups * -(-width // strip)
        tensors = (
            self.codes,
            bases,
            ids,
            self.offsets,
            self.cells,
            layout.edges,
            self.scales,
            self.gains,
            factors,
            layout.streams,
        )
        sizes = len(bases), rows, width, columns, len(layout.edges) - 1
        numbers = 1 / self.steps, self.read_step, *map(float, target.adc.codes), *limits
        constants = (
            mode,
            cells,
            target.cell.bits,
            len(self._places()),
            target.dac.bits,
            self.cells.dtype == torch.int16,
            self.read_step > 0,
        )
        launch(
            programs,
            *tensors,
            ids if rescale is None else rescale,
            self.seed,
            out,
            *sizes,
            *numbers,
            *constants,
            _HEIGHT,
            strip,
            _DEPTH,
        )


def launch(programs: int, codes: Tensor, *arguments: Any) -> None:
    from cimc.kernels.gpu import product

    # A fused multiply-add rounds once where the other engines round twice.
    with torch.cuda.device(codes.device if codes.is_cuda else -1):
        product[(programs,)](codes, *arguments, enable_fp_fusion=False)


def _nearest(latent: Tensor, levels: Tensor) -> Tensor:
    return levels[torch.bucketize(latent.detach().double().exp(), (levels[1:] + levels[:-1]) / 2)]
