"""The chip's arithmetic on integer matrices."""

import numpy as np
import torch
from torch import Tensor

from cimc.backends.registry import TargetLike, find_backend
from cimc.errors import CimcError
from cimc.hardware.target import LEAST_BITS, MOST_BITS, code_range
from cimc.kernels import product
from cimc.kernels.arrays import Arrays
from cimc.kernels.patches import Window, code_type, patches_of
from cimc.kernels.tiling import blocks_of, split_cells, tiles_of, weights_of


def mvm(
    x: Tensor | np.ndarray,
    w: Tensor | np.ndarray,
    target: TargetLike,
    input_bits: int = 4,
    signed: bool = False,
    weight_bits: int = 4,
    adc_level: int | None = None,
    dac_level: int | None = None,
) -> Tensor:
    """int64 `acc[M, N]` for the codes `x[M, K]` and `w[N, K]`, without noise. A level left out is the chip's lowest."""
    chip = find_backend(target).analog_target()
    inputs = _codes(x, "x", input_bits, signed)
    weights = _codes(w, "w", weight_bits, True)
    if inputs.shape[1] != weights.shape[1] or not weights.size:
        raise CimcError(f"x is {list(inputs.shape)} and w is {list(weights.shape)}", "give x as [M, K] and w as [N, K]")
    dac = _level(dac_level, chip.dac.levels, "dac_level")
    adc = _level(adc_level, chip.adc.levels, "adc_level")
    columns, rows = weights.shape
    cells = split_cells(weights, weight_bits, chip)
    blocks = blocks_of(rows, columns, 1, chip)
    if 2 * chip.largest_accumulator(input_bits, signed, weight_bits) * (blocks[-1].row_tile + 1) >= 2**31:
        raise CimcError(f"at these widths, {rows} rows could overflow a 32-bit accumulator", "use narrower widths")
    tiles = tiles_of(blocks, weight_bits, chip, lambda cell, block: (dac, adc, 1))
    arrays = Arrays(chip, input_bits, signed, tiles, [cells[tile.cell][weights_of(tile.block, rows)] for tile in tiles])
    patches = patches_of(inputs.astype(code_type(input_bits, signed), copy=False), Window())
    return torch.from_numpy(product.accumulated(arrays, patches, product.QUIET, torch.get_num_threads())).long()


def _codes(values: Tensor | np.ndarray, name: str, bits: int, signed: bool) -> np.ndarray:
    array = values.detach().cpu().numpy() if isinstance(values, Tensor) else np.asarray(values)
    if not LEAST_BITS <= bits <= MOST_BITS:
        raise CimcError(f"{name} cannot have {bits} bits", f"choose a width from {LEAST_BITS} to {MOST_BITS}")
    if array.ndim != 2 or array.dtype.kind not in "iu":
        raise CimcError(f"{name} is {array.dtype}{list(array.shape)}", "give a matrix of integers")
    low, high = code_range(bits, signed)
    if array.size and not low <= array.min() <= array.max() <= high:
        raise CimcError(f"{name} holds codes outside {low}..{high}", "clamp them, or give the right width and sign")
    if bits == 1 and signed and not array.all():
        raise CimcError(
            f"{name} holds 0, and the codes of one signed bit are ±1", "give it 2 bits, which hold all three"
        )
    return array


def _level(level: int | None, levels: tuple[int, ...], name: str) -> int:
    if level is not None and level not in levels:
        raise CimcError(f"the target has no {name} {level}", f"its levels run from {levels[0]} to {levels[-1]}")
    return level or levels[0]
