"""The `reconstruct` pass."""

from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from cimc.hardware.target import AnalogTarget, Target
from cimc.ir.graph import Graph, Stage
from cimc.ir.inspection import Inspection
from cimc.ir.values import norm_after
from cimc.ops.host import BatchNorm
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import Statistics, correct_norm, norm_statistics
from cimc.passes.calibrate.curvature import Curvature
from cimc.passes.calibrate.equalize import widenings
from cimc.passes.calibrate.error_model import read_variance
from cimc.passes.calibrate.weight_fit import WeightFit
from cimc.passes.calibrate.weight_influence import LayerInfluence
from cimc.pipeline.passes import Context, Pass


@dataclass(frozen=True)
class Reconstruct(Pass):
    """Refit each layer's weights so that the chip's noise and rounding harm the output least. Needs real data.

    A narrower range shrinks every cell's error, and the other weights make up for those that it cuts.

    before: %y = linear(%x)   weights: i9 step=0.0008..0.0093
    after:  %y = linear(%x)   weights: i9 step=0.0005..0.0041
    """

    name = "reconstruct"
    needs, leaves = Stage.QUANTIZED, Stage.QUANTIZED

    quick: bool = False  # of a large model, look at fewer samples

    def run(self, graph: Graph, context: Context) -> None:
        if context.guessed:
            return
        # With arrays, `fold-gains` corrects BatchNorm, since only then is the ADC there.
        corrects = any(graph.every(BatchNorm)) and not isinstance(graph.target, AnalogTarget)
        expected = norm_statistics(context.float_model(), context.batches) if corrects else {}
        curvature = Curvature(graph, context.batches if self.quick else context.wider_sample(), context.track)
        _Reconstruction(graph, curvature, expected).run(context.batches)

    def refit(self, graph: Graph, context: Context) -> None:
        """Weights stay as they are."""


class _Reconstruction(Inspection):
    def __init__(self, graph: Graph, curvature: Curvature, expected: Statistics) -> None:
        super().__init__(graph)
        self.curvature, self.expected = curvature, expected
        self.owners = Counter(each for _, each in graph.named_parameters(remove_duplicate=False))
        self.normalized = {layer for node, layer in graph.calls(Layer) if norm_after(graph, node)}

    def norm(self, norm: BatchNorm, inputs: list[Tensor]) -> None:
        correct_norm(norm, inputs, self.expected.get(self.graph.key_of(norm)))

    def layer(self, layer: Layer, inputs: list[Tensor]) -> None:
        quantizer, influence = layer.weight_quantizer, self.curvature.layers[layer]
        moments, probes = self.curvature.moments.pop(layer, None), self.curvature.probes.pop(layer, [])
        if not (quantizer and moments and moments.suffice() and probes) or quantizer.is_binary:
            return
        noise = _noise_of(layer, quantizer, influence, self.graph.target)
        fit = WeightFit(layer, quantizer, moments, probes, noise, mean_is_free=layer in self.normalized)
        # Tied weights serve other layers too, and pruned ones must stay zero.
        free = self.owners[layer.weight] == 1 and layer.mask is None and fit.matters()
        if free:
            fit.narrow()
        if isinstance(target := layer.target_in(self.graph.target), AnalogTarget):
            weights = fit.filters().movedim(1, -1).flatten(1)
            fit.widen(widenings(layer, weights, fit.steps.flatten() * quantizer.codes[1], inputs, influence, target))
        if free and fit.rounding_matters:
            fit.round_in_turn()
        if fit.values is not fit.weights:
            layer.set_filters(fit.filters())
        quantizer.log_step.copy_(fit.steps.flatten().log())


def _noise_of(layer: Layer, quantizer: Quantizer, influence: LayerInfluence, target: Target) -> float:
    """The variance of a weight's error that would do as much harm as the cells and read noise, for a range of 1.

    That error is taken without its mean effect on the output, as the moments are.
    """
    of_cells = influence.of_centred_weights if layer.plan.centred else influence.of_weights
    read = read_variance(layer, target, layer.source.step().item()) if layer.source else 0.0
    scales = quantizer.step().double().cpu().square()
    harm = (quantizer.noise**2 * of_cells + read * influence.of_outputs) @ scales
    return (harm / (influence.of_centred_weights @ scales).clamp(min=1e-300)).item()
