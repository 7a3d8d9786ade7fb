"""Writes the package of a new backend."""

import re
from pathlib import Path
from string import Template

from cimc.backends.registry import installed_backends
from cimc.errors import CimcError
from cimc.storage.folders import replacing

_TEMPLATES = Path(__file__).with_name("template")
_FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "$package/__init__.py": "backend.py.in",
    "$package/target.toml": "target.toml.in",
    "tests/test_conformance.py": "test_conformance.py.in",
}


def write_backend(name: str, folder: Path) -> list[str]:
    """Write an installable package into a new folder, and return its files."""
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]*[A-Za-z0-9])?", name):
        raise CimcError(f"{name} cannot name a package", "use Latin letters, digits, - and _, and start with a letter")
    if name.casefold() in map(str.casefold, installed_backends()):
        raise CimcError(f"a backend {name} is already installed", "choose another name")
    if folder.exists():
        raise CimcError(f"{folder} already exists", "choose another folder with -o")
    words = {"name": name, "package": "cimc_" + name.lower().replace("-", "_")}
    files = {Template(path).substitute(words): template for path, template in _FILES.items()}
    with replacing(folder, ()) as fresh:
        for path, template in files.items():
            (fresh / path).parent.mkdir(exist_ok=True)
            (fresh / path).write_text(Template((_TEMPLATES / template).read_text("utf-8")).substitute(words), "utf-8")
    return list(files)
