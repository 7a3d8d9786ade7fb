"""The `ranges` pass."""

import math
from dataclasses import dataclass

import torch

from cimc.analysis.distance import distance_of, float_outputs
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.harm import harms_of, present_mapping
from cimc.pipeline.passes import Context, Pass

_WORTHWHILE = 0.97  # of the harm at the present range
_TOLERATED = 1.25  # the measured harm afterwards, against what it was
_JUDGING_BATCHES = 4


@dataclass(frozen=True)
class Ranges(Pass):
    """Give each layer's input the range that harms the model's output least, the ADC's error included. Needs real data.

    before: %q = quantize(%x) u4 step=0.41
    after:  %q = quantize(%x) u4 step=0.29
    """

    name = "ranges"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    quick: bool = False  # of a large model, look at fewer samples

    def run(self, graph: Graph, context: Context) -> None:
        if context.guessed:
            return
        sample = context.batches[:_JUDGING_BATCHES]
        wanted = float_outputs(context.float_model(), sample)
        steps = {quantizer: quantizer.log_step.detach().clone() for quantizer in graph.every(Quantizer)}
        before = distance_of(graph, sample, wanted).harm
        spared = _choose_ranges(graph, context.batches if self.quick else context.wider_sample())
        # The choice rests on an estimate, which a few samples can mislead. The graph has no ADC yet to show its gain.
        if not distance_of(graph, sample, wanted).harm <= _TOLERATED * (before + max(spared, 0)):
            for quantizer, step in steps.items():
                quantizer.log_step.data = step

    def refit(self, graph: Graph, context: Context) -> None:
        if not graph.mode.bit_aligned:  # the refit began before this pass, with steps of least squared error
            self.run(graph, context)


def _choose_ranges(graph: Graph, batches: list[Batch]) -> float:
    """Returns how much of the ADCs' harm that is estimated to take away."""
    spared = 0.0
    for quantizer, harms in harms_of(graph, batches).items():
        if quantizer.is_binary:  # it clips nothing, and its step is the mean size
            continue
        first, bits = harms[0], quantizer.bits
        ranges = torch.cat([torch.tensor([first.input.present_index]), first.candidate_ranges(bits)])
        of_adcs = torch.cat(
            [
                harm.of_conversions(bits, ranges, present_mapping(harm.layer, graph.target), harm.layer.plan.centred)
                for harm in harms
            ],
            1,
        ).sum(1)
        total = first.of_input(bits, ranges) + of_adcs
        if total.min() < _WORTHWHILE * total[0]:
            quantizer.log_step.data += math.log(first.input.ranges[ranges[total.argmin()]] / first.input.present)
            spared += float(of_adcs[0] - of_adcs[total.argmin()])
    return spared
