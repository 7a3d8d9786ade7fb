"""Residual gradient redirection (RGR)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from cimc.ir.model import CompiledModel
from cimc.ops import ranks
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.randomness import forked_randomness
from cimc.ops.rounding import RgrForm, Shape

_MOST_STRENGTH, _STRENGTH_STEP = 0.5, 0.1
_FIT_STEPS = 20


@dataclass(frozen=True)
class DirectionError:
    """Degrees between the weights' gradient and that of the same network without rounding, on one batch."""

    ste: float
    rgr: float


class Redirection(nn.Module):
    """Each quantizer's λ, and the network that gives its α in [-1, 1] from its mean squared residual.

    The task's loss cannot reach that network, so call `probe` now and then, and `end_epoch` to decay λ.
    """

    model: CompiledModel
    strengths: Tensor
    residual_power: Tensor

    def __init__(
        self,
        model: CompiledModel,
        strength: float = 0.3,
        decay: float = 0.8,
        beta: float = 1.0,
        alpha: float | None = None,
        form: RgrForm = "residual",
    ) -> None:
        super().__init__()
        self.__dict__["model"] = model
        self.quantizers = list(model.graph.every(Quantizer))
        self.decay, self.shape, self.alpha = decay, Shape(beta, form), alpha
        last = nn.Linear(8, 1)
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
        self.network = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), last, nn.Tanh())
        self.register_buffer("strengths", torch.full((len(self.quantizers),), strength))
        self.register_buffer("residual_power", torch.full((len(self.quantizers),), 1 / 12))
        self.engage()

    def alphas(self) -> Tensor:
        if self.alpha is not None:
            return torch.full_like(self.strengths, self.alpha)
        return self.network(self.residual_power[:, None] * 12)[:, 0]  # a uniform residual has a power of 1/12

    def engage(self, on: bool = True) -> None:
        """Hand λ·α to the quantizers, or with `on` false return them to the straight-through estimator."""
        for quantizer, product in zip(self.quantizers, (self.strengths * self.alphas() * on).tolist(), strict=True):
            quantizer.redirection, quantizer.shape = product, self.shape

    def end_epoch(self) -> None:
        self.strengths *= self.decay
        self.engage()

    def strengthen(self, layer: Layer) -> None:
        """Raise a layer's λ, unless RGR is off."""
        for index, quantizer in enumerate(self.quantizers):
            if quantizer in (layer.source, layer.weight_quantizer) and 0 < self.strengths[index] < _MOST_STRENGTH:
                self.strengths[index] = (self.strengths[index] + _STRENGTH_STEP).clamp(max=_MOST_STRENGTH)
        self.engage()

    def probe(self, loss: Callable[[], Tensor]) -> DirectionError:
        """Fit α on one batch, in QAT. `loss` runs the model on it; the model and its gradients stay as they were.

        The error is measured before the fit, so it says how α does on a batch that it has not seen.
        """
        seed = int(torch.randint(2**62, ()))
        redirected, _ = self._gradients(loss, seed, rounds=True)
        self.engage(False)
        ideal, wanted = self._gradients(loss, seed, rounds=False)
        plain, seen = self._gradients(loss, seed, rounds=True)
        if self.alpha is None:
            self._fit(seen, wanted)
        self.engage()
        return DirectionError(_angle(plain, ideal), _angle(redirected, ideal))

    def _gradients(
        self, loss: Callable[[], Tensor], seed: int, rounds: bool
    ) -> tuple[Tensor, dict[int, tuple[Tensor, Tensor]]]:
        """The weights' gradient, and each quantizer's input with its gradient. The seed keeps the noise the same."""
        graph, inputs = self.model.graph, {}

        def watch(quantizer: Any, args: tuple[Tensor]) -> Tensor:
            inputs[self.quantizers.index(quantizer)] = view = args[0].view_as(args[0])
            return view

        state = [
            (tensor, tensor.clone())
            for tensor in (*graph.buffers(), *(quantizer.log_step.data for quantizer in self.quantizers))
        ]
        hooks = [quantizer.register_forward_pre_hook(watch) for quantizer in self.quantizers]
        try:
            for quantizer in self.quantizers:
                quantizer.rounds = rounds
            with forked_randomness(graph.device):
                torch.manual_seed(seed)
                value = loss()
            weights = [layer.weight for layer in graph.every(Layer) if layer.weight.requires_grad]
            watched = {index: x for index, x in inputs.items() if x.requires_grad}
            grads = torch.autograd.grad(value, [*weights, *watched.values()], allow_unused=True, materialize_grads=True)
        finally:
            for quantizer, hook in zip(self.quantizers, hooks, strict=True):
                quantizer.rounds = True
                hook.remove()
            for tensor, saved in state:
                tensor.copy_(saved)
        local = {
            index: (x.detach(), grad) for (index, x), grad in zip(watched.items(), grads[len(weights) :], strict=True)
        }
        return torch.cat([value.new_zeros(1), *(grad.flatten() for grad in grads[: len(weights)])]), local

    def _fit(self, seen: dict[int, tuple[Tensor, Tensor]], wanted: dict[int, tuple[Tensor, Tensor]]) -> None:
        """Raise the cosine, at each quantizer, between `g + λα·c` and the unrounded gradient. Six sums describe it."""
        sums = torch.zeros(len(self.quantizers), 3, 3, dtype=torch.float64)
        with torch.no_grad():
            for index, (x, grad) in seen.items():
                quantizer = self.quantizers[index]
                steps = quantizer.in_steps(x).clamp_(*quantizer.codes)
                residual = steps - steps.round()
                self.residual_power[index] = residual.square().mean().item()
                vectors = [
                    vector.flatten()
                    for vector in (grad, grad * self.shape.correction(residual, grad), wanted[index][1])
                ]
                sums[index] = (torch.stack(vectors) @ torch.stack(vectors).T).cpu()
        ranks.average([sums, self.residual_power])
        optimizer = torch.optim.Adam(self.network.parameters(), lr=0.005, eps=1e-12)
        for _ in range(_FIT_STEPS):
            mix = self.strengths * self.alphas()
            length = sums[:, 0, 0] + 2 * mix * sums[:, 0, 1] + mix**2 * sums[:, 1, 1]
            cosine = (sums[:, 0, 2] + mix * sums[:, 1, 2]) / (length * sums[:, 2, 2] + 1e-100).sqrt()
            optimizer.zero_grad()
            cosine.mean().neg().backward()
            optimizer.step()


def _angle(one: Tensor, other: Tensor) -> float:
    cosine = torch.cosine_similarity(one.double(), other.double(), 0, 1e-100).clamp(-1, 1)
    return math.degrees(cosine.acos().item())
