"""A device's measured errors, from a CSV file: just after programming, or by age."""

import csv
import math
import re
from pathlib import Path

from cimc import limits
from cimc.errors import CimcError
from cimc.hardware.target import seconds_of
from cimc.settings import delimiter_of, read_text

_COLUMNS = ("conductance", "sigma", "mean")
_TIME_WORDS = {"sec": "s", "second": "s", "minute": "min", "hr": "h", "hour": "h", "day": "d", "week": "w"}
_TIME_WORDS |= {"month": "mo", "yr": "y", "year": "y"}
_SIEMENS = {"s": 1.0, "siemens": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "ps": 1e-12}
_SIEMENS |= {f"{prefix}siemens": _SIEMENS[unit] for prefix, unit in (("milli", "ms"), ("micro", "us"), ("nano", "ns"))}
_RELATIVE = ("%", "percent", "pct", "ppm", "rel", "relative", "norm", "normalised", "normalized")
_TOTALS = ("total", "totals", "sum", "grand total")


def read_error_table(path: Path) -> list[list[float]]:
    """Conductance, sigma and mean error, as shares of the greatest conductance in the file."""
    return _read_points(path, by_age=False)


def read_retention_table(path: Path) -> list[list[float]]:
    """The same for the change since programming, each point after its age in seconds."""
    return _read_points(path, by_age=True)


def _read_points(path: Path, by_age: bool) -> list[list[float]]:
    columns = ("age",) * by_age + _COLUMNS
    hint = f"give the columns {', '.join(columns[:-1])} and optionally mean, with one line a measured point"
    lines = read_text(path, limits.SETTINGS).splitlines()
    start = next(
        (number for number, line in enumerate(lines) if "conductance" in line.lower() and "sigma" in line.lower()), None
    )
    if start is None:
        raise CimcError(f"{path} has no header with conductance and sigma", hint)
    delimiter = delimiter_of(lines[start])
    header, *rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    names = [re.split(r"[^a-z]", cell.strip().lower())[0] for cell in header]  # a unit may follow the name
    # Another column could be a misspelt mean, unless the mean is there too.
    known = sorted(name for name in names if name in columns or (name and "mean" not in names))
    if known not in (sorted(columns[:-1]), sorted(columns)):
        raise CimcError(f"{path}, line {start + 1}: the columns are {', '.join(header)}", hint)
    headings = dict(zip(names, header, strict=True))
    factors = _factors({name: _unit(headings[name]) for name in _COLUMNS if name in names}, f"{path}, line {start + 1}")
    points = {}
    for number, cells in enumerate(rows, start + 2):
        if not "".join(cells).strip() or cells == header or cells[0].strip(" :").lower() in _TOTALS:
            continue
        named = {"mean": "0"} | dict(zip(names, [*cells, *[""] * len(names)], strict=False))
        try:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise ValueError
            conductance, *errors = (_number(named[name], delimiter) * factors[name] for name in _COLUMNS)
            age = _age(named["age"], headings["age"], delimiter) if by_age else 0.0
        except ValueError:
            raise CimcError(
                f"{path}, line {number}: cannot read {delimiter.join(cells)}",
                "give one plain number a column, with a decimal point" + by_age * "; an age may end in s, h, d or y",
            ) from None
        if (age, conductance) in points:
            raise CimcError(f"{path}, line {number}: the conductance {conductance:g} stands twice", hint)
        points[age, conductance] = errors
    if not (full := max((conductance for _, conductance in points), default=0)) > 0:
        raise CimcError(f"{path} has no conductance above 0", hint)
    if by_age and any(conductance == full and mean > full / 2 for (_, conductance), (_, mean) in points.items()):
        raise CimcError(
            f"{path}: mean looks like the measured conductance, and not like its change",
            "give the mean less the programmed conductance, which is negative where cells lose some",
        )
    return [
        [age] * by_age + [each / full for each in (conductance, *errors)]
        for (age, conductance), errors in sorted(points.items())
    ]


def _age(text: str, heading: str, delimiter: str) -> float:
    """In seconds. Its unit stands after the number, or else in the heading, as in `age (hours)`."""
    number, own_unit = re.fullmatch(r"(.*?)([a-z]*)", text.strip().lower()).groups()  # type: ignore[union-attr]
    unit = own_unit or re.findall(r"[a-z]+", heading.lower())[-1].replace("age", "s")
    return seconds_of(f"{_number(number, delimiter)!r}{_TIME_WORDS.get(unit.removesuffix('s'), unit)}")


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
