"""The Python that the user names on the command line: `--code`, `--arch` and `--loss`."""

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from cimc.errors import CimcError, first_line, suggest


def import_code(path: Path) -> ModuleType:
    """Import a file as `python FILE` would find its imports, but not as `__main__`."""
    if not path.is_file():
        raise CimcError(f"--code {path} is not a file", "name the .py file that defines the model's classes")
    name = f"cimc_code_{path.stem.replace('.', '_')}"  # its own name might hide an installed module
    loader = importlib.machinery.SourceFileLoader(name, str(path.resolve()))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=loader.path)
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The folder stays on the path, for imports that the model makes when it is built or called.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with redirect_stdout(sys.stderr):  # stdout is kept for --json
            loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise CimcError(
            f"importing {path} raised {type(error).__name__}: {first_line(error)}",
            'make the file importable, with its script part under if __name__ == "__main__":',
        ) from None
    finally:
        sys.argv = arguments
    return module


def load_function(reference: str) -> Callable[..., Any]:
    """The function that `FILE.py:NAME` names."""
    file, _, name = reference.rpartition(":")
    if not Path(file).is_file():
        raise CimcError(f"{reference} does not name a function in a file", "write it as FILE.py:FUNCTION")
    module = import_code(Path(file))
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if is_own(value, module)]
        raise CimcError(f"{file} has no function {name}", suggest(name, own))
    return getattr(module, name)


def is_own(value: Any, code: ModuleType) -> bool:
    """Whether a class or function is defined in the user's file, or in a module beside or below it."""
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    file = getattr(home, "__file__", None)
    if home is None or file is None or not (inspect.isclass(value) or inspect.isfunction(value)):
        return False
    # By the module's name, since a virtual environment may lie in the same folder.
    expected = Path(str(code.__file__)).parent.joinpath(*home.__name__.split("."))
    return home is code or Path(file).resolve().with_suffix("") in (expected, expected / "__init__")


def build_architecture(arch: str, code: ModuleType | None, zoo: Mapping[str, Callable[[], nn.Module]]) -> nn.Module:
    """A fresh model, from a name in `--code`, a zoo name, or `module:name`."""
    factory = _find(arch, code, zoo)
    try:
        with redirect_stdout(sys.stderr):
            module = factory if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise CimcError(
            f"calling {arch}() raised {type(error).__name__}: {first_line(error)}",
            "write a function that builds the model without arguments, and name it with --code FILE --arch FUNCTION",
        ) from None
    if not isinstance(module, nn.Module):
        raise CimcError(f"{arch}() returned a {type(module).__name__}", "--arch must build an nn.Module")
    return module


def _find(arch: str, code: ModuleType | None, zoo: Mapping[str, Callable[[], nn.Module]]) -> Any:
    module_name, colon, name = arch.partition(":")
    if colon:
        try:
            module = importlib.import_module(module_name)
        except (ImportError, ValueError, TypeError) as error:
            raise CimcError(
                f"--arch {arch}: {first_line(error)}", "install that package, or name your own file with --code"
            ) from None
        try:
            return reduce(getattr, name.split("."), module)
        except AttributeError:
            raise CimcError(f"{module_name} has no {name}", suggest(name, dir(module))) from None
    if code is not None and hasattr(code, arch):
        return getattr(code, arch)
    if arch in zoo:
        return zoo[arch]
    own = [name for name, value in vars(code).items() if is_own(value, code)] if code else []
    raise CimcError(
        f"--arch {arch} is not a zoo model" + (f", nor defined in {Path(str(code.__file__)).name}" if code else ""),
        f"{suggest(arch, [*own, *zoo])} (other forms: --code net.py --arch Net, --arch package.module:name)",
    )
