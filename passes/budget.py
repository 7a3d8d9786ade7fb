"""The `budget` pass."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, fx

from cimc.errors import CimcError
from cimc.ir.costs import counts
from cimc.ir.graph import Graph, Stage, first_input
from cimc.ir.mapping import arrays_needed
from cimc.kernels.tiling import most_copies
from cimc.ops.base import Op
from cimc.ops.layer import Layer
from cimc.ops.ranges import channel_ranges, tensor_range
from cimc.passes.fit import planned_layers
from cimc.passes.sensitivity import stand_ins, task_loss
from cimc.pipeline.manager import Context, Pass
from cimc.target import LEAST_BITS, code_range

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
        target, layers = graph.analog_target(), planned_layers(graph)
        sources = {layer: first_input(node) for node, layer in graph.calls(Layer)}
        harm, signed = _harm(graph, layers, sources, context)
        name = "weight_bits" if self.in_arrays else None  # input widths change no arrays, so they keep their plan
        members = {
            choice: [
                each for each in layers if choice[1] in (each, sources[each]) and not getattr(each.pins, choice[0])
            ]
            for choice in harm
            if name in (None, choice[0])
        }

        def cost(some: list[Layer]) -> float:
            if self.in_arrays:
                return arrays_needed(((each, each.weight_bits or 0) for each in some), target, self.packed)
            total = 0.0
            for layer in some:
                tiles = [
                    (each.rows * (layer.pins.copies or most_copies(each, target)), each.columns)
                    for each in layer.blocks(target)
                ]
                # A shared input takes the width of its widest reader.
                bits = max(each.input_bits or 0 for each in layers if sources[each] is sources[layer])
                total += counts(
                    layer, target, bits, signed[sources[layer]], tiles * target.cells(layer.weight_bits or 0)
                )["energy_pj"]
            return total

        def give(choice: Choice, bits: int) -> None:
            widths[choice] = bits
            for layer in members[choice]:
                setattr(layer, choice[0], bits)

        def options(choice: Choice) -> list[tuple[float, int, Choice]]:
            """Each narrower width that saves something, with its harm for each unit saved."""
            now, before, found = widths[choice], cost(members[choice]), []
            for bits in range(LEAST_BITS, now):
                give(choice, bits)
                if (saved := before - cost(members[choice])) > 0:
                    found.append(((harm[choice][bits] - harm[choice][now]) / saved, bits, choice))
            give(choice, now)
            return found

        widths: dict[Choice, int] = {}
        for choice in members:
            give(choice, getattr(target.precision, choice[0]).max)
        if not cost(layers):
            raise CimcError(f"{target.name} has no energy figures", "add a [cost] table to the target")
        open_to = {choice: options(choice) for choice in members}
        while (total := cost(layers)) > self.limit:
            best = min((each for found in open_to.values() for each in found), key=lambda each: each[0], default=None)
            if best is None:
                least = f"{total:.0f} arrays" if self.in_arrays else f"{total / 1e6:.4g} uJ"
                raise CimcError(
                    f"the narrowest widths still need {least}", "raise the budget, or keep layers --digital"
                )
            give(best[2], best[1])
            open_to |= {choice: options(choice) for choice in members if set(members[choice]) & set(members[best[2]])}
        for choice, bits in widths.items():  # pinned, so that training keeps within the budget
            for layer in members[choice]:
                layer.pins = layer.pins.model_copy(update={choice[0]: bits})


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

    with stand_ins(layers) as weights:
        for batch in context.batches[:_BATCHES]:
            loss = task_loss([each for each in graph.sweep([batch], visit)[0] if each.requires_grad], None)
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
