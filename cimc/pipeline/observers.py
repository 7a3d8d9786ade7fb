"""Timing, printing, dumps and reproducers."""

import difflib
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

from torch import Tensor

from cimc.ir.graph import Graph, all_outputs
from cimc.ir.printing import graph_text
from cimc.pipeline.manager import Observer
from cimc.pipeline.passes import Context
from cimc.storage.files import is_marked, refuse_foreign, write_file

# The names of the files in a dump folder, each with what marks it as cimc's.
_DUMPS = {
    r"\d\d-[\w-]+\.ir": b"# after ",
    r"\d\d-[\w-]+\.diff": b".ir\n+++ ",
    r"errors\.tsv": b"pass\trelative_error\n",
    r"failed\.ir": b"# before ",
    r"reproduce\.sh": b" && cimc ",
}


class Timer(Observer):
    """Put it first among the observers, so that their work after a pass is not counted."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._start = time.perf_counter()

    def before(self, name: str, graph: Graph, context: Context) -> None:
        self._start = time.perf_counter()

    def after(self, name: str, graph: Graph, context: Context) -> None:
        self.seconds[name] = time.perf_counter() - self._start


class Printer(Observer):
    def __init__(self, names: Collection[str], write: Callable[[str], object]) -> None:
        self.names, self.write = names, write

    def after(self, name: str, graph: Graph, context: Context) -> None:
        if name in self.names:
            self.write(f"# after {name}\n{graph_text(graph)}")


class History(Observer):
    """Keeps the IR after each pass, for the report."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}

    def after(self, name: str, graph: Graph, context: Context) -> None:
        self.texts[name] = graph_text(graph)


class Dumper(Observer):
    """Writes each pass's IR, its diff from the one before, and the output's error against float."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._texts: list[tuple[str, str]] = []
        self._errors = ["pass\trelative_error\n"]
        self._float: Tensor | None = None

    def after(self, name: str, graph: Graph, context: Context) -> None:
        outputs = all_outputs(graph, context.batches[:1])
        if self._float is None:
            self._float = outputs
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in self.folder.iterdir():
                if (mark := _mark_of(stale)) and is_marked(stale, mark):
                    stale.unlink()
        error = ((outputs - self._float).norm() / self._float.norm().clamp(min=1e-30)).item()
        stem, text = (
            f"{len(self._texts):02}-{name}",
            f"# after {name}: the output is {error:.3%} from float\n{graph_text(graph)}",
        )
        _dump(self.folder / f"{stem}.ir", text)
        for old_stem, old in self._texts[-1:]:
            diff = difflib.unified_diff(old.splitlines(True), text.splitlines(True), f"{old_stem}.ir", f"{stem}.ir")
            _dump(self.folder / f"{stem}.diff", "".join(diff))
        self._texts.append((stem, text))
        self._errors.append(f"{name}\t{error:.6f}\n")
        _dump(self.folder / "errors.tsv", "".join(self._errors))


class Reproducer(Observer):
    """When a pass fails, leaves the IR before it and the command that fails the same way."""

    def __init__(self, make_folder: Callable[[], Path], command: Callable[[str], str] | None = None) -> None:
        self.make_folder, self.command = make_folder, command
        self.folder: Path | None = None
        self._text = ""

    def before(self, name: str, graph: Graph, context: Context) -> None:
        self._text = f"# before {name}\n{graph_text(graph)}"

    def failed(self, name: str, error: Exception) -> None:
        self.folder = self.make_folder()
        _dump(self.folder / "failed.ir", self._text)
        if self.command:
            _dump(self.folder / "reproduce.sh", f"#!/bin/sh\n{self.command(name)}\n")


def _mark_of(path: Path) -> bytes:
    return next((mark for pattern, mark in _DUMPS.items() if re.fullmatch(pattern, path.name)), b"")


def _dump(path: Path, text: str) -> None:
    refuse_foreign(path, _mark_of(path), "move it, or give --dump-dir another folder")
    write_file(path, text)
