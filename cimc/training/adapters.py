"""Low-rank adapters on the host, beside arrays that stay as they are."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import fx, nn

from cimc.data.batches import Data
from cimc.errors import CimcError
from cimc.ir.graph import Graph, first_input
from cimc.ir.model import CompiledModel, check_compiled, evaluating, frozen
from cimc.ir.rewriter import Rewriter
from cimc.ir.values import norm_after
from cimc.ops.adapter import Adapter
from cimc.ops.array_layer import ArrayLayer
from cimc.passes.calibrate.calibration import calibrate_scales
from cimc.training.optimizer import Optimizer
from cimc.training.selection import is_exportable
from cimc.training.stages import sample_of


def add_adapters(
    model: CompiledModel, data: Data, rank: int = 8, layers: str | Sequence[str] = "*"
) -> list[nn.Parameter]:
    """Put a low-rank adapter on the host beside layers on arrays. Each starts by adding nothing.

    Args:
        model: A compiled model, which is changed in place. Layers that have an adapter keep it.
        data: Inputs, as `cimc.train` takes them. They set the range of the values that the adapters add to.
        rank: Of each adapter. It is lowered where the adapter would have more weights than its layer.
        layers: Names or patterns of layers, as in a layers file. Those inside a recurrence get none.

    Returns:
        The parameters of all the model's adapters. Training only those leaves the arrays as they are.
    """
    check_compiled(model, "cimc.add_adapters")
    graph = model.graph
    if not isinstance(rank, int) or rank < 1:
        raise CimcError(f"the rank of the adapters is {rank!r}", "give a whole number, such as 8")
    if not is_exportable(model):
        raise CimcError("the model is in the middle of QAT", "call cimc.map_to_chip(model, data) first")
    patterns = [layers] if isinstance(layers, str) else layers
    chosen = {node for pattern in patterns for node, _ in Rewriter(graph).layers(pattern)} - graph.loop_nodes()
    ranks = {node: min(rank, _most_rank(layer)) for node, layer in graph.calls(ArrayLayer) if node in chosen}
    if not any(ranks.values()):
        raise CimcError(
            f"no layer of {', '.join(patterns) or 'an empty list'} can have an adapter",
            "choose layers that are on arrays, and neither recurrent nor depthwise",
        )
    batches, adapted = sample_of(model, data), {adapter.layer for adapter in graph.every(Adapter)}
    for node, layer in graph.calls(ArrayLayer):
        if ranks.get(node) and layer not in adapted:
            _add_beside(graph, node, layer, ranks[node])
    with evaluating(model):
        calibrate_scales(graph, batches)
    model.agree_across_ranks()
    return _parameters(graph)


def _most_rank(layer: ArrayLayer) -> int:
    return layer.weight.numel() // (layer.rows * layer.window.groups + layer.columns) if layer.rescale else 0


@torch.no_grad()
def _add_beside(graph: Graph, node: fx.Node, layer: ArrayLayer, rank: int) -> None:
    """`down` starts as large as the layer's own weights, so that one learning rate suits every `up`."""
    rescale, filters, norm = layer.rescale, layer.filters(), norm_after(graph, node)
    if rescale is None:
        return
    if (factors := layer.source.smoothing()) is not None:
        filters = filters * factors.mean()
    if norm:
        filters = filters * norm.affine()[0].float().view(-1, *[1] * (filters.ndim - 1))
    groups = layer.window.groups
    down = torch.randn(rank, filters.shape[1] * groups, *filters.shape[2:]).to(filters.device)
    down *= (filters.square().mean() / groups).sqrt()
    adapter = Adapter(layer.name, layer, rescale, nn.Parameter(down), nn.Parameter(down.new_zeros(layer.columns, rank)))
    result = Rewriter(graph).call(adapter, node, first_input(node), before=node.next, role="adapter")
    added = [result]
    if rescale.quantizer:  # it had folded into the rescale, and must now round the sum
        key, rescale.quantizer = graph.key_of(rescale.quantizer), None
        with graph.fx.inserting_after(result):
            added.append(graph.fx.create_node("call_module", key, (result,), name=key))
    node.replace_all_uses_with(added[-1], lambda user: user is not result)
    for new in added:
        new.meta = dict(node.meta)


def only_adapters_training(graph: Graph) -> AbstractContextManager[None]:
    """Meanwhile, every other parameter is frozen."""
    return frozen(set(graph.parameters()) - set(_parameters(graph)))


def set_rates(optimizer: Optimizer, graph: Graph, rate: float) -> None:
    """`up` starts at 0, so its own size says nothing of the rate that it needs."""
    rates = {}
    for adapter in graph.every(Adapter):
        rates[adapter.up] = rate / math.sqrt(len(adapter.down))
        rates[adapter.down] = rate * adapter.down.detach().square().mean().sqrt().item()
    optimizer.rates = torch.tensor([rates[parameter] for parameter in optimizer.parameters], dtype=torch.float64)


def _parameters(graph: Graph) -> list[nn.Parameter]:
    return [parameter for adapter in graph.every(Adapter) for parameter in adapter.parameters()]
