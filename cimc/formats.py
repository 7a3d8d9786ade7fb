"""The text files of a build: versioned JSON, and CSV."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from cimc.errors import CimcError, first_line

FORMAT = 1
_DAMAGE = (
    OSError,
    LookupError,
    TypeError,
    ValueError,
    ArithmeticError,
    AttributeError,
    RuntimeError,
    AssertionError,
    SafetensorError,
)


def read_record(path: Path) -> dict[str, Any]:
    """A JSON file of a format that this version reads."""
    if not path.parent.is_dir():
        raise CimcError(f"{path.parent} is not a build folder", "give the folder that cimc compile wrote")
    with reading(path):
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record["format"] != FORMAT:
            raise CimcError(f"{path} has format {record['format']}, and this cimc reads {FORMAT}", "upgrade cimc")
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format": FORMAT} | record, indent=1) + "\n", encoding="utf-8")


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


def cell_text(value: Any) -> Any:
    """A value for a CSV file. A spreadsheet would run text that starts like a formula."""
    return "'" + value if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
