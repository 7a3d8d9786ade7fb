"""The DAC and ADC gains of a layer's tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from cimc.hardware.target import AnalogTarget
from cimc.kernels.tiling import Block, Tile, tiles_of
from cimc.ops.base import Op


@dataclass(eq=False, repr=False)
class Gains(Op):
    """Latent levels in the log domain, and row copies, as [cell, block]. Column copies share them.

    There is a row for every cell that training may use, so that a change of width replaces no parameter.
    """

    kind = "gains"

    name: str
    target: AnalogTarget
    log_dac: nn.Parameter
    log_adc: nn.Parameter
    copies: Tensor

    def tiles(self, blocks: Sequence[Block], weight_bits: int, column_copies: int) -> list[Tile]:
        """The tiles, block by block, each with the realisable levels nearest to its latent ones."""
        tables = (
            _nearest(self.log_dac, self.target.dac.levels),
            _nearest(self.log_adc, self.target.adc.levels),
            self.copies.tolist(),
        )
        return tiles_of(
            blocks,
            weight_bits,
            self.target,
            lambda cell, block: [table[cell][block] for table in tables],
            column_copies,
        )

    def set(self, cell: int, block: int, dac_level: int, adc_level: int, copies: int) -> None:
        self.log_dac.data[cell, block] = math.log(dac_level)
        self.log_adc.data[cell, block] = math.log(adc_level)
        self.copies[cell, block] = copies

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
        for table in (self.log_dac.data, self.log_adc.data, self.copies):
            table[: new_top + 1] = table[sources]
        for cell, source in enumerate(sources):
            self.scale(
                cell, (old_bits if source == old_top else size - 1) - (new_bits if cell == new_top else size - 1)
            )


def _nearest(latent: Tensor, levels: tuple[int, ...]) -> list[list[int]]:
    table = np.array(levels)
    with np.errstate(over="ignore"):
        values = np.exp(latent.detach().cpu().numpy().astype(np.float64))
    return table[np.searchsorted((table[1:] + table[:-1]) / 2, values)].tolist()
