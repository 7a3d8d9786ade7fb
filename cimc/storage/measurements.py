"""What `cimc eval` has measured on a build, kept for its report. A new export drops it."""

import contextlib
from pathlib import Path
from typing import Any

from cimc.errors import CimcError
from cimc.storage.formats import read_record, reading, write_record

FILE = "evaluations.json"


def evaluations(build: Path) -> list[dict[str, Any]]:
    if not (build / FILE).exists():
        return []
    record = read_record(build, FILE)
    with reading(build / FILE):
        return list(record["evaluations"])


def remember(build: Path, result: dict[str, Any]) -> None:
    """Add a result, in place of an earlier one of the same kind."""
    kind = ("data", "engine", "age", "chip_calibrated", "metric")
    kept = [each for each in evaluations(build) if any(each.get(key) != result[key] for key in kind)]
    with contextlib.suppress(CimcError):  # a read-only build can still be scored
        write_record(build / FILE, {"evaluations": [*kept, result]})
