"""cimc takes a PyTorch model to an analog compute-in-memory chip, bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

from cimc.errors import CimcError

if TYPE_CHECKING:
    from cimc import runtime, zoo
    from cimc.builds import export
    from cimc.builds import load_build as load
    from cimc.compiler import compile
    from cimc.evaluation import evaluate
    from cimc.integer_product import mvm
    from cimc.ir.model import CompiledModel, programmed
    from cimc.summaries import summary

# Imported on first use, so that the runtime and the quick commands do without torch.
_LAZY = {
    "CompiledModel": "cimc.ir.model:CompiledModel",
    "compile": "cimc.compiler:compile",
    "evaluate": "cimc.evaluation:evaluate",
    "export": "cimc.builds:export",
    "load": "cimc.builds:load_build",
    "mvm": "cimc.integer_product:mvm",
    "programmed": "cimc.ir.model:programmed",
    "runtime": "cimc.runtime:",
    "summary": "cimc.summaries:summary",
    "zoo": "cimc.zoo:",
}

__all__ = [
    "CimcError",
    "CompiledModel",
    "compile",
    "evaluate",
    "export",
    "load",
    "mvm",
    "programmed",
    "runtime",
    "summary",
    "zoo",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'cimc' has no attribute {name!r}")
    path, _, attribute = _LAZY[name].partition(":")
    module = importlib.import_module(path)
    return getattr(module, attribute) if attribute else module


def __dir__() -> list[str]:
    return __all__
