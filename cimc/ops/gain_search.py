"""Calibration of a layer's gains and row copies on its partial sums."""

from collections import defaultdict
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
from cimc.ops.adc_error import OutputImportance, adc_error, scatter_of
from cimc.ops.array_layer import ArrayLayer

GainRule = Literal["least-error", "maximum"]

_CONVERSIONS = 2**17  # sampled for each tile
_GRID = 2 ** (np.arange(-1, 21) / 4)  # gains to try, against the one at which the largest sum just fits


@torch.no_grad()
def calibrate_gains(layer: ArrayLayer, inputs: Sequence[Tensor], rule: GainRule, importance: OutputImportance) -> None:
    """Set every tile's levels from the largest values and, under `least-error`, go on to the least weighted error."""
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
    of_columns = importance.of_columns / importance.of_columns.max() * (steps / steps.max()).square()
    importance = importance._replace(of_columns=of_columns)
    shares = torch.from_numpy(np.concatenate(stands_for) / sum(map(np.sum, stands_for))).float()
    room, sharing = layer.tile_map.row_copies(), defaultdict[tuple[int, int], list[int]](list)
    for index, tile in enumerate(arrays.tiles):
        if not tile.column_copy:  # the copies' sums are alike, so the first speaks for all
            sharing[tile.owner].append(index)
    dac_levels = [pins.dac_level] if pins.dac_level else list(layer.target.dac.levels)
    adc_levels = np.array([pins.adc_level] if pins.adc_level else layer.target.adc.levels)
    for owner, indices in sharing.items():
        searches = [
            _TileSearch(arrays, index, samples, shares, importance, layer.weight_quantizer.column_copies)
            for index in indices
        ]
        copies = pins.copies or min(room[search.tile.number] for search in searches)
        if rule == "maximum":
            dac_level = _widest_dac_level(layer.target, dac_levels, largest)
            levels = [search.fitting_levels(dac_level, adc_levels, copies) for search in searches]
        else:
            choices = [copies] if pins.copies else _fewer(copies)
            dac_level, copies, levels = _least_error(searches, dac_levels, adc_levels, choices)
        every = np.sort(np.concatenate(levels))
        middle = 0 if layer.target.adc.gain_per == "tile" else len(every) // 2
        layer.gains.set(*owner, dac_level, int(every[middle]), copies)
        for search, own in zip(searches, levels, strict=True):
            layer.gains.set_own_levels(search.tile, own)


def _widest_dac_level(target: AnalogTarget, dac_levels: list[int], largest_code: int) -> int:
    """The highest at which no pulse meets the limit."""
    digit = max(1, min(largest_code, 2**target.dac.bits - 1))
    return max((level for level in dac_levels if level * digit <= target.dac.peak(level)), default=dac_levels[0])


def _least_error(
    searches: list["_TileSearch"], dac_levels: list[int], adc_levels: np.ndarray, copies: list[int]
) -> tuple[int, int, list[np.ndarray]]:
    """For tiles that share their gains: the DAC level, the row copies, and each tile's ADC levels."""
    errors = [search.errors(dac_levels, adc_levels, copies) for search in searches]
    if not (known := [error for error in errors if error is not None]):
        return (
            dac_levels[0],
            max(copies),
            [each.safe_levels(dac_levels[0], adc_levels, max(copies)) for each in searches],
        )
    if searches[0].target.adc.gain_per == "tile":
        errors = [np.sum(known, 0)] * len(searches)
    totals = np.sum([error.min(3).sum(2) for error in errors if error is not None], 0)
    dac, count = np.unravel_index(totals.argmin(), totals.shape)
    levels = [
        search.safe_levels(dac_levels[dac], adc_levels, copies[count])
        if error is None
        else adc_levels[error[dac, count].argmin(1)]
        for search, error in zip(searches, errors, strict=True)
    ]
    return dac_levels[dac], copies[count], levels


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
    """One tile's sums. Its ADC levels come as an array: one for each pulse or column that has its own, or a single."""

    def __init__(
        self,
        arrays: Arrays,
        index: int,
        samples: list[Patches],
        shares: Tensor,
        importance: OutputImportance,
        column_copies: int,
    ) -> None:
        self.column_copies = column_copies
        self.arrays, self.samples = arrays, samples
        self.shares = shares  # of all positions, for each sampled one
        self.target: AnalogTarget = arrays.target
        tile = arrays.tiles[index]
        self.tile: Tile = replace(tile, block=tile.block._replace(column=0), part=0, copies=1, adc_levels=())
        self.of_peaks = importance.of_peaks
        self.importance = importance.of_columns[tile.column_slice].clamp(min=1e-30) * 4.0 ** (
            tile.cell * arrays.target.cell.bits
        )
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

    def fitting_levels(self, dac_level: int, adc_levels: np.ndarray, copies: int) -> np.ndarray:
        """The highest at which no sum of the sample clamps."""
        return self._fitting(adc_levels, self.sums(dac_level).abs().amax(0).numpy() * dac_level * copies)

    def safe_levels(self, dac_level: int, adc_levels: np.ndarray, copies: int) -> np.ndarray:
        """Where the sample says nothing: the highest at which no input can clamp."""
        reach = np.abs(self.cells).sum(1) * (2**self.target.dac.bits - 1) * dac_level * copies
        return self._fitting(adc_levels, np.tile(reach, (len(self.places), 1)))

    def _fitting(self, adc_levels: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        """`peaks` are [pulse, column]."""
        adc = self.target.adc
        peaks = np.atleast_1d(peaks.max({"tile": None, "pulse": 1, "column": 0}[adc.gain_per])).astype(np.float64)
        fitting = adc_levels / adc.divisor * peaks.clip(min=1)[:, None] <= max(1, adc.codes[1])
        return adc_levels[(fitting.sum(1) - 1).clip(min=0)]

    def errors(self, dac_levels: list[int], adc_levels: np.ndarray, copies: list[int]) -> np.ndarray | None:
        """[DAC level, row copies, own level, ADC level]: the weighted squared error; None where all sums are 0.

        The ADC's error is measured over a range of overall gains, and the two noises add their known variances.
        """
        target, ideal = self.target, self.sums(None)
        if not ideal.any():
            return None
        count, level = np.meshgrid(copies, adc_levels, indexing="ij")
        codes = np.concatenate([each.matrix(slice(None), self.tile.row_slice) for each in self.samples])
        drive = np.square(codes, dtype=np.float64).sum(1) @ self.shares.numpy()
        programming = cell_error(target) ** 2 * drive / count
        pulses = pulse_table(target, self.arrays.input_bits, self.arrays.signed, None).astype(np.float32)[:, codes]
        scatter = scatter_of(torch.from_numpy(pulses), target, self.column_copies > 1, max(copies))[..., None]
        unlimited = self._adc_error(ideal, ideal, scatter)
        found = []
        for dac_level in dac_levels:
            limited = target.dac.limits(dac_level)
            of_gain = self._adc_error(self.sums(dac_level), ideal, scatter) if limited else unlimited
            of_adc = of_gain(dac_level * count * level / target.adc.divisor)
            read = (target.noise.read / (dac_level * count)) ** 2 * self.places.square().sum().item()
            found.append(of_adc + (programming + read) / self.column_copies / len(of_adc))
        return np.stack(found).swapaxes(1, 2) * self.importance.sum().item()

    def _adc_error(self, sums: Tensor, ideal: Tensor, scatter: Tensor) -> Callable[[np.ndarray], np.ndarray]:
        """The mean squared error of the shift-added codes, as a function of the overall gain; for each own level."""
        adc, by_pulse = self.target.adc, sums.transpose(0, 1)
        gains = _GRID * max(map(abs, adc.codes)) / sums.abs().max().clamp(min=1).item()
        of_limit = self.shares @ (self.places @ (sums - ideal)).square()

        def weighted(pulses: slice, share_of_limit: float) -> Tensor:
            parts = by_pulse[pulses], scatter[pulses], self.places[pulses]
            by_column = adc_error(*parts, torch.from_numpy(gains), adc, self.of_peaks, self.shares).with_copies(
                self.column_copies
            )
            return (by_column + share_of_limit * of_limit) * (self.importance / self.importance.sum())

        if adc.gain_per == "pulse":
            count = len(self.places)
            errors = torch.stack([weighted(slice(pulse, pulse + 1), 1 / count).sum(1) for pulse in range(count)])
        else:
            errors = weighted(slice(None), 1).T
            errors = errors if adc.gain_per == "column" else errors.sum(0, keepdim=True)
        curves = np.log(errors.double().numpy() + 1e-12 / len(errors))
        # Below the grid nothing clamps and the rounding error goes as 1/gain². Above it, more gain only does harm.
        return lambda gain: (
            np.exp([np.interp(np.log(gain), np.log(gains), curve) for curve in curves])
            * np.maximum(gains[0] / gain, 1) ** 2
            * np.maximum(gain / gains[-1], 1)
        )
