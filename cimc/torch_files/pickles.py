"""Reading `torch.save` files with torch's restricted unpickler, extended by exactly what each file needs."""

import importlib.util
import pickle
import sys
import warnings
import zipfile
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import torch
from torch._weights_only_unpickler import _get_allowed_globals

from cimc.errors import CimcError, first_line
from cimc.torch_files.pickle_allowlist import MODEL_PACKAGES, UNNAMED_TYPES, RefusedAttribute, resolve, within

_SAVE_WEIGHTS = "save only the weights, with torch.save(model.state_dict(), file), and pass --arch"


class _Survey(pickle.Unpickler):
    """Lists what a pickle names, and whether it calls it. Every name gets an inert class, so nothing is imported."""

    def __init__(self, file: IO[bytes], found: dict[tuple[str, str], bool]) -> None:
        super().__init__(file, encoding="utf-8")
        self.found = found

    def persistent_load(self, pid: Any) -> None:
        return None

    def find_class(self, module: str, name: str) -> type:
        key = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))  # Python 2's names
        found = self.found
        found.setdefault(key, False)

        class Inert:
            def __init__(self, *arguments: Any) -> None:
                found[key] = True

            def ignore(self, *arguments: Any) -> None:
                pass

            __setstate__ = __setitem__ = __call__ = append = extend = ignore

        return Inert


def load_pickle(path: Path, code: ModuleType | None = None, *, subject: str | None = None) -> Any:
    """What `torch.save` wrote, on the CPU. `subject` is what messages call the file."""
    subject = subject or str(path)
    try:
        names = _survey(path)
    except Exception as error:  # a damaged pickle can raise anything
        raise CimcError(f"{subject} is cut short or damaged: {first_line(error)}", "copy or save it again") from None
    allowed: list[Any] = list(UNNAMED_TYPES)
    refused = []
    for (module, name), called in names.items():
        if f"{module}.{name}" in _get_allowed_globals():
            continue
        value = resolve(module, name, called, code)
        if value is None:
            refused.append((module, name, called))
        else:
            allowed.append((value, f"{module}.{name}"))
    if refused:
        raise _refusal(subject, refused, code)
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except RefusedAttribute as error:
        raise CimcError(f"{subject} stores the attribute {error}, which is not safe to load", _SAVE_WEIGHTS) from None
    except pickle.UnpicklingError as error:
        cause = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error)
        raise CimcError(
            f"{subject} cannot be loaded safely: {cause.splitlines()[0][:160]}",
            f"{_SAVE_WEIGHTS}; leave pickle_protocol at its default",
        ) from None
    except Exception as error:
        raise CimcError(f"{subject} cannot be loaded: {first_line(error)}", "copy or save it again") from None


def _survey(path: Path) -> dict[tuple[str, str], bool]:
    found: dict[tuple[str, str], bool] = {}
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                record = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
                with archive.open(record) as content:
                    _Survey(content, found).load()
        else:
            file.seek(0)
            for _ in range(4):  # before torch 1.6: a magic number, a version, system facts, then the object
                _Survey(file, found).load()
    return found


def _refusal(subject: str, refused: list[tuple[str, str, bool]], code: ModuleType | None) -> CimcError:
    if any(within(module, ("torch.fx", "torch.export")) for module, _, _ in refused):
        return CimcError(
            f"{subject} is a pickled GraphModule, which holds Python source code",
            "convert it: torch.export.save(torch.export.export(model, (example,)), 'model.pt2')",
        )
    if any(within(module, ("torch._dynamo",)) for module, _, _ in refused):
        return CimcError(f"{subject} holds a torch.compile wrapper", "save model._orig_mod, or its state_dict()")
    for module, name, _ in refused:
        if module.partition(".")[0] in sys.stdlib_module_names:
            return CimcError(
                f"{subject} uses {module}.{name}, which is no part of a model and could run code",
                f"if you trust the file, load it yourself and {_SAVE_WEIGHTS}",
            )
    module, name, called = refused[0]
    package = module.partition(".")[0]
    if within(module, MODEL_PACKAGES) and importlib.util.find_spec(package) is None:
        return CimcError(f"{subject} needs {package}, which is not installed", f"pip install {package}")
    if called or package == "torch" or within(module, MODEL_PACKAGES):
        return CimcError(f"{subject} uses {module}.{name}, which cimc does not load from a file", _SAVE_WEIGHTS)
    listed = ", ".join(f"{module}.{name}" for module, name, _ in refused[:4])
    if code is None:
        return CimcError(f"{subject} needs the definition of {listed}", "name the file that has it: --code net.py")
    return CimcError(
        f"{subject} needs {listed}, which {Path(str(code.__file__)).name} does not define",
        "define or import it at the top level of that file",
    )
