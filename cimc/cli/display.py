"""Tables, progress bars and JSON. Results go to stdout, and all else to stderr."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from cimc.progress import Item, Track

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def console(stderr: bool = False) -> Console:
    """Users' names are printed as text, never as markup. Into a pipe, lines are not folded."""
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 400)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def show_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, indent=2))


@contextmanager
def working() -> Iterator[Track]:
    """Yields a tracker that draws progress bars. Meanwhile, what the user's code prints goes to stderr."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bars = Progress(
        *columns,
        console=console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty() or os.environ.get("LOCAL_RANK", "0") != "0",
        redirect_stdout=False,
    )

    def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
        task = bars.add_task(description, total=total)
        for item in items:
            yield item
            bars.advance(task)
        bars.remove_task(task)

    with bars, redirect_stdout(sys.stderr):
        yield track
