"""Reading and writing the files of a build: versioned JSON, tensors with a checksum, and CSV."""

import csv
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cimc import limits
from cimc.errors import CimcError, first_line
from cimc.storage.files import write_file

FORMAT = 2
_CHECKSUM = "cimc.crc32"
_DAMAGE = (
    OSError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    AssertionError,
    MemoryError,
    SafetensorError,
)


def stored(build: Path, name: str) -> Path:
    """The path of a build's file, once it is safe to read."""
    path = build / name
    if not build.is_dir():
        raise CimcError(f"{build} is not a build folder", "give the folder that cimc compile wrote")
    with reading(path):
        check_inside(build, name)
        if path.exists() and not path.is_file():
            raise ValueError("it is not a plain file")
        limits.READ_WHOLE.check(path.stat().st_size, path)
    return path


def check_inside(build: Path, name: str) -> None:
    if not (build / name).resolve().is_relative_to(build.resolve()):
        raise CimcError(f"{build / name} is a link that leads out of the build", "copy the files in, as cp -rL does")


def read_record(build: Path, name: str) -> dict[str, Any]:
    """A JSON file of a format that this version reads."""
    with reading(path := stored(build, name)):
        return checked_format(json.loads(path.read_text(encoding="utf-8-sig")), path)


def checked_format(record: dict[str, Any], path: Path) -> dict[str, Any]:
    if record["format"] not in range(1, FORMAT + 1):
        raise CimcError(f"{path} has format {record['format']}, and this cimc reads up to {FORMAT}", "upgrade cimc")
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_file(path, json.dumps({"format": FORMAT} | record, indent=1) + "\n")


def tensor_bytes(tensors: Mapping[str, np.ndarray], notes: Mapping[str, str] = {}) -> bytes:
    """A safetensors file, with a checksum in its metadata."""
    plain = {key: np.asarray(each, order="C") for key, each in tensors.items()}
    return save(plain, {**notes, _CHECKSUM: _checksum(plain, notes)})


def read_tensors(build: Path, name: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors and the notes of a safetensors file. One without a checksum is taken as it is."""
    with reading(path := stored(build, name)), safe_open(path, "np") as file:
        tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        notes = file.metadata() or {}
        if notes.pop(_CHECKSUM, None) not in (None, _checksum(tensors, notes)):
            raise ValueError("its checksum is wrong")
    return tensors, notes


def _checksum(tensors: Mapping[str, np.ndarray], notes: Mapping[str, str]) -> str:
    parts = {key: [each.dtype.name, each.shape, zlib.crc32(each.data)] for key, each in tensors.items()}
    return str(zlib.crc32(json.dumps([parts, notes], sort_keys=True).encode()))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame a file for whatever goes wrong while it is decoded."""
    hint = "restore the folder from a copy, or compile it again"
    try:
        yield
    except FileNotFoundError as error:
        raise CimcError(f"{path} is missing", "give the folder that cimc compile wrote, or " + hint) from error
    except _DAMAGE as error:
        raise CimcError(f"{path} is damaged: {first_line(error)}", hint) from error


def write_table(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """A CSV file. Text that starts like a formula gets a quote before it, since a spreadsheet would run it."""
    text = io.StringIO()
    csv.writer(text).writerows([f"'{cell}" if _is_formula(cell) else cell for cell in row] for row in rows)
    write_file(path, text.getvalue())


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
