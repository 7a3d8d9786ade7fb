"""For `fake-quant`: gives the few input channels that are huge at rare positions a thin layer of their own.

A language model has single channels that reach a thousand times the others at its first token. A range that holds them
leaves the others no code, clipping them ruins the model, and smoothing only moves them into the weights.
"""

from collections import Counter
from itertools import groupby

import torch
from torch import Tensor, fx

from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.graph import Graph, first_input
from cimc.ir.inspection import Inspection
from cimc.ir.mapping import arrays_needed
from cimc.ir.operators import aten
from cimc.ir.rewriter import Rewriter
from cimc.ops.layer import Layer
from cimc.passes.calibrate.cliffs import HUGE, ordinary_size
from cimc.passes.plan.fit import planned_layers
from cimc.pipeline.passes import Context

_LEAST_EXCESS = 4  # of the largest value, over the ordinary size
_LEAST_GAIN = 2  # by which the largest value that stays must be smaller
_MOST_CHANNELS, _LEAST_ROWS = 8, 128
_ALLOWANCE = 0.05  # of the model's arrays or, without arrays, of its layers


def isolate_outliers(graph: Graph, context: Context) -> None:
    """Split the linear layers that need it most, in a planned graph."""
    target, rewriter = graph.target, Rewriter(graph)
    planned = _cost(planned_layers(graph), target)
    allowance = _ALLOWANCE * planned
    if isinstance(target, AnalogTarget) and target.array.most_arrays:
        allowance = min(allowance, target.array.most_arrays - planned)
    if allowance < 1:
        return
    (outliers := _Outliers(graph)).run(context.batches)
    nodes = {layer: node for node, layer in graph.calls(Layer)}
    for layer, (_, huge) in sorted(outliers.found.items(), key=lambda item: -item[1][0]):
        thin = layer.derived(layer.filters()[:, huge])
        thin.replan(isolated=True)
        if (cost := _cost([thin], target)) <= allowance:
            allowance -= cost
            node, rest = nodes[layer], layer.derived(layer.filters()[:, ~huge], layer.bias)
            parts = [
                rewriter.call(part, _channels(rewriter, node, chosen), before=node)
                for part, chosen in ((thin, huge), (rest, ~huge))
            ]
            rewriter.redirect(node, rewriter.call(aten.add.Tensor, *parts, before=node))
    graph.prune()
    graph.annotate(context.example)


class _Outliers(Inspection):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.found: dict[Layer, tuple[float, Tensor]] = {}  # the excess, and a mask of the channels
        owners = Counter(parameter for _, parameter in graph.named_parameters(remove_duplicate=False))
        calls = Counter(layer for _, layer in graph.calls(Layer))
        self._free = {
            layer for layer in planned_layers(graph) if owners[layer.weight] == calls[layer] == 1 and layer.mask is None
        }

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        if layer not in self._free or layer.rank or layer.rows < _LEAST_ROWS:
            return
        sizes = torch.cat([x.reshape(-1, layer.rows) for x in inputs]).abs()
        peaks, ordinary = sizes.amax(0), ordinary_size(sizes.amax(1))
        largest = peaks.topk(_MOST_CHANNELS + 1).values
        limit = max(HUGE * ordinary, largest[-1].item())
        if largest[0] > max(_LEAST_EXCESS * ordinary, _LEAST_GAIN * largest[-1].item()) and ordinary:
            self.found[layer] = largest[0].item() / ordinary, peaks > limit


def _cost(layers: list[Layer], target: Target) -> int:
    return arrays_needed(layers, target, False) if isinstance(target, AnalogTarget) else len(layers)


def _channels(rewriter: Rewriter, node: fx.Node, chosen: Tensor) -> fx.Node:
    """Some channels of a layer's input. Slices keep an integer value on its grid, which an index would not."""
    slices, start = [], 0
    for wanted, run in groupby(chosen.tolist()):
        end = start + len(list(run))
        if wanted:
            slices.append(rewriter.call(aten.slice.Tensor, first_input(node), -1, start, end, before=node))
        start = end
    return slices[0] if len(slices) == 1 else rewriter.call(aten.cat.default, slices, -1, before=node)
