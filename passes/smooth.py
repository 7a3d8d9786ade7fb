"""The `smooth` pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cimc.ir.graph import Batch, Graph, Stage
from cimc.ir.sweep import Sweep
from cimc.ir.values import norm_after
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.ranges import tensor_range
from cimc.passes.error_model import range_cost
from cimc.pipeline.manager import Context, Pass

_STRENGTHS = (0.35, 0.55, 0.8)  # how much of an input channel's size moves into the weights
_WORTHWHILE = 0.75  # of the estimated squared error
_NEGLIGIBLE = 0.02**2  # as a share of the output's power; smoothing uses up each channel's headroom for other data
_SAMPLED_ELEMENTS = 2**18
_LEAST_POSITIONS = 64


@dataclass(frozen=True)
class Smooth(Pass):
    """Move outlier channels from a layer's input into its weights, where that lowers its error.

    before: %q = quantize(%x) i8 step=0.41
    after:  %q = quantize(%x) i8 step=0.062 smoothing=0.125..2
    """

    name = "smooth"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    def run(self, graph: Graph, context: Context) -> None:
        smooth(graph, context.batches)


def smooth(graph: Graph, batches: Sequence[Batch]) -> None:
    if any(each.factors is not None for each in graph.every(Quantizer)):
        _Smoothing(graph).run(batches)


class _Smoothing(Sweep):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.importance = {}  # of each layer's columns
        for node, layer in graph.calls(Layer):
            norm = norm_after(graph, node)
            self.importance[layer] = norm.affine()[0].detach().float() if norm else torch.ones(layer.columns)

    def quantizer(self, quantizer: Quantizer, inputs: list[Tensor]) -> None:
        if quantizer.factors is None:
            return
        rows = [each.movedim(-quantizer.factors.ndim, -1).reshape(-1, len(quantizer.factors)) for each in inputs]
        positions = sum(map(len, rows))
        if positions < _LEAST_POSITIONS:
            return
        peaks = torch.stack([each.amax(0).maximum(-each.amin(0) * quantizer.signed) for each in rows]).amax(0)
        # An odd stride does not fall into step with a picture's width.
        sample = torch.cat([each[:: positions * len(peaks) // _SAMPLED_ELEMENTS | 1] for each in rows])
        sample = sample if quantizer.signed else sample.clamp(min=0)
        was_smoothed, quantizer.smoothed = quantizer.smoothed, False
        layers = [layer for layer in self.importance if layer.source is quantizer]
        weights = [self._weights(layer) for layer in layers]
        candidates = [torch.ones_like(peaks), *_candidates(peaks, sample, weights)]
        errors = [self._error(quantizer, sample * each, layers, weights, each) for each in candidates]
        best = errors.index(min(errors))
        power = sum((sample.square().mean(0) * squares).sum().item() for _, squares in weights)
        quantizer.smoothed = errors[best] < _WORTHWHILE * errors[0] - _NEGLIGIBLE * power
        if quantizer.smoothed or was_smoothed:
            quantizer.factors.copy_(candidates[best * quantizer.smoothed].view_as(quantizer.factors))
            quantizer.calibrate(inputs)
            for layer in layers:
                if layer.weight_quantizer:
                    layer.weight_quantizer.calibrate([layer.filters()])

    def _weights(self, layer: Layer) -> tuple[Tensor, Tensor]:
        """The largest magnitude over the taps as [group, column, channel], and the sum of squares for each channel."""
        filters = layer.filters().reshape(layer.columns, layer.filters().shape[1], -1)
        filters = (filters * self.importance[layer].to(filters.device)[:, None, None]).unflatten(
            0, (layer.window.groups, -1)
        )
        return filters.abs().amax(-1), filters.square().sum((1, 3)).flatten()

    def _error(
        self,
        quantizer: Quantizer,
        x: Tensor,
        layers: list[Layer],
        weights: list[tuple[Tensor, Tensor]],
        factors: Tensor,
    ) -> float:
        """The outputs' squared error, taking every error as independent of the others."""
        step = max(tensor_range([x], quantizer.codes[1], quantizer.signed).item(), 1e-30) / quantizer.codes[1]
        rounding = ((x / step).round().clamp(*quantizer.codes) * step - x).square().mean(0)
        total = 0.0
        for layer, (magnitudes, squares) in zip(layers, weights, strict=True):
            groups, _, channels = magnitudes.shape
            ranges = (magnitudes / factors.view(groups, 1, channels)).amax(2).square().sum(1)
            power = x.square().mean(0).view(groups, channels).sum(1) * (layer.rows // channels)
            mean_power = (power * ranges).sum().item() / max(ranges.sum().item(), 1e-30)
            total += ranges.sum().item() * range_cost(layer, self.graph.target, mean_power, step)
            total += (rounding * squares / factors.square()).sum().item()
        return total


def _candidates(peaks: Tensor, sample: Tensor, weights: list[tuple[Tensor, Tensor]]) -> Iterator[Tensor]:
    """Factors on a coarse grid, so that the last digit of a statistic does not change them."""
    weight_size = _floored(torch.stack([squares for _, squares in weights]).sum(0).sqrt())
    for input_size in map(_floored, (peaks, sample.square().mean(0).sqrt())):
        for strength in _STRENGTHS:
            octaves = (1 - strength) * weight_size.log2() - strength * input_size.log2()
            yield ((octaves - octaves.median()) * 4).round().div(4).clamp(-12, 12).exp2()


def _floored(sizes: Tensor) -> Tensor:
    """A channel that was silent in the sample may speak later, and must not be blown up."""
    return sizes.clamp(min=max(sizes.mean().item() / 8, 1e-30))
