"""Ops that hold host operators of their own. Only training runs those, so the passes and the export never see them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_arg
from torch.nn import functional

from cimc.ir.graph import Graph, on_host
from cimc.ir.node_records import graph_of, node_record
from cimc.ir.operators import lookup
from cimc.ops.base import Op
from cimc.ops.recurrent import float_states

Steps = list[dict[str, Any]]  # node records, from placeholders to an output

_DROPOUTS = {
    form: getattr(torch, form) for form in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
}
# What the markers of capture compute in train mode.
_MARKERS: dict[str, Callable[..., Tensor]] = {
    "cimc.dropout.default": lambda x, rate, form: _DROPOUTS[form](x, rate, True),
    "cimc.batch_norm.default": lambda x, weight, bias, mean, var, momentum, eps, frozen: functional.batch_norm(
        x, mean, var, weight, bias, not frozen, momentum, eps
    ),
    "cimc.instance_norm.default": lambda x, weight, bias, mean, var, momentum, eps: functional.instance_norm(
        x, mean, var, weight, bias, True, momentum, eps
    ),
    "cimc.states.default": float_states,
}


def steps_of(inputs: Sequence[fx.Node], nodes: Sequence[fx.Node], results: Sequence[fx.Node | None]) -> Steps:
    """The records of `nodes`, which compute `results` from `inputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"x{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node("call_function", node.target, args, kwargs)
        copies[node].meta["origin"] = node.meta.get("origin", "")
    graph.output([None if node is None else copies[node] for node in results])
    return [node_record(node) for node in graph.nodes]


def _parsed(steps: Steps) -> fx.Graph:
    if {step["op"] for step in steps[:-1]} - {"placeholder", "call_function"} or steps[-1]["op"] != "output":
        raise ValueError("an op's steps must be operators between inputs and an output")
    return graph_of(steps, lambda name: _MARKERS.get(name) or lookup(name))


def _run(steps: Steps, inputs: Sequence[Any]) -> list[Any]:
    """The first input is a tensor, on whose device new tensors are made."""
    graph, values, remaining = _parsed(steps), dict[fx.Node, Any](), iter(inputs)
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            device = {"device": inputs[0].device} if "device" in kwargs else {}
            values[node] = on_host(node, args, dict(kwargs) | device)
    return list(map_arg(graph.output_node().args[0], values.__getitem__))  # type: ignore[arg-type]


def _operators(steps: Steps) -> str:
    return ", ".join(step["target"].split(".")[1] for step in steps if step["op"] == "call_function")


@dataclass(eq=False, repr=False)
class TrainingOnly(Op):
    """What the model computes in train mode alone, such as noise or an auxiliary head. Eval mode gives Nones."""

    kind = "training_only"

    name: str
    steps: Steps

    def __post_init__(self) -> None:
        self.result_count = len(_parsed(self.steps).output_node().args[0])  # type: ignore[arg-type]

    def forward(self, *inputs: Any) -> list[Any]:
        return _run(self.steps, inputs) if self.training else [None] * self.result_count

    def details(self) -> list[str]:
        return ["on the host", _operators(self.steps)]


@contextmanager
def training_parts_running(graph: Graph) -> Iterator[None]:
    """Compute train mode's own outputs in either mode, such as an auxiliary head's, to score a loss that needs them."""
    modes = {op: op.training for op in graph.every(TrainingOnly)}
    for op in modes:
        op.train()
    try:
        yield
    finally:
        for op, mode in modes.items():
            op.train(mode)


@dataclass(eq=False, repr=False)
class CustomGradient(Op):
    """Gives the results of an `autograd.Function` the gradient of its `backward`.

    Its inputs are the Function's results, which it returns; the Function's inputs; and what `backward` reads besides.
    `steps` lead from the results' gradients and those other values to the inputs' gradients.
    """

    kind = "custom_gradient"

    name: str  # the Function's
    steps: Steps
    result_count: int

    def __post_init__(self) -> None:
        self.input_count = len(_parsed(self.steps).output_node().args[0])  # type: ignore[arg-type]

    def forward(self, *values: Any) -> Sequence[Any]:
        results, others = values[: self.result_count], values[self.result_count :]
        if not torch.is_grad_enabled() or any(result is None for result in results):
            return list(results)
        return _Backward.apply(self, [result.detach() for result in results], *others)

    def details(self) -> list[str]:
        return [self.name, f"backward: {_operators(self.steps)}"]


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: CustomGradient, results: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
        ctx.op, ctx.read = op, others[op.input_count :]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run(ctx.op.steps, (*gradients, *ctx.read)), *[None] * len(ctx.read)
