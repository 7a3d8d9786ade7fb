"""The compiled C library, and the choice of kernel path and threads."""

import ctypes
import importlib.util
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from cimc.errors import CimcError, CimcWarning, first_line

_forced: list[str] = []
_FIRST_PROCESS = os.getpid()


@cache
def _library() -> ctypes.CDLL | None:
    spec = importlib.util.find_spec("cimc.kernels._fused")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError as error:
        warnings.warn(
            f"the C kernel does not load ({first_line(error)}), so NumPy gives the same bits more slowly: "
            "install what it names, such as the package libgomp1",
            CimcWarning,
            stacklevel=1,
        )
        return None


@cache
def available_paths() -> tuple[str, ...]:
    """The paths that this installation and processor can run, the fastest last. All give the same bits."""
    if not (library := _library()):
        return ("portable",)
    library.cimc_paths.restype = ctypes.c_char_p
    return "portable", *library.cimc_paths().decode().split()


def current_path() -> str:
    return _forced[-1] if _forced else available_paths()[-1]


@contextmanager
def using_path(path: str) -> Iterator[None]:
    """Run the kernels on one path, for tests and benchmarks."""
    if path not in available_paths():
        raise CimcError(f"the kernel path {path} is not available", "choose from " + ", ".join(available_paths()))
    _forced.append(path)
    try:
        yield
    finally:
        _forced.pop()


def call(name: str, kinds: tuple[Any, ...], *arguments: Any) -> int:
    """Call a C function of the current path. An array is passed as its address."""
    function = _function(_library(), f"cimc_{name}_{current_path()}", kinds)
    return function(*[address_of(value) if isinstance(value, np.ndarray) else value for value in arguments])


@cache
def _function(library: ctypes.CDLL, name: str, kinds: tuple[Any, ...]) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)((name, library))


def address_of(array: np.ndarray) -> int:
    """Of its first element. NumPy's own way takes three times as long, which a small layer feels."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is empty, read-only or has gaps
        return array.ctypes.data


def usable_threads(threads: int) -> int:
    """One in a forked process, where GNU OpenMP would wait for ever for the threads of its parent."""
    return threads if os.getpid() == _FIRST_PROCESS else 1


def default_threads() -> int:
    """OpenMP's own choice: the cores that this process may use, or what `OMP_NUM_THREADS` or torch has set."""
    library = _library()
    return library.omp_get_max_threads() if library and hasattr(library, "omp_get_max_threads") else 1
