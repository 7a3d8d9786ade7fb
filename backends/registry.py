"""Finds a backend by name, by target file, or for a target."""

import os
import warnings
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cimc.backends.base import Backend
from cimc.backends.digital import DigitalBackend
from cimc.backends.target_files import changed_target, with_measured_tables
from cimc.errors import CimcError, CimcWarning, first_line, suggest
from cimc.hardware.target import AnalogTarget, Target
from cimc.settings import read_toml

if TYPE_CHECKING:
    from cimc.ir.model import CompiledModel

TargetLike = str | os.PathLike[str] | Target | Backend


def installed_backends() -> list[str]:
    return sorted(entry_points(group="cimc.backends").names, key=str.casefold)


def find_backend(target: TargetLike) -> Backend:
    """The backend for a name, a TOML file's path, or a target."""
    if isinstance(target, Backend):
        return target
    if isinstance(target, Target):
        return Backend(target) if isinstance(target, AnalogTarget) else DigitalBackend(target)
    path = Path(target).expanduser()
    is_name = isinstance(target, str) and target.casefold() in map(str.casefold, installed_backends())
    return (
        _from_file(path) if not is_name and (path.suffix.lower() == ".toml" or path.is_file()) else _named(str(target))
    )


def _named(name: str) -> Backend:
    known = installed_backends()
    matches = [each for each in known if each == name] or [each for each in known if each.casefold() == name.casefold()]
    if not matches:
        raise CimcError(
            f"there is no target {name}", f"{suggest(name, known)} (cimc targets lists them; a TOML file works too)"
        )
    try:
        return replace(entry_points(group="cimc.backends")[matches[0]].load()(), name=matches[0])
    except CimcError:
        raise
    except Exception as error:  # a plug-in may raise anything
        raise CimcError(
            f"the backend {matches[0]} failed to load: {first_line(error)}", "repair or uninstall its package"
        ) from error


def backend_for(name: str, target: Target) -> Backend:
    """The backend of that name, or without one the standard backend, for a target that may differ from its own.

    The name may come from a build, so it is never taken for a path.
    """
    return replace(_named(name) if name else find_backend(target), target=target)


def backend_of(model: "CompiledModel") -> Backend:
    """The one that compiled a model. Where that is not installed, the standard one stands in, and the user is told."""
    if model.backend is not None:
        return model.backend
    name = model.provenance.backend
    if name and name.casefold() not in map(str.casefold, installed_backends()):
        message = f"the backend {name} is not installed, so its own files, driver and refusals are left out"
        warnings.warn(message, CimcWarning, stacklevel=1)
        name = ""
    return backend_for(name, model.graph.target)


def read_target(path: Path) -> Target:
    return _from_file(path).target


def with_changes(base: Target | None, changes: dict[str, Any], source: str) -> Target:
    """The target that a file with these tables, and with that base, describes."""
    return changed_target(base, changes, source, lambda name: _named(name).target)


def _from_file(path: Path) -> Backend:
    values = with_measured_tables({"name": path.stem, "description": ""} | read_toml(path), path.parent)
    base = _named(str(values.pop("base"))) if "base" in values else None
    target = with_changes(base.target if base else None, values, str(path))
    return replace(base, target=target) if base else find_backend(target)
