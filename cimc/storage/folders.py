"""Replaces a folder in one step, keeping the files that someone else put there."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from cimc.errors import CimcError
from cimc.storage.files import copy_access

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def replacing(folder: Path, owned: Collection[str]) -> Iterator[Path]:
    """Yield an empty folder that then takes the place of `folder`. All but the paths in `owned` carries over.

    So do the permissions, of the folder and of each file that is replaced.
    """
    folder = folder.resolve()
    fresh = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        fresh.mkdir(parents=True)
        copy_access(folder, fresh)  # before anything is in it
        yield fresh
        for path in fresh.rglob("*"):
            _flush(path)
            copy_access(folder / path.relative_to(fresh), path)
        if not folder.exists():
            fresh.rename(folder)
        else:
            _carry_over(folder, fresh, owned)
            _exchange(fresh, folder)
    except OSError as error:
        raise CimcError(
            f"cannot write {folder}: {error.strerror or error}", "free some space, or choose another place with -o"
        ) from error
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _carry_over(old: Path, fresh: Path, owned: Collection[str]) -> None:
    for entry in old.iterdir():
        if entry.name in owned:
            continue
        twin = fresh / entry.name
        is_folder = entry.is_dir() and not entry.is_symlink()
        if twin.exists() and not (is_folder and twin.is_dir()):
            raise CimcError(
                f"{entry} is in the way, and cimc did not write it", "move it, or choose another folder with -o"
            )
        if entry.is_symlink():
            twin.symlink_to(entry.readlink())
        elif is_folder:
            twin.mkdir(exist_ok=True)
            inside = [path.partition("/")[2] for path in owned if path.startswith(entry.name + "/")]
            _carry_over(entry, twin, inside)
            shutil.copystat(entry, twin)
            if inside and not any(twin.iterdir()):
                twin.rmdir()
        else:
            try:
                twin.hardlink_to(entry)  # it takes no space, and a log that is open goes on growing
            except FileNotFoundError:
                continue  # a reader's temporary file, such as that of `cimc eval`
            except OSError:
                shutil.copy2(entry, twin)


def _exchange(fresh: Path, folder: Path) -> None:
    """Swap two folders: atomically on Linux, and elsewhere by renames that never leave the old one deleted."""
    if sys.platform == "linux":
        swap = getattr(ctypes.CDLL(None), "renameat2", None)
        if swap and not swap(_AT_FDCWD, bytes(fresh), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
            return
    old = folder.rename(fresh.with_suffix(".old"))
    try:
        fresh.rename(folder)
    except OSError:
        old.rename(folder)
        raise
    old.rename(fresh)
