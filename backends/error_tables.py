"""A device's measured errors, from a CSV file."""

import csv
import math
import re
from pathlib import Path

from cimc import limits
from cimc.errors import CimcError
from cimc.settings import read_text

_COLUMNS = ("conductance", "sigma", "mean")
_HINT = "give the columns conductance, sigma and optionally mean, in one unit, with one line a measured level"


def read_error_table(path: Path) -> list[list[float]]:
    """Conductance, sigma and mean error, as shares of the greatest conductance in the file."""
    lines = read_text(path, limits.SETTINGS).splitlines()
    start = next(
        (number for number, line in enumerate(lines) if "conductance" in line.lower() and "sigma" in line.lower()), None
    )
    if start is None:
        raise CimcError(f"{path} has no header with conductance and sigma", _HINT)
    delimiter = max(",;\t", key=lines[start].count)
    header, *rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    names = [re.split(r"[^a-z]", cell.strip().lower())[0] for cell in header]  # a unit may follow the name
    # Another column could be a misspelt mean, unless the mean is there too.
    known = sorted(name for name in names if name in _COLUMNS or (name and "mean" not in names))
    if known not in (["conductance", "sigma"], sorted(_COLUMNS)):
        raise CimcError(f"{path}, line {start + 1}: the columns are {', '.join(header)}", _HINT)
    points = {}
    for number, cells in enumerate(rows, start + 2):
        if not "".join(cells).strip() or cells == header:
            continue
        named = {"mean": "0"} | dict(zip(names, [*cells, *[""] * len(names)], strict=False))
        try:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError
            conductance, *errors = (_number(named[name], delimiter) for name in _COLUMNS)
        except ValueError:
            raise CimcError(
                f"{path}, line {number}: cannot read {delimiter.join(cells)}",
                "give one plain number a column, with a decimal point",
            ) from None
        if conductance in points:
            raise CimcError(f"{path}, line {number}: the conductance {conductance:g} stands twice", _HINT)
        points[conductance] = errors
    if not max(points, default=0) > 0:
        raise CimcError(f"{path} has no conductance above 0", _HINT)
    return [[each / max(points) for each in (conductance, *errors)] for conductance, errors in sorted(points.items())]


def _number(text: str, delimiter: str) -> float:
    """Spreadsheets that separate cells by semicolons write decimal commas."""
    value = float((text.replace(",", ".") if delimiter == ";" else text).replace("−", "-"))
    if not math.isfinite(value):
        raise ValueError(text)
    return value
