"""Moving a compiled model between QAT and the chip's own arithmetic. Nothing here replaces a parameter."""

from collections.abc import Sequence

import torch

from cimc.analysis.diagnosis import diagnose
from cimc.data.batches import Data, calibration_batches
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ir.mapping import place
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.gain_search import GainRule
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import calibrate_chip, calibrate_scales, calibrate_steps, norm_statistics
from cimc.passes.calibrate.reconstruct import reconstruct
from cimc.passes.calibrate.smooth import smooth


def start_qat(model: CompiledModel, momentum: float = 0.9) -> None:
    """Layers compute the ideal product of noisy codes, and a moving average of each range drives its step."""
    for quantizer in model.graph.every(Quantizer):
        quantizer.momentum = momentum
    set_bit_aligned(model.graph, False)


def end_qat(model: CompiledModel) -> None:
    """The steps become parameters again, and layers compute the chip's bits with the gains that they have."""
    for quantizer in model.graph.every(Quantizer):
        quantizer.momentum = None
    set_bit_aligned(model.graph, True)


def map_to_chip(model: CompiledModel, data: Data, gains: GainRule = "least-error") -> None:
    """End QAT: calibrate the gains for the weights and widths as they are now, and correct BatchNorm for the ADC."""
    graph, batches = model.graph, sample_of(model, data)
    with evaluating(model):
        set_bit_aligned(graph, False)
        if graph.stage == Stage.FOLDED:
            calibrate_chip(graph, batches, gains, norm_statistics(graph, batches))
        end_qat(model)
    model.agree_across_ranks()


def calibrate(model: CompiledModel, data: Data, gains: GainRule = "least-error") -> None:
    """Calibrate steps and gains afresh on real data, as compiling with that data would."""
    graph, batches = model.graph, sample_of(model, data)
    with evaluating(model):
        # An untrained model also sheds the BatchNorm corrections of its last calibration.
        if not model.provenance.trained:
            adopt_float_weights(model)
        set_bit_aligned(graph, False)
        calibrate_steps(graph, batches)
        if "smooth" in model.provenance.passes:
            smooth(graph, batches, model.reference)
        if "reconstruct" in model.provenance.passes and not model.provenance.trained:
            reconstruct(graph, batches)
        if graph.stage == Stage.FOLDED:
            faithful = graph if model.provenance.trained else model.reference
            calibrate_chip(graph, batches, gains, norm_statistics(faithful, batches))
    model.provenance.calibration, model.provenance.guessed_scales = "data", {}
    model.agree_across_ranks()


def settle(model: CompiledModel, data: Data) -> None:
    """Fit the fixed-point scales, the placement and the diagnosis to what training has left."""
    batches = sample_of(model, data)
    with evaluating(model):
        if model.graph.stage == Stage.FOLDED:
            calibrate_scales(model.graph, batches)
            place(model.graph)
        model.provenance.diagnosis = diagnose(model.graph, None, batches[:1])
    model.agree_across_ranks()


@torch.no_grad()
def adopt_float_weights(model: CompiledModel) -> None:
    """Copy in the float model's weights and statistics. Passes keep the keys, so the names match."""
    own = model.graph.state_dict()
    for name, tensor in model.reference.state_dict().items():
        own[name].copy_(tensor)


def set_bit_aligned(graph: Graph, aligned: bool) -> None:
    for layer in graph.every(ArrayLayer):
        layer.bit_aligned = aligned


def sample_of(model: CompiledModel, data: Data) -> Sequence[Batch]:
    device = model.graph.device
    return [tuple(each.to(device) for each in batch) for batch, _ in calibration_batches(data, model.signature)]
