"""Adam with a rate for each tensor, and its state as plain tensors."""

import math
import statistics

import torch
from torch import Tensor, nn

from cimc.errors import CimcError
from cimc.hardware.target import code_range
from cimc.ir.graph import Graph
from cimc.ops.gains import Gains
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.training import recipe

_WARM_UP = 0.03  # of the steps
_LEAST_MATRIX_SCALE, _LEAST_VECTOR_SCALE = 0.01, 0.1  # vectors often start at 0


class Optimizer:
    def __init__(self, graph: Graph, settings: recipe.Optimizer, rate: float) -> None:
        logarithms = {quantizer.log_step: settings.step_rate for quantizer in graph.every(Quantizer)}
        logarithms |= {latent: settings.gain_rate for gains in graph.every(Gains) for latent in gains.parameters()}
        self.parameters = [parameter for parameter in graph.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise CimcError("every parameter of the model is frozen", "call requires_grad_() on those to train")
        rates = [
            logarithms[parameter] if parameter in logarithms else rate * _scale(parameter)
            for parameter in self.parameters
        ]
        self.rates = torch.tensor(rates, dtype=torch.float64)
        decayed = {parameter for parameter in self.parameters if parameter.ndim > 1 and parameter not in logarithms}
        groups = [
            {"params": [parameter], "weight_decay": settings.weight_decay if parameter in decayed else 0.0}
            for parameter in self.parameters
        ]
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)

    def step(self, done: int, total: int, skip: Tensor) -> None:
        """Update from the gradients, at the rate of step `done` of `total` and unless `skip` is 1, and clear them."""
        share = min(1, (done + 1) / (_WARM_UP * total)) * (1 + math.cos(math.pi * done / total)) / 2
        for group, rate in zip(self.adam.param_groups, self.rates.tolist(), strict=True):
            group["lr"] = rate * share
        self.adam.found_inf = skip  # type: ignore[attr-defined]  # as a GradScaler would
        self.adam.step()
        self.adam.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        state = self.adam.state_dict()["state"]
        return {"rates": self.rates} | {
            f"{index}.{name}": tensor for index in state for name, tensor in state[index].items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if key != "rates":
                index, name = key.split(".")
                # The fused update pairs elements by their place in memory.
                parameter = self.parameters[int(index)]
                state.setdefault(int(index), {})[name] = (
                    tensor if name == "step" else torch.empty_like(parameter).copy_(tensor)
                )
        self.rates = tensors["rates"]
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})


def coarseness(graph: Graph) -> float:
    """How much further a weight must move to change its code than at 4 bits, in the model's median layer."""
    widths = [layer.weight_bits or 32 for layer in graph.every(Layer)]
    return max(1.0, 7 / code_range(statistics.median_high(widths or [32]), signed=True)[1])


def _scale(parameter: nn.Parameter) -> float:
    least = _LEAST_VECTOR_SCALE if parameter.ndim < 2 else _LEAST_MATRIX_SCALE
    return max(parameter.detach().square().mean().sqrt().item(), least)
