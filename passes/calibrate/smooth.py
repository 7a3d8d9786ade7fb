"""The `smooth` pass."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cimc.ir.graph import Batch, Graph, Stage, all_outputs
from cimc.ir.inspection import Inspection
from cimc.ir.values import norm_after
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.ranges import tensor_range
from cimc.passes.calibrate.error_model import range_cost
from cimc.pipeline.passes import Context, Pass

_STRENGTHS = (0.35, 0.55, 0.8)  # how much of an input channel's size moves into the weights
_WORTHWHILE = 0.75  # of the estimated squared error
_NEGLIGIBLE = 0.02**2  # as a share of the output's power; smoothing uses up each channel's headroom for other data
_SAMPLED_ELEMENTS = 2**18
_LEAST_POSITIONS = 64
_HUGE = 4  # a position's largest value, against that of the median position
_CRUSHED = 0.1  # the rounding error of the other positions, as a share of their size

_State = tuple[bool, dict[str, Tensor]]


@dataclass(frozen=True)
class Smooth(Pass):
    """Move outlier channels from a layer's input into its weights, where that lowers its error.

    Where a few positions have huge values that crush all others into a code or two, it also tries clipping those.

    before: %q = quantize(%x) i8 step=0.41
    after:  %q = quantize(%x) i8 step=0.062 smoothing=0.125..2
    """

    name = "smooth"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    def run(self, graph: Graph, context: Context) -> None:
        smooth(graph, context.batches, context.float_model)

    def refit(self, graph: Graph, context: Context) -> None:
        self.run(graph, context)


def smooth(graph: Graph, batches: Sequence[Batch], float_model: Callable[[], Graph]) -> None:
    if not any(each.factors is not None for each in graph.every(Quantizer)):
        return
    smoothing = _Smoothing(graph)
    smoothing.run(batches)
    if not smoothing.clipped:
        return
    # Only the model's output can tell whether the rare huge values matter more than all the others.
    wanted = all_outputs(float_model(), batches[:1])
    least = (all_outputs(graph, batches[:1]) - wanted).abs().mean()
    for ops, states in smoothing.clipped:
        before = _swap(ops, states)
        if (error := (all_outputs(graph, batches[:1]) - wanted).abs().mean()) < least:
            least = error
        else:
            _swap(ops, before)


def _states(quantizers: list[Quantizer]) -> list[_State]:
    return [(each.smoothed, copy.deepcopy(each.state_dict())) for each in quantizers]


def _swap(quantizers: list[Quantizer], states: list[_State]) -> list[_State]:
    before = _states(quantizers)
    for quantizer, (smoothed, tensors) in zip(quantizers, states, strict=True):
        quantizer.smoothed = smoothed
        quantizer.load_state_dict(tensors)
    return before


class _Smoothing(Inspection):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.clipped: list[tuple[list[Quantizer], list[_State]]] = []  # other calibrations that are worth a try
        self.importance = {}  # of each layer's columns
        for node, layer in graph.calls(Layer):
            norm = norm_after(graph, node)
            self.importance[layer] = norm.affine()[0].detach().float() if norm else torch.ones(layer.columns)

    def quantizer(self, quantizer: Quantizer, inputs: list[Tensor]) -> None:
        if quantizer.factors is None:
            return
        rows = [each.movedim(-quantizer.factors.ndim, -1).reshape(-1, len(quantizer.factors)) for each in inputs]
        layers = [layer for layer in self.importance if layer.source is quantizer]
        if sum(map(len, rows)) < _LEAST_POSITIONS:
            return
        self._fit(quantizer, layers, rows, quantizer.smoothed)
        if ordinary := _crushed(quantizer, rows):
            ops = [quantizer, *(each.weight_quantizer for each in layers if each.weight_quantizer)]
            kept = _states(ops)
            self._fit(quantizer, layers, ordinary, afresh=True)
            self.clipped.append((ops, _swap(ops, kept)))

    def _fit(self, quantizer: Quantizer, layers: list[Layer], rows: list[Tensor], afresh: bool) -> None:
        """Choose the factors for inputs [position, channel], and the steps too if those change or with `afresh`."""
        positions = sum(map(len, rows))
        factors = quantizer.get_buffer("factors")
        peaks = torch.stack([each.amax(0).maximum(-each.amin(0) * quantizer.signed) for each in rows]).amax(0)
        # An odd stride does not fall into step with a picture's width.
        sample = torch.cat([each[:: positions * len(peaks) // _SAMPLED_ELEMENTS | 1] for each in rows])
        sample = sample if quantizer.signed else sample.clamp(min=0)
        quantizer.smoothed = False
        weights = [self._weights(layer) for layer in layers]
        candidates = [torch.ones_like(peaks), *_candidates(peaks, sample, weights)]
        errors = [self._error(quantizer, sample * each, layers, weights, each) for each in candidates]
        best = errors.index(min(errors))
        power = sum((sample.square().mean(0) * squares).sum().item() for _, squares in weights)
        quantizer.smoothed = errors[best] < _WORTHWHILE * errors[0] - _NEGLIGIBLE * power
        if quantizer.smoothed or afresh:
            factors.copy_(candidates[best * quantizer.smoothed].view_as(factors))
            quantizer.calibrate([each.unflatten(1, factors.shape) for each in rows])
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


def _crushed(quantizer: Quantizer, rows: list[Tensor]) -> list[Tensor]:
    """The ordinary positions, if a range that holds the huge ones leaves them too few codes; else nothing."""
    if quantizer.bits < 6:  # at these widths, the range of least error already clips
        return []
    peaks = [each.amax(1).maximum(-each.amin(1)) for each in rows]
    every = torch.cat(peaks)
    limit = _HUGE * every.median()
    if not 0 < limit < every.max():
        return []
    ordinary = [each[sizes <= limit] for each, sizes in zip(rows, peaks, strict=True) if sizes.min() <= limit]
    steps = quantizer.in_steps(ordinary[0].unflatten(1, quantizer.get_buffer("factors").shape)).clamp(*quantizer.codes)
    return ordinary if (steps - steps.round()).norm() > _CRUSHED * steps.norm() else []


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
