"""Refuses, at compile, a host operator that the export would fail on after all the work was done."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from cimc.emit.onnx_host import in_onnx
from cimc.emit.substitutes import has_substitute
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph
from cimc.ir.operators import LISTED, base_name, name_of
from cimc.ir.tracing import quiet_tracing
from cimc.runtime.external_data import open_session

# A trial takes about a second, so the usual operators go without one.
_USUAL = LISTED | frozenset(
    """
    _log_softmax _softmax _to_copy abs add alias amax amin bitwise_and bitwise_not bitwise_or bmm ceil celu clamp_max
    clamp_min constant_pad_nd convolution copy cos div embedding eq erf exp expand flip floor full gather ge gt
    hardshrink index_put index_select le log log1p logical_and logical_not logical_or lt max_pool2d_with_indices
    max_pool3d_with_indices maximum minimum mm mul native_group_norm native_layer_norm ne neg permute pow rand randn
    reciprocal relu repeat round rsqrt scalar_tensor select select_scatter selu sigmoid sign sin slice slice_scatter
    softshrink sort split_with_sizes sqrt square sub tanh threshold topk unsqueeze
    """.split()  # noqa: SIM905
)


class _OneOperator(nn.Module):
    def __init__(self, node: fx.Node, values: dict[fx.Node, Any]) -> None:
        super().__init__()
        self.node, self.values = node, values
        self.sources = [source for source in node.all_input_nodes if isinstance(values[source], Tensor)]

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        values = self.values | dict(zip(self.sources, tensors, strict=True))
        args, kwargs = map_arg((self.node.args, self.node.kwargs), values.__getitem__)
        return tree_leaves(self.node.target(*args, **kwargs))  # type: ignore[operator]


@torch.no_grad()
def check_expressible(graph: Graph, example: Batch) -> None:
    """Export each unusual operator of a captured graph by itself, and load it in ONNX Runtime."""
    unusual = {
        node.target: node
        for node in reversed(graph.fx.nodes)
        if base_name(node.target) and base_name(node.target) not in _USUAL and not has_substitute(node)
    }
    if not unusual:
        return
    needed = {source for node in unusual.values() for source in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}

    def keep(node: fx.Node, results: list[Any]) -> None:
        if node in needed:
            values[node] = results[0]

    graph.run_nodes([example], observe=keep)
    for node in unusual.values():
        try:
            _try(_OneOperator(node, values))
        except Exception as error:  # neither the exporter's errors nor ONNX Runtime's share a narrower base
            where = f" in {origin}" if (origin := node.meta.get("origin")) else ""
            raise CimcError(
                f"the model uses {name_of(node.target)}{where}, which ONNX cannot express",
                "compute that part with other operators, or outside the compiled model",
            ) from error


def _try(module: _OneOperator) -> None:
    tensors = tuple(module.values[source].detach().clone() for source in module.sources)
    with quiet_tracing():
        converted = in_onnx(torch.export.export(module, tensors))
    open_session(ir.to_proto(converted))
