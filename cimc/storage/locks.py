"""Gives a folder one writer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from cimc.errors import CimcError

_locked_here: ContextVar[frozenset[Path]] = ContextVar("locked_here", default=frozenset())


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Refuse other processes and threads that want to write `folder`, or be refused at once. Calls may nest.

    The lock belongs to the operating system, so it ends with its process. Its file lies beside the folder, since the
    folder itself is swapped.
    """
    resolved = folder.resolve()
    if resolved in _locked_here.get():
        yield
        return
    path = resolved.parent / f".{resolved.name}.lock"
    with ExitStack() as undo:
        for parent in reversed(path.parents):
            if not parent.exists():
                undo.callback(_remove, parent)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            undo.enter_context(FileLock(path, timeout=0))
        except Timeout:
            raise CimcError(
                f"{folder} is being written by another run", "wait for that one to end, or write to another folder"
            ) from None
        except OSError as error:
            raise CimcError(
                f"cannot write {folder}: {error.strerror or error}", "choose another place with -o"
            ) from error
        undo.callback(_remove, path)  # while it is still locked; filelock gives up a lock on a deleted file
        undo.callback(_locked_here.reset, _locked_here.set(_locked_here.get() | {resolved}))
        yield


def _remove(path: Path) -> None:
    """Delete a file or an empty folder, if that is possible."""
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()
