"""The array product and the rescale in C: fills in a job for csrc/fused.c, and calls it."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cimc.kernels import library
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.packing import LANES, Packed, pack, pulse_tables, with_slack
from cimc.kernels.patches import Patches

_WEIGHTED, _RESCALED, _PROBED = range(3)

_POINTERS = "codes bases ids tiles tables thresholds results factors out clamped"
_INTEGERS = """mode positions tile_count cell_count parts columns slots most_rows wide is_signed pulses dac_bits
    zero_point shuffles plain adc_low adc_high threshold_count square_shift seed threads"""


class _Rescale(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("offset", "shift")),
        *((name, ctypes.c_int64) for name in ("low", "high", "as_bytes")),
        ("step", ctypes.c_double),
    )


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS.split()),
        *((name, ctypes.c_int64) for name in _INTEGERS.split()),
        *((name, ctypes.c_double) for name in ("cell_unit", "read_step", "squared_step")),
        ("rescale", _Rescale),
    )


def weighted(
    arrays: Arrays, patches: Patches, factors: np.ndarray, noise: ReadNoise, threads: int, clamped: np.ndarray | None
) -> np.ndarray:
    out, factors = np.empty((len(patches.bases), arrays.columns), np.float32), with_slack(factors, np.float32)
    _run(arrays, patches, noise, threads, mode=_WEIGHTED, out=out, factors=factors, clamped=clamped)
    return out


def rescaled(
    arrays: Arrays, patches: Patches, rescale: IntegerRescale, noise: ReadNoise, threads: int, step: float
) -> np.ndarray:
    out = np.empty((len(patches.bases), arrays.columns), np.float32 if step else rescale.code_type)
    if "with slack" not in rescale.packed:
        rescale.packed["with slack"] = list(map(with_slack, rescale.right_shift_form, (np.int32, np.int64, np.int64)))
    factors, *tables = rescale.packed["with slack"]
    settings = _settings(rescale, tables, out, step)
    _run(arrays, patches, noise, threads, mode=_RESCALED, out=out, factors=factors, rescale=settings)
    return out


def rescaled_values(x: np.ndarray, per_unit: float, rescale: IntegerRescale, threads: int, step: float) -> np.ndarray:
    out = np.empty(x.shape, np.float32 if step else rescale.code_type)
    repeats = LANES // math.gcd(LANES, len(rescale.shift))
    multiplier, *tables = (each.reshape(1, -1).repeat(repeats, 0) for each in rescale.right_shift_form)
    address, size = ctypes.c_void_p, ctypes.c_int64
    kinds = ctypes.POINTER(_Rescale), address, size, address, address, size, ctypes.c_float, size
    settings = _settings(rescale, tables, out, step)
    threads = library.usable_threads(threads)
    library.call("rescale", kinds, settings, multiplier, multiplier.size, x, out, x.size, per_unit, threads)
    return out


def _settings(rescale: IntegerRescale, tables: Sequence[np.ndarray], out: np.ndarray, step: float) -> _Rescale:
    """It points at the offsets and the shifts, so the caller must keep those."""
    return _Rescale(*map(library.address_of, tables), rescale.low, rescale.high, out.itemsize == 1, step)


def probed(arrays: Arrays, patches: Patches, noise: ReadNoise, drop_limited: bool, threads: int) -> np.ndarray:
    out = np.zeros((2, len(patches.bases), len(arrays.places), arrays.parts, arrays.columns), np.float32)
    changes = {"tables": pulse_tables(arrays, drop_limited=True)} if drop_limited else {}
    _run(arrays, patches, noise, threads, mode=_PROBED, out=out, **changes)
    return out


def _run(arrays: Arrays, patches: Patches, noise: ReadNoise, threads: int, **fields: Any) -> None:
    key = library.current_path(), patches.offsets.tobytes()
    if (kept := arrays.packed.get(key)) is None:
        arrays.packed.clear()
        packed = pack(arrays, patches.offsets)
        kept = arrays.packed[key] = packed, _filled(_Job(), packed.fields)
    packed, template = kept
    inputs = {"codes": patches.codes, "bases": patches.bases, "ids": patches.ids, "positions": len(patches.bases)}
    threads = library.usable_threads(threads)
    fields = inputs | _of_noise(noise, packed) | {"threads": threads} | fields
    job = _filled(_Job.from_buffer_copy(template), fields)
    if library.call("product", (ctypes.POINTER(_Job),), job):
        raise MemoryError("the array kernel could not allocate its buffers")


def _filled(job: _Job, fields: dict[str, Any]) -> _Job:
    """It points at the arrays among the fields, so the caller must keep those."""
    for name, value in fields.items():
        setattr(job, name, library.address_of(value) if isinstance(value, np.ndarray) else value)
    return job


def _of_noise(noise: ReadNoise, packed: Packed) -> dict[str, Any]:
    squared_step = noise.squared_step(packed.fields["square_shift"])
    return {"seed": noise.seed, "read_step": noise.step, "squared_step": squared_step}
