"""Moving a compiled model between QAT and the chip's own arithmetic. Nothing here replaces a parameter."""

from collections.abc import Sequence

import torch

from cimc.analysis.diagnosis import diagnose
from cimc.data.batches import Data, calibration_batches
from cimc.data.sample_sets import data_for
from cimc.errors import CimcError, suggest
from cimc.ir.graph import Batch, Stage
from cimc.ir.mapping import place
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops.gain_search import GainRule
from cimc.ops.layer import Layer
from cimc.ops.quantizer import Quantizer
from cimc.passes.calibrate.calibration import calibrate_scales
from cimc.passes.plan.budget import Budget
from cimc.pipeline.observers import History
from cimc.progress import Track, silently
from cimc.training.replay import Replay


def start_qat(model: CompiledModel, momentum: float = 0.9) -> None:
    """Begin quantization-aware training: layers compute the ideal product of noisy codes.

    Args:
        model: A compiled model, which is changed in place. `map_to_chip` ends the stage.
        momentum: Of the moving average of each range, which drives its step from now on.
    """
    for quantizer in model.graph.every(Quantizer):
        quantizer.momentum = momentum
    model.graph.set_mode(bit_aligned=False)


def end_qat(model: CompiledModel) -> None:
    """The steps become parameters again, and layers compute the chip's bits with the gains that they have."""
    for quantizer in model.graph.every(Quantizer):
        quantizer.momentum = None
    model.graph.set_mode(bit_aligned=True)


def map_to_chip(model: CompiledModel, data: Data, gains: GainRule | None = None) -> None:
    """End QAT: calibrate the gains for the weights and widths as they are now, and correct BatchNorm for the ADC.

    Args:
        model: A compiled model, which is changed in place.
        data: Inputs to calibrate on, as `cimc.train` takes them.
        gains: "least-error" or "maximum"; by default, the rule that the model was compiled with.
    """
    Replay(model, data, gains).refit("fold-gains", model.provenance.trained)
    end_qat(model)
    model.agree_across_ranks()


def calibrate(
    model: CompiledModel,
    data: Data,
    gains: GainRule | None = None,
    *,
    start: str | None = None,
    track: Track = silently,
) -> None:
    """Run the model's own passes again on other data, with the options that it was compiled with.

    An untrained model becomes what compiling with that data would have given. A trained one keeps its weights, and
    gets new steps and gains. Either keeps its parameter objects, so an optimizer that holds them goes on working.

    Args:
        model: A compiled model, which is changed in place.
        data: Inputs to calibrate on, as `cimc.train` takes them.
        gains: "least-error" or "maximum"; by default, the rule that the model was compiled with.
        start: The name of a pass: keep the weights and all that earlier passes decided, and refit from there on.
        track: Wraps long loops, to show progress.
    """
    replay, trained = Replay(model, data, gains, track), model.provenance.trained
    names = [stored.name for stored in replay.stored]
    if start and start not in names:
        raise CimcError(f"the model has no pass {start}", suggest(start, names))
    if start or trained or not _compile_again(replay):
        replay.refit(start or "fake-quant", trained)
    if "fake-quant" in names[names.index(start) if start else 0 :]:
        _note_real_calibration(model)
    model.agree_across_ranks()


def spend_spare_arrays(model: CompiledModel, data: Data, copies: int, gains: GainRule | None) -> bool:
    """Give the idle arrays of the model's chips to the search, at most `copies` for each array of the plain mapping.

    It returns whether that was done: a model with a budget, or without arrays, stays as it is.
    """
    replay = Replay(model, data, gains)
    if model.graph.stage < Stage.FOLDED or any(isinstance(step, Budget) and step.limits for step in replay.passes):
        return False
    if not any(isinstance(step, Budget) for step in replay.passes):  # format 1 had the pass only with a budget
        replay.insert(Budget(), before="tile")
    replay.change(Budget, spare_arrays=copies)
    if model.provenance.trained or not _compile_again(replay):
        replay.refit("budget", model.provenance.trained)
    else:
        _note_real_calibration(model)
    model.agree_across_ranks()
    return True


def check_float_stage(model: CompiledModel) -> None:
    """Refuse to train the float model where its new weights could not reach the compiled one."""
    if (obstacles := Replay(model, ()).obstacles()) and any(layer.rewritten for layer in model.graph.every(Layer)):
        raise CimcError(
            f"after the float stage the passes must run again, and {', '.join(obstacles)} cannot",
            "install their plug-in, or train the float model before you compile it",
        )


def follow_float_model(model: CompiledModel, data: Data, gains: GainRule | None) -> None:
    """Take on the weights that the float stage has trained."""
    replay = Replay(model, data, gains)
    if not _compile_again(replay):
        own = model.graph.state_dict()
        with torch.no_grad():
            for name, tensor in model.reference.state_dict().items():
                if name in own and own[name].shape == tensor.shape:
                    own[name].copy_(tensor)
        replay.refit("fake-quant", trained=False)
    _note_real_calibration(model)
    model.agree_across_ranks()


def _compile_again(replay: Replay) -> bool:
    model, history = replay.model, History()
    fresh = replay.compiled_afresh(model.graph.target, [history])
    if fresh is None or not model.graph.take_values_of(fresh):
        return False
    model.provenance.passes, model.provenance.findings = model.provenance.passes | history.texts, replay.findings
    return True


def _note_real_calibration(model: CompiledModel) -> None:
    model.provenance.calibration, model.provenance.guessed_scales = "data", {}


def refit_after_training(model: CompiledModel, data: Data) -> None:
    """Fit the fixed-point scales, the placement and the diagnosis to what training has left."""
    batches = sample_of(model, data)
    with evaluating(model):
        if model.graph.stage == Stage.FOLDED:
            calibrate_scales(model.graph, batches)
            place(model.graph)
        model.provenance.diagnosis = diagnose(model.graph, None, batches[:1])
    model.agree_across_ranks()


def sample_of(model: CompiledModel, data: Data) -> Sequence[Batch]:
    device, data = model.graph.device, data_for(model, data)
    return [tuple(tensor.to(device) for tensor in batch) for batch, _ in calibration_batches(data, model.signature)]
