"""Calibration of steps, gains and scales. It changes values in place, and never the graph's shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph, first_input, readers
from cimc.ir.inspection import Inspection
from cimc.ir.mapping import place
from cimc.ir.values import shared_scales, types_of
from cimc.ops.adc_error import OutputImportance
from cimc.ops.array_layer import ArrayLayer, can_centre
from cimc.ops.average import Average
from cimc.ops.gain_search import GainRule, calibrate_gains
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.ops.rescale import MOST_FRACTION_BITS, Rescale
from cimc.ops.values import Fixed, ValueType
from cimc.passes.calibrate.importance import importance_of

Statistics = dict[str, tuple[Tensor, Tensor]]  # mean and variance of each BatchNorm's input, by its key

_HEADROOM_BITS = 5  # above the largest value seen, for other data and for training
_LEAST_SAMPLES = 16  # a channel, to say anything about its statistics


class _Steps(Inspection):
    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        if layer.weight_quantizer:
            layer.weight_quantizer.calibrate([layer.filters()])

    def quantizer(self, quantizer: Quantizer, inputs: list[Tensor]) -> None:
        if not all(each.sum().isfinite() for each in inputs):
            raise CimcError(
                f"the input of {quantizer.name} is NaN or infinite", "check the model on this data in float"
            )
        quantizer.calibrate(inputs)


class _Statistics(Inspection):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.found: Statistics = {}

    def norm(self, norm: BatchNorm, inputs: list[Tensor]) -> None:
        if sum(each.numel() // each.shape[1] for each in inputs) >= _LEAST_SAMPLES:
            self.found[self.graph.key_of(norm)] = _moments(inputs)


class _Ranges(Inspection):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.peaks: dict[fx.Node, float] = {}

    def value(self, node: fx.Node, results: list[Any]) -> None:
        if isinstance(results[0], Tensor) and results[0].is_floating_point() and results[0].numel():
            self.peaks[node] = max(max(each.max().item(), -each.min().item()) for each in results)

    def run(self, batches: Sequence[Batch]) -> None:
        super().run(batches)
        graph, types = self.graph, types_of(self.graph)
        fraction_bits: dict[fx.Node, int] = {}
        for region in shared_scales(graph, types):
            peak = max(self.peaks.get(node, 0.0) for node in region if self._sets_scale(node, types[node]))
            value_bits = graph.analog_target().rescale.value_bits
            whole_bits = math.frexp(peak if 0 < peak < math.inf else 1.0)[1] + min(_HEADROOM_BITS, value_bits - 11)
            bits = max(-MOST_FRACTION_BITS, min(MOST_FRACTION_BITS, value_bits - 1 - whole_bits))
            fraction_bits |= dict.fromkeys(region, bits)
        for node, value_type in types.items():
            if isinstance(value_type, Fixed):
                value_type.source.fraction_bits = fraction_bits[node]
            if rescale := graph.op_of(node, Rescale):
                rescale.input_fraction_bits = fraction_bits[first_input(node)]

    def _sets_scale(self, node: fx.Node, value_type: ValueType) -> bool:
        """A value that an input or a constant has joined counts only where it is read as integers.

        What joins may be a mask of -1e9, beside which all else would round to nothing.
        """
        joined = isinstance(value_type, Fixed) and value_type.joined
        return not joined or any(
            self.graph.op_of(reader, Rescale) or self.graph.op_of(reader, Average) for reader in readers(node)
        )


class _Chip(_Ranges):
    def __init__(
        self, graph: Graph, rule: GainRule, expected: Statistics, importance: dict[Layer, OutputImportance]
    ) -> None:
        super().__init__(graph)
        self.rule, self.expected, self.importance = rule, expected, importance

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        if isinstance(layer, ArrayLayer):
            calibrate_layer(layer, inputs, self.rule, self.importance[layer])

    def norm(self, norm: BatchNorm, inputs: list[Tensor]) -> None:
        correct_norm(norm, inputs, self.expected.get(self.graph.key_of(norm)))


def correct_norm(norm: BatchNorm, inputs: list[Tensor], expected: tuple[Tensor, Tensor] | None) -> None:
    """Move the running statistics as far as those of these inputs are from the float model's, which are `expected`.

    Taking the inputs' statistics outright would bring in the sampling error of a few images. This way a faithful chip
    changes nothing.
    """
    if expected and expected[0].shape == norm.running_mean.shape:
        (mean, var), (float_mean, float_var) = _moments(inputs), expected
        ratio = ((var + norm.eps) / (float_var + norm.eps)).clamp(1 / 4, 4)
        norm.running_mean.copy_(mean + (norm.running_mean - float_mean) * ratio.sqrt())
        norm.running_var.mul_(ratio)


def calibrate_layer(layer: ArrayLayer, inputs: list[Tensor], rule: GainRule, importance: OutputImportance) -> None:
    """Set its centres, where its plan wants them and the target has room for their sign, and then its gains."""
    has_room = layer.source.bits < layer.target.precision.input_bits.max
    centred = layer.plan.centred and has_room and can_centre(layer.target, layer.source.signed)
    layer.centres = tuple(channel_means(layer, inputs).tolist()) if centred else ()
    calibrate_gains(layer, inputs, rule, importance)


def calibrate_steps(graph: Graph, batches: Sequence[Batch]) -> None:
    """Give each quantizer the step of least squared error, on what the quantizers before it let through."""
    _Steps(graph).run(batches)


def norm_statistics(graph: Graph, batches: Sequence[Batch]) -> Statistics:
    statistics = _Statistics(graph)
    if any(graph.every(BatchNorm)):
        statistics.run(batches)
    return statistics.found


def calibrate_scales(graph: Graph, batches: Sequence[Batch]) -> None:
    """Choose the fraction bits of the fixed-point values."""
    _Ranges(graph).run(batches)


def calibrate_chip(graph: Graph, batches: Sequence[Batch], rule: GainRule, expected: Statistics) -> None:
    """Set the gains layer by layer, bring each BatchNorm's input back to `expected`, and choose the fraction bits."""
    graph.set_mode(bit_aligned=True)
    _Chip(graph, rule, expected, importance_of(graph, batches)).run(batches)
    place(graph)


def channel_means(layer: Layer, inputs: list[Tensor]) -> Tensor:
    """Of a layer's input, over some batches."""
    rows = [x.detach().movedim(layer.channel_axis, -1).reshape(-1, x.shape[layer.channel_axis]) for x in inputs]
    return (torch.stack([each.sum(0) for each in rows]).sum(0) / sum(map(len, rows))).float()


def rows_of(layer: Layer, by_channel: Tensor) -> Tensor:
    """[group, row]: one value a channel, in the order of the arrays' rows."""
    return by_channel.cpu().view(layer.window.groups, -1).repeat(1, math.prod(layer.window.kernel))


def _moments(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    count = sum(each.numel() // each.shape[1] for each in inputs)
    axes = [0, *range(2, inputs[0].ndim)]
    mean = torch.stack([each.sum(axes) for each in inputs]).sum(0) / count
    centre = mean.view(-1, *[1] * (len(axes) - 1))
    return mean, torch.stack([(each - centre).square_().sum(axes) for each in inputs]).sum(0) / count
