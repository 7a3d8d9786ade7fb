"""Launches Triton's kernels: where they can run, and the sweeps of quantizers and rescales."""

import importlib
import importlib.util
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.errors import CimcWarning, first_line
from cimc.kernels.arrays import IntegerRescale

DEVICES = ("cuda",)
BLOCK = 1024  # elements that one program of a sweep takes
_LEAST_CAPABILITY = (8, 0)  # Ampere; before it, Triton has no product of int8


def runs_on(device: torch.device) -> bool:
    """Whether Triton's kernels serve a device. Elsewhere torch's operators and the CPU's kernel give the same bits."""
    return device.type in DEVICES and _has_triton() and _compiles_for(device)


@cache
def _has_triton() -> bool:
    if not (found := importlib.util.find_spec("triton")):
        warnings.warn(
            "without Triton, the arrays' products run on the CPU: pip install triton", CimcWarning, stacklevel=1
        )
    return bool(found)


@cache
def _compiles_for(device: torch.device) -> bool:
    if obstacle := _obstacle(device):
        warnings.warn(f"the arrays' products run on the CPU, with the same bits: {obstacle}", CimcWarning, stacklevel=1)
    return not obstacle


def _obstacle(device: torch.device) -> str | None:
    """Why Triton cannot serve a device. It needs a C compiler and Python's headers, among other things."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return f"Triton needs an Ampere or later, and {device} is a {torch.cuda.get_device_name(device)}"
    try:
        _compile_a_product(device)
    except Exception as error:  # Triton's compiler and its tools may raise anything
        return f"Triton cannot compile for {device}: {first_line(error)}"
    return None


def _compile_a_product(device: torch.device) -> None:
    """A launch of no programs compiles and loads the most demanding kernel, and computes nothing."""
    small, whole, wide, real = (
        torch.empty(16, dtype=dtype, device=device) for dtype in (torch.int8, torch.int32, torch.int64, torch.float32)
    )
    tensors = wide, wide, wide, small, whole, whole, real, real, whole, wide, wide, real, real, real
    sizes, factors, limits = (16,) * 5, (1.0,) * 4, (0, 0)
    widths = {"CELLS": 1, "CELL_BITS": 4, "PULSES": 1, "DAC_BITS": 4, "HEIGHT": 64, "WIDTH": 16, "DEPTH": 32}
    forms = {"MODE": 0, "COPIES": 1, "RUN": 1, "SIGNED": False, "WIDE": False, "NOISY": False, "COUNTS": False}
    launch("product", 0, small, *tensors, *sizes, *factors, *limits, **widths, **forms)


@cache
def kernel_named(name: str) -> Any:
    """Triton is imported only when a kernel is first needed."""
    return getattr(
        importlib.import_module("cimc.kernels.gpu" if name == "product" else "cimc.kernels.gpu_sweeps"), name
    )


def launch(name: str, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument."""
    with torch.cuda.device(first.device if first.is_cuda else -1):
        # A fused multiply-add rounds once where the other engines round twice.
        kernel_named(name)[(programs,)](first, *arguments, **constants, enable_fp_fusion=False)


def blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def exponential(x: Tensor, limit: float) -> Tensor:
    out = torch.empty_like(x, dtype=torch.float32)
    launch("exponential", blocks(x.numel()), x, out, x.numel(), limit, BLOCK=BLOCK)
    return out


def quantize(x: Tensor, step: Tensor, low: int, high: int) -> Tensor:
    """`x` is dense, and its first axis lies first in memory. `step` is a scalar, or has an entry along that axis."""
    out, span = torch.empty_like(x), x.numel() // step.numel()
    launch("quantize", step.numel() * blocks(span), x, step, out, span, float(low), float(high), BLOCK=BLOCK)
    return out


def quantize_backward(
    x: Tensor, grad: Tensor, step: Tensor, low: int, high: int, redirection: float
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `step`. `grad` lies in memory as `x` does."""
    x_grad, span = torch.empty_like(x), x.numel() // step.numel()
    sums = x.new_empty(step.numel(), blocks(span))
    numbers = span, float(low), float(high), float(redirection)
    launch("quantize_backward", sums.numel(), x, grad, step, x_grad, sums, *numbers, BLOCK=BLOCK)
    return x_grad, sums.sum(1).view(step.shape)


def rescaled_values(x: Tensor, per_unit: float, integers: IntegerRescale, step: float) -> Tensor:
    """As `kernels.product.rescaled_values`."""
    out = torch.empty_like(x)
    numbers = x.numel(), len(integers.shift), per_unit, integers.low, integers.high, step
    launch("rescale", blocks(x.numel()), x, rescale_tables(integers, x.device), out, *numbers, BLOCK=BLOCK)
    return out


def rescale_tables(integers: IntegerRescale, device: torch.device) -> Tensor:
    """int64 [part + 2, column]: the multipliers, the offset and the shift."""
    if device not in integers.packed:
        integers.packed[device] = torch.from_numpy(np.vstack(integers.right_shift_form)).to(device)
    return integers.packed[device]
