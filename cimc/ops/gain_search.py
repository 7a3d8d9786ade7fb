"""Calibration of a layer's gains and row copies on its partial sums."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from cimc.hardware.target import AnalogTarget
from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.devices import cell_error
from cimc.kernels.patches import Patches
from cimc.kernels.pulses import pulse_table
from cimc.kernels.tiling import Tile
from cimc.ops.adc_error import adc_error, scatter_of
from cimc.ops.array_layer import ArrayLayer

GainRule = Literal["least-error", "maximum"]

_CONVERSIONS = 2**17  # sampled for each tile
_GRID = 2 ** (np.arange(-1, 21) / 4)  # gains to try, against the one at which the largest sum just fits


@torch.no_grad()
def calibrate_gains(layer: ArrayLayer, inputs: Sequence[Tensor], rule: GainRule, importance: Tensor) -> None:
    """Set every tile's levels from the largest values and, under `least-error`, go on to the least squared error.

    `importance` weighs the squared errors of the layer's columns.
    """
    if layer.gains is None or layer.tile_map is None:
        return
    arrays, pins = layer.arrays(), layer.pins
    size = _CONVERSIONS // (len(arrays.places) * max(tile.block.columns for tile in arrays.tiles) * len(inputs))
    rng, samples, stands_for, largest = np.random.default_rng(0), [], [], 0
    for x in inputs:
        patches = layer.patches(x)
        ids, counts = _drawn(layer, x, len(patches.bases), max(size, 1), rng)
        samples.append(patches.sample(ids))
        stands_for.append(counts)
        largest = max(largest, int(patches.codes.max()), -int(patches.codes.min()))
    steps = layer.weight_quantizer.step().cpu()
    importance = importance / importance.max() * (steps / steps.max()).square()
    shares = torch.from_numpy(np.concatenate(stands_for) / sum(map(np.sum, stands_for))).float()
    room = layer.tile_map.row_copies()
    for index, tile in enumerate(arrays.tiles):
        if tile.column_copy:  # the copies' sums are alike, so the first speaks for all
            continue
        search = _TileSearch(
            arrays, index, samples, shares, importance[tile.column_slice], layer.weight_quantizer.column_copies
        )
        dac_levels = [pins.dac_level] if pins.dac_level else list(layer.target.dac.levels)
        adc_levels = np.array([pins.adc_level] if pins.adc_level else layer.target.adc.levels)
        copies = pins.copies or room[tile.number]
        if rule == "maximum":
            choice = search.from_maximum(dac_levels, adc_levels, copies, largest)
        else:
            choice = search.least_error(dac_levels, adc_levels, [copies] if pins.copies else _fewer(copies))
        layer.gains.set(tile.cell, tile.number, *choice)


def _drawn(
    layer: ArrayLayer, x: Tensor, count: int, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """About `size` of `count` positions, and how many each stands for.

    A linear layer's are drawn the likelier the larger they are, so that a rare huge token is not missed.
    """
    if layer.rank or count <= size:
        ids = rng.choice(count, min(count, size), replace=False)
        return ids, np.full(len(ids), count / len(ids))
    sizes = x.detach().reshape(count, -1).abs().amax(1).double().square().cpu().numpy()
    sizes = sizes + (sizes.mean() or 1)
    evenly = (np.arange(size) + rng.random()) / size * sizes.sum()
    ids, hits = np.unique(np.searchsorted(sizes.cumsum(), evenly).clip(max=count - 1), return_counts=True)
    return ids, hits * sizes.sum() / (size * sizes[ids])


def _fewer(copies: int) -> list[int]:
    """Copies raise the partial sums, so fewer can suit the gain levels better than the most that fit."""
    return sorted({max(1, round(copies * 2 ** (-step / 4))) for step in range(4 * copies.bit_length())})


class _TileSearch:
    def __init__(
        self, arrays: Arrays, index: int, samples: list[Patches], shares: Tensor, importance: Tensor, column_copies: int
    ) -> None:
        self.column_copies = column_copies
        self.arrays, self.samples, self.importance = arrays, samples, importance
        self.shares = shares  # of all positions, for each sampled one
        self.target: AnalogTarget = arrays.target
        tile = arrays.tiles[index]
        self.tile: Tile = replace(tile, block=tile.block._replace(column=0), part=0, copies=1)
        self.cells = arrays.cells[index]
        self.places = torch.tensor(arrays.places, dtype=torch.float32)

    def sums(self, dac_level: int | None) -> Tensor:
        """[position, pulse, column] for one copy, over the DAC level; with None, as if no pulse were limited."""
        target = self.target
        if dac_level is None:
            target = target.model_copy(update={"dac": target.dac.model_copy(update={"max_pulse": None})})
        alone = replace(
            self.arrays, target=target, tiles=[replace(self.tile, dac_level=dac_level or 1)], cells=[self.cells]
        )
        sums = [
            product.probed(alone, each, product.QUIET, torch.get_num_threads())[0, :, :, 0] for each in self.samples
        ]
        return torch.from_numpy(np.concatenate(sums)) / (dac_level or 1)

    def from_maximum(
        self, dac_levels: list[int], adc_levels: np.ndarray, copies: int, largest: int
    ) -> tuple[int, int, int]:
        dac = self.target.dac
        digit = max(1, min(largest, 2**dac.bits - 1))
        dac_level = max((level for level in dac_levels if level * digit <= dac.peak(level)), default=dac_levels[0])
        peak = self.sums(dac_level).abs().max().item() * dac_level * copies
        return dac_level, self._fitting_level(adc_levels, peak), copies

    def _fitting_level(self, adc_levels: np.ndarray, peak: float) -> int:
        """The highest at which a partial sum does not clamp."""
        adc = self.target.adc
        fitting = adc_levels[adc_levels / adc.divisor * max(1.0, peak) <= max(1, adc.codes[1])]
        return int(fitting[-1] if len(fitting) else adc_levels[0])

    def least_error(self, dac_levels: list[int], adc_levels: np.ndarray, copies: list[int]) -> tuple[int, int, int]:
        """The ADC's error is measured over a range of overall gains, and the two noises add their known variances."""
        target, ideal = self.target, self.sums(None)
        if not ideal.any():  # the sample says nothing, so no input may clamp, and noise should be least
            reach = np.abs(self.cells).sum(1).max() * (2**target.dac.bits - 1) * dac_levels[0] * max(copies)
            return dac_levels[0], self._fitting_level(adc_levels, reach), max(copies)
        count, level = np.meshgrid(copies, adc_levels, indexing="ij")
        codes = np.concatenate([each.matrix(slice(None), self.tile.row_slice) for each in self.samples])
        drive = np.square(codes, dtype=np.float64).sum(1) @ self.shares.numpy()
        programming = cell_error(target) ** 2 * drive / count
        pulses = pulse_table(target, self.arrays.input_bits, self.arrays.signed, None).astype(np.float32)[:, codes]
        scatter = scatter_of(torch.from_numpy(pulses), target, self.column_copies > 1, max(copies))[..., None]
        unlimited = self._adc_error(ideal, ideal, scatter)
        choices = []
        for dac_level in dac_levels:
            limited = target.dac.limits(dac_level)
            of_adc = self._adc_error(self.sums(dac_level), ideal, scatter) if limited else unlimited
            read = (target.noise.read / (dac_level * count)) ** 2 * self.places.square().sum().item()
            error = of_adc(dac_level * count * level / target.adc.divisor) + (programming + read) / self.column_copies
            best = np.unravel_index(error.argmin(), error.shape)
            choices.append((error[best], (dac_level, int(level[best]), int(count[best]))))
        return min(choices)[1]

    def _adc_error(self, sums: Tensor, ideal: Tensor, scatter: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        """The mean squared error of the shift-added codes, as a function of the overall gain."""
        low, high = self.target.adc.codes
        gains = _GRID * max(-low, high) / sums.abs().max().clamp(min=1).item()
        weights = self.importance / self.importance.mean().clamp(min=1e-30)
        by_column = adc_error(
            sums.transpose(0, 1), scatter, self.places, torch.from_numpy(gains), (low, high), self.shares
        )
        of_limit = self.shares @ (self.places @ (sums - ideal)).square()
        errors = ((by_column.with_copies(self.column_copies) + of_limit) * weights).mean(1)
        curve = np.log(gains), np.log(errors.numpy() + 1e-12)
        # Below the grid nothing clamps and the rounding error goes as 1/gain². Above it, more gain only does harm.
        return lambda gain: (
            np.exp(np.interp(np.log(gain), *curve))
            * np.maximum(gains[0] / gain, 1) ** 2
            * np.maximum(gain / gains[-1], 1)
        )
