"""`cimc.train`: a run, with its checkpoints, its log and its export."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from cimc.api.builds import check_destination, export
from cimc.api.evaluation import Scorer
from cimc.data.batches import Data
from cimc.errors import CimcError, suggest
from cimc.ir.model import CompiledModel, check_compiled
from cimc.ops import ranks
from cimc.ops.devices import available_device
from cimc.ops.randomness import forked_randomness
from cimc.progress import Track, silently
from cimc.settings import differences
from cimc.storage.formats import reading
from cimc.training.feed import Feed
from cimc.training.journal import Journal
from cimc.training.losses import WANTED, Objective, UserLoss
from cimc.training.recipe import Recipe, RecipeLike, Stages, find_recipe
from cimc.training.run import Run

_CHECKPOINT_SECONDS = 30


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
    device: str | torch.device | None = None,
    build: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
    track: Track = silently,
) -> list[dict[str, Any]]:
    """Train a compiled model in place, leave it in eval mode, and return the log's entries, one an epoch.

    With `build`, the checkpoint and the log go into that folder as the run goes, and the model is exported to it at
    the end. `resume` goes on from that checkpoint, and `force` starts again in spite of it.
    """
    check_compiled(model, "cimc.train")
    if resume and build is None:
        raise CimcError("there is no checkpoint to resume from", "give the build folder of the run")
    settings = _with_options(find_recipe(recipe), epochs, stages, seed)
    place = available_device(device or model.graph.device)
    model.to(place).agree_across_ranks()
    with forked_randomness(place), torch.enable_grad():
        feed = Feed(data, model.signature, settings, place)
        objective = Objective(model, feed.data, settings, loss)
        # Scored as the training data is, so that the two figures of a log's entry can be compared.
        scorer = None if val is None else Scorer(model, val, wanted=WANTED[settings.loss])
        validate = (
            (lambda in_float: scorer.in_float() if in_float else scorer.on_chip(settings.seed)) if scorer else None
        )
        run = Run(model, feed, objective, validate)
        keeper = _Keeper(run, Path(build), resume, force) if build else None
        ranks.gathered(None)  # every rank has read the checkpoint before rank 0 writes one
        keeper, on_epoch = (keeper, on_epoch) if ranks.leads() else (None, None)
        try:
            _loop(run, keeper, on_epoch, track)
        finally:
            run.rgr.engage(False)
            model.zero_grad()
            model.reference.eval().requires_grad_(False)
    model.eval()
    if build and keeper:
        export(model, build, force=True)
        keeper.save(exported=True)
    return run.progress.log


def _loop(
    run: Run, keeper: "_Keeper | None", on_epoch: Callable[[dict[str, Any]], object] | None, track: Track
) -> None:
    progress, steps = run.progress, run.feed.steps
    while progress.step < run.total:
        run.enter()
        epoch = progress.step // steps + 1
        last = min(end for end in (epoch * steps, run.float_end, run.qat_end, run.total) if end > progress.step)
        for labelled in track(
            run.feed.batches(progress.step, last), f"epoch {epoch}, {run.stage}", last - progress.step
        ):
            if keeper and time.monotonic() >= keeper.due:
                keeper.save()
            run.step(labelled)
        if last in (epoch * steps, run.total):
            entry = run.end_epoch()
            if keeper:
                keeper.save()
                keeper.journal.plot(entry, last)
            if on_epoch:
                on_epoch(entry)
    run.finish()


class _Keeper:
    """Decides between a checkpoint and a fresh start, and writes checkpoints."""

    def __init__(self, run: Run, build: Path, resume: bool, force: bool) -> None:
        check_destination(build, force=True)
        self.run, self.journal, self.due = run, Journal(build), 0.0
        self.identity = {"recipe": run.recipe.model_dump(mode="json"), "data": run.feed.fingerprint()}
        found = None if force and not resume else self.journal.load()
        if found is None:
            return
        record, tensors = found
        with reading(self.journal.checkpoint):
            if not resume and not record["exported"] and record["step"]:
                raise CimcError(f"{build} holds an unfinished run", "go on with --resume, or start again with --force")
            if resume:
                self._check_same(record)
                run.restore(record, tensors)

    def _check_same(self, record: dict[str, Any]) -> None:
        hint = "resume with the command that started the run, or start again with --force"
        for key, theirs, ours in differences(record["recipe"], self.identity["recipe"]):
            raise CimcError(f"the run was started with {key} = {theirs}, and now it is {ours}", hint)
        if record["data"] != self.identity["data"]:
            raise CimcError("the run was started on other data", hint)

    def save(self, exported: bool = False) -> None:
        record, tensors = self.run.state()
        self.journal.save(record | self.identity | {"exported": exported}, tensors)
        self.due = time.monotonic() + _CHECKPOINT_SECONDS


def _with_options(recipe: Recipe, epochs: float | None, stages: Sequence[str] | None, seed: int | None) -> Recipe:
    changes: dict[str, Any] = {key: value for key, value in (("epochs", epochs), ("seed", seed)) if value is not None}
    if stages is not None:
        stages = [stages] if isinstance(stages, str) else stages
        shares = recipe.stages.model_dump()
        for name in stages:
            if name not in shares:
                raise CimcError(f"there is no stage {name}", suggest(name, Stages.model_fields))
        # A stage that is asked for, and that the recipe leaves out, gets half as many steps as the others together.
        changes["stages"] = {name: (share or 0.5) * (name in stages) for name, share in shares.items()} | {
            "map": "map" in stages
        }
    return recipe.changed(changes)
