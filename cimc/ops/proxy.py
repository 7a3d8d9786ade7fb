"""The gradients of bit-aligned training."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from cimc.kernels import product
from cimc.kernels.adc import converted
from cimc.kernels.arrays import Arrays
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches

_SAMPLED_CONVERSIONS = 2**16  # a layer and a step; this bounds memory whatever the pulses and tiles
_LEAST_POSITIONS = 16


def sampled_positions(conversions: int) -> int:
    """How many positions speak for the gains' gradient, where each takes that many conversions."""
    return max(_LEAST_POSITIONS, _SAMPLED_CONVERSIONS // conversions)


def unclamped_share(clamped: Tensor, conversions: int) -> Tensor:
    """Turns counts of clamped conversions, in place, into the share of the others."""
    return clamped.mul_(-1 / conversions).add_(1)


class Residuals(Protocol):
    def gradients(self, grad: Tensor, shape: torch.Size) -> list[Tensor]: ...


class GainResiduals:
    """How the output moves with each tile's log gains, at a sample of the positions.

    With an effective gain g, `d(code / g) / d(log g)` is `p - code / g`, and `-code / g` where the ADC clamps. Read
    noise joins p after the DAC, and a limited pulse no longer follows it, so the DAC's p leaves both out.
    """

    def __init__(
        self, arrays: Arrays, patches: Patches, noise: ReadNoise, units: np.ndarray, rng: np.random.Generator
    ) -> None:
        target = arrays.target
        positions = len(patches.bases)
        threads = torch.get_num_threads()
        size = sampled_positions(len(arrays.places) * units.size)
        self.ids = np.arange(positions) if positions <= size else rng.integers(positions, size=size)
        self.weight = positions / len(self.ids)
        self.tiles = arrays.tiles
        sample = patches.sample(self.ids)
        gain, place = arrays.gains(), np.zeros((len(arrays.places), *units.shape), np.float32)
        for index, tile in enumerate(arrays.tiles):
            weights = np.array(arrays.weights(index))[:, None] * 2.0 ** (tile.cell * target.cell.bits)
            place[:, tile.part, tile.column_slice] = weights
        sums, errors = product.probed(arrays, sample, noise, threads)
        analog = (sums + errors) * gain
        if any(target.dac.limits(tile.dac_level) for tile in arrays.tiles):
            sums = product.probed(arrays, sample, noise, threads, drop_limited=True)[0]
        codes, (low, high) = converted(analog, target.adc).astype(np.float32), target.adc.codes
        inside = (analog >= low - 0.5) & (analog < high + 0.5)
        self.residuals = [
            np.einsum("psan,san->pan", driven * inside - codes, place * units) for driven in (sums * gain, analog)
        ]

    def gradients(self, grad: Tensor, shape: torch.Size) -> list[Tensor]:
        """For the DAC and the ADC, as [cell, block]. `grad` is the output's, channels last."""
        rows = grad[np.unravel_index(self.ids, grad.shape[:-1])] if grad.ndim > 1 else grad[None]
        tables = np.zeros((2, *shape), np.float32)
        for table, residual in zip(tables, self.residuals, strict=True):
            by_column = np.einsum("pan,pn->an", residual, rows.cpu().numpy())
            for tile in self.tiles:
                table[tile.owner] += by_column[tile.part, tile.column_slice].sum() * self.weight
        return list(torch.from_numpy(tables).to(grad.device))


class ChipProduct(torch.autograd.Function):
    """Forward, what the chip computed. Backward, the plain product's gradients and those of the gains.

    Each of the S slices returns 1/S of the gradient relative to its place value, and those shares add up to the
    gradient of the plain product, so no slice is kept. Where `compute` gives the share of slices that did not clamp,
    only those return theirs. Autocast narrows that product, and never the forward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        filters: Tensor,
        log_dac: Tensor,
        log_adc: Tensor,
        compute: Callable[[], tuple[Tensor, Tensor | None]],
        plain_gradients: Callable[..., tuple],
        residuals: Residuals | None,
        channel_axis: int,
    ) -> Tensor:
        value, unclamped = compute()
        ctx.save_for_backward(x, filters, unclamped)
        ctx.parts = plain_gradients, residuals, channel_axis, log_dac.shape
        device = x.device.type
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plain_gradients, residuals, channel_axis, shape = ctx.parts
        gains = residuals.gradients(grad.movedim(channel_axis, -1), shape) if residuals else (None, None)
        x, filters, unclamped = ctx.saved_tensors
        if unclamped is not None:
            grad = grad * unclamped
        with torch.autocast(grad.device.type, enabled=False):
            plain = plain_gradients(*(each.to(ctx.dtype) for each in (grad, x, filters)), ctx.needs_input_grad[:2])
        return *plain, *gains, None, None, None, None
