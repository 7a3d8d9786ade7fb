"""A device's measured errors, from a CSV file."""

import csv
import math
import re
from pathlib import Path

from cimc import limits
from cimc.errors import CimcError
from cimc.settings import read_text

_COLUMNS = ("conductance", "sigma", "mean")
_HINT = "give the columns conductance, sigma and optionally mean, with one line a measured level"
_SIEMENS = {"s": 1.0, "siemens": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
_SIEMENS |= {f"{prefix}siemens": _SIEMENS[unit] for prefix, unit in (("milli", "ms"), ("micro", "us"), ("nano", "ns"))}
_RELATIVE = ("%", "percent", "pct", "ppm", "rel", "relative", "norm", "normalised", "normalized")
_TOTALS = ("total", "totals", "sum", "grand total")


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
    units = {name: _unit(cell) for name, cell in zip(names, header, strict=True) if name in _COLUMNS}
    factors = _factors(units, f"{path}, line {start + 1}")
    points = {}
    for number, cells in enumerate(rows, start + 2):
        if not "".join(cells).strip() or cells == header or cells[0].strip(" :").lower() in _TOTALS:
            continue
        named = {"mean": "0"} | dict(zip(names, [*cells, *[""] * len(names)], strict=False))
        try:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError
            conductance, *errors = (_number(named[name], delimiter) * factors[name] for name in _COLUMNS)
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


def _unit(heading: str) -> str:
    """As in `sigma (nS)`, `sigma [nS]`, `sigma / nS` or `sigma_nS`; empty where there is none."""
    heading = heading.lower().replace("µ", "u").replace("μ", "u")
    if bracketed := re.search(r"[(\[](.*)[)\]]", heading):
        return bracketed[1].strip().removeprefix("in ")
    words = re.findall(r"[a-z]+|%", heading)[1:]
    return next((word for word in words if word in _SIEMENS or word in _RELATIVE), "")


def _factors(units: dict[str, str], place: str) -> dict[str, float]:
    """What takes each column to the conductance's unit. Errors without a unit have that one, if nothing contradicts."""
    own = units["conductance"]
    factors = dict.fromkeys(_COLUMNS, 1.0)
    for name, unit in units.items():
        if unit == own or (not unit and set(units.values()) <= {own, ""}):
            continue
        if unit in _SIEMENS and own in _SIEMENS:
            factors[name] = _SIEMENS[unit] / _SIEMENS[own]
        elif unit.startswith(_RELATIVE):
            raise CimcError(
                f"{place}: {name} is in {unit}, which may be of each conductance or of the greatest",
                f"give {name} in the unit of the conductance",
            )
        else:
            raise CimcError(
                f"{place}: cannot convert {name} ({unit or 'no unit'}) to the conductance's unit ({own or 'none'})",
                "head every column with S, mS, uS or nS, as in sigma (nS), or give all in one unit",
            )
    return factors


def _number(text: str, delimiter: str) -> float:
    """Spreadsheets that separate cells by semicolons write decimal commas."""
    value = float((text.replace(",", ".") if delimiter == ";" else text).replace("−", "-"))
    if not math.isfinite(value):
        raise ValueError(text)
    return value
