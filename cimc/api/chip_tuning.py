"""Fine-tuning for one chip: later layers learn from what the earlier ones give on that chip."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from cimc.analysis.distance import are_scores, float_outputs, harm_between
from cimc.backends.registry import TargetLike, backend_of, find_backend
from cimc.data.batches import Data
from cimc.data.calibration_sample import CalibrationSample, inputs_on
from cimc.data.sample_sets import data_for
from cimc.emit.program import program_of
from cimc.errors import CimcError
from cimc.ir.graph import Batch, Graph, samples_in
from cimc.ir.mapping import schedule
from cimc.ir.model import CompiledModel, check_compiled, evaluating, frozen
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.base import Op
from cimc.ops.randomness import own_randomness
from cimc.passes.calibrate.refine import descend
from cimc.progress import Track, silently
from cimc.runtime import Device, Simulator, TileRecord
from cimc.runtime.guard import Guarded
from cimc.runtime.layers import ProgrammedLayers

_HARM_AT_USUAL_PACE, _MOST_PACE = 0.1, 10.0  # larger errors need the weights to move further


def tune_on_chip(
    model: CompiledModel,
    data: Data,
    chip: Device | TargetLike | None = None,
    seed: int = 0,
    rounds: int = 4,
    epochs: int = 3,
    track: Track = silently,
) -> dict[str, Any]:
    """Fine-tune a model in place for one chip, without labels. The result holds for that chip alone.

    In each round, more of the layers are fixed and run on the chip, and the later ones learn to give the float model's
    outputs from those measurements. A tile is programmed again only where its cells have changed.

    Args:
        model: A compiled model. It keeps its weights unless the new ones do better on the chip, on held-out samples.
        data: Inputs, as `cimc.compile` takes them. A sample is used.
        chip: A driver; or a backend or target, which is simulated unless it has a driver. By default, the model's.
        seed: Which chip to simulate, as in `cimc.evaluate` with the runtime engine.
        rounds: In how many steps the layers are fixed.
        epochs: Passes over the sample in each round.
        track: Wraps long loops, to show progress.

    Returns:
        The `harm` and, for scores, the `agreement` with float, `before` and `after`, as measured on the chip over the
        held-out `samples`; whether the new weights were `kept`; and `per_chip`, which is true.
    """
    check_compiled(model, "cimc.tune_on_chip")
    graph, stages = model.graph, schedule(model.graph)
    if len(stages) < 2 or graph.loop_nodes():
        raise CimcError(
            "tuning needs array layers that follow one another, and no recurrent one", "use eval --calibrate-chip"
        )
    device = _device(model, chip, seed)
    with own_randomness(seed):
        sample = CalibrationSample.drawn(data_for(model, data), model.signature)
        if not sample.held_out:
            raise CimcError("the data is too little to hold some of it out", "give at least 64 samples")
        batches, held_out = inputs_on(graph.device, sample.more), inputs_on(graph.device, sample.held_out)
        wanted, state = float_outputs(model.reference, batches), _copy_of(graph)
        before = _judged(model, device(), held_out)
        pace = min(max(1.0, (before["harm"] / _HARM_AT_USUAL_PACE) ** 0.5), _MOST_PACE)
        ends = sorted({-(-(len(stages) - 1) * step // rounds) for step in range(1, rounds + 1)})
        for end in track(ends, "rounds", len(ends)):
            fixed = [node for stage in stages[:end] for node in stage]
            _tune_later_layers(
                graph, fixed, _on_chip(model, device(), fixed, batches)[1], batches, wanted, epochs, pace, track
            )
        after = _judged(model, device(), held_out)
    if kept := after["harm"] < before["harm"]:
        model.provenance.trained = model.provenance.per_chip = True
    else:
        graph.load_state_dict(state)
    samples = sum(map(samples_in, held_out))
    return {"per_chip": True, "before": before, "after": after, "kept": kept, "samples": samples}


def _copy_of(graph: Graph) -> dict[str, Tensor]:
    return {key: tensor.clone() for key, tensor in graph.state_dict().items()}


def _device(model: CompiledModel, chip: Any, seed: int) -> Callable[[], Device]:
    """What gives the chip, each time that the program has changed."""
    if not hasattr(chip, "multiply"):
        backend = backend_of(model) if chip is None else find_backend(chip)
        target = backend.analog_target()
        if (chip := backend.opened(seed)) is None:
            return lambda: Simulator(target, seed)  # a new one draws the same errors for the same places
    keeping = _Keeping(Guarded(chip))
    return lambda: keeping


class _Keeping:
    """A device that leaves a tile as it is where its cells have not changed, since writing it brings new errors."""

    def __init__(self, device: Device) -> None:
        self._device, self._held, self.multiply = device, dict[str, tuple[TileRecord, bytes]](), device.multiply

    def program(self, array: int, tile: TileRecord, cells: np.ndarray) -> None:
        if self._held.get(tile.cells) != (tile, cells.tobytes()):
            self._device.program(array, tile, cells)
            self._held[tile.cells] = tile, cells.tobytes()


def _on_chip(
    model: CompiledModel, device: Device, nodes: Sequence[fx.Node], batches: Sequence[Batch]
) -> tuple[list[list[Tensor]], list[dict[str, Tensor]]]:
    """With these layers on the chip: for each batch, the model's outputs, and those layers' results by name."""
    measured: list[dict[str, Tensor]] = []

    def visit(node: fx.Node, op: Op, args: list[tuple[Any, ...]]) -> list[Any]:
        if not (node in nodes and isinstance(op, ArrayLayer) and op.rescale):
            return [op(*args[0])]
        codes = (args[0][0] / op.source.step()).round().cpu().numpy()
        result = torch.from_numpy(layers.run(str(node.target), codes)).movedim(-1, op.channel_axis)
        measured[-1][node.name] = result.to(model.graph.device) * op.rescale.step()
        return [measured[-1][node.name]]

    with evaluating(model):
        layers, outputs = ProgrammedLayers(program_of(model), device), []
        for batch in batches:
            measured.append({})
            outputs += model.graph.run_nodes([batch], visit)
    return outputs, measured


def _tune_later_layers(
    graph: Graph,
    fixed: Sequence[fx.Node],
    measured: Sequence[dict[str, Tensor]],
    batches: Sequence[Batch],
    wanted: Sequence[Sequence[Tensor]],
    epochs: int,
    pace: float,
    track: Track,
) -> None:
    def loss_at(step: int) -> Tensor:
        index = step % len(batches)
        return harm_between(graph(*batches[index], settled=measured[index]), wanted[index])

    layers = [graph.op(node) for node in fixed]
    ops = [*layers, *(link for layer in layers for link in layer.links())]
    with frozen(parameter for op in ops for parameter in op.parameters()):
        descend(graph, loss_at, epochs * len(batches), track, pace)


def _judged(model: CompiledModel, device: Device, batches: Sequence[Batch]) -> dict[str, Any]:
    outputs = _on_chip(model, device, [node for node, _ in model.graph.calls(ArrayLayer)], batches)[0]
    pairs = list(zip(outputs, float_outputs(model.reference, batches), strict=True))
    agreement = None
    if are_scores(pairs[0][1][0]):
        agreeing = [(ours[0].argmax(-1) == theirs[0].argmax(-1)).flatten() for ours, theirs in pairs]
        agreement = torch.cat(agreeing).float().mean().item()
    return {"harm": sum(harm_between(*pair).item() for pair in pairs) / len(pairs), "agreement": agreement}
