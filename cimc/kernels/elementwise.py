"""A quantizer's sweeps in C, on flat float32 arrays. Callers check `available` first.

`steps` is a scalar, or has an entry for each of the equal rows that the array holds.
"""

from ctypes import c_float, c_int64, c_void_p

import numpy as np

from cimc.kernels import library

_SPAN = 8192  # elements a task, where there is one step
# The arguments that end every sweep: the steps, the size, the span, the least and greatest code, and the threads.
_SWEEP = (c_void_p, c_int64, c_int64, c_float, c_float, c_int64)


def available() -> bool:
    return library.current_path() != "portable"


def quantize(x: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, threads: int) -> None:
    steps, span = _spans(x, steps)
    threads = library.usable_threads(threads)
    library.call("quantize", (c_void_p, c_void_p, *_SWEEP), x, out, steps, x.size, span, low, high, threads)


def encode(x: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, threads: int) -> bool:
    """Write the codes of `x` as integers of one or two bytes, and return whether it held a NaN."""
    steps, span = _spans(x, steps)
    threads = library.usable_threads(threads)
    nans = np.zeros(len(steps), np.int32)
    kinds = c_void_p, c_void_p, c_int64, c_void_p, *_SWEEP
    library.call("encode", kinds, x, out, out.itemsize, nans, steps, x.size, span, low, high, threads)
    return bool(nans.any())


def quantize_backward(
    x: np.ndarray, grad: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, slope: float, threads: int
) -> np.ndarray:
    """Write the input's gradient, times `1 + slope * residual`, and return that of the steps."""
    by_span, span = _spans(x, steps)
    threads = library.usable_threads(threads)
    sums = np.zeros(len(by_span), np.float32)
    kinds = *[c_void_p] * 4, c_float, *_SWEEP
    library.call("quantize_backward", kinds, x, grad, out, sums, slope, by_span, x.size, span, low, high, threads)
    return sums.reshape(steps.shape) if steps.ndim else np.array(sums.sum(dtype=np.float64), np.float32)


def _spans(x: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, int]:
    if x.size % steps.size:
        raise ValueError(f"{x.size} values are not {steps.size} equal rows")
    return (steps.ravel(), x.size // steps.size) if steps.ndim else (np.full(-(-x.size // _SPAN), steps), _SPAN)
