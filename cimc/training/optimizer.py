"""Adam with a rate for each tensor, and its state as plain tensors."""

import math
import statistics

import torch
from torch import Tensor, nn

from cimc.errors import CimcError
from cimc.ir.graph import Graph
from cimc.ops.gains import Gains
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.training import recipe

_WARM_UP = 0.03  # of the steps
_LEAST_SCALES = 0.01, 0.1  # for matrices and for vectors, which often start at 0


class Optimizer:
    def __init__(self, graph: Graph, settings: recipe.Optimizer, rate: float) -> None:
        logarithms = {each.log_step: settings.step_rate for each in graph.every(Quantizer)}
        logarithms |= {latent: settings.gain_rate for each in graph.every(Gains) for latent in each.parameters()}
        self.parameters = [each for each in graph.parameters() if each.requires_grad]
        if not self.parameters:
            raise CimcError("every parameter of the model is frozen", "call requires_grad_() on those to train")
        rates = [logarithms[each] if each in logarithms else rate * _scale(each) for each in self.parameters]
        self.rates = torch.tensor(rates, dtype=torch.float64)
        groups = [
            {"params": [each], "weight_decay": settings.weight_decay * (each.ndim > 1 and each not in logarithms)}
            for each in self.parameters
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
            f"{index}.{name}": each for index in state for name, each in state[index].items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            if key != "rates":
                index, name = key.split(".")
                # The fused update pairs elements by their place in memory.
                own = self.parameters[int(index)]
                state.setdefault(int(index), {})[name] = (
                    tensor if name == "step" else torch.empty_like(own).copy_(tensor)
                )
        self.rates = tensors["rates"]
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})


def coarseness(graph: Graph) -> float:
    """How much further a weight must move to change its code than at 4 bits, in the model's median layer."""
    widths = [layer.weight_bits or 32 for layer in graph.every(Layer)]
    return max(1.0, 7 / (2 ** (statistics.median_high(widths or [32]) - 1) - 1))


def _scale(parameter: nn.Parameter) -> float:
    return max(parameter.detach().square().mean().sqrt().item(), _LEAST_SCALES[parameter.ndim < 2])
