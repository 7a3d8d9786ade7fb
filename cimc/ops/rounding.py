"""Rounding to codes, and the gradients that stand in for its own."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from cimc.kernels import elementwise
from cimc.ops import accelerator

RgrForm = Literal["residual", "curvature", "threshold"]

_LOG_LIMIT = 40.0  # products of two steps stay inside float32


def step_of(logarithm: Tensor) -> Tensor:
    """`exp`, through float64, so that every maths library rounds to the same float32."""
    if logarithm.requires_grad and torch.is_grad_enabled():
        return _StepOfLogarithm.apply(logarithm)
    if accelerator.runs_on(logarithm.device):
        return accelerator.exponential(logarithm, _LOG_LIMIT)
    return logarithm.double().clamp(-_LOG_LIMIT, _LOG_LIMIT).exp_().float()


class _StepOfLogarithm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logarithm: Tensor) -> Tensor:
        step = step_of(logarithm)
        ctx.save_for_backward(step)
        return step

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


class Shape(NamedTuple):
    """Of residual gradient redirection. docs/training.md explains the forms."""

    beta: float = 1.0
    form: RgrForm = "residual"

    def correction(self, residual: Tensor, grad: Tensor) -> Tensor:
        """`residual` is in steps, and `grad` is the gradient at the quantizer's output."""
        size = residual.abs() if self.beta == 1 else (2 * residual).abs().pow(self.beta) / 2
        if self.form == "threshold":
            return 2 * size - 1 / (self.beta + 1)  # with a mean of 0, as the others have
        return size * (residual * grad if self.form == "curvature" else residual).sign()


class RoundToSteps(torch.autograd.Function):
    """`clamp(rint(x / step)) * step`.

    The step takes LSQ's gradient. Inside the range, the input takes the straight-through gradient times
    `1 + redirection * correction`; outside it takes none.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, low: int, high: int, redirection: float, shape: Shape) -> Tensor:
        ctx.settings = low, high, redirection, shape
        ctx.save_for_backward(x, step)
        if not _sweepable(x):
            return (x / step).round_().clamp_(low, high).mul_(step)
        if not x.is_cpu:
            return accelerator.quantize(x, step, low, high)
        out = torch.empty_like(x)
        elementwise.quantize(_memory(x), _memory(out), step.numpy(force=True), low, high, torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, step = ctx.saved_tensors
        low, high, redirection, shape = ctx.settings
        if _sweepable(x) and (shape == Shape() or not redirection):
            grad = grad if grad.stride() == x.stride() else torch.empty_like(x).copy_(grad)
            backward = _backward_in_c if x.is_cpu else accelerator.quantize_backward
            return *backward(x, grad, step, low, high, redirection), None, None, None, None
        steps = x / step
        held = steps.clamp(low, high)
        inside, codes = held == steps, held.round()
        x_grad = grad * inside
        if redirection:
            x_grad = x_grad * (1 + redirection * shape.correction(held - codes, grad))
        return x_grad, (grad * (codes - held * inside)).sum_to_size(step.shape), None, None, None, None


class RoundToSigns(torch.autograd.Function):
    """`size` where `x` is at least 0, and else `-size`; a NaN stays one.

    The input takes the straight-through gradient within twice `size`, which is as far as each code's own interval goes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Tensor) -> Tensor:
        ctx.save_for_backward(x, size)
        return torch.where(x >= 0, size, torch.where(x < 0, -size, x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, size = ctx.saved_tensors
        return grad * (x.abs() <= 2 * size), torch.where(x >= 0, grad, -grad).sum_to_size(size.shape)


def encoded(x: Tensor, step: Tensor, low: int, high: int, kind: type[np.integer]) -> np.ndarray | None:
    """The codes of a contiguous tensor, or None where it holds a NaN."""
    if np.dtype(kind).itemsize <= 2 and x.is_cpu and _sweepable(x):
        codes = np.empty(x.shape, kind)
        nan = elementwise.encode(_memory(x), codes, step.numpy(force=True), low, high, torch.get_num_threads())
        return None if nan else codes
    return None if x.isnan().any() else (x / step).round_().clamp_(low, high).cpu().numpy().astype(kind)


def byte_codes(x: Tensor, step: Tensor, low: int, high: int) -> Tensor | None:
    """Codes of 8 bits or fewer, laid out as `x` is; None where no sweep can take it, or it holds a NaN."""
    if not (x.is_cpu and _sweepable(x)):
        return None
    codes = torch.empty_like(x, dtype=torch.int8 if low < 0 else torch.uint8)
    nan = elementwise.encode(_memory(x), _memory(codes), step.numpy(force=True), low, high, torch.get_num_threads())
    return None if nan else codes


def _sweepable(x: Tensor) -> bool:
    """Whether a fused kernel can take a tensor as it lies in memory."""
    dense = x.is_contiguous() or (x.ndim > 2 and x.movedim(1, -1).is_contiguous())
    plain = type(x) in (Tensor, Parameter)
    has_kernel = plain and elementwise.available() if x.is_cpu else accelerator.runs_on(x.device)
    return has_kernel and dense and x.dtype == torch.float32 and x.numel() > 0


def _backward_in_c(
    x: Tensor, grad: Tensor, step: Tensor, low: int, high: int, redirection: float
) -> tuple[Tensor, Tensor]:
    x_grad, threads = torch.empty_like(x), torch.get_num_threads()
    arrays = _memory(x), _memory(grad), _memory(x_grad), step.numpy(force=True)
    return x_grad, torch.from_numpy(elementwise.quantize_backward(*arrays, low, high, redirection, threads))


def _memory(x: Tensor) -> np.ndarray:
    """A dense tensor's values, in the order in which they lie."""
    return x.numpy(force=True).ravel("K")
