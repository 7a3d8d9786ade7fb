"""The baseline that a user would write: a layer's arithmetic as a loop of torch operators."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from cimc.errors import CimcError
from cimc.kernels.pulses import pulse_table
from cimc.ops.array_layer import ArrayLayer


def torch_loop(layer: ArrayLayer, x: Tensor) -> Callable[[], Tensor]:
    """Pulse by pulse and tile by tile, to [position, column]."""
    arrays = layer.arrays()
    window = layer.window
    adc = layer.target.adc
    source = layer.source
    if any(tile.zero for tile in arrays.tiles):
        raise CimcError("the torch loop has no offset-coded cells", "benchmark a target with differential ones")
    if adc.thresholds or adc.gain_per != "tile":
        raise CimcError("the torch loop has an even ADC with one gain a tile", "benchmark a target that has that")
    units = torch.from_numpy(layer.units(arrays.tiles)).float().to(x.device)
    cells = [torch.tensor(each.T).float().to(x.device) for each in arrays.cells]
    tables = [
        torch.tensor(pulse_table(layer.target, source.bits, source.signed, each.dac_level)).float().to(x.device)
        for each in arrays.tiles
    ]

    def run() -> Tensor:
        codes = (x / source.step()).round().clamp(*source.codes)
        if layer.rank:
            codes = functional.unfold(codes, window.kernel, window.dilation, window.padding, window.stride)
            codes = (
                codes.unflatten(1, (window.groups, x.shape[1] // window.groups, -1))
                .permute(0, 4, 1, 3, 2)
                .flatten(2)
                .flatten(0, 1)
            )
        codes, out = codes.long(), x.new_zeros(len(codes), layer.columns)
        for tile, matrix, table in zip(arrays.tiles, cells, tables, strict=True):
            acc = torch.zeros((), device=x.device)
            for place, pulses in zip(arrays.places, table, strict=True):
                sums = pulses[codes[:, tile.row_slice]] @ matrix * tile.copies
                acc = acc + (sums * (tile.adc_level / adc.divisor)).round().clamp(*adc.codes) * place
            out[:, tile.column_slice] += (
                acc * 2 ** (tile.cell * layer.target.cell.bits) * units[tile.part, tile.column_slice]
            )
        return out

    return run
