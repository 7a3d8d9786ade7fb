"""The table that gives each picture of a folder its class."""

from collections.abc import Sequence
from pathlib import Path

from cimc.data.text_tables import read_rows
from cimc.errors import CimcError, suggest


def listed_pictures(folder: Path, classes: Sequence[str]) -> list[tuple[Path, int]] | None:
    """The files and class numbers in a folder's labels.tsv or labels.csv; None where it has neither."""
    table = next((each for each in sorted(folder.glob("*")) if each.name.lower() in ("labels.tsv", "labels.csv")), None)
    if table is None:
        return None
    numbers = {name.casefold(): number for number, name in enumerate(classes)}
    found = []
    for row in read_rows(table, [("file",), ("filename",), ("path",), ("image",)]):
        file = folder / row.texts[0].strip().replace("\\", "/")
        if not (file.is_file() and file.resolve().is_relative_to(folder.resolve())):
            raise CimcError(f"{row.place}: {row.texts[0]} is not a file in {folder}", "give paths from that folder")
        label = row.label or ""
        number = _class_number(label, numbers)
        if number is None:
            hint = suggest(label, classes) if classes else "count classes from 0"
            raise CimcError(
                f"{row.place}: the label {label!r} is neither a class number nor a class of the model", hint
            )
        found.append((file, number))
    return found


def _class_number(label: str, by_name: dict[str, int]) -> int | None:
    """Also from 2.0, as pandas and spreadsheets write a column of whole numbers."""
    try:
        value = float(label)
    except ValueError:
        value = -1.0
    return int(value) if value >= 0 and value.is_integer() else by_name.get(label.casefold())
