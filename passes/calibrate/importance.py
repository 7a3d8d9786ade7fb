"""Measures how much an error in each column of each layer harms a graph's output, to first order.

A random gradient goes back from the outputs of the unrounded model. Half the mean square of its product with an error
is that error's harm, as `analysis.distance` defines it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, fx

from cimc.analysis.distance import random_direction
from cimc.capture.gradients import gradients_everywhere
from cimc.ir.graph import Batch, Graph, samples_in
from cimc.ir.inspection import Unrounded
from cimc.ir.model import evaluating
from cimc.ops.adc_error import OutputImportance
from cimc.ops.layer import Layer
from cimc.ops.randomness import own_randomness
from cimc.progress import Track, silently

INPUT_CLIPPING_WEIGHT = 2  # other data reaches further than the sample, and large errors exceed their first order
_BATCHES = 2
_PEAK = 2.5  # standard deviations from a column's mean
_SAMPLED_VALUES = 2**15  # of each call, to weigh the peaks


class Importance(Unrounded):
    """`of_outputs` has, for each column, the harm of independent errors of variance 1 at every position."""

    def __init__(self, graph: Graph, batches: Sequence[Batch], track: Track = silently) -> None:
        super().__init__(graph)
        self.of_outputs = {layer: torch.zeros(layer.columns, dtype=torch.float64) for _, layer in graph.calls(Layer)}
        self._seen = dict.fromkeys(self.of_outputs, 0)  # positions
        self._peaks = {layer: torch.zeros(2) for layer in self.of_outputs}  # their harm, and what it is on average
        self._anchor = torch.zeros((), device=graph.device, requires_grad=True)  # every watched value depends on it
        samples = sum(map(samples_in, batches))
        with evaluating(graph), gradients_everywhere(graph), torch.enable_grad():
            for batch in track(batches, "weighing errors", len(batches)):
                self.measure(batch, samples_in(batch) / samples)
        self.of_outputs = {layer: self.steadied(layer, values) for layer, values in self.of_outputs.items()}

    def measure(self, batch: Batch, share: float) -> None:
        """Send one gradient back. The batch is that share of all samples."""
        outputs = [output for output in self.graph.run_nodes([batch], self.visit)[0] if output.requires_grad]
        if outputs:
            directions = [random_direction(output) * (share / 2) ** 0.5 for output in outputs]
            torch.autograd.backward(outputs, directions, inputs=[self._anchor])

    def product(self, node: fx.Node, layer: Layer, x: Tensor) -> Tensor:
        return self.watched(layer, layer.product(x, layer.filters().detach(), layer.bias) + self._anchor)

    def watched(self, layer: Layer, result: Tensor) -> Tensor:
        values = _sampled_rows(layer, result.detach())

        def note(gradient: Tensor) -> None:
            self._peaks[layer] += _harm_of_peaks(layer, values, _sampled_rows(layer, gradient))
            self.of_outputs[layer] += squares_by_channel(gradient, layer.channel_axis)
            self._seen[layer] += gradient.numel() // layer.columns

        result.register_hook(note)
        return result

    def of_peaks(self, layer: Layer) -> float:
        """As in `OutputImportance`."""
        found, usual = self._peaks[layer].tolist()
        return found / usual if usual > 0 else 1.0

    def steadied(self, layer: Layer, by_column: Tensor) -> Tensor:
        """Drawn toward the mean, the more so the fewer positions there were for each column.

        Otherwise the classes that a sample happens to lack would seem not to matter.
        """
        scales = layer.weight_quantizer.step().detach().double().cpu().square() if layer.weight_quantizer else 1
        doubt = layer.columns / (layer.columns + self._seen[layer])
        return by_column.lerp((by_column * scales).mean() / scales, doubt)


def importance_of(graph: Graph, batches: Sequence[Batch]) -> dict[Layer, OutputImportance]:
    """On the first batches: the same at every call, and never 0 for all columns."""
    with own_randomness(0):
        found = Importance(graph, batches[:_BATCHES])
    return {
        layer: OutputImportance((each if each.any() else each + 1).float(), found.of_peaks(layer))
        for layer, each in found.of_outputs.items()
    }


def _sampled_rows(layer: Layer, output: Tensor) -> Tensor:
    """[position, column], a copy with the same positions for every tensor of one shape."""
    rows = torch.atleast_2d(output.movedim(layer.channel_axis, -1))
    count = rows.numel() // layer.columns
    drawn = np.random.default_rng(0).choice(count, min(count, max(64, _SAMPLED_VALUES // layer.columns)), replace=False)
    return rows[np.unravel_index(drawn, rows.shape[:-1])].cpu()


def _harm_of_peaks(layer: Layer, values: Tensor, gradients: Tensor) -> Tensor:
    """Of cutting off each column's peaks; and what that would be if they mattered as much as any value."""
    steps = layer.weight_quantizer.step().detach().cpu() if layer.weight_quantizer else 1
    doubt = layer.columns / (layer.columns + len(values))

    def against_own_column(squares: Tensor) -> Tensor:
        return squares / squares.mean(0).lerp(squares.mean(), doubt)

    beyond = (against_own_column(((values - values.mean(0)) / steps).square()).sqrt() - _PEAK).clamp(min=0).square()
    harms = against_own_column((gradients * steps).square())
    return torch.stack([(beyond * harms).sum(), beyond.sum() * harms.mean()]).nan_to_num(0, 0, 0)


def squares_by_channel(gradient: Tensor, axis: int) -> Tensor:
    squares = gradient.square().nan_to_num_(0, 0, 0)
    others = [other for other in range(squares.ndim) if other != axis % squares.ndim]
    return (squares.sum(others) if others else squares).double().cpu()
