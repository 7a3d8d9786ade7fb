"""Texts and labels from TSV, CSV and TXT files."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cimc.errors import CimcError
from cimc.settings import read_text

_LABEL_COLUMNS = ("label", "labels", "y", "target", "class")
TEXT_COLUMNS = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text",),
    ("sentence",),
)
ROW_NUMBER_COLUMNS = ("", "id", "idx", "index")
_KNOWN_COLUMNS = {*_LABEL_COLUMNS, *(name for names in TEXT_COLUMNS for name in names)}
_HEADER_HINT = "start the file with a header that names a column text, and optionally a column label"
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum|count|average|mean):?", re.IGNORECASE)
# TSV has no quoting, yet spreadsheets and pandas wrap a cell that holds a quote, and double that quote.
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class Row:
    place: str  # file and line, for messages
    texts: tuple[str, ...]  # one, or a pair
    label: str | None


def read_rows(path: Path, columns: Sequence[tuple[str, ...]] = TEXT_COLUMNS) -> list[Row]:
    """The samples of a table, whose texts stand in the first of `columns` that it has; or the lines of a TXT file."""
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    tabbed_header = bool(lines) and "\t" in lines[0][1] and _is_header(lines[0][1].split("\t"))
    if path.suffix.lower() == ".txt" and not tabbed_header:  # spreadsheets save TSV as .txt
        rows = [Row(f"{path}, line {number}", (line.strip(),), None) for number, line in lines]
    else:
        rows = _table_rows(path, _cells(path, text, lines), columns)
    if not rows:
        raise CimcError(f"{path} holds no text", "give a file with one sample on each line")
    return rows


def _is_header(cells: list[str]) -> bool:
    return any(cell.strip(' "').lower() in _KNOWN_COLUMNS for cell in cells)


def _cells(path: Path, text: str, lines: list[tuple[int, str]]) -> list[tuple[int, list[str]]]:
    """The rows that are not empty, each with its line number."""
    usual = "," if path.suffix.lower() == ".csv" else "\t"
    headers = (
        mark for _, line in lines[:10] for mark in ("\t", ",", ";") if mark in line and _is_header(line.split(mark))
    )
    delimiter = next(headers, usual)
    rows: list[tuple[int, list[str]]] = []
    if delimiter == "\t":
        quotes_all = any(line.startswith('"') and _is_header(line.split("\t")) for _, line in lines[:10])
        rows = [(number, [_unquote(cell, quotes_all) for cell in line.split("\t")]) for number, line in lines]
    else:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
        start = 1
        try:
            for cells in reader:
                rows.append((start, cells))
                start = reader.line_num + 1
        except csv.Error as error:
            raise CimcError(f"{path}, line {start}: {error}", "close the quote, and double quotes in a text") from None
    return [(number, [cell.strip() for cell in cells]) for number, cells in rows if "".join(cells).strip()]


def _unquote(cell: str, always: bool) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted and (always or '""' in quoted[1]) else cell


def _without_totals(body: list[tuple[int, list[str]]]) -> list[tuple[int, list[str]]]:
    """The rows of a table, less up to three closing ones that sum up the others."""
    for end in range(max(1, len(body) - 3), len(body)):
        samples = [cells for _, cells in body[:end]]
        if all(_is_total(cells, samples) for _, cells in body[end:]):
            return body[:end]
    return body


def _is_total(last: list[str], others: list[list[str]]) -> bool:
    """Whether a closing row sums up the others. A sample that only reads "total" has a label like theirs."""
    filled = [(column, cell) for column, cell in enumerate(last) if cell]
    if not _TOTAL.fullmatch(filled[0][1]):
        return False
    if len(filled) == 1:
        return max(map(len, others)) > 1
    for column, cell in filled[1:]:
        above = [number for cells in others if (number := _number("".join(cells[column : column + 1]))) is not None]
        figures = [len(others), *([sum(above), sum(above) / len(above)] if above else [])]
        value = _number(cell)
        if not (cell.startswith("=") or (value is not None and any(abs(value - each) < 0.006 for each in figures))):
            return False
    return True


def _number(cell: str) -> float | None:
    try:
        return float(cell)
    except ValueError:
        return None


def _table_rows(path: Path, table: list[tuple[int, list[str]]], columns: Sequence[tuple[str, ...]]) -> list[Row]:
    if not table:
        return []
    start = next((index for index, (_, cells) in enumerate(table[:10]) if _is_header(cells)), None)
    if start is None:
        raise CimcError(f"{path} has no column named text, sentence or label", _HEADER_HINT)
    header = [cell.lower() for cell in table[start][1]]
    if repeated := [name for name in header if name in _KNOWN_COLUMNS and header.count(name) > 1]:
        raise CimcError(f"{path} has two columns named {repeated[0]}", "keep one of them")
    label = next((name for name in _LABEL_COLUMNS if name in header), None)
    others = tuple(name for name in header if name != label and name not in ROW_NUMBER_COLUMNS)
    texts = next((names for names in columns if set(names) <= set(header)), others if len(others) == 1 else ())
    if not texts:
        raise CimcError(f"{path}: cannot tell which of the columns {', '.join(header)} is the text", _HEADER_HINT)
    if label is None and (unread := [name for name in others if name not in texts]):
        raise CimcError(f"{path}: cannot tell whether column {unread[0]} is the label", "name it label, or remove it")
    body = _without_totals(table[start + 1 :])
    rows = []
    for number, cells in body:
        place = f"{path}, line {number}"
        if [cell.lower() for cell in cells] == header:  # files that were joined end to end
            continue
        if any(cells[len(header) :]):
            raise CimcError(
                f"{place} has {len(cells)} cells, and the header {len(header)}",
                "in CSV, quote a text that holds the separator; in TSV, remove its tabs",
            )
        by_name = dict(zip(header, cells, strict=False))
        for name in (*texts, label):
            if name is not None and not by_name.get(name):
                raise CimcError(f"{place} has no {name}", "fill it in, or remove the line")
        rows.append(Row(place, tuple(by_name[name] for name in texts), None if label is None else by_name[label]))
    return rows
