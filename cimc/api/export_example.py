"""Made-up inputs that exercise a compiled model. A build holds no samples of the user's data."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx

from cimc.errors import CimcError
from cimc.inputs.specs import InputSpec
from cimc.ir.graph import Batch, Graph
from cimc.ir.model import CompiledModel
from cimc.ir.operators import base_name
from cimc.ir.values import RESHAPES
from cimc.ops.quantizer import Quantizer

_MOST_SAMPLES = 4
_MOST_MACS = 1e8  # of the whole example, as far as one sample allows
_KEEP_TOKENS = RESHAPES | {"view", "slice", "select", "narrow", "expand", "clone", "to", "_to_copy"}


def runnable_example(model: CompiledModel) -> tuple[Batch, list[Tensor]] | None:
    """Random inputs for an eval-mode model, and its outputs for them; None where it takes none that were tried.

    A model may need positive values, or a mask of one kind, so ever plainer inputs are tried.
    """
    graph, specs = model.graph, model.signature.inputs
    samples = max(1, min(_MOST_SAMPLES, int(_MOST_MACS / max(1, model.signature.macs))))
    placeholders = [node for node in graph.fx.nodes if node.op == "placeholder"]
    for shapes in ([_with_few_samples(spec, samples) for spec in specs], [spec.shape for spec in specs]):
        choices = [_choices(*described) for described in zip(placeholders, specs, shapes, strict=True)]
        for attempt, inputs in enumerate(zip(*choices, strict=True)):
            with suppress(CimcError, RuntimeError):
                if attempt == 0:
                    inputs = _in_calibrated_ranges(graph, placeholders, inputs)
                outputs = graph(*inputs)
                if not any(output.isnan().any() for output in outputs):
                    return inputs, outputs
    return None


def _with_few_samples(spec: InputSpec, samples: int) -> tuple[int, ...]:
    if 0 not in spec.free:
        return spec.shape
    return max(spec.free[0][0], min(spec.shape[0], samples)), *spec.shape[1:]


def _choices(node: fx.Node, spec: InputSpec, shape: tuple[int, ...]) -> Iterator[Tensor]:
    """Three values for one input, from the most varied to the plainest."""
    dtype = getattr(torch, spec.dtype)
    zeros, ones = torch.zeros(shape, dtype=dtype), torch.ones(shape, dtype=dtype)
    if dtype.is_floating_point or dtype.is_complex:
        yield from (torch.randn(shape, dtype=dtype), torch.rand(shape, dtype=dtype), ones)
    elif dtype == torch.bool:
        alternating = torch.arange(ones.numel()).view(shape) % 2 == 1
        yield from (alternating, zeros, ones)
    else:
        count = _vocabulary(node) or (256 if dtype == torch.uint8 else 0)
        yield from (torch.randint(count, shape, dtype=dtype) if count else ones, ones, zeros)


def _vocabulary(node: fx.Node) -> int:
    """How many rows the smallest embedding has that an integer value indexes; 0 where it indexes none."""
    counts = []
    for user in node.users:
        if base_name(user.target) in ("embedding", "embedding_bag") and user.all_input_nodes[1] is node:
            counts.append(user.all_input_nodes[0].meta.get("shape", [0])[0])
        elif base_name(user.target) in _KEEP_TOKENS:
            counts.append(_vocabulary(user))
    return min(filter(None, counts), default=0)


def _in_calibrated_ranges(graph: Graph, placeholders: list[fx.Node], inputs: Batch) -> Batch:
    """Scale each float input so that the first quantizer after it uses its codes."""
    scaled = list(inputs)
    for index, node in enumerate(placeholders):
        if inputs[index].is_floating_point() and (quantizer := _first_quantizer(graph, node)):
            spread = _spread_in_steps(graph, quantizer, inputs)
            if 0 < spread < torch.inf:
                scaled[index] = inputs[index] * (quantizer.codes[1] / 2 / spread)
    return tuple(scaled)


def _first_quantizer(graph: Graph, source: fx.Node) -> Quantizer | None:
    reached = {source}
    for node in graph.fx.nodes:
        if "shape" in node.meta and reached.intersection(node.all_input_nodes):
            if quantizer := graph.op_of(node, Quantizer):
                return quantizer
            reached.add(node)
    return None


class _Measured(Exception):
    """Ends a run early, with the root mean square of a quantizer's input."""


def _spread_in_steps(graph: Graph, quantizer: Quantizer, inputs: Batch) -> float:
    def measure(_: Any, args: tuple[Tensor]) -> None:
        raise _Measured(quantizer.in_steps(args[0]).square().mean().sqrt().item())

    try:
        with quantizer.register_forward_pre_hook(measure):
            graph(*inputs)
    except _Measured as measured:
        return measured.args[0]
    return 0.0
