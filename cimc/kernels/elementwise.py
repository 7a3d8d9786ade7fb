"""A quantizer's sweeps in C, on flat float32 arrays. Callers check `available` first.

`steps` is a scalar, or has an entry for each of the equal rows that the array holds.
"""

from ctypes import c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from cimc.kernels import library
from cimc.kernels.arrays import IntegerRescale

_SPAN = 8192  # elements a task, where there is one step
_SWEEP = (c_void_p, c_int64, c_int64, c_float, c_float, c_int64)


def available() -> bool:
    return library.current_path() != "portable"


def quantize(x: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, threads: int) -> None:
    steps, span = _spans(x, steps)
    _call("quantize", (c_void_p, c_void_p), x, out, steps, x.size, span, low, high, threads)


def encode(x: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, threads: int) -> bool:
    """Write the codes of `x` as integers of one or two bytes, and return whether it held a NaN."""
    steps, span = _spans(x, steps)
    nans = np.zeros(len(steps), np.int32)
    _call(
        "encode",
        (c_void_p, c_void_p, c_int64, c_void_p),
        x,
        out,
        out.itemsize,
        nans,
        steps,
        x.size,
        span,
        low,
        high,
        threads,
    )
    return bool(nans.any())


def quantize_backward(
    x: np.ndarray, grad: np.ndarray, out: np.ndarray, steps: np.ndarray, low: int, high: int, slope: float, threads: int
) -> np.ndarray:
    """Write the input's gradient, times `1 + slope * residual`, and return that of the steps."""
    by_span, span = _spans(x, steps)
    sums = np.zeros(len(by_span), np.float32)
    _call(
        "quantize_backward",
        (*[c_void_p] * 4, c_float),
        x,
        grad,
        out,
        sums,
        slope,
        by_span,
        x.size,
        span,
        low,
        high,
        threads,
    )
    return sums.reshape(steps.shape) if steps.ndim else np.array(sums.sum(dtype=np.float64), np.float32)


def rescale(
    x: np.ndarray, out: np.ndarray, per_unit: float, integers: IntegerRescale, step: float, threads: int
) -> None:
    """For values whose channels come last: round `x * per_unit`, rescale that, and multiply by `step`."""
    repeats = max(1, _SPAN // 16 // len(integers.shift))  # so that the loop over channels is long
    tables = [np.tile(each.ravel(), repeats) for each in integers.right_shift_form()]
    call = library.function("rescale", *[c_void_p] * 5, c_int64, c_int64, c_float, c_int64, c_int64, c_float, c_int64)
    call(
        *(each.ctypes.data for each in (x, out, *tables)),
        x.size,
        len(tables[0]),
        per_unit,
        integers.low,
        integers.high,
        step,
        threads,
    )


def _spans(x: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, int]:
    return (steps.ravel(), x.size // steps.size) if steps.ndim else (np.full(-(-x.size // _SPAN), steps), _SPAN)


def _call(name: str, own: tuple[Any, ...], *arguments: Any) -> None:
    library.function(name, *own, *_SWEEP)(
        *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    )
