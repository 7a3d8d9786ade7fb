"""The DAC and ADC gains of a layer's tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from cimc.hardware.target import MOST_BITS, MOST_PULSE_RATIO, AnalogTarget
from cimc.kernels.tiling import Block, Tile, tiles_of
from cimc.ops.base import Op


@dataclass(eq=False, repr=False)
class Gains(Op):
    """Latent levels in the log domain, and row copies, as [cell, block]. Column copies share them.

    There is a row for every cell that training may use, so that a change of width replaces no parameter.
    Where the chip has an ADC gain for each pulse or column, `trims` has their logarithms against the tile's, from
    the top pulse down or from the first column on. Calibration sets those, and in training they follow their tile.
    """

    kind = "gains"

    name: str
    target: AnalogTarget
    log_dac: nn.Parameter
    log_adc: nn.Parameter
    copies: Tensor
    trims: Tensor | None = field(default_factory=lambda: None)

    def tiles(self, blocks: Sequence[Block], weight_bits: int, column_copies: int, conversions: int) -> list[Tile]:
        """The tiles, block by block, each with the realisable levels nearest to its latent ones."""
        tables = (
            _nearest(self.log_dac.detach().cpu().numpy(), self.target.dac.levels),
            _nearest(self.log_adc.detach().cpu().numpy(), self.target.adc.levels),
            self.copies.tolist(),
        )
        tiles = tiles_of(
            blocks,
            weight_bits,
            self.target,
            lambda cell, block: [table[cell][block] for table in tables],
            column_copies,
        )
        return tiles if self.trims is None else self._trimmed(tiles, self.trims.cpu().numpy(), conversions)

    def _trimmed(self, tiles: list[Tile], trims: np.ndarray, conversions: int) -> list[Tile]:
        latents, adc, trimmed = self.log_adc.detach().cpu().numpy(), self.target.adc, []
        for tile in tiles:
            own, levels = trims[tile.cell, tile.number], np.array(adc.levels)
            if adc.gain_per == "pulse":
                near = (levels <= tile.adc_level * MOST_PULSE_RATIO) & (levels * MOST_PULSE_RATIO >= tile.adc_level)
                own, levels = own[:conversions][::-1], levels[near]
            found = _nearest(
                latents[tile.owner] + own[: tile.block.columns if adc.gain_per == "column" else None], levels
            )
            trimmed.append(replace(tile, adc_levels=tuple(found)))
        return trimmed

    def set_own_levels(self, tile: Tile, adc_levels: np.ndarray) -> None:
        """Give a tile, whose own level is set, those of its pulses from the lowest, or those of its columns."""
        if self.trims is not None:
            ordered = adc_levels[::-1] if self.target.adc.gain_per == "pulse" else adc_levels
            trims = np.log(ordered) - self.log_adc[tile.owner].item()
            filled = np.pad(trims, (0, self.trims.shape[2] - len(trims)), "edge")  # training may add low pulses
            self.trims[tile.cell, tile.number] = self.trims.new_tensor(filled)

    def set(self, cell: int, block: int, dac_level: int, adc_level: int, copies: int) -> None:
        self.log_dac.data[cell, block] = math.log(dac_level)
        self.log_adc.data[cell, block] = math.log(adc_level)
        self.copies[cell, block] = copies

    def has_its_trims(self) -> bool:
        count = trim_count(self.target)
        return not count if self.trims is None else self.trims.shape == (*self.copies.shape, count)

    def keep_in_range(self) -> None:
        """Hold each latent level inside the chip's levels: an unbounded one drifts off and never returns."""
        for latent, levels in ((self.log_dac, self.target.dac.levels), (self.log_adc, self.target.adc.levels)):
            latent.data.clamp_(math.log(levels[0]), math.log(levels[-1]))

    def scale(self, cell: int, doublings: int) -> None:
        """Multiply a cell's gains by a power of two: the ADC's as far as its levels go, and the DAC's by the rest."""
        wanted = self.log_adc.data[cell] + self.log_dac.data[cell] + doublings * math.log(2)
        for latent, other in ((self.log_adc, self.log_dac), (self.log_dac, self.log_adc)):
            if latent.requires_grad:
                latent.data[cell] = wanted - other.data[cell]
                self.keep_in_range()

    def follow_weight_bits(self, old: int, new: int) -> None:
        """Keep the ADC's range filled as the weights' width changes, which moves the bits of the top cell."""
        size = self.target.cell.bits
        (old_top, old_bits), (new_top, new_bits) = (
            divmod(self.target.stored_bits(each) - 1, size) for each in (old, new)
        )
        sources = [old_top if cell == new_top else min(cell, max(old_top - 1, 0)) for cell in range(new_top + 1)]
        for table in (self.log_dac.data, self.log_adc.data, self.copies, self.trims):
            if table is not None:
                table[: new_top + 1] = table[sources]
        for cell, source in enumerate(sources):
            self.scale(
                cell, (old_bits if source == old_top else size - 1) - (new_bits if cell == new_top else size - 1)
            )


def trim_count(target: AnalogTarget) -> int:
    """How many ADC gains of its own a tile has room for."""
    return {"tile": 0, "pulse": MOST_BITS + 1, "column": target.array.columns}[target.adc.gain_per]


def _nearest(latent: np.ndarray, levels: tuple[int, ...] | np.ndarray) -> list[Any]:
    table = np.array(levels)
    with np.errstate(over="ignore"):
        values = np.exp(latent.astype(np.float64))
    return table[np.searchsorted((table[1:] + table[:-1]) / 2, values)].tolist()
