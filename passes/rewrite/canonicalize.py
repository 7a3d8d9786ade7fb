"""The `canonicalize` pass."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from cimc.capture.gradients import refuse_training
from cimc.capture.markers import BATCH_NORM, DROPOUT, STATES
from cimc.errors import CimcError
from cimc.ir.graph import Graph, Stage, first_input
from cimc.ir.operators import aten
from cimc.ir.rewriter import Rewriter
from cimc.kernels.patches import Window
from cimc.ops.host import BatchNorm, Dropout, DropoutRate
from cimc.ops.layer import Layer
from cimc.ops.recurrent import HiddenStates, Recurrence
from cimc.passes.rewrite.einsums import einsum_to_layers
from cimc.passes.rewrite.products import to_layer
from cimc.passes.rewrite.weights import Weights
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Give every weight product one form, and make BatchNorm and dropout modules.

    before: %y = aten.addmm(@b, %x, @w)
    after:  %y = linear(%x) weights=[20x36] bias
    """

    name = "canonicalize"
    needs, leaves = Stage.CAPTURED, Stage.CANONICAL

    def run(self, graph: Graph, context: Context) -> None:
        constants = Weights(graph)
        for node in list(graph.fx.nodes):
            if node.target is DROPOUT and not node.args[1]:
                node.replace_all_uses_with(first_input(node))
            elif node.target is DROPOUT:
                dropout = Dropout(node.meta["origin"] or "dropout", *node.args[1:])
                Rewriter(graph).replace(node, dropout)
            elif node.target is aten.copy.default:  # what `y[i] = v` becomes; it has no derivative
                with graph.fx.inserting_before(node):
                    source = graph.fx.call_function(aten.type_as.default, (node.args[1], node.args[0]))
                node.target, node.args = aten.expand_as.default, (source, node.args[0])
            elif node.target is BATCH_NORM:
                _to_batch_norm(graph, node, constants)
            elif node.target is STATES:
                _to_loop(graph, node, constants)
            elif "dropout" in node.meta:
                rate = DropoutRate(node.meta["origin"], node.meta.pop("dropout"))
                node.update_kwarg("dropout_p", Rewriter(graph).call(rate, before=node, role="dropout"))
            elif node.target is aten.einsum.default:
                einsum_to_layers(graph, node, constants)
            else:
                to_layer(graph, node, constants)
        graph.prune()
        if cause := constants.untrainable():
            hint = "freeze that parameter, or make the weight a plain one, as remove_parametrizations does"
            refuse_training(graph, context.notes, cause, hint)

    def refit(self, graph: Graph, context: Context) -> None:
        """Nothing here follows from the data."""


def _to_batch_norm(graph: Graph, node: fx.Node, constants: Weights) -> None:
    args: list[Any] = list(node.args)
    x, weight, bias, mean, var, momentum, eps, frozen = args
    if not all(tensor is None or tensor in constants for tensor in args[1:5]):
        node.target, node.args = aten.batch_norm.default, (x, weight, bias, mean, var, False, momentum, eps, False)
        return
    name = constants.path(mean).rpartition(".")[0] or node.meta["origin"] or "batch_norm"
    # A pruned or bounded scale or shift stays as the model computes it, on the host.
    plain = all(constants.is_plain(tensor) for tensor in (weight, bias) if tensor)
    scale, shift = (constants.parameter(tensor) if tensor and plain else None for tensor in (weight, bias))
    # Each call keeps statistics of its own, since the chip's errors differ from call to call.
    statistics = constants.value(mean).clone(), constants.value(var).clone()
    result = Rewriter(graph).call(BatchNorm(name, scale, shift, *statistics, momentum, eps, frozen), x, before=node)
    for operator, tensor in ((aten.mul.Tensor, weight), (aten.add.Tensor, bias)):
        if tensor and not plain:
            with graph.fx.inserting_before(node):
                shape = [-1] + [1] * (len(node.meta["shape"]) - 2)
                channels = graph.fx.call_function(aten.reshape.default, (tensor, shape))
                result = graph.fx.call_function(operator, (result, channels))
    Rewriter(graph).redirect(node, result)


def _to_loop(graph: Graph, node: fx.Node, constants: Weights) -> None:
    args: list[Any] = list(node.args)
    gates, state, weight, bias, cell, projection = args
    origin = node.meta["origin"] or cell
    if not all(tensor is None or tensor in constants for tensor in (weight, bias, projection)):
        raise CimcError(f"the recurrent weights of {origin} change from call to call", "remove any weight dropout")
    parameter, mask = constants.masked(weight)
    offsets = constants.parameter(bias) if bias else None
    layers = [Layer(constants.path(weight).removesuffix("_orig"), parameter, offsets, Window(), mask=mask)]
    if projection:
        parameter, mask = constants.masked(projection)
        layers.insert(0, Layer(constants.path(projection), parameter, None, Window(), mask=mask))
    for layer in layers:
        if layer.mask is not None:
            layer.weight.data *= layer.mask  # `HiddenStates` reads the parameter alone
    start = HiddenStates(origin, cell, layers[-1].weight, offsets, layers[0].weight if projection else None)
    value = Rewriter(graph).call(start, gates, state, before=node, role="hidden")
    for layer in layers:
        value = Rewriter(graph).call(layer, value, before=node)
    Rewriter(graph).redirect(node, Rewriter(graph).call(Recurrence(origin, cell), value, gates, state, before=node))
