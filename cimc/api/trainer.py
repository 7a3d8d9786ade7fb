"""`cimc.train`: a run, with its held-out scores, its checkpoints, its log and its export."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from cimc.api.builds import check_replaceable, descends_from, load_build, refuse_unfinished_run, write_build
from cimc.data.batches import Data
from cimc.data.checks import check_training_data
from cimc.data.sample_sets import data_for
from cimc.errors import CimcError, suggest
from cimc.ir.lineage import extend_lineage, weights_name
from cimc.ir.model import CompiledModel, check_compiled
from cimc.ops import ranks
from cimc.ops.devices import available_device
from cimc.ops.randomness import forked_randomness, reseed
from cimc.progress import Track, silently
from cimc.storage.formats import reading
from cimc.storage.locks import sole_writer
from cimc.training.checkpointer import Checkpointer
from cimc.training.chosen_metrics import MetricLike, chosen_metric
from cimc.training.feed import Feed
from cimc.training.held_out import Split, as_item, split
from cimc.training.ledger import DivergenceError
from cimc.training.losses import Objective, UserLoss
from cimc.training.recipe import Recipe, RecipeLike, Stages, find_recipe
from cimc.training.run import Run
from cimc.training.schedule import ProgressiveSchedule
from cimc.training.selection import Selection, is_exportable
from cimc.training.stages import map_to_chip
from cimc.training.validation import Validation

Entry = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What a run did to the score, on the same samples and the same noisy chips."""

    metric: str  # of `before` and `after`; "loss" for a loss of the user's own
    before: float
    after: float  # of the weights that the run ended with
    loss_before: float  # the training objective, by which the weights were chosen
    loss_after: float
    gained: bool  # if not, the model is as it was
    kept_step: int | None  # the step that the weights are from; None for the starting ones
    steps: int
    samples: int
    scored_on: str  # "held-out", "val", or "training" where nothing was held out


class TrainingLog(list[Entry]):
    """A run's entries, one an epoch, and its `outcome`. That is None only for a finished run of format 1."""

    def __init__(self, entries: Iterable[Entry], outcome: Outcome | None) -> None:
        super().__init__(entries)
        self.outcome = outcome


def train(
    model: CompiledModel,
    data: Data,
    recipe: RecipeLike = "default",
    *,
    val: Data | None = None,
    epochs: float | None = None,
    stages: Sequence[str] | None = None,
    seed: int | None = None,
    loss: UserLoss | None = None,
    metric: MetricLike = "auto",
    device: str | torch.device | None = None,
    build: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    new_task: bool = False,
    on_epoch: Callable[[Entry], object] | None = None,
    track: Track = silently,
) -> TrainingLog:
    """Train a compiled model in place. It ends in eval mode, with the best weights, which may be the starting ones.

    Weights are judged on held-out samples, on the same noisy chips each time. They replace the starting ones only if
    they are better by more than chance explains. A run that fails, as on a NaN, keeps its best weights too.

    Args:
        model: What `cimc.compile` or `cimc.load` returned.
        data: What `cimc.read_data` returned, a data set of PyTorch or Hugging Face, or an iterable of inputs or of
            (inputs, labels).
        recipe: The name of a built-in recipe, a TOML file, or a dict of the same keys.
        val: Data to judge the run on. Without it, the recipe's `held_out` share of `data` is set aside.
        epochs: The total, shared among the stages, in place of the recipe's.
        stages: Run only these of "float", "qat", "map" and "bat".
        seed: In place of the recipe's.
        loss: Your own `loss(output, labels)`. It is mixed with distillation, as the recipe says.
        metric: As for `cimc.evaluate`. It is logged, and weights that make it worse are not kept. For that, a function
            needs the attribute `higher_is_better`; without it, the usual metric decides.
        device: Where to train; by default, where the model is.
        build: A folder that gets the checkpoint and the log as the run goes, and the export at its end.
        resume: Go on from the checkpoint in `build`.
        force: Start in spite of an unfinished run in `build`, or of a trained model there that `model` does not
            descend from.
        new_task: The labelled data is new to the float model, which is therefore trained first, in a float stage;
            or, with adapters, those learn it from the labels alone.
            Without such a stage, data of a wrong scale or with shifted labels is refused.
        on_epoch: Called with each entry of the log.
        track: Wraps each loop over batches, to show progress.

    Returns:
        A list of the log's entries, one an epoch. Its `outcome` has the scores `before` and `after`, and `gained`.
    """
    check_compiled(model, "cimc.train")
    if resume and build is None:
        raise CimcError("there is no checkpoint to resume from", "give the build folder of the run")
    settings = _with_options(find_recipe(recipe), epochs, stages, seed)
    if settings.adapters.rank:
        settings = _for_adapters(settings, stages is not None, new_task)
    elif new_task and stages is None and not settings.stages.float:
        settings = settings.changed({"stages": {"float": 0.5}})
    place = available_device(device or model.graph.device)
    model.to(place).agree_across_ranks()
    with _opened(build, model, resume, force) as checkpointer, forked_randomness(place), torch.enable_grad():
        if checkpointer:
            settings = checkpointer.recipe_to_follow(settings)
        reseed(0)  # a loader may draw its samples at random
        data = data_for(model, data, settings.batch_size, training=True)
        parts = split(data, None if val is None else data_for(model, val), model.signature, settings.held_out)
        feed = Feed(parts.training, model.signature, settings, place)
        if checkpointer:
            checkpointer.check_data(feed)
            if checkpointer.record.get("exported"):
                return _finished_run(model, checkpointer)
        known = model.provenance.input_statistics
        check_training_data(model, feed.data, parts.scored, new_task or bool(settings.stages.float), loss is None)
        # The check notes the statistics of new data. They belong to the run, not to the start that it may go back to.
        noted, model.provenance.input_statistics = model.provenance.input_statistics, known
        trainer = _Trainer(model, feed, parts, loss, metric, checkpointer)
        model.provenance.input_statistics = noted
        return trainer.train(on_epoch, track)


@contextmanager
def _opened(build: str | Path | None, model: CompiledModel, resume: bool, force: bool) -> Iterator[Checkpointer | None]:
    """Lock the build and read its checkpoint. A refusal reaches every rank."""
    if build is None:
        yield None
        return
    folder, checkpointer, refusal = Path(build), None, None
    with ExitStack() as lock:
        try:
            if ranks.leads():
                lock.enter_context(sole_writer(folder))
            checkpointer = Checkpointer(folder, weights_name(model), resume, descends_from(model, folder))
            check_replaceable(folder, force or checkpointer.resumes_own_run, model)
            if not (resume or force):
                refuse_unfinished_run(folder, "go on with --resume, or start again with --force")
        except CimcError as error:
            refusal = error
        # This also waits until every rank has read the checkpoint, before rank 0 writes one.
        if refusal := next(filter(None, [refusal, *ranks.gathered(refusal)]), None):
            raise refusal
        yield checkpointer


def _finished_run(model: CompiledModel, checkpointer: Checkpointer) -> TrainingLog:
    """There is nothing left to resume: the build has the run's weights, and the model takes them."""
    journal, record = checkpointer.journal, checkpointer.record
    built = load_build(journal.build).to(model.graph.device)
    if weights_name(built) != weights_name(model):
        model.graph = built.graph
        vars(model)["reference"] = built.reference
    model.provenance = built.provenance
    model.eval()
    with reading(journal.checkpoint):
        return TrainingLog(record["log"], Outcome(**record["outcome"]) if "outcome" in record else None)


class _Trainer:
    """Takes a run from its first score to its export."""

    def __init__(
        self,
        model: CompiledModel,
        feed: Feed,
        parts: Split,
        loss: UserLoss | None,
        metric: MetricLike,
        checkpointer: Checkpointer | None,
    ) -> None:
        self.model, self.scored_on = model, parts.source
        objective = Objective(model, feed.data, feed.recipe, loss)
        scoring = objective
        scored = [as_item(batch, model.signature) for batch in parts.scored]
        if parts.source == "val":  # it may have labels where the training data has none
            scoring = Objective(model, scored, feed.recipe, loss)
        usual = isinstance(metric, str) and metric == "auto"  # `==` on a torchmetrics object makes another metric
        chosen = None if usual else chosen_metric(model, scored, metric)
        if not is_exportable(model):  # a loop of the user's own has left it in QAT
            ProgressiveSchedule(model, 0)
            map_to_chip(model, feed.data, feed.recipe.bat.gains)
        extend_lineage(model)
        self.lineage = model.provenance.lineage
        self.selection = Selection(Validation(scoring, parts.scored, chosen))
        self.number = checkpointer.run_number if checkpointer else 1
        self.has_build = checkpointer is not None
        self.checkpointer = checkpointer if ranks.leads() else None
        try:
            self.run = Run(model, feed, objective, self.selection)
            if checkpointer:
                with self.run.others_frozen():
                    checkpointer.restore(self.run, self.selection)
        except BaseException:
            self.selection.back_to_start()
            raise

    def train(self, on_epoch: Callable[[Entry], object] | None, track: Track) -> TrainingLog:
        run, checkpointer = self.run, self.checkpointer
        try:
            with run.others_frozen():
                self._take_steps(on_epoch if ranks.leads() else None, track)
        except BaseException as error:
            # The ranks can choose together only after an error that all of them have had.
            if isinstance(error, DivergenceError) or (isinstance(error, CimcError) and ranks.count() == 1):
                self._keep_best_after(error)
            else:
                self._leave_after_interruption()
            raise
        outcome = self._conclude(run.total)
        if run.progress.log:
            run.progress.log[-1]["kept_step"] = outcome.kept_step
        if checkpointer:
            write_build(
                self.model,
                checkpointer.journal.build,
                lambda folder: checkpointer.write_finished(folder, run, asdict(outcome)),
            )
        return TrainingLog(run.progress.log, outcome)

    def _take_steps(self, on_epoch: Callable[[Entry], object] | None, track: Track) -> None:
        run, checkpointer = self.run, self.checkpointer
        progress, steps, steps_to_score = run.progress, run.feed.steps, run.steps_to_score()
        try:
            while progress.step < run.total:
                run.enter()
                epoch = progress.step // steps + 1
                last = min(end for end in (epoch * steps, run.float_end, run.qat_end, run.total) if end > progress.step)
                batches = run.feed.batches(progress.step, last)
                for labelled in track(batches, f"epoch {epoch}, {run.stage}", last - progress.step):
                    if checkpointer and checkpointer.due:
                        checkpointer.save(run, self.selection)
                    run.step(labelled)
                    if progress.step in steps_to_score:
                        run.catch_up()
                        self.selection.consider(progress.step)
                if last in (epoch * steps, run.total):
                    entry = run.end_epoch()
                    entry["run"] = self.number
                    if checkpointer:
                        checkpointer.save(run, self.selection)
                        checkpointer.journal.plot(entry)
                    if on_epoch:
                        on_epoch(entry)
            run.enter()  # a run that ends in QAT has yet to be mapped to the chip
        finally:
            run.rgr.engage(False)
            self.model.zero_grad()
            self.model.reference.eval().requires_grad_(False).zero_grad()

    def _conclude(self, last_step: int | None) -> Outcome:
        validation, before = self.selection.validation, self.selection.before
        kept_step, after = self.selection.conclude(self.run.refit, last_step)
        self.model.eval().provenance.lineage = self.lineage
        extend_lineage(self.model)
        return Outcome(
            metric=validation.name or "loss",
            before=before.shown,
            after=after.shown,
            loss_before=before.loss,
            loss_after=after.loss,
            gained=kept_step is not None,
            kept_step=kept_step,
            steps=self.run.total,
            samples=validation.samples,
            scored_on=self.scored_on,
        )

    def _keep_best_after(self, error: CimcError) -> None:
        outcome, checkpointer = self._conclude(None), self.checkpointer
        if outcome.gained:
            error.add_note(f"the weights of step {outcome.kept_step} were the best, and were kept")
        else:
            error.add_note("nothing had been gained, so the weights are as they were")
        if checkpointer:
            if outcome.gained:
                write_build(self.model, checkpointer.journal.build, checkpointer.write_failed)
            else:
                checkpointer.write_failed(checkpointer.journal.build)

    def _leave_after_interruption(self) -> None:
        """With a checkpoint, the model goes back to the start, so that it can be passed again to resume."""
        if not self.has_build and self.selection.back_to_best():
            self.run.leave_qat_settings()
        else:
            self.selection.back_to_start()
        self.model.eval()


def _for_adapters(recipe: Recipe, chosen_stages: bool, new_task: bool) -> Recipe:
    if recipe.stages.float or (chosen_stages and (recipe.stages.qat or recipe.stages.map)):
        raise CimcError(
            "adapters keep the arrays as they are, and every stage but bat would change them",
            "run the other stages first, in a run without adapters",
        )
    # The float model has not learnt a new task, so it has nothing to teach.
    return recipe.with_fixed_arrays().changed({"distillation": {"weight": 0.0}} if new_task else {})


def _with_options(recipe: Recipe, epochs: float | None, stages: Sequence[str] | None, seed: int | None) -> Recipe:
    changes: dict[str, Any] = {key: value for key, value in (("epochs", epochs), ("seed", seed)) if value is not None}
    if stages is not None:
        stages = [stages] if isinstance(stages, str) else stages
        shares = recipe.stages.model_dump()
        for name in stages:
            if name not in shares:
                raise CimcError(f"there is no stage {name}", suggest(name, Stages.model_fields))
        # A stage that is asked for, and that the recipe leaves out, gets half as many steps as the others together.
        changes["stages"] = {name: (share or 0.5) if name in stages else 0.0 for name, share in shares.items()}
        changes["stages"]["map"] = "map" in stages
    return recipe.changed(changes)
