"""cimc takes a PyTorch model to an analog compute-in-memory chip, bit for bit."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cimc.errors import CimcError, CimcWarning

if TYPE_CHECKING:
    from cimc import measuring, runtime, testing, zoo
    from cimc.analysis.summaries import summary
    from cimc.api.builds import export
    from cimc.api.builds import load_build as load
    from cimc.api.chip_tuning import tune_on_chip
    from cimc.api.compiler import compile
    from cimc.api.evaluation import diff, evaluate
    from cimc.api.exploration import explore, recompile
    from cimc.api.integer_product import mvm
    from cimc.api.sources import import_model, read_data
    from cimc.api.submodules import compile_submodules
    from cimc.api.sweeps import sweep
    from cimc.api.trainer import train
    from cimc.ir.model import CompiledModel, programmed
    from cimc.training.adapters import add_adapters
    from cimc.training.closed_loop import KLLoop
    from cimc.training.redirection import Redirection
    from cimc.training.schedule import ProgressiveSchedule
    from cimc.training.sharding import shard
    from cimc.training.stages import calibrate, map_to_chip, start_qat

# ONNX Runtime would start a thread that reports to its makers, and a forked process then hangs or aborts as it exits.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that the runtime and the quick commands do without torch.
_LAZY = {
    "CompiledModel": "cimc.ir.model:CompiledModel",
    "KLLoop": "cimc.training.closed_loop:KLLoop",
    "ProgressiveSchedule": "cimc.training.schedule:ProgressiveSchedule",
    "Redirection": "cimc.training.redirection:Redirection",
    "add_adapters": "cimc.training.adapters:add_adapters",
    "calibrate": "cimc.training.stages:calibrate",
    "compile": "cimc.api.compiler:compile",
    "compile_submodules": "cimc.api.submodules:compile_submodules",
    "diff": "cimc.api.evaluation:diff",
    "evaluate": "cimc.api.evaluation:evaluate",
    "explore": "cimc.api.exploration:explore",
    "export": "cimc.api.builds:export",
    "import_model": "cimc.api.sources:import_model",
    "load": "cimc.api.builds:load_build",
    "map_to_chip": "cimc.training.stages:map_to_chip",
    "measuring": "cimc.measuring:",
    "mvm": "cimc.api.integer_product:mvm",
    "programmed": "cimc.ir.model:programmed",
    "read_data": "cimc.api.sources:read_data",
    "recompile": "cimc.api.exploration:recompile",
    "runtime": "cimc.runtime:",
    "shard": "cimc.training.sharding:shard",
    "start_qat": "cimc.training.stages:start_qat",
    "summary": "cimc.analysis.summaries:summary",
    "sweep": "cimc.api.sweeps:sweep",
    "testing": "cimc.testing:",
    "train": "cimc.api.trainer:train",
    "tune_on_chip": "cimc.api.chip_tuning:tune_on_chip",
    "zoo": "cimc.zoo:",
}

__all__ = [
    "CimcError",
    "CimcWarning",
    "CompiledModel",
    "KLLoop",
    "ProgressiveSchedule",
    "Redirection",
    "add_adapters",
    "calibrate",
    "compile",
    "compile_submodules",
    "diff",
    "evaluate",
    "explore",
    "export",
    "import_model",
    "load",
    "map_to_chip",
    "measuring",
    "mvm",
    "programmed",
    "read_data",
    "recompile",
    "runtime",
    "shard",
    "start_qat",
    "summary",
    "sweep",
    "testing",
    "train",
    "tune_on_chip",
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
