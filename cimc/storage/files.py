"""Writes single files so that neither a failure nor a slip of the user's loses one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cimc.errors import CimcError


@contextmanager
def replacing_file(path: Path, hint: str = "free some space, or choose another place") -> Iterator[BinaryIO]:
    """Yield a file that then takes the place of `path`. A link is replaced, and what it points at is left alone."""
    if path.exists() and not path.is_file():
        raise CimcError(f"{path} is a {'folder' if path.is_dir() else 'device or a pipe'}", "give the name of a file")
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                copy_access(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CimcError(f"cannot write {path}: {error.strerror or error}", hint) from error


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the group and the permissions of `old`, if there is one: what was private stays private."""
    if old.exists() and not old.is_symlink() and old.is_dir() == new.is_dir():
        if old.stat().st_gid != new.stat().st_gid:
            with suppress(PermissionError):  # only a member may hand a file to a group
                os.chown(new, -1, old.stat().st_gid)
        shutil.copymode(old, new)


def write_file(path: Path, content: bytes | str) -> None:
    with replacing_file(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def is_marked(path: Path, mark: bytes) -> bool:
    """Whether a file has `mark` near its start, as those of its kind that cimc writes do."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark in file.read(2048)


def refuse_foreign(path: Path, mark: bytes, hint: str) -> None:
    if path.exists() and not is_marked(path, mark):
        raise CimcError(f"{path} exists, and cimc did not write it", hint)
