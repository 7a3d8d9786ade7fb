"""The `cimc` command. Commands import torch only when they run."""

import io
import json
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from cimc.cli import compiling, explaining, exploring, listing, measuring, running, timing, training, zoo
from cimc.errors import CimcError, CimcWarning, first_line

app = typer.Typer(
    help="Compile and train PyTorch models for analog compute-in-memory chips.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("compile")(compiling.compile_command)
app.command("train")(training.train_command)
app.command("eval")(running.eval_command)
app.command("run")(running.run_command)
app.command("diff")(explaining.diff_command)
app.command("report")(explaining.report_command)
app.command("verify")(explaining.verify_command)
app.command("sweep")(explaining.sweep_command)
app.command("explore")(exploring.explore_command)
app.command("patterns")(measuring.patterns_command)
app.command("measure")(measuring.measure_command)
app.command("fit")(measuring.fit_command)
app.command("tune")(measuring.tune_command)
app.command("bench")(timing.bench_command)
app.command("new-backend")(listing.new_backend_command)
app.command("targets")(listing.targets_command)
app.command("passes")(listing.passes_command)
app.add_typer(zoo.commands, name="zoo")

_TAKING_SEVERAL = (
    "--data",
    "--val",
    "--digital",
    "--input-shape",
    "--stages",
    "--chip-data",
    "--calibration",
    "--vary",
    "--budget",
    "--cases",
)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has ± and µ
    try:
        with _warnings_as_notes():
            app(_one_value_each(words), prog_name="cimc", obj=words)
    except Exception as error:
        if (fault := _users_fault(error)) is None:
            raise
        notes = "".join(f"\n note: {note}" for note in getattr(error, "__notes__", ()))
        print(f"error: {fault.message}\n hint: {fault.hint}{notes}", file=sys.stderr)
        if "--json" in words:
            print(json.dumps({"error": fault.message, "hint": fault.hint}))
        sys.exit(2)


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    usual, shown = warnings.showwarning, set[str]()

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is not CimcWarning:
            usual(message, category, *where)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"note: {message}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=CimcWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _users_fault(error: Exception) -> CimcError | None:
    """What the user can do about an error, if anything."""
    if isinstance(error, OSError):
        return CimcError(str(error), "check the path, its permissions and the free space")
    if isinstance(error, MemoryError) or re.search(r"can't allocate memory|out of memory", str(error)):
        return CimcError(f"memory ran out: {first_line(error)}", "use a smaller input, or a smaller batch_size")
    return error if isinstance(error, CimcError) else None


def _one_value_each(words: list[str]) -> list[str]:
    """`--data a b` as `--data a --data b`, which the parser takes. MODEL or BUILD must then come first."""
    if len(words) < 2 or (words[1].startswith("-") and words[0] != "bench"):
        return words
    spelled, option = list[str](), ""
    for word in words:
        if word.startswith("-"):
            option = word
        elif option in _TAKING_SEVERAL and spelled[-1] != option:
            spelled.append(option)
        spelled.append(word)
    return spelled
