"""A quantizer's sweeps in C, on flat float32 arrays. Callers check `available` first."""

from ctypes import c_float, c_int64, c_void_p

import numpy as np

from cimc.kernels import library

_SPAN = 8192  # as in csrc/elementwise.h
_SWEEP = (c_void_p, c_void_p, c_int64, c_float, c_float, c_float, c_int64)


def available() -> bool:
    return library.current_path() != "portable"


def quantize(x: np.ndarray, out: np.ndarray, step: float, low: int, high: int, threads: int) -> None:
    library.function("quantize", *_SWEEP)(x.ctypes.data, out.ctypes.data, x.size, step, low, high, threads)


def encode(x: np.ndarray, out: np.ndarray, step: float, low: int, high: int, threads: int) -> bool:
    """Write the codes of `x` as bytes, and return whether it held a NaN."""
    return bool(library.function("encode", *_SWEEP)(x.ctypes.data, out.ctypes.data, x.size, step, low, high, threads))


def quantize_backward(
    x: np.ndarray, grad: np.ndarray, out: np.ndarray, step: float, low: int, high: int, slope: float, threads: int
) -> float:
    """Write the input's gradient, times `1 + slope * residual`, and return the step's."""
    sums = np.empty(-(-x.size // _SPAN), np.float32)
    call = library.function("quantize_backward", *[c_void_p] * 4, c_int64, *[c_float] * 4, c_int64)
    call(*(array.ctypes.data for array in (x, grad, out, sums)), x.size, step, low, high, slope, threads)
    return float(sums.sum(dtype=np.float64))
