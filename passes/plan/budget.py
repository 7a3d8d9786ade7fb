"""The `budget` pass."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx

from cimc.capture.gradients import gradients_everywhere
from cimc.errors import CimcError
from cimc.hardware.target import LEAST_BITS, code_range
from cimc.ir.graph import Graph, Stage, first_input
from cimc.ir.mapping import arrays_needed
from cimc.kernels.tiling import most_copies
from cimc.ops.array_layer import cost_of_reads
from cimc.ops.base import Op
from cimc.ops.layer import Layer
from cimc.ops.ranges import channel_ranges, tensor_range
from cimc.passes.plan.fit import planned_layers
from cimc.passes.plan.sensitivity import stand_ins, task_loss
from cimc.pipeline.passes import Context, Pass

_PICOJOULES = {"pj": 1, "nj": 1e3, "uj": 1e6, "µj": 1e6, "μj": 1e6, "mj": 1e9, "j": 1e12}
_BATCHES = 2

Choice = tuple[str, Any]  # ("input_bits", the node that some layers read), or ("weight_bits", a layer)


@dataclass(frozen=True)
class Budget(Pass):
    """Choose the widths that do the least measured harm within a limit on energy or arrays.

    before: lgvr=1.7 input_bits=6 weight_bits=4
    after:  lgvr=1.7 input_bits=5 weight_bits=4
    """

    name = "budget"
    needs, leaves = Stage.PLANNED, Stage.PLANNED

    limit: float
    in_arrays: bool  # else in picojoules for one sample
    packed: bool = False

    @classmethod
    def parsed(cls, text: str, packed: bool) -> Self:
        found = re.fullmatch(
            r"arrays *= *(\d+)|energy *= *(\d+\.?\d*(?:e[+-]?\d+)?) *([pnuµμm]?j)", text.strip().lower()
        )
        if not found:
            raise CimcError(
                f"cannot read the budget {text}", "give arrays=N, or energy=X with a unit, such as energy=2.5uJ"
            )
        return cls(float(found[1] or float(found[2]) * _PICOJOULES[found[3]]), bool(found[1]), packed)

    def run(self, graph: Graph, context: Context) -> None:
        search = _Search(self, graph, context)
        if not search.cost(search.layers):
            raise CimcError(f"{graph.target.name} has no energy figures", "add a [cost] table to the target")
        while (total := search.cost(search.layers)) > self.limit:
            if not search.narrow():
                least = f"{total:.0f} arrays" if self.in_arrays else f"{total / 1e6:.4g} uJ"
                raise CimcError(
                    f"the narrowest widths still need {least}", "raise the budget, or keep layers --digital"
                )
        for layer in search.layers:
            layer.replan(budgeted=True)

    def refit(self, graph: Graph, context: Context) -> None:
        """Trained layers keep their widths."""


class _Search:
    """Starts from the widest widths, and takes one cut at a time."""

    def __init__(self, budget: Budget, graph: Graph, context: Context) -> None:
        self.budget = budget
        self.target = graph.analog_target()
        self.layers = planned_layers(graph)
        self.sources = {layer: first_input(node) for node, layer in graph.calls(Layer)}
        self.harm, self.signed = _harm(graph, self.layers, self.sources, context)
        self.members: dict[Choice, list[Layer]] = {}
        self.widths: dict[Choice, int] = {}
        for name, owner in self.harm:
            if name == "weight_bits" or not budget.in_arrays:  # input widths change no arrays, so they keep their plan
                owned = (each for each in self.layers if owner in (each, self.sources[each]))
                self.members[name, owner] = [each for each in owned if not getattr(each.pins, name)]
                self._give((name, owner), getattr(self.target.precision, name).max)
        self.cuts = {choice: self._cuts(choice) for choice in self.members}

    def cost(self, layers: list[Layer]) -> float:
        if self.budget.in_arrays:
            return arrays_needed(layers, self.target, self.budget.packed)
        return sum(map(self._energy, layers))

    def narrow(self) -> bool:
        """Take the cut that does the least harm for what it saves, if there is any."""
        best = min((each for cuts in self.cuts.values() for each in cuts), key=lambda each: each[0], default=None)
        if best is None:
            return False
        _, bits, taken = best
        self._give(taken, bits)
        changed = set(self.members[taken])
        self.cuts |= {choice: self._cuts(choice) for choice, layers in self.members.items() if changed & set(layers)}
        return True

    def _energy(self, layer: Layer) -> float:
        target, source = self.target, self.sources[layer]
        tiles = [
            (each.rows * (layer.pins.copies or most_copies(each, target)), each.columns)
            for each in layer.blocks(target)
        ]
        # A shared input takes the width of its widest reader.
        bits = max(each.input_bits or 0 for each in self.layers if self.sources[each] is source)
        positions, tiles = layer.macs // (layer.rows * layer.columns), tiles * target.cells(layer.weight_bits or 0)
        return cost_of_reads(target, positions, bits, self.signed[source], tiles).energy_pj

    def _give(self, choice: Choice, bits: int) -> None:
        self.widths[choice] = bits
        for layer in self.members[choice]:
            setattr(layer, choice[0], bits)

    def _cuts(self, choice: Choice) -> list[tuple[float, int, Choice]]:
        """Each narrower width that saves something, with its harm for each unit saved."""
        now = self.widths[choice]
        before = self.cost(self.members[choice])
        found = []
        for bits in range(LEAST_BITS, now):
            self._give(choice, bits)
            if (saved := before - self.cost(self.members[choice])) > 0:
                found.append(((self.harm[choice][bits] - self.harm[choice][now]) / saved, bits, choice))
        self._give(choice, now)
        return found


@torch.enable_grad()
def _harm(
    graph: Graph, layers: list[Layer], sources: dict[Layer, fx.Node], context: Context
) -> tuple[dict[Choice, dict[int, float]], dict[fx.Node, bool]]:
    """For each width, the sum of (gradient × rounding error)²; and whether each input is signed."""
    harm: dict[Choice, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    signed: dict[fx.Node, bool] = defaultdict(bool)
    inputs: dict[Op, Tensor] = {}

    def visit(node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        if op not in layers:
            return [op(*args[0])]
        inputs[op] = args[0][0].view_as(args[0][0]).requires_grad_()
        return [op(inputs[op])]

    def add(choice: Choice, values: Tensor, grad: Tensor, has_sign: bool) -> None:
        for bits in range(LEAST_BITS, getattr(graph.target.precision, choice[0]).max + 1):
            low, high = code_range(bits, has_sign)
            by_row = choice[0] == "weight_bits"
            bound = channel_ranges(values, high, 0)[:, None] if by_row else tensor_range([values], high, has_sign)
            step = bound.clamp(min=1e-30) / high
            harm[choice][bits] += (
                (((values / step).round().clamp(low, high) * step - values) * grad).square().sum().item()
            )

    with gradients_everywhere(graph), stand_ins(layers) as weights:
        for batch in context.batches[:_BATCHES]:
            loss = task_loss([each for each in graph.run_nodes([batch], visit)[0] if each.requires_grad], None)
            if loss is None:
                raise CimcError(
                    "the model has no float output to measure the harm on", "choose the widths with --layers"
                )
            grads = torch.autograd.grad(
                loss, [*weights, *map(inputs.__getitem__, layers)], allow_unused=True, materialize_grads=True
            )
            for index, layer in enumerate(layers):
                x, source = inputs[layer].detach(), sources[layer]
                signed[source] |= bool(x.min() < 0)
                add(("input_bits", source), x, grads[len(layers) + index], signed[source])
                filters, grad = (layer.as_filters(each).flatten(1) for each in (layer.weight.detach(), grads[index]))
                add(("weight_bits", layer), filters, grad, True)
    return harm, signed
