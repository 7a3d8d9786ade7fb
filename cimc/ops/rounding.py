"""Rounding to codes, and the gradients that stand in for its own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cimc.kernels import elementwise


class RoundToSteps(torch.autograd.Function):
    """`clamp(rint(x / step)) * step`.

    The step takes LSQ's gradient. Inside the range, the input takes the straight-through gradient times
    `1 + redirection * sign(r) * |2r|^beta / 2`, where r is the residual in steps; outside it takes none.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, step: Tensor, low: int, high: int, redirection: float, beta: float) -> Tensor:
        ctx.settings = low, high, redirection, beta
        ctx.fused = _sweepable(x, step)
        ctx.save_for_backward(x, step)
        if not ctx.fused:
            return (x / step).round_().clamp_(low, high).mul_(step)
        out = torch.empty_like(x)
        elementwise.quantize(_memory(x), _memory(out), step.numpy(force=True), low, high, torch.get_num_threads())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, step = ctx.saved_tensors
        low, high, redirection, beta = ctx.settings
        if ctx.fused and (beta == 1 or not redirection):
            x_grad = torch.empty_like(x)
            if grad.stride() != x.stride():
                grad = torch.empty_like(x).copy_(grad)
            arrays = _memory(x), _memory(grad), _memory(x_grad)
            total = elementwise.quantize_backward(
                *arrays, step.numpy(force=True), low, high, redirection, torch.get_num_threads()
            )
            return x_grad, torch.from_numpy(total), None, None, None, None
        steps = x / step
        held = steps.clamp(low, high)
        inside, codes = held == steps, held.round()
        x_grad = grad * inside
        if redirection:
            x_grad = x_grad * (1 + redirection * correction(held - codes, beta))
        return x_grad, (grad * (codes - held * inside)).sum_to_size(step.shape), None, None, None, None


def correction(residual: Tensor, beta: float) -> Tensor:
    """The shape of residual gradient redirection."""
    return residual if beta == 1 else residual.sign() * (2 * residual).abs().pow(beta) / 2


def encoded(x: Tensor, step: Tensor, low: int, high: int, kind: type[np.integer]) -> np.ndarray | None:
    """The codes of a contiguous tensor, or None where it holds a NaN."""
    if np.dtype(kind).itemsize <= 2 and _sweepable(x, step):
        codes = np.empty(x.shape, kind)
        nan = elementwise.encode(_memory(x), codes, step.numpy(force=True), low, high, torch.get_num_threads())
        return None if nan else codes
    return None if x.isnan().any() else (x / step).round_().clamp_(low, high).cpu().numpy().astype(kind)


def _sweepable(x: Tensor, step: Tensor) -> bool:
    dense = x.is_contiguous() or (x.ndim > 2 and x.movedim(1, -1).is_contiguous())
    return type(x) is Tensor and x.is_cpu and dense and x.numel() > 0 and elementwise.available()


def _memory(x: Tensor) -> np.ndarray:
    return x.detach().as_strided((x.numel(),), (1,)).numpy()
