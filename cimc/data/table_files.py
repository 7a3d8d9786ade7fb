"""Parquet and Arrow files, and the folders that Hugging Face's `save_to_disk` writes. Reading them needs pyarrow."""

import importlib.util
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cimc import limits
from cimc.errors import CimcError, first_line
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec
from cimc.settings import read_text

_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev)(?![a-z])")


def is_table(path: Path) -> bool:
    if path.is_dir():
        return (path / "dataset_dict.json").exists() or (path / "dataset_info.json").exists() or bool(_shards(path))
    return path.suffix.lower() in _SUFFIXES


def read_tables(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocessing: Preprocessing
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """The rows of all of them, as inputs by name and labels."""
    if not importlib.util.find_spec("pyarrow"):
        raise CimcError(f"reading {paths[0]} needs pyarrow", "pip install pyarrow")
    import pyarrow as pa

    from cimc.data.tables import read_table

    tables = {file: _read(file) for path in paths for file in _files(path)}
    (first, table), *others = tables.items()
    for file, other in others:
        if not other.schema.equals(table.schema):
            raise CimcError(f"the columns of {file} are not those of {first}", "give files of one kind")
    try:
        return read_table(pa.concat_tables(tables.values()), specs, preprocessing, first.parent)
    except CimcError as error:
        raise CimcError(f"{paths[0]}: {error.message}", error.hint) from None


def _shards(folder: Path) -> list[Path]:
    files = [*folder.glob("*"), *folder.glob("data/*")]  # a repository of the hub keeps them in data/
    return sorted(file for file in files if file.suffix.lower() in _SUFFIXES and not file.name.startswith("."))


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / "dataset_dict.json").exists():
        splits = sorted(entry for entry in path.iterdir() if entry.is_dir()) or [path / "train"]
        raise CimcError(f"{path} holds a data set for each split", f"give one of them, such as {splits[0]}")
    if (state := path / "state.json").exists():  # the folder may hold stale shards and caches too
        try:
            files = [path / Path(entry["filename"]).name for entry in json.loads(read_text(state))["_data_files"]]
        except (LookupError, TypeError, ValueError):
            raise CimcError(f"{state} is damaged", "save the data set again, with save_to_disk") from None
    else:
        files = _shards(path)
        if len({split for file in files for split in _SPLIT.findall(file.name.lower())}) > 1:
            raise CimcError(f"{path} holds several splits", f"give the files of one of them, such as {files[0]}")
    if not files:
        raise CimcError(f"{path} holds no Arrow or Parquet file", "save the data set again, with save_to_disk")
    return files


def _read(file: Path) -> Any:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        source = pa.memory_map(str(file))
        mark = source.read_at(6, 0)
        if mark.startswith(b"PAR1") or file.suffix.lower() in (".parquet", ".pq"):
            stored = parquet.ParquetFile(source, page_checksum_verification=True)
            groups = map(stored.metadata.row_group, range(stored.num_row_groups))
            limits.READ_WHOLE.check(sum(group.total_byte_size for group in groups), file)
            table = stored.read()
        else:
            table = (pa.ipc.open_file if mark == b"ARROW1" else pa.ipc.open_stream)(source).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise CimcError(f"cannot read the table {file}: {first_line(error)}", "download or save it again") from None
    return table
