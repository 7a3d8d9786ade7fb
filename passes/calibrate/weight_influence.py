"""Measures, as `importance` does for the columns, how much errors of the weights harm a graph's output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, fx

from cimc.ir.graph import Batch, Graph
from cimc.ops.layer import Layer
from cimc.passes.calibrate.calibration import channel_means
from cimc.passes.calibrate.importance import Importance, squares_by_channel
from cimc.progress import Track, silently


@dataclass
class LayerInfluence:
    of_outputs: Tensor  # for each column: the harm of independent errors of variance 1 at every position
    of_weights: Tensor  # the same for errors of its weights
    of_centred_weights: Tensor  # the same, where each input channel's mean is taken off
    means: Tensor | None = None  # those means
    of_peaks: float = 1.0  # as in `OutputImportance`


class WeightInfluence(Importance):
    """A weight's error is the same at every position, so its gradient is summed over a sample before it is squared."""

    def __init__(self, graph: Graph, batches: Sequence[Batch], track: Track = silently) -> None:
        self.layers = {
            layer: LayerInfluence(*torch.zeros(3, layer.columns, dtype=torch.float64))
            for _, layer in graph.calls(Layer)
        }
        self._pending: dict[Layer, list[tuple[Tensor, Tensor]]] = {}  # each call's input, and its output's gradient
        self._calls = dict.fromkeys(self.layers, 0)  # whose gradient is yet to come
        super().__init__(graph, batches, track)
        for layer, influence in self.layers.items():
            influence.of_outputs, influence.of_peaks = self.of_outputs[layer], self.of_peaks(layer)
            influence.of_weights = self.steadied(layer, influence.of_weights)
            influence.of_centred_weights = self.steadied(layer, influence.of_centred_weights)

    def parts_of(self, layer: Layer) -> int:
        """Into how many parts a batch is cut, of which each gives a gradient of its own."""
        return 1

    def add_gradients(self, layer: Layer, centred: Tensor, sums: Tensor) -> None:
        """For each part: the gradient of the filters with centred inputs, and that of the bias."""
        influence = self.layers[layer]
        influence.of_centred_weights += squares_by_channel(centred, 1)
        influence.of_weights += squares_by_channel(centred + self._of_means(layer, sums), 1)

    def measure(self, batch: Batch, share: float) -> None:
        self._calls = dict.fromkeys(self.layers, 0)
        super().measure(batch, share)
        for layer in list(self._pending):  # the output depends on only some of its calls
            self._finish(layer)

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        influence, result, x = self.layers[layer], super().product(node, layer, x), x.detach()

        def note(gradient: Tensor) -> None:
            self._pending.setdefault(layer, []).append((x, gradient))
            if len(self._pending[layer]) == self._calls[layer]:
                self._finish(layer)

        if influence.means is None:
            influence.means = channel_means(layer, [x])
        self._calls[layer] += 1
        result.register_hook(note)
        return result

    def _finish(self, layer: Layer) -> None:
        calls, filters = self._pending.pop(layer), layer.filters().detach()
        if not layer.rank:
            calls = [(x.reshape(-1, layer.rows), gradient.reshape(-1, layer.columns)) for x, gradient in calls]
        parts = max(1, min(self.parts_of(layer), *(len(x) for x, _ in calls)))
        gradients, sums = filters.new_zeros(parts, *filters.shape), filters.new_zeros(parts, layer.columns)
        for x, gradient in calls:
            for part, (inputs, own) in enumerate(zip(x.tensor_split(parts), gradient.tensor_split(parts), strict=True)):
                gradients[part] += layer.product_gradients(own, inputs, filters, (False, True))[1]
                sums[part] += own.sum([0, *range(2, own.ndim)])
        self.add_gradients(
            layer, gradients.sub_(self._of_means(layer, sums)).nan_to_num_(0, 0, 0), sums.nan_to_num_(0, 0, 0)
        )

    def _of_means(self, layer: Layer, sums: Tensor) -> Tensor:
        """[part, column, channel, 1, ...]: the gradients, if every input were at its mean."""
        groups, means = layer.window.groups, cast(Tensor, self.layers[layer].means)
        products = sums.view(len(sums), groups, -1, 1) * means.view(groups, 1, -1)
        return products.view(len(sums), layer.columns, -1, *[1] * layer.rank)
