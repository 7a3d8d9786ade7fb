"""The `fold-gains` pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from cimc.ir.graph import Graph, Kind, Stage, first_input, readers
from cimc.ir.operators import arguments, base_name
from cimc.ir.rewriter import Rewriter
from cimc.ir.values import Types, norm_after, type_of
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.average import Average
from cimc.ops.gain_search import GainRule
from cimc.ops.host import BatchNorm
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import Rescale
from cimc.ops.values import Fixed
from cimc.passes.calibrate.calibration import calibrate_chip, norm_statistics
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class FoldGains(Pass):
    """Calibrate the gains, and fold steps, gains, bias and BatchNorm into integer rescales.

    before: %y = cim.conv2d(%x);  %a = batch_norm(%y);  %b = quantize(%a) u4
    after:  %y = cim.conv2d(%x)
                rescale: batch_norm bn1 -> u4 multiplier=16410..32655 shift=17..19
    """

    name = "fold-gains"
    needs, leaves = Stage.TILED, Stage.FOLDED

    rule: GainRule = "least-error"
    correct_norms: bool = True

    def run(self, graph: Graph, context: Context) -> None:
        types, erased = Types(), set[fx.Node]()
        for node in list(graph.fx.nodes):
            if node not in erased:
                folded = _folded(graph, node, types, erased)
                types[folded] = type_of(graph, folded, types)
        for _, norm in graph.calls(BatchNorm):
            norm.two_step = True
        self.refit(graph, context)

    def refit(self, graph: Graph, context: Context) -> None:
        expected = {}
        if self.correct_norms and any(graph.every(BatchNorm)):
            faithful = context.previous if context.previous and context.trained else context.float_model()
            expected = norm_statistics(faithful, context.batches)
        calibrate_chip(graph, context.batches, self.rule, expected)


def _folded(graph: Graph, node: fx.Node, types: Types, erased: set[fx.Node]) -> fx.Node:
    """Fold what starts at a node, and return the node that now stands for it."""
    widths, rewriter = graph.analog_target().rescale, Rewriter(graph)
    if layer := graph.op_of(node, ArrayLayer):
        norm = _absorb(graph, node, BatchNorm, erased) if norm_after(graph, node) else None
        layer.rescale = Rescale(layer.name, widths, norm, _absorb(graph, node, Quantizer, erased))
        graph.add_op(layer.rescale, "rescale")
        return node
    if node.op == "output" or not node.all_input_nodes or not isinstance(types[first_input(node)], Fixed):
        return node
    norm = graph.op_of(node, BatchNorm)
    quantizer = graph.op_of(node, Quantizer) if _folds(graph, node) else None
    if norm or quantizer:
        quantizer = quantizer or _absorb(graph, node, Quantizer, erased)
        rescale = Rescale(graph.op(node).name, widths, norm, quantizer, input_fraction_bits=0)
        new = rewriter.call(rescale, first_input(node), before=node, role="rescale")
    elif settings := _average_settings(node):
        average = Average(node.meta.get("origin", ""), multiplier_bits=widths.multiplier_bits, **settings)
        new = rewriter.call(average, first_input(node), before=node, role="average")
    else:
        return node
    return rewriter.redirect(node, new)


def _folds(graph: Graph, node: fx.Node) -> bool:
    """A quantizer of one bit may take a sign, which no rescale does, so it stays a node."""
    return not ((quantizer := graph.op_of(node, Quantizer)) and quantizer.bits == 1)


def _absorb(graph: Graph, node: fx.Node, kind: type[Kind], erased: set[fx.Node]) -> Kind | None:
    """Take the node's only reader out of the graph, if its op is of `kind`, and return that op."""
    following = readers(node)
    op = graph.op_of(following[0], kind) if len(following) == 1 and _folds(graph, following[0]) else None
    if op:
        Rewriter(graph).remove(following[0])
        erased.add(following[0])
    return op


def _average_settings(node: fx.Node) -> dict[str, Any] | None:
    name = base_name(node.target).lstrip("_")
    if not (name == "mean" or "avg_pool" in name):
        return None
    given, ndim = arguments(node), len(first_input(node).meta["shape"])
    if name == "mean":
        axes = tuple(sorted(axis % ndim for axis in given.get("dim") or range(ndim)))
        plain = given["dtype"] in (None, torch.float32)
        return {"form": "mean", "axes": axes, "keepdim": given.get("keepdim", False)} if plain else None
    rank = int(name[-2])
    size = given.get("output_size") or given["kernel_size"]
    if len(node.all_input_nodes) > 1:
        # A kernel as large as the input, as in `avg_pool2d(x, x.size(3))`, follows the input's size.
        whole = node.meta["shape"][-rank:] == (1,) * rank and not any(given.get("padding", ()))
        square = len(set(first_input(node).meta["shape"][-rank:])) == 1 or len(node.all_input_nodes) > rank
        return {"form": "mean", "axes": tuple(range(ndim - rank, ndim)), "keepdim": True} if whole and square else None
    if name.startswith("adaptive"):
        if set(size) == {1}:
            return {"form": "mean", "axes": tuple(range(ndim - rank, ndim)), "keepdim": True}
        return {"form": "adaptive", "size": tuple(size)}
    if given.get("divisor_override"):
        return None
    size, stride, padding = (
        tuple(each) * (rank // len(each)) for each in (size, given["stride"] or size, given["padding"])
    )
    flags = {"ceil_mode": given["ceil_mode"], "count_padding": given["count_include_pad"]}
    return {"form": "window", "size": size, "stride": stride, "padding": padding, **flags}
