"""Ties a run to its build folder: whether it may start or resume, and when a checkpoint is due."""

import time
from pathlib import Path
from typing import Any

from torch import Tensor

from cimc.errors import CimcError
from cimc.settings import differences
from cimc.storage.formats import reading
from cimc.training.feed import Feed
from cimc.training.journal import Journal
from cimc.training.recipe import Recipe
from cimc.training.run import Run
from cimc.training.selection import Selection

_CHECKPOINT_SECONDS = 30
_SAME_COMMAND = "resume with the command that started the run, or start again with --force"


class Checkpointer:
    """`record` is that of the last checkpoint of this run, if any. `history` is the log of the runs before this one."""

    def __init__(self, build: Path, start: str, resume: bool, keep_history: bool) -> None:
        """`start` names the weights that the run was given."""
        self.journal, self._start = Journal(build), start
        self.record: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        self._identity: dict[str, Any] = {}
        self._due = 0.0
        if resume:
            if not self.journal.checkpoint.exists():
                raise CimcError(
                    f"{build} has no checkpoint to resume from: no run left one, or an export has replaced its weights",
                    "leave out --resume to start a run",
                )
            self.record, self._tensors = self.journal.load()
            with reading(self.journal.checkpoint):
                self.history = self.journal.entries()[: self.record.get("earlier_entries", 0)]
        else:
            self.history = self.journal.history() if keep_history else []

    @property
    def resumes_own_run(self) -> bool:
        """Whether the checkpoint is of a run that started from the very same weights."""
        return self.record.get("start") == self._start

    @property
    def run_number(self) -> int:
        return self.history[-1].get("run", 1) + 1 if self.history else 1

    def recipe_to_follow(self, recipe: Recipe) -> Recipe:
        """The recipe of the checkpoint, once it is clear that `recipe` means the same."""
        if not self.record:
            return recipe
        with reading(self.journal.checkpoint):
            if "held_out" not in self.record["recipe"]:  # a run of format 1
                recipe = recipe.as_in_format_1()
            started_with = recipe.changed(self.record["recipe"], str(self.journal.checkpoint))
        for key, theirs, ours in differences(started_with.model_dump(mode="json"), recipe.model_dump(mode="json")):
            raise CimcError(f"the run was started with {key} = {theirs}, and now it is {ours}", _SAME_COMMAND)
        return recipe

    def check_data(self, feed: Feed) -> None:
        """Refuse to resume on other data. Call it before anything is written."""
        self._identity = {
            "recipe": feed.recipe.model_dump(mode="json"),
            "data": feed.fingerprint(),
            "start": self._start,
            "earlier_entries": len(self.history),
        }
        if self.record and self.record.get("data") != self._identity["data"]:
            raise CimcError("the run was started on other data", _SAME_COMMAND)

    def restore(self, run: Run, selection: Selection) -> None:
        if self.record:
            with reading(self.journal.checkpoint):
                run.restore(self.record, self._tensors)
                selection.restore(self.record, self._tensors)
            self._tensors = {}

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, run: Run, selection: Selection) -> None:
        (progress, tensors), (best, best_tensors) = run.state(), selection.state()
        record = progress | best | self._identity | {"exported": False}
        self.journal.save(record, tensors | best_tensors, self.history)
        self.record = record
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    def write_failed(self, folder: Path) -> None:
        """Write the last checkpoint so that it can still be resumed, but is not in the way of a new run."""
        if self.record:
            record, tensors = self.journal.load()
            Journal(folder).save(record | {"failed": True}, tensors, self.history)

    def write_finished(self, folder: Path, run: Run, outcome: dict[str, Any]) -> None:
        """Put the log into the folder that will become the build, with a checkpoint that says that the run is over."""
        record = {"step": run.progress.step, "log": run.progress.log, "exported": True, "outcome": outcome}
        Journal(folder).save(record | self._identity, {}, self.history)
