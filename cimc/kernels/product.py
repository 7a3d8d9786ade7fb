"""The array product and the rescale, on the fastest path that can take them."""

import numpy as np

from cimc.kernels import library, native, portable
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Patches

QUIET = ReadNoise()


def weighted(
    arrays: Arrays,
    patches: Patches,
    factors: np.ndarray,
    noise: ReadNoise,
    threads: int,
    clamped: np.ndarray | None = None,
) -> np.ndarray:
    """float32 [position, column]: each tile's accumulator times its `factors[part, column]`, summed.

    `clamped` is an array like the result, to which each conversion outside the ADC's range adds 1.
    """
    if _native(patches):
        return native.weighted(arrays, patches, factors, noise, threads, clamped)
    return portable.weighted(arrays, patches, factors, noise, clamped)


def rescaled(
    arrays: Arrays, patches: Patches, rescale: IntegerRescale, noise: ReadNoise, threads: int, step: float = 0
) -> np.ndarray:
    """[position, column]: the tiles' accumulators after `rescale`, as its codes or, with `step`, in real units."""
    if _native(patches):
        return native.rescaled(arrays, patches, rescale, noise, threads, step)
    return _in_units(portable.rescaled(arrays, patches, rescale, noise), rescale, step)


def rescaled_values(x: np.ndarray, per_unit: float, rescale: IntegerRescale, threads: int, step: float) -> np.ndarray:
    """The same for the fixed-point values `x * per_unit`. `x` is contiguous float32, and its channels come last."""
    if x.size and library.current_path() != "portable":
        return native.rescaled_values(x, per_unit, rescale, threads, step)
    whole = np.rint(x * np.float32(per_unit)).clip(-(2.0**30), 2.0**30).astype(np.int32)
    return _in_units(rescale.apply(whole[None]), rescale, step)


def accumulated(arrays: Arrays, patches: Patches, noise: ReadNoise, threads: int) -> np.ndarray:
    """int32 [position, column]: the plain sum of the tiles' accumulators."""
    ones = np.ones((arrays.parts, arrays.columns), np.int32)
    zeros = np.zeros(arrays.columns, np.int64)
    return rescaled(arrays, patches, IntegerRescale(ones, zeros, zeros, -(2**31), 2**31 - 1), noise, threads)


def probed(arrays: Arrays, patches: Patches, noise: ReadNoise, threads: int, drop_limited: bool = False) -> np.ndarray:
    """The partial sums before the ADC, and their read noise: float32 [2, position, conversion, part, column].

    This is for a sample of the positions. With `drop_limited`, pulses that the limit cuts count as 0.
    """
    if _native(patches):
        return native.probed(arrays, patches, noise, drop_limited, threads)
    return portable.probed(arrays, patches, noise, drop_limited)


def _in_units(codes: np.ndarray, rescale: IntegerRescale, step: float) -> np.ndarray:
    return codes.astype(np.float32) * np.float32(step) if step else codes.astype(rescale.code_type, copy=False)


def _native(patches: Patches) -> bool:
    return library.current_path() != "portable" and patches.codes.itemsize == 1
