"""Measures how much an error in each column of each layer harms a graph's output, to first order.

A random gradient goes back from the outputs of the unrounded model. Half the mean square of its product with an error
is that error's harm, as `analysis.distance` defines it.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx

from cimc.analysis.distance import random_direction
from cimc.capture.gradients import gradients_everywhere
from cimc.ir.graph import Batch, Graph, samples_in
from cimc.ir.inspection import Unrounded
from cimc.ir.model import evaluating
from cimc.ops.layer import Layer
from cimc.ops.randomness import own_randomness

INPUT_CLIPPING_WEIGHT = 2  # other data reaches further than the sample, and large errors exceed their first order
_BATCHES = 2


class Importance(Unrounded):
    """`of_outputs` has, for each column, the harm of independent errors of variance 1 at every position."""

    def __init__(self, graph: Graph, batches: Sequence[Batch]) -> None:
        super().__init__(graph)
        self.of_outputs = {layer: torch.zeros(layer.columns, dtype=torch.float64) for _, layer in graph.calls(Layer)}
        self._seen = dict.fromkeys(self.of_outputs, 0)  # positions
        self._anchor = torch.zeros((), device=graph.device, requires_grad=True)  # every watched value depends on it
        samples = sum(map(samples_in, batches))
        with evaluating(graph), gradients_everywhere(graph), torch.enable_grad():
            for batch in batches:
                self.measure(batch, samples_in(batch) / samples)
        self.of_outputs = {layer: self.steadied(layer, values) for layer, values in self.of_outputs.items()}

    def measure(self, batch: Batch, share: float, leaves: Iterable[Tensor] = ()) -> None:
        """Send one gradient back, also into `leaves`. The batch is that share of all samples."""
        outputs = [output for output in self.graph.run_nodes([batch], self.visit)[0] if output.requires_grad]
        if outputs:
            directions = [random_direction(output) * (share / 2) ** 0.5 for output in outputs]
            torch.autograd.backward(outputs, directions, inputs=[self._anchor, *leaves])

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        return self.watched(layer, layer.product(x, layer.filters().detach(), layer.bias) + self._anchor)

    def watched(self, layer: Layer, result: Tensor) -> Tensor:
        def note(gradient: Tensor) -> None:
            self.of_outputs[layer] += squares_by_channel(gradient, layer.channel_axis)
            self._seen[layer] += gradient.numel() // layer.columns

        result.register_hook(note)
        return result

    def steadied(self, layer: Layer, by_column: Tensor) -> Tensor:
        """Drawn toward the mean, the more so the fewer positions there were for each column.

        Otherwise the classes that a sample happens to lack would seem not to matter.
        """
        scales = layer.weight_quantizer.step().detach().double().cpu().square() if layer.weight_quantizer else 1
        doubt = layer.columns / (layer.columns + self._seen[layer])
        return by_column.lerp((by_column * scales).mean() / scales, doubt)


def importance_of(graph: Graph, batches: Sequence[Batch]) -> dict[Layer, Tensor]:
    """`Importance.of_outputs` on the first batches: the same at every call, and never all 0."""
    with own_randomness(0):
        found = Importance(graph, batches[:_BATCHES]).of_outputs
    return {layer: (each if each.any() else each + 1).float() for layer, each in found.items()}


def squares_by_channel(gradient: Tensor, axis: int) -> Tensor:
    squares = gradient.square().nan_to_num_(0, 0, 0)
    others = [other for other in range(squares.ndim) if other != axis % squares.ndim]
    return (squares.sum(others) if others else squares).double().cpu()
