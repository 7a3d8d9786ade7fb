"""Runs a model's stored pipeline again, for other data or another target.

An untrained model is compiled afresh from its float model. Weights that must stay are refitted in place instead, from
a named pass on.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from cimc.analysis.diagnosis import diagnose
from cimc.backends.registry import backend_of
from cimc.data.batches import Data
from cimc.data.calibration_sample import CalibrationSample, inputs_on
from cimc.data.sample_sets import data_for
from cimc.errors import CimcWarning
from cimc.hardware.target import Target
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ir.model import CompiledModel, evaluating
from cimc.ir.provenance import StoredPass
from cimc.ops.base import Op
from cimc.ops.gain_search import GainRule
from cimc.ops.host import BatchNorm
from cimc.ops.randomness import own_randomness
from cimc.passes.rewrite.fold_gains import FoldGains
from cimc.passes.standard import PassOptions, standard_passes
from cimc.pipeline.contexts import context_for, distance_from_float
from cimc.pipeline.manager import Observer, compiling, run_passes
from cimc.pipeline.passes import Context, Pass, restored
from cimc.progress import Track, silently


class Replay:
    """One model's passes, as far as they can be had, and the data to run them on."""

    def __init__(
        self, model: CompiledModel, data: Data, gains: GainRule | None = None, track: Track = silently
    ) -> None:
        """`gains` takes the place of the stored rule."""
        self.model, self.data, self.track, self.backend = model, data_for(model, data), track, backend_of(model)
        self.findings: dict[str, Any] = {}  # of the passes that have run
        self.stored = model.provenance.pipeline.passes
        usual = {step.name: step for step in self.backend.passes(standard_passes(PassOptions()))}
        exact = model.passes or [restored(stored) for stored in self.stored]
        self.known = [step is not None for step in exact]
        # With its default options, a pass can still refit; format 1 stored none.
        self.passes = [step or usual.get(stored.name) for step, stored in zip(exact, self.stored, strict=True)]
        if gains:
            self.change(FoldGains, rule=gains)

    def change(self, kind: type[Any], **options: Any) -> None:
        """Replay the passes of one of cimc's own classes with other options."""
        self.passes = [replace(step, **options) if isinstance(step, kind) else step for step in self.passes]

    def insert(self, step: Pass, before: str) -> None:
        """Add a pass that can only refit."""
        index = [stored.name for stored in self.stored].index(before)
        self.stored = (*self.stored[:index], step.stored(), *self.stored[index:])
        self.passes.insert(index, step)
        self.known.insert(index, False)

    def of(self, twin: CompiledModel) -> "Replay":
        """The same passes and sample, for a copy of the model."""
        other = copy.copy(self)
        other.model, other._sample = twin, self._sample
        return other

    def obstacles(self) -> list[str]:
        """The names of the passes that keep the float model from being compiled afresh."""
        names = [stored.name for stored in self.stored]
        early = names.index("canonicalize") if "canonicalize" in names else len(names)  # no build holds their input
        return [name for index, name in enumerate(names) if index < early or not self.known[index]]

    def compiled_afresh(self, target: Target, observers: Sequence[Observer] = ()) -> Graph | None:
        """What compiling the float model on the data gives, on the CPU; or None where there are `obstacles`."""
        if self.obstacles():
            self._tell_of([stored for stored, step in zip(self.stored, self.passes, strict=True) if step is None])
            return None
        model = self.model
        graph = copy.deepcopy(model.reference).eval().cpu()
        graph.target = target
        for name, parameter in graph.named_parameters():
            parameter.requires_grad_(is_trainable(model, name))
        with compiling(model.provenance.pipeline.seed):
            context = self._context(graph.device)
            passes = [step for step in self.passes if step and step.needs > Stage.CAPTURED]
            run_passes(graph, self.track(passes, "passes", len(passes)), context, observers)
        return graph

    def judged(self, graph: Graph) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The diagnosis of a graph that was compiled afresh, and its distance from float."""
        with compiling(self.model.provenance.pipeline.seed):
            context = self._context(graph.device)
            return diagnose(graph, context.float_model(), context.batches[:1]), distance_from_float(graph, context)[1]

    def refit(self, start: str, trained: bool, previous: Graph | None = None) -> None:
        """Have the passes from `start` on decide again, in place. No weight changes, and no parameter is replaced.

        Args:
            start: the name of a pass. Where the pipeline has none of that name, nothing is done.
            trained: whether BatchNorm is to keep to the model as it is now, rather than to the float model.
            previous: the graph as it was, if the caller has changed it already.
        """
        model, names = self.model, [stored.name for stored in self.stored]
        later = list(zip(self.stored, self.passes, strict=True))[names.index(start) if start in names else len(names) :]
        self._tell_of([stored for stored, step in later if not (step and step.can_refit())])
        with evaluating(model), own_randomness(model.provenance.pipeline.seed):
            context = self._context(model.graph.device)
            context.previous, context.trained = copy.deepcopy(previous or model.graph).eval(), trained
            if later and not trained:
                _undo_norm_corrections(model)
            for _, step in later:
                if step and step.can_refit():
                    step.refit(model.graph, context)

    @cached_property
    def _sample(self) -> CalibrationSample:
        with own_randomness(self.model.provenance.pipeline.seed):
            return CalibrationSample.drawn(self.data, self.model.signature)

    def _context(self, device: torch.device) -> Context:
        refused, sample = self.model.provenance.pipeline.refused, self._sample
        return context_for(
            [step for step in self.passes if step],
            sample,
            self._at_captured_size(inputs_on(device, sample.batches[:1])[0]),
            lambda: self.model.reference,
            device,
            refusal=lambda layer: refused.get(layer.name) or self.backend.refusal(layer),
            track=self.track,
            findings=self.findings,
        )

    def _at_captured_size(self, batch: Batch) -> Batch:
        """Costs and the shapes in the IR are those of the captured example."""
        resized = []
        for tensor, spec in zip(batch, self.model.signature.inputs, strict=True):
            for axis, size in enumerate(spec.shape):
                tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
            resized.append(tensor)
        return tuple(resized)

    def _tell_of(self, left_out: list[StoredPass]) -> None:
        for stored in left_out:
            step = self.passes[self.stored.index(stored)]
            why = "it has no refit for weights that must stay" if step else "its plug-in is not installed"
            message = f"cannot replay the pass {stored.name}: {why}; its nodes and weights stay as they are"
            warnings.warn(message, CimcWarning, stacklevel=1)


def is_trainable(model: CompiledModel, name: str) -> bool:
    """Of a parameter of the float model: whether what the passes made of it is trained."""
    try:
        return model.graph.get_parameter(name).requires_grad
    except AttributeError:
        owner = getattr(model.reference.get_submodule(name.rpartition(".")[0]), "name", None)
        heirs = [each for op in model.graph.every(Op) if op.name == owner for each in op.parameters() if each.ndim > 1]
        return not heirs or any(parameter.requires_grad for parameter in heirs)


@torch.no_grad()
def _undo_norm_corrections(model: CompiledModel) -> None:
    for key, norm in model.graph.ops.items():
        original = getattr(model.reference.ops, key, None)
        if isinstance(norm, BatchNorm) and isinstance(original, BatchNorm):
            norm.running_mean.copy_(original.running_mean)
            norm.running_var.copy_(original.running_var)
