"""One training run through the stages, a step at a time."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from cimc.analysis.blocks import Blocks
from cimc.data.batches import Labelled
from cimc.ir.graph import Batch, Graph, Stage
from cimc.ir.model import CompiledModel, evaluating
from cimc.ops import ranks
from cimc.ops.devices import narrow_gradients
from cimc.ops.host import BatchNorm
from cimc.ops.randomness import reseed
from cimc.training import adapters, monitor, stages
from cimc.training.closed_loop import KLLoop
from cimc.training.feed import Feed
from cimc.training.ledger import Ledger, Progress
from cimc.training.losses import Objective
from cimc.training.optimizer import Optimizer, coarseness
from cimc.training.recipe import Recipe
from cimc.training.redirection import Redirection
from cimc.training.replay import is_trainable
from cimc.training.schedule import ProgressiveSchedule
from cimc.training.selection import Selection

_SETUP, _FINISH, _EPOCH_END, _SAMPLE = 1, 2, 3, 4  # random streams; the feed has stream 0
_LEAST_SCORES = 4  # in BAT, where the run is long enough
_TRAINED_PER_SCORED = 3  # samples, at least


class Run:
    """Stages are spans of steps. QAT and BAT share one optimizer and one cosine; the float stage has its own."""

    def __init__(self, model: CompiledModel, feed: Feed, objective: Objective, selection: Selection) -> None:
        self.model, self.feed, self.objective, self.selection = model, feed, objective, selection
        self.recipe: Recipe = feed.recipe
        of_float, of_qat, of_bat = self.recipe.stages.shares()
        total = max(1, round(self.recipe.epochs * feed.steps))
        whole = of_float + of_qat + of_bat
        self.total = total if whole else 0
        self.float_end = round(self.total * of_float / (whole or 1))
        self.qat_end = round(self.total * (of_float + of_qat) / (whole or 1))
        self.progress = Progress()
        reseed(self.recipe.seed, _SETUP)
        if self.float_end:
            stages.check_float_stage(model)
        if self.recipe.adapters.rank:
            adapters.add_adapters(model, feed.data, self.recipe.adapters.rank, self.recipe.adapters.layers)
        rgr = self.recipe.rgr
        self.rgr = Redirection(model, rgr.strength, rgr.decay, rgr.beta, rgr.alpha, rgr.form)
        self.optimizer: Optimizer | None = None
        self.schedule: ProgressiveSchedule | None = None
        self.loop: KLLoop | None = None
        self.ledger = Ledger(feed.device)

    @property
    def stage(self) -> str:
        step = self.progress.step
        return "float" if step < self.float_end else "qat" if step < self.qat_end else "bat"

    @property
    def graph(self) -> Graph:
        """The one that the current stage trains."""
        return self.model.reference if self.progress.entered == "float" else self.model.graph

    def others_frozen(self) -> AbstractContextManager[None]:
        """In a run of adapters, only those train meanwhile."""
        return adapters.only_adapters_training(self.model.graph) if self.recipe.adapters.rank else nullcontext()

    def enter(self) -> None:
        """Do what lies between the last stage and the one that is due."""
        before, stage = self.progress.entered, self.stage
        if stage == before:
            return
        self.catch_up()
        reseed(self.recipe.seed, _SETUP, self.progress.step)
        if before in ("", "float") and stage != "float" and not self.recipe.adapters.rank:
            self._calibrate(after_float_stage=before == "float")
        if stage == "bat":
            self._leave_qat()
        self.progress.entered = stage
        if before != "qat":
            self.optimizer = self.loop = None
        self._configure()

    def _calibrate(self, after_float_stage: bool) -> None:
        """Make up for a guessed calibration or a changed float model, and spend spare arrays as the recipe says."""
        model, data, bat = self.model, self.feed.data, self.recipe.bat
        guessed = model.provenance.calibration in ("batchnorm", "normal")
        if after_float_stage:
            model.reference.eval().requires_grad_(False)
            stages.follow_float_model(model, data, bat.gains)
        spent = (
            self.recipe.stages.map and bat.copies > 1 and stages.spend_spare_arrays(model, data, bat.copies, bat.gains)
        )
        if model.provenance.calibration in ("batchnorm", "normal"):
            stages.calibrate(model, data, bat.gains)
        if after_float_stage or guessed or spent:
            self.selection.consider(self.progress.step)

    def _leave_qat(self) -> None:
        ProgressiveSchedule(self.model, 0)
        # Mapping again would throw away what the compile, or an earlier run, has fitted to the chip.
        other_rule = self.recipe.bat.gains and not self.model.provenance.trained
        after_qat = self.qat_end > self.float_end or (
            self.graph.stage == Stage.FOLDED and not self.graph.mode.bit_aligned
        )
        wanted = after_qat or other_rule or not self.total
        if self.recipe.stages.map and wanted:
            stages.map_to_chip(self.model, self.feed.data, self.recipe.bat.gains)
        stages.end_qat(self.model)

    def _configure(self) -> None:
        """Set what the entered stage needs and a checkpoint does not hold."""
        stage, recipe, model = self.progress.entered, self.recipe, self.model
        if stage == "float":
            for name, parameter in model.reference.named_parameters():
                parameter.requires_grad_(is_trainable(model, name))
        elif self.loop is None:
            reseed(recipe.seed, _SAMPLE)
            self.loop = KLLoop(model, self.feed.data, recipe.kl.threshold, recipe.kl.patience, self.rgr)
            self.feed.choose_augmentation(model.reference, stages.sample_of(model, self.feed.data))
            self.progress.counters = self.loop.counters = self.progress.counters or self.loop.counters
        rate = recipe.optimizer.float_rate if stage == "float" else recipe.optimizer.rate * coarseness(model.graph)
        self.optimizer = self.optimizer or Optimizer(self.graph, recipe.optimizer, rate)
        if recipe.adapters.rank:
            adapters.set_rates(self.optimizer, model.graph, recipe.adapters.rate)
        self.schedule = None
        model.graph.set_mode(sees_clamping=recipe.bat.gradient == "clamping")
        if stage == "qat":
            stages.start_qat(model, recipe.qat.momentum)
            ramp = round((self.qat_end - self.float_end) * recipe.qat.ramp)
            self.schedule = ProgressiveSchedule(model, ramp, recipe.qat.start_bits, self.progress.step - self.float_end)

    def step(self, labelled: Labelled) -> None:
        """On a GPU, only RGR's probes and the ledger's occasional reading wait for it."""
        progress = self.progress
        graph = self.graph.train()
        batch, labels = labelled
        in_float = progress.entered == "float"
        in_bat = progress.entered == "bat"
        if in_bat and self.total - progress.step <= self.recipe.bat.frozen_norms * (self.total - self.qat_end):
            for norm in graph.every(BatchNorm):
                norm.eval()
        distillation, theirs = self.recipe.distillation, Blocks(self.model.reference)
        by_blocks = bool(distillation.weight and distillation.blocks) and not in_float
        watching = theirs.visit if by_blocks else None
        with narrow_gradients(self.feed.device, self.recipe.precision):
            teacher = None if in_float else self.objective.teacher(batch, labels, visit=watching)

        def forward() -> tuple[list[Tensor], Tensor]:
            ours = Blocks(graph)
            with narrow_gradients(self.feed.device, self.recipe.precision):
                outputs, own_outputs = self.objective.outputs(graph, batch, visit=ours.visit if by_blocks else None)
            mismatch = ours.mismatch(theirs) if by_blocks else None
            return outputs, self.objective(outputs, labels, teacher, own_outputs, mismatch)

        on_chip, rgr = in_bat and graph.stage == Stage.FOLDED, self.recipe.rgr
        self.rgr.engage(not on_chip)
        if not (in_float or on_chip) and rgr.strength and progress.step % rgr.probe_every == 0:
            progress.direction_errors.append(asdict(self.rgr.probe(lambda: forward()[1])))
        outputs, loss = forward()
        loss.backward()
        self._update(batch, loss.detach(), self._scored(outputs, labels, teacher))
        progress.step += 1

    def steps_to_score(self) -> set[int]:
        """Where a run of few epochs is scored between their ends: up to three times in BAT, as its length affords."""
        steps = self.total - self.qat_end
        affordable = steps * self.recipe.batch_size // (_TRAINED_PER_SCORED * self.selection.validation.samples)
        parts = min(max(affordable, 2), _LEAST_SCORES)
        if steps >= parts * self.feed.steps:
            return set()
        inside = {self.qat_end + steps * part // parts for part in range(1, parts)}
        return {step for step in inside if step % self.feed.steps}

    def catch_up(self) -> None:
        self.ledger.read(self.graph, self.progress)

    def _update(self, batch: Batch, loss: Tensor, scored: tuple[Tensor, int]) -> None:
        graph, step = self.graph, self.progress.step
        statistics = [buffer for norm in graph.every(BatchNorm) if norm.training for buffer in norm.buffers()]
        ranks.average(
            [*(parameter.grad for parameter in graph.parameters() if parameter.grad is not None), *statistics, loss]
        )
        self.ledger.add(step, graph, batch, loss, *scored)
        if self.ledger.due:
            self.catch_up()
        first, last = (0, self.float_end) if self.progress.entered == "float" else (self.float_end, self.total)
        if self.optimizer:
            self.optimizer.step(step - first, last - first, skip=self.ledger.diverged)
        if self.schedule:
            self.schedule.step()
        self.model.provenance.trained = True

    def _scored(self, outputs: list[Tensor], labels: Tensor | None, teacher: list[Tensor] | None) -> tuple[Tensor, int]:
        if (metric := self.objective.metric) is None:
            return outputs[0].new_zeros((), dtype=torch.float64), 0
        self.progress.metric = metric.name
        return metric.summed(outputs, labels, teacher or ())

    def end_epoch(self) -> dict[str, Any]:
        """Log the epoch, and let the closed loop act unless too little training is left to make use of it."""
        self.catch_up()
        progress, errors, metric = self.progress, self.progress.direction_errors, self.objective.metric
        reseed(self.recipe.seed, _EPOCH_END, progress.step)
        in_float = progress.entered == "float"
        held_out = self.selection.validation.score(in_float) if in_float else self.selection.consider(progress.step)
        name = self.selection.validation.name if self.selection.validation.chosen else progress.metric or None
        entry: dict[str, Any] = {
            "epoch": round(progress.step / self.feed.steps, 3),
            "step": progress.step,
            "stage": progress.entered,
            "loss": sum(progress.losses) / len(progress.losses),
            "metric": name,
            "train": metric.score(*progress.score) if metric and metric.name == name else None,
            "val": held_out.shown if self.selection.validation.name else None,
            "val_loss": held_out.loss,
            **{
                f"direction_error_{key}": sum(error[key] for error in errors) / len(errors)
                for key in ("ste", "rgr")
                if errors
            },
            "layers": [],
        }
        if self.loop and not in_float:
            acting = self.recipe.kl.enabled and self.total - progress.step >= self.feed.steps
            with evaluating(self.model):
                self.rgr.end_epoch()
                divergences = self.loop.step() if acting else self.loop.divergences()
                entry["layers"] = monitor.layer_records(self.model.graph, self.loop.batches, divergences, self.rgr)
        progress.log.append(entry)
        progress.losses, progress.direction_errors, progress.score = [], [], (0.0, 0)
        return entry

    def leave_qat_settings(self) -> None:
        """For a state that was loaded in the middle of QAT: the full noise, and steps that are parameters again."""
        ProgressiveSchedule(self.model, 0)
        stages.end_qat(self.model)

    def refit(self) -> None:
        """Make a state on the chip's arithmetic ready to export."""
        self.leave_qat_settings()
        reseed(self.recipe.seed, _FINISH)
        stages.refit_after_training(self.model, self.feed.data)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        self.catch_up()
        parts: dict[str, Any] = self._parts() | ({"optimizer": self.optimizer} if self.optimizer else {})
        tensors = {f"{name}/{key}": tensor for name, part in parts.items() for key, tensor in part.state_dict().items()}
        return asdict(self.progress), tensors

    def restore(self, record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        def part(name: str) -> dict[str, Tensor]:
            return {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(name + "/")}

        self.progress = Progress(**{name: record[name] for name in Progress.__dataclass_fields__})
        for name, module in self._parts().items():
            module.load_state_dict(part(name))
        self._configure()
        if self.optimizer:
            self.optimizer.load_state_dict(part("optimizer"))

    def _parts(self) -> dict[str, torch.nn.Module]:
        return {"model": self.model, "float": self.model.reference, "rgr": self.rgr}
