"""The `smooth` pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cimc.hardware.target import Target
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.randomness import own_randomness
from cimc.passes.calibrate.calibration import calibrate_steps
from cimc.passes.calibrate.cliffs import Cliff, cliffs_of
from cimc.passes.calibrate.error_model import adc_variance, range_cost
from cimc.passes.calibrate.importance import INPUT_CLIPPING_WEIGHT, Importance
from cimc.pipeline.passes import Context, Pass

_STRENGTHS = (0.35, 0.55, 0.8)  # how much of an input channel's size moves into the weights
_RANGES = torch.logspace(0, -5, 9, base=2).tolist()  # against the largest value
_WORTHWHILE = 0.75  # of the estimated harm
_NEGLIGIBLE = 0.02**2  # as a share of the output's power; smoothing uses up each channel's headroom for other data
_SAMPLED_ELEMENTS, _LEAST_POSITIONS = 2**17, 64  # of each kind of position
_ADC_STRIDE = 4  # its error is a smooth function of a position, so fewer of them tell it


@dataclass(frozen=True)
class Smooth(Pass):
    """Move outlier channels from a layer's input into its weights, where that lowers the harm to the model's output.

    before: %q = quantize(%x) i8 step=0.41
    after:  %q = quantize(%x) i8 step=0.062 smoothing=0.125..2
    """

    name = "smooth"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    def run(self, graph: Graph, context: Context) -> None:
        if not any(each.factors is not None for each in graph.every(Quantizer)):
            return
        were_smoothed = any(quantizer.smoothed for quantizer in graph.every(Quantizer))
        for quantizer in graph.every(Quantizer):
            quantizer.smoothed = False
        with own_randomness(0):
            found = _Inputs(graph, context.batches)
        cliffs = cliffs_of(graph, context.batches)
        for quantizer, sample in found.samples.items():
            layers = {layer: each for layer, each in found.of_outputs.items() if layer.source is quantizer}
            if layers and sample.positions >= _LEAST_POSITIONS and not quantizer.is_binary:
                sample.cliff = cliffs.get(quantizer, sample.cliff)
                _choose_factors(quantizer, sample, layers, graph.target)
        if were_smoothed or any(quantizer.smoothed for quantizer in graph.every(Quantizer)):
            calibrate_steps(graph, context.batches)

    def refit(self, graph: Graph, context: Context) -> None:
        self.run(graph, context)


@dataclass
class _Sample:
    """Of a quantizer's input before smoothing: positions drawn at random, and those with the largest values."""

    peaks: Tensor  # of each channel, over all positions
    squares: Tensor  # their sum, likewise
    positions: int = 0
    cliff: Cliff = field(default_factory=Cliff)
    ordinary: list[Tensor] = field(default_factory=list)  # [value or gradient, position, channel], as are the next
    huge: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor, gradient: Tensor, count: int) -> None:
        """`x` and its gradient are [position, channel]. A drawn gradient grows to speak for those not drawn."""
        sizes = x.abs()
        self.peaks, self.squares = self.peaks.maximum(sizes.amax(0)), self.squares + x.square().sum(0)
        self.positions += len(x)
        huge, others = sizes.amax(1).argsort(descending=True).tensor_split([min(count, len(x) // 8)])
        drawn = others[torch.randperm(len(others))[:count]]
        self.huge.append(torch.stack([x[huge], gradient[huge]]))
        self.ordinary.append(torch.stack([x[drawn], gradient[drawn] * (len(others) / len(drawn)) ** 0.5]))


class _Inputs(Importance):
    def __init__(self, graph: Graph, batches: Sequence[Batch]) -> None:
        self.samples: dict[Quantizer, _Sample] = {}
        self._batches = len(batches)
        super().__init__(graph, batches)

    def before_rounding(self, quantizer: Quantizer, x: Tensor) -> Tensor:
        if (factors := quantizer.factors) is None or not x.numel():
            return x
        channels, values, x = len(factors), x.detach(), x + self._anchor
        count = -(-max(_SAMPLED_ELEMENTS // channels, _LEAST_POSITIONS) // self._batches)

        def note(gradient: Tensor) -> None:
            rows, gradients = (
                each.movedim(-factors.ndim, -1).reshape(-1, channels).cpu() for each in (values, gradient)
            )
            sample = self.samples.setdefault(quantizer, _Sample(*torch.zeros(2, channels)))
            sample.add(rows, gradients.nan_to_num(0, 0, 0), count)

        x.register_hook(note)
        return x


@torch.no_grad()
def _choose_factors(quantizer: Quantizer, sample: _Sample, importance: dict[Layer, Tensor], target: Target) -> None:
    """`importance` has that of the columns of each layer that the quantizer feeds."""
    harm = _Harm(quantizer, sample, importance, target)
    candidates = [torch.ones_like(sample.peaks), *_candidates(sample, harm.weight_squares)]
    harms: list[float] = []
    for factors in candidates:
        harms.append(harm.with_factors(factors, to_beat=min(harms, default=math.inf)))
    best = harms.index(min(harms))
    of_whole_input = (harm.powers @ harm.weight_squares).item()
    quantizer.smoothed = harms[best] < _WORTHWHILE * harms[0] - _NEGLIGIBLE * of_whole_input
    kept = quantizer.get_buffer("factors")
    kept.copy_(candidates[best if quantizer.smoothed else 0].view_as(kept))


class _Harm:
    """Of one input and of the layers that it feeds."""

    def __init__(self, quantizer: Quantizer, sample: _Sample, importance: dict[Layer, Tensor], target: Target) -> None:
        self.quantizer, self.target, self.peaks = quantizer, target, sample.peaks
        self._arrays = next(iter(importance)).target_in(target)
        self._cliff = sample.cliff
        self.powers = sample.squares / sample.positions
        self._ordinary = sum(each.shape[1] for each in sample.ordinary)
        self._for_adc = slice(0, self._ordinary, max(1, min(_ADC_STRIDE, self._ordinary // _LEAST_POSITIONS)))
        self._values, self._gradients = torch.cat([*sample.ordinary, *sample.huge], 1)
        self._magnitudes: dict[Layer, Tensor] = {}  # [group, column, channel]: the largest over the taps
        self.weight_squares = torch.zeros_like(sample.peaks)  # summed for each channel
        for layer, by_column in importance.items():
            filters = layer.filters().cpu().reshape(layer.columns, layer.filters().shape[1], -1)
            filters = (filters * by_column.sqrt().float()[:, None, None]).unflatten(0, (layer.window.groups, -1))
            self._magnitudes[layer] = filters.abs().amax(-1)
            self.weight_squares += filters.square().sum((1, 3)).flatten()

    def with_factors(self, factors: Tensor, to_beat: float) -> float:
        """At the input range that suits them, or infinite where it is clear that they are no better than `to_beat`."""
        x, gradients, squares = self._values * factors, self._gradients / factors, self.weight_squares / factors**2
        ranges_and_powers = {layer: self._of_weights(layer, factors) for layer in self._magnitudes}
        huge_sizes = self._values[self._ordinary :].abs().flatten()
        widest_step, least = max((self.peaks * factors).max().item(), 1e-30) / self.quantizer.codes[1], math.inf
        for step in (share * widest_step for share in _RANGES):
            held = (x / step).clamp_(*self.quantizer.codes)
            cut = held * step - x
            of_cliff = self._cliff.harm_of(huge_sizes, (cut[self._ordinary :] / factors).flatten())
            of_clipping = of_cliff.maximum(cut.mul_(gradients).sum(1).square().sum() * INPUT_CLIPPING_WEIGHT).item()
            if of_clipping >= min(least, to_beat):  # narrower ranges clip more
                break
            codes = held.round()
            harm = of_clipping + held.sub_(codes).mul_(gradients).square_().sum().item() * step**2
            for layer, (ranges, power) in ranges_and_powers.items():
                harm += ranges * range_cost(layer, self.target, power, step)
            if harm < min(least, to_beat):
                of_adc = adc_variance(codes[self._for_adc], squares, self.quantizer, self._arrays) * step**2
                least = min(least, harm + of_adc)
        return least

    def _of_weights(self, layer: Layer, factors: Tensor) -> tuple[float, float]:
        """The sum of its columns' squared ranges, each times its importance; and the input power that they meet."""
        groups, _, channels = self._magnitudes[layer].shape
        ranges = (self._magnitudes[layer] / factors.view(groups, 1, channels)).amax(2).square().sum(1)
        powers = (self.powers * factors**2).view(groups, channels).sum(1) * (layer.rows // channels)
        return ranges.sum().item(), (powers @ ranges).item() / max(ranges.sum().item(), 1e-30)


def _candidates(sample: _Sample, weight_squares: Tensor) -> Iterator[Tensor]:
    """Factors on a coarse grid, so that the last digit of a statistic does not change them."""
    weight_size = _floored(weight_squares.sqrt())
    for input_size in map(_floored, (sample.peaks, sample.squares.sqrt())):
        for strength in _STRENGTHS:
            octaves = (1 - strength) * weight_size.log2() - strength * input_size.log2()
            yield ((octaves - octaves.median()) * 4).round().div(4).clamp(-12, 12).exp2()


def _floored(sizes: Tensor) -> Tensor:
    """A channel that was silent in the sample may speak later, and must not be blown up."""
    return sizes.clamp(min=max(sizes.mean().item() / 8, 1e-30))
