"""The closed loop, which widens layers whose outputs stay unlike the float model's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from cimc.data.batches import Data
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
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

_BINS, _SPAN = 16, 4  # the bins lie around the float median, as far as this many mean deviations
_BATCHES = 2


class _Outputs(Inspection):
    """Of each layer on one batch, after its BatchNorm if it has one: a scale that BatchNorm undoes is no damage."""

    def __init__(self, graph: Graph, batch: Batch) -> None:
        super().__init__(graph)
        self.found: dict[str, Tensor] = {}
        self._keys = {}
        for node, _ in graph.calls(Layer):
            separate = norm_after(graph, node) and not rescale_of(graph, node)
            self._keys[readers(node)[0] if separate else node] = str(node.target)
        self.run([batch])

    def unrounded(self, node: fx.Node, values: list[Tensor]) -> None:
        if key := self._keys.get(node):
            values[0] = self.watch(key, values[0])

    def watch(self, key: str, output: Tensor) -> Tensor:
        """Returns what the later layers get in its place."""
        self.found[key] = output.clone()
        return output


class _Divergences(_Outputs):
    """Later layers go on from the float model's outputs, so that none is blamed for the errors of an earlier one."""

    def __init__(self, graph: Graph, batch: Batch, wanted: dict[str, Tensor]) -> None:
        self._wanted = wanted
        super().__init__(graph, batch)

    def watch(self, key: str, output: Tensor) -> Tensor:
        if (wanted := self._wanted.pop(key, None)) is None:
            return output
        self.found[key] = _divergence(output, wanted)
        return wanted


def _divergence(ours: Tensor, theirs: Tensor) -> Tensor:
    """Between histograms on the bins that `theirs` sets.

    One histogram hardly changes when noise is added. So there are two: of the elements that are above the median in
    `theirs`, and of the others. Noise with a tenth of the signal's variance then gives about 0.1.
    """
    median = theirs.median()
    width = (2 * _SPAN / _BINS * (theirs - median).abs().mean()).clamp(min=1e-30)
    shares = []
    for values in (theirs, ours):
        bins = ((values - median) / width + _BINS / 2).nan_to_num(0).clamp(0, _BINS - 1).long()
        counts = (bins + _BINS * (theirs >= median)).flatten().bincount(minlength=2 * _BINS) + 0.5  # no bin is empty
        shares.append(counts.double().cpu() / counts.sum().item())
    return (shares[0] * (shares[0] / shares[1]).log()).sum()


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

    def divergences(self) -> dict[str, float]:
        """By the layer's key."""
        found = []
        with evaluating(self.model):
            for batch in self.batches:
                floats = _Outputs(self.model.reference, batch).found
                wanted = {key: floats.pop(key) for key in self.layers}
                found.append(_Divergences(self.model.graph, batch, wanted).found)
        return {key: sum(each[key].item() for each in found) / len(found) for key in self.layers}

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
        graph = self.model.graph
        target = layer.target_in(graph.target)
        sharing = [other for other in graph.every(Layer) if other.source is layer.source]
        fixed = any(other.pins.input_bits or other.plan.budgeted for other in sharing)
        if layer.input_bits and layer.source not in widened and not fixed:
            widened.add(layer.source)
            room = (each.target_in(graph.target).precision.input_bits.max - each.plan.centred for each in sharing)
            bits = min(layer.input_bits + 1, *room)
            for each in sharing:
                each.replan(input_bits=bits)
                each.set_bits(input_bits=bits)
        if layer.weight_quantizer and layer.weight_bits and not (layer.pins.weight_bits or layer.plan.budgeted):
            before = layer.weight_bits
            bits = min(before + 1, target.precision.weight_bits.max)
            # Beside a weight's cells, its tiles have no room for another.
            if not isinstance(target, AnalogTarget) or target.cells_abreast(bits) == target.cells_abreast(before):
                layer.set_bits(weight_bits=bits)
            try:
                place(graph)
            except CimcError:  # another cell would need more arrays than the target has
                layer.set_bits(weight_bits=before)
                place(graph)
            layer.replan(weight_bits=layer.weight_quantizer.bits)
            layer.weight_quantizer.noise = weight_noise(layer, graph.target)
        if self.redirection:
            self.redirection.strengthen(layer)
