"""Programming a chip: the errors that stay with its cells and its converters."""

import math
from dataclasses import replace

import numpy as np

from cimc.hardware.target import AnalogTarget
from cimc.kernels.adc import adc_levels
from cimc.kernels.arrays import Arrays, Periphery
from cimc.kernels.devices import physical_cells
from cimc.kernels.noise import fixed_point, with_errors
from cimc.kernels.positions import Shifts
from cimc.kernels.tiling import Tile, diagonal, spread


def programmed(
    arrays: Arrays,
    group_rows: int,
    rng: np.random.Generator,
    share: float = 1.0,
    age: float | None = None,
    shifts: Shifts | None = None,
) -> Arrays:
    """One chip's tiles, with `share` of the target's errors, `age` seconds on. A group has `group_rows` rows.

    The same random stream gives the same chip at every age. With `shifts`, the tiles hold shifted kernels.
    """
    target, device = arrays.target, arrays.target.device
    sigma = share * target.noise.programming * target.cell.largest
    if not (share and (sigma or device.has_errors)):
        return arrays
    scale = fixed_point(sigma, max(tile.copies for tile in arrays.tiles), target)
    held, peripheries = [], []
    for tile, cells in zip(arrays.tiles, arrays.cells, strict=True):
        groups = 1 if target.array.noisy_idle_cells else max(1, tile.block.rows // group_rows)
        used, compensation = diagonal(cells, groups), 1.0
        if device.changes_cells:
            copies, compensation = physical_cells(
                np.stack([used] * tile.copies), target, device.age if age is None else age, rng
            )
            used = used + share * (copies.mean(0) - used)
            compensation = 1 / (1 + share * (1 / compensation - 1))
        used = with_errors(used, sigma, tile.copies, scale, rng)
        if shifts and shifts.count > 1 and not target.array.noisy_idle_cells:
            used *= shifts.in_use(len(used), used.shape[1], groups)
        held.append(spread(used, tile.block))
        if device.has_errors:
            peripheries.append(_periphery(tile, held[-1], scale[0], compensation, share, target, rng))
    return replace(arrays, cells=held, steps=scale[0], peripheries=peripheries)


def _periphery(
    tile: Tile,
    cells: np.ndarray,
    steps: int,
    compensation: float,
    share: float,
    target: AnalogTarget,
    rng: np.random.Generator,
) -> Periphery:
    device = target.device
    converters = np.arange(tile.block.columns) // target.adc.columns
    gains, offsets = share * rng.standard_normal((2, tile.block.columns))[:, converters]
    rows = tile.block.rows * tile.copies
    reach = 1 - (1 - np.arange(rows) / rows) ** 2  # how much of the drop each row feels
    shaded = np.rint(cells * reach.reshape(tile.copies, -1).mean(0, dtype=np.float32)).astype(np.int16)
    full_scale = math.prod((steps, target.cell.largest, target.largest_drive()))
    return Periphery(
        gains=(adc_levels(tile, target.adc) / target.adc.divisor * (1 + device.adc_gain * gains)).astype(np.float32),
        offsets=(device.adc_offset * offsets + share * device.adc_shift).astype(np.float32),
        compensation=np.float32(compensation),
        load=np.float32(share * device.ir_drop * rows * tile.copies / full_scale),
        shaded=shaded,
    )
