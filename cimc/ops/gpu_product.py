"""An array layer on a GPU. In training, nothing here reads a value back to the host."""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cimc.hardware.target import AnalogTarget, Encoding
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import LEAST_STEPS, ReadNoise, fixed_point
from cimc.kernels.patches import Window, addresses
from cimc.kernels.tiling import Block, most_copies, tiles_of
from cimc.ops import accelerator
from cimc.ops.gains import Gains
from cimc.ops.proxy import sampled_positions, unclamped_share
from cimc.ops.quantizer import Quantizer

_HEIGHT, _DEPTH, _WIDEST = 64, 64, 128  # of the positions, rows and columns that one program takes
_VECTOR = 16  # bytes
_LARGEST_WIDE_CELL = 127 * 257  # that two signed bytes hold
_WEIGHTED, _RESCALED, _RESIDUALS = range(3)


def takes(target: AnalogTarget, input_bits: int, device: torch.device) -> bool:
    """Whether the Triton kernel can run a layer. Any other goes through the CPU's kernel, with the same bits."""
    return accelerator.runs_on(device) and input_bits <= 8 and _suits(target)


@cache
def _suits(target: AnalogTarget) -> bool:
    physics = target.device.has_errors or target.array.noisy_idle_cells or target.noise.short_term
    even = target.adc.gain_per == "tile" and not target.adc.thresholds
    narrow = target.dac.bits < 8 and target.adc.bits <= 22 and not any(map(target.dac.limits, target.dac.levels))
    return narrow and even and not physics and target.encoding == Encoding()


@dataclass(frozen=True)
class _Layout:
    """What follows from a layer's shape alone. It is copied to the device once."""

    grain: int  # it divides every edge
    edges: Tensor
    owners: Tensor  # [part, column]: the tile's entry in the flattened tables of `Gains`
    streams: Tensor
    constants: Tensor  # the ADC's divisor, the DAC's levels, and the ADC's
    row_tile_of: Tensor  # for each row


@cache
def _layout(
    blocks: tuple[Block, ...],
    rows: int,
    weight_bits: int,
    column_copies: int,
    target: AnalogTarget,
    device: torch.device,
) -> _Layout:
    tiles = tiles_of(blocks, weight_bits, target, lambda cell, block: (1, 1, 1), column_copies)
    tables = np.zeros(
        (4, max(tile.part for tile in tiles) + 1, max(tile.column_slice.stop for tile in tiles)), np.int64
    )
    for index, tile in enumerate(tiles):
        width = tile.block.columns
        tables[:, tile.part, tile.column_slice] = np.broadcast_arrays(
            tile.owner[0] * len(blocks) + tile.owner[1], index, np.arange(width), width
        )
    edges = np.array([*sorted({block.row % rows for block in blocks}), rows], np.int32)
    row_tile_of = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    constants = np.array([target.adc.divisor, *target.dac.levels, *target.adc.levels], np.float64)
    values = edges, tables[0], tables[1:], constants, row_tile_of
    return _Layout(math.gcd(*edges), *(torch.from_numpy(np.ascontiguousarray(each)).to(device) for each in values))


@dataclass(frozen=True)
class _Addresses:
    """In the padded codes of one size of input."""

    size: int
    starts: Tensor  # of each line: the channels along the last spatial axis
    bases: Tensor
    ids: Tensor
    offsets: Tensor


@lru_cache(maxsize=1024)
def _addresses(batch: int, space: tuple[int, ...], channels: int, window: Window, device: torch.device) -> _Addresses:
    padded = tuple(size + 2 * pad for size, pad in zip(space, window.padding, strict=True))
    bases, offsets, _ = addresses(batch, padded, channels, window)
    inside = (slice(pad, pad + size) for size, pad in zip((*space[:-1], 1), window.padding, strict=False))
    places = np.arange(batch * math.prod(padded)).reshape(batch, *padded)
    values = places[(slice(None), *inside)].ravel() * channels, bases, np.arange(len(bases)), offsets
    return _Addresses(places.size * channels, *(torch.from_numpy(each).to(device) for each in values))


class Product:
    """One call of a layer: its input codes and its gains, and then the cells that `program` or `adopt` gives it."""

    def __init__(
        self,
        x: Tensor,
        source: Quantizer,
        weights: Quantizer,
        gains: Gains,
        window: Window,
        blocks: tuple[Block, ...],
        rows: int,
        zero_points: Tensor | None,
    ) -> None:
        self.signed = source.signed or zero_points is not None
        self.target, self.source, self.window, self.blocks = gains.target, source, window, blocks
        self.weight_bits, self.column_copies, self.copies = weights.bits, weights.column_copies, gains.copies
        self.layout = _layout(blocks, rows, weights.bits, weights.column_copies, gains.target, x.device)
        with torch.no_grad():
            self.weight_steps, input_step = weights.step(), source.step()
            self._encode(x.movedim(-1 - len(window.kernel), -1).contiguous(), input_step)
            if zero_points is not None:
                self.codes.view(-1, len(zero_points)).sub_(zero_points.to(torch.int8))
            self._realise(gains, input_step)

    def _encode(self, x: Tensor, step: Tensor) -> None:
        split = x.ndim - 1 - len(self.window.kernel)
        leading = x.shape[:split]
        space = tuple(x.shape[split:-1])
        channels = x.shape[-1]
        self.addresses = at = _addresses(math.prod(leading), space, channels, self.window, x.device)
        self.shape = (*leading, *self.window.positions(space), self.layout.owners.shape[1])
        self.run = _VECTOR if math.gcd(channels // self.window.groups, self.layout.grain) % _VECTOR == 0 else 1
        self.codes = x.new_zeros(at.size, dtype=torch.int8 if self.signed else torch.uint8)
        self.poison = x.new_zeros(1)
        tensors = x, step, at.starts, self.codes, self.poison
        numbers = x.numel(), math.prod(space[-1:]) * channels, *map(float, self.source.codes)
        accelerator.launch("encode", accelerator.blocks(x.numel()), *tensors, *numbers, BLOCK=accelerator.BLOCK)

    def _realise(self, gains: Gains, input_step: Tensor) -> None:
        """Round the latent gains to the chip's levels, for each part and column."""
        owners = self.layout.owners
        self.scales = torch.empty_like(owners, dtype=torch.int32)
        self.gains, self.units = (torch.empty_like(owners, dtype=torch.float32) for _ in range(2))
        given = gains.log_dac, gains.log_adc, self.copies, owners, self.layout.constants, self.weight_steps, input_step
        dac, adc = len(self.target.dac.levels), len(self.target.adc.levels)
        accelerator.launch(
            "gain_tables",
            accelerator.blocks(owners.numel()),
            *given,
            *(self.scales, self.gains, self.units, owners.numel(), owners.shape[1]),
            DAC_COUNT=dac,
            DAC_HALVINGS=(dac - 1).bit_length(),
            ADC_COUNT=adc,
            ADC_HALVINGS=(adc - 1).bit_length(),
            BLOCK=accelerator.BLOCK,
        )

    @torch.no_grad()
    def program(self, filters: Tensor, share: float) -> Tensor:
        """Draw a chip with `share` of the target's noise. Returns each weight's error in steps, shaped as filters."""
        target = self.target
        layout = self.layout
        matrix = filters.movedim(1, -1).contiguous()
        sigma = share * target.noise.programming * target.cell.largest
        self.steps, greatest = 1, target.cell.largest
        if sigma:
            self.steps, greatest = fixed_point(sigma, max(most_copies(block, target) for block in self.blocks), target)
        count = target.cells(self.weight_bits)
        columns = len(matrix)
        rows = len(layout.row_tile_of)
        self.cells = matrix.new_empty(
            self.column_copies * count, columns, rows, dtype=torch.int8 if greatest < 128 else torch.int16
        )
        self.read_step = ReadNoise(share * target.noise.read).step
        self.seed = torch.randint(2**62, (1,), device=matrix.device)
        errors = torch.empty_like(matrix)
        accelerator.launch(
            "program",
            columns * accelerator.blocks(rows),
            *(matrix, self.weight_steps, self.copies, layout.owners, layout.row_tile_of, self.seed, self.cells, errors),
            *(columns, rows, float(self.steps), self.steps * sigma, LEAST_STEPS),
            float(min(greatest, _LARGEST_WIDE_CELL)),
            CELLS=count,
            COPIES=self.column_copies,
            CELL_BITS=target.cell.bits,
            BLOCK=accelerator.BLOCK,
        )
        return errors.movedim(-1, 1)

    def adopt(self, arrays: Arrays, noise: ReadNoise) -> Self:
        """Take a chip that the host has programmed, so that a seed gives the same chip on every device."""
        device, rows = self.codes.device, len(self.layout.row_tile_of)
        if device not in arrays.packed:
            dense = arrays.dense(rows).reshape(-1, arrays.columns, rows)
            held = dense.astype(np.int8) if np.abs(dense).max() < 128 else dense.clip(max=_LARGEST_WIDE_CELL)
            arrays.packed[device] = torch.from_numpy(held).to(device)
        self.cells, self.steps, self.read_step = arrays.packed[device], arrays.steps, noise.step
        self.seed = torch.full((1,), noise.seed, device=device)
        return self

    def weighted(self, sees_clamping: bool) -> tuple[Tensor, Tensor | None]:
        """The product and, if wanted, the share of each output's conversions that did not clamp."""
        out, clamped = self._new_output(), self._new_output() if sees_clamping else None
        self._launch(_WEIGHTED, out, self.addresses.bases, self.addresses.ids, self.units, clamped=clamped)
        return out, None if clamped is None else unclamped_share(clamped, len(self._places()) * len(self.units))

    def rescaled(self, integers: IntegerRescale) -> Tensor:
        tables, out, at = accelerator.rescale_tables(integers, self.codes.device), self._new_output(), self.addresses
        self._launch(_RESCALED, out, at.bases, at.ids, tables[:-2], tables[-2:], (integers.low, integers.high))
        return out

    def gradients(self, grad: Tensor, shape: torch.Size) -> list[Tensor]:
        """Those of `GainResiduals`."""
        at = self.addresses
        size = sampled_positions(len(self._places()) * self.units.numel())
        positions = len(at.bases)
        ids = at.ids if positions <= size else torch.randint(positions, (size,), device=grad.device)
        residuals = grad.new_empty(2, len(ids), *self.units.shape)
        self._launch(_RESIDUALS, residuals, at.bases[ids], ids, self.units)
        by_column = (residuals * grad.reshape(positions, 1, -1)[ids]).sum(1).flatten(1)
        tables = grad.new_zeros(2, math.prod(shape))
        tables.index_add_(1, self.layout.owners.flatten(), by_column, alpha=positions / len(ids))
        return list(tables.view(2, *shape))

    def _places(self) -> list[int]:
        return self.target.pulse_places(self.source.bits, self.source.signed)

    def _new_output(self) -> Tensor:
        # Not a view: autograd forbids in-place changes to one that a Function made.
        like = torch.empty(self.shape, device="meta").movedim(-1, -1 - len(self.window.kernel))
        return self.units.new_empty_strided(like.shape, like.stride())

    def _launch(
        self,
        mode: int,
        out: Tensor,
        bases: Tensor,
        ids: Tensor,
        factors: Tensor,
        rescale: Tensor | None = None,
        limits: tuple[int, int] = (0, 0),
        clamped: Tensor | None = None,
    ) -> None:
        target, layout, (planes, columns, rows) = self.target, self.layout, self.cells.shape
        width = columns // self.window.groups
        strip = min(_WIDEST if mode == _WEIGHTED else _WIDEST // 2, max(16, 1 << (width - 1).bit_length()))
        accelerator.launch(
            "product",
            -(-len(bases) // _HEIGHT) * self.window.groups * -(-width // strip),
            *(self.codes, bases, ids, self.addresses.offsets, self.cells, layout.edges, self.scales, self.gains),
            *(factors, layout.streams, ids if rescale is None else rescale, self.seed, self.poison, out),
            out if clamped is None else clamped,
            *(len(bases), rows, width, columns, len(layout.edges) - 1),
            *(1 / self.steps, self.read_step, *map(float, target.adc.codes), *limits),
            MODE=mode,
            CELLS=planes // self.column_copies,
            COPIES=self.column_copies,
            CELL_BITS=target.cell.bits,
            PULSES=len(self._places()),
            DAC_BITS=target.dac.bits,
            SIGNED=self.signed,
            RUN=self.run,
            WIDE=self.cells.dtype == torch.int16,
            NOISY=self.read_step > 0,
            COUNTS=clamped is not None,
            HEIGHT=_HEIGHT,
            WIDTH=strip,
            DEPTH=_DEPTH if self.run > 1 else _DEPTH // 2,  # single bytes each take an address, and so registers
            num_warps=8 if strip >= 64 else 4,
        )
