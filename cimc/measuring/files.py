"""A folder of test patterns: what to program, what to drive, and the table for the chip's answers."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from cimc.backends.registry import TargetLike, find_backend
from cimc.errors import CimcError
from cimc.hardware.target import AnalogTarget
from cimc.measuring.probes import READS, Probe, Setting, probes_for
from cimc.progress import Track, silently
from cimc.runtime import Device
from cimc.runtime.guard import TIMEOUT, Guarded
from cimc.settings import Record, delimiter_of, read_text
from cimc.storage.formats import read_record, reading, stored, write_record, write_table

RECORD, CELLS, INPUTS, ANSWERS = "patterns.json", "cells.csv", "inputs.csv", "answers.csv"


class _Contents(Record):
    target: AnalogTarget
    backend: str
    probes: tuple[Setting, ...]


@dataclass(frozen=True)
class Patterns:
    target: AnalogTarget  # as its data sheet has it
    backend: str
    probes: list[Probe]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (folder / RECORD).exists():
            raise CimcError(f"{folder} holds no test patterns", "give the folder that cimc patterns wrote")
        record = read_record(folder, RECORD)
        with reading(folder / RECORD):
            contents = _Contents.model_validate({key: value for key, value in record.items() if key != "format"})
            rows, columns, count = contents.probes[0].tile.rows, contents.probes[0].tile.columns, len(contents.probes)
        cells = _read_table(stored(folder, CELLS), "row", "column", (count, rows, columns))
        codes = _read_table(stored(folder, INPUTS), "read", "row", (count, READS, rows))
        if np.isnan(cells).any() or np.isnan(codes).any():
            raise CimcError(f"{CELLS} or {INPUTS} of {folder} has gaps", "write the patterns again")
        probes = map(Probe, contents.probes, cells.astype(np.int16), codes.astype(np.int64))
        return cls(contents.target, contents.backend, list(probes))

    def answers(self, folder: Path) -> np.ndarray:
        """[probe, read, column], with NaN where the table has none."""
        path, adc = stored(folder, ANSWERS), self.target.adc
        answers = _read_table(path, "read", "column", (len(self.probes), READS, self.probes[0].cells.shape[1]))
        # A driver that makes up for drift takes a few codes a little beyond the ends.
        beyond = np.fmax(adc.codes[0] - answers, answers - adc.codes[1])
        allowed = (adc.codes[1] - adc.codes[0]) / 4 if (beyond > 0).sum() < 0.1 * np.isfinite(answers).sum() else 0
        for probe, read, column in np.argwhere(beyond > allowed)[:1]:
            raise CimcError(
                f"{path}: probe {probe}, read {read} has {answers[probe, read, column]:.0f} in column {column}, "
                f"and the ADC gives {adc.codes[0]} to {adc.codes[1]}",
                "give each code as the number that it stands for, with its sign",
            )
        return answers


def write_patterns(target: TargetLike, folder: str | Path, seed: int = 0) -> dict[str, Any]:
    """Write test patterns for a chip, with an empty table for its answers.

    Args:
        target: The chip as its data sheet has it: a backend's name, a target file, or a target.
        folder: A new or empty folder.
        seed: Of the patterns.

    Returns:
        The `files`, and how many `probes` and `reads` they hold.
    """
    backend, folder = find_backend(target), Path(folder)
    chip = backend.analog_target()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CimcError(f"{folder} is not an empty folder", "choose another with -o: it may hold a chip's answers")
    probes = probes_for(chip, seed)
    _write_table(folder / CELLS, "row", "column", np.array([probe.cells for probe in probes]))
    _write_table(folder / INPUTS, "read", "row", np.array([probe.codes for probe in probes]))
    _write_table(folder / ANSWERS, "read", "column", np.full((len(probes), READS, probes[0].cells.shape[1]), ""))
    contents = _Contents(target=chip, backend=backend.name, probes=tuple(probe.setting for probe in probes))
    write_record(folder / RECORD, contents.model_dump(mode="json"))
    return {"files": [RECORD, CELLS, INPUTS, ANSWERS], "probes": len(probes), "reads": READS * len(probes)}


def measure(
    folder: str | Path, device: Device, force: bool = False, timeout: float = TIMEOUT, track: Track = silently
) -> None:
    """Run test patterns on a chip through its driver, and fill in their table of answers.

    Args:
        folder: What `write_patterns` wrote.
        device: The chip's driver, or a `cimc.runtime.Simulator`.
        force: Replace answers that the table holds already.
        timeout: The seconds that the driver may take over one call.
        track: Wraps the loop over the probes, to show progress.
    """
    folder = Path(folder)
    patterns, guarded = Patterns.read(folder), Guarded(device, timeout)
    if not force and (folder / ANSWERS).exists() and not np.isnan(patterns.answers(folder)).all():
        raise CimcError(f"{folder / ANSWERS} holds answers already", "copy the folder first, or add --force")
    answers = [probe.answers_of(guarded) for probe in track(patterns.probes, "probes", len(patterns.probes))]
    _write_table(folder / ANSWERS, "read", "column", np.array(answers))


def _header(line: str, entry: str, count: int) -> list[str]:
    return ["probe", line, *(f"{entry} {number}" for number in range(count))]


def _write_table(path: Path, line: str, entry: str, values: np.ndarray) -> None:
    rows = ([probe, index, *values[probe, index].tolist()] for probe, index in np.ndindex(values.shape[:2]))
    write_table(path, [_header(line, entry, values.shape[2]), *rows])


def _read_table(path: Path, line: str, entry: str, shape: tuple[int, int, int]) -> np.ndarray:
    """Whole numbers as floats. Lines and columns may come in any order, and what is left out is NaN."""
    lines, wanted = read_text(path).splitlines(), _header(line, entry, shape[2])
    start = next((number for number, text in enumerate(lines) if {*wanted[:2]} <= {*_names(text)}), None)
    if start is None or not set(wanted) <= set(names := _names(lines[start])):
        raise CimcError(
            f"{path} lacks its header, or some of its columns", f"it needs {', '.join(wanted[:3])} to {wanted[-1]}"
        )
    delimiter, places = delimiter_of(lines[start]), [names.index(name) for name in wanted]
    values, seen = np.full(shape, np.nan), set[tuple[float, float]]()
    for number, cells in enumerate(csv.reader(lines[start + 1 :], delimiter=delimiter), start + 2):
        if not "".join(cells).strip() or lines[number - 1] == lines[start]:
            continue
        try:
            probe, index, *entries = (_whole(cells[place] if place < len(cells) else "") for place in places)
            if not (0 <= probe < shape[0] and 0 <= index < shape[1]) or "".join(cells[len(names) :]).strip():
                raise ValueError
        except ValueError:
            raise CimcError(
                f"{path}, line {number}: cannot read {lines[number - 1][:60]}",
                f"give the numbers of a probe and of its {line}, and then one whole number or nothing a {entry}",
            ) from None
        if (probe, index) in seen:
            raise CimcError(f"{path}, line {number}: probe {probe:.0f}, {line} {index:.0f} stands twice", "keep one")
        seen.add((probe, index))
        values[int(probe), int(index)] = entries
    return values


def _names(header: str) -> list[str]:
    return [" ".join(name.lower().split()) for name in next(csv.reader([header], delimiter=delimiter_of(header)), [])]


def _whole(text: str) -> float:
    if not text.strip():
        return math.nan
    if not (value := float(text.replace("−", "-").replace(",", "."))).is_integer():
        raise ValueError(text)
    return value
