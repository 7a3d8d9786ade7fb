"""`cimc bench`: cimc beside the float layer, the floor, a plain torch loop and aihwkit-lightning, in one run."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cimc.api import compiler
from cimc.backends import find_backend
from cimc.backends.registry import TargetLike
from cimc.benchmark.cases import LAYERS, SLOW_ON_CPU, STEPS
from cimc.benchmark.contestants import Work, forwards, steps
from cimc.errors import CimcError, suggest
from cimc.ir.model import CompiledModel
from cimc.kernels.library import current_path
from cimc.ops.devices import available_device
from cimc.ops.randomness import own_randomness
from cimc.progress import Track, silently


def bench(
    target: TargetLike = "chipA",
    cases: Sequence[str] = (),
    device: str = "cpu",
    repeats: int = 7,
    track: Track = silently,
) -> dict[str, Any]:
    """The seconds of each contestant in each case: the least of `repeats` turns, which they take in rotation."""
    known, place, found = LAYERS | STEPS, available_device(device), {}
    for name in set(cases) - known.keys():
        raise CimcError(f"there is no case {name}", suggest(name, known))
    cases = cases or [name for name in known if place.type != "cpu" or name not in SLOW_ON_CPU]
    for name in track(cases, "cases", len(cases)):
        with own_randomness(0), tempfile.TemporaryDirectory() as folder:
            module, x = known[name][0]().eval(), torch.randn(known[name][1])
            x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
            model, x = _compiled(module, x, target)
            model, module, x = model.to(place), module.to(place), x.to(place)
            works = steps(model, module, x) if name in STEPS else forwards(model, module, x, Path(folder))
            found[name] = _timed(works, repeats, place)
    return {"device": str(place), "kernel": current_path(), "threads": torch.get_num_threads(), "seconds": found}


def _compiled(module: nn.Module, x: Tensor, target: TargetLike) -> tuple[CompiledModel, Tensor]:
    """With the plain mapping, as the peers have. A lone layer gets unsigned inputs of the target's low width."""
    if any(module.children()):
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return compiler.compile(module, target, data=[x[: 2**19 // x[0].numel()]], copies=False), x
    precision, x = find_backend(target).target.precision, x.relu()
    widths = {"*": {"input_bits": precision.input_bits.low, "weight_bits": precision.weight_bits.low}}
    return compiler.compile(module, target, data=[x], layers=widths, copies=False, reconstruct=False, smooth=False), x


def _timed(works: dict[str, Work], repeats: int, device: torch.device) -> dict[str, float]:
    best = dict.fromkeys(works, float("inf"))
    for _ in range(repeats + 1):  # the first turn fills caches, and so is never the least
        for name, work in works.items():
            start = time.perf_counter()
            work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            best[name] = min(best[name], time.perf_counter() - start)
    return best
