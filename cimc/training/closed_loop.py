"""The closed loop, which widens layers whose outputs stay unlike the float model's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cimc.data.batches import Data
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph, readers
from cimc.ir.inspection import Inspection
from cimc.ir.mapping import place
from cimc.ir.model import CompiledModel, evaluating
from cimc.ir.values import layer_in, norm_after, rescale_of
from cimc.ops import ranks
from cimc.ops.layer import Layer
from cimc.passes.calibrate.error_model import weight_noise
from cimc.training.redirection import Redirection
from cimc.training.stages import sample_of

_BINS = 64
_BATCHES = 2


class _Histograms(Inspection):
    """Of each layer's output, after its BatchNorm if it has one: a scale that BatchNorm undoes is no damage."""

    def __init__(self, graph: Graph, ranges: dict[str, tuple[float, float]]) -> None:
        super().__init__(graph)
        self.ranges, self.found = ranges, dict[str, Tensor]()
        self.watched = {}
        for node, _ in graph.calls(Layer):
            separate = norm_after(graph, node) and not rescale_of(graph, node)
            self.watched[readers(node)[0] if separate else node] = str(node.target)

    def unrounded(self, node: fx.Node, values: list[Tensor]) -> None:
        if key := self.watched.get(node):
            joined = torch.cat([each.flatten() for each in values])
            low, high = self.ranges.setdefault(key, (joined.min().item(), joined.max().item() + 1e-12))
            counts = torch.histc(joined.clamp(low, high), _BINS, low, high).double().cpu() + 0.5  # no bin is empty
            self.found[key] = counts / counts.sum()


class KLLoop:
    """Call `step()` after each epoch.

    A layer whose KL divergence from float is above `threshold` for `patience` epochs in a row gains a bit of input
    and of weights, up to the hardware's limit, and 0.1 of λ. Pinned widths stay, and so do those of a layer that a
    progressive schedule has not yet brought down to its plan.
    """

    def __init__(
        self,
        model: CompiledModel,
        data: Data,
        threshold: float = 0.1,
        patience: int = 2,
        redirection: Redirection | None = None,
    ) -> None:
        self.model, self.threshold, self.patience, self.redirection = model, threshold, patience, redirection
        self.batches: Sequence[Batch] = sample_of(model, data)[:_BATCHES]
        self.layers = {
            str(node.target): layer
            for node, layer in model.graph.calls(Layer)
            if (layer.source or layer.weight_quantizer) and layer_in(model.reference, node, layer)
        }
        self.counters = dict.fromkeys(self.layers, 0)
        self._float = _Histograms(model.reference, {})
        self._float.run(self.batches)

    def divergences(self) -> dict[str, float]:
        """By the layer's key, on the bins that the float model set."""
        ours = _Histograms(self.model.graph, self._float.ranges)
        with evaluating(self.model):
            ours.run(self.batches)
        return {
            key: (self._float.found[key] * (self._float.found[key] / ours.found[key]).log()).sum().item()
            for key in self.layers
        }

    def step(self) -> dict[str, float]:
        """Measure, widen where due, and return the divergences."""
        every, widened = ranks.gathered(self.divergences()), set[Any]()
        divergences = {key: sum(each[key] for each in every) / len(every) for key in self.layers}
        for key, layer in self.layers.items():
            planned = (layer.source, layer.input_bits), (layer.weight_quantizer, layer.weight_bits)
            if any(quantizer and quantizer.bits != bits for quantizer, bits in planned):
                continue
            self.counters[key] = self.counters[key] + 1 if divergences[key] > self.threshold else 0
            if self.counters[key] >= self.patience:
                self.counters[key] = 0
                self._widen(layer, widened)
        return divergences

    def _widen(self, layer: Layer, widened: set[Any]) -> None:
        graph, precision = self.model.graph, self.model.graph.target.precision
        sharing = [other for other in graph.every(Layer) if other.source is layer.source]
        fixed = any(other.pins.input_bits or other.plan.budgeted for other in sharing)
        if layer.input_bits and layer.source not in widened and not fixed:
            widened.add(layer.source)
            bits = min(layer.input_bits + 1, precision.input_bits.max - any(each.plan.centred for each in sharing))
            for each in sharing:
                each.replan(input_bits=bits)
                each.set_bits(input_bits=bits)
        if layer.weight_quantizer and layer.weight_bits and not (layer.pins.weight_bits or layer.plan.budgeted):
            before = layer.weight_bits
            layer.set_bits(weight_bits=min(before + 1, precision.weight_bits.max))
            try:
                place(graph)
            except CimcError:  # another cell would need more arrays than the target has
                layer.set_bits(weight_bits=before)
                place(graph)
            layer.replan(weight_bits=layer.weight_quantizer.bits)
            layer.weight_quantizer.noise = weight_noise(layer, graph.target)
        if self.redirection:
            self.redirection.strengthen(layer)
