"""`cimc bench`: cimc beside the float layer, the floor, a plain torch loop and aihwkit-lightning, in one run."""

import platform
import re
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cimc.api import compiler
from cimc.backends import find_backend
from cimc.backends.registry import TargetLike
from cimc.benchmark import memory
from cimc.benchmark.cases import LAYERS, NETWORKS, SLOW_ON_CPU, STEPS
from cimc.benchmark.contestants import Mappings, Work, forwards, inferences, steps
from cimc.errors import CimcError, CimcWarning, suggest
from cimc.ir.model import CompiledModel
from cimc.kernels.library import current_path, using_path
from cimc.ops.array_layer import ArrayLayer
from cimc.ops.devices import available_device
from cimc.ops.randomness import own_randomness
from cimc.progress import Track, silently

_MEMORY = "memory"
_PATIENCE = 5.0  # seconds; a contestant that has used them takes no further turn
_CHECKED_SAMPLES = 2


def bench(
    target: TargetLike = "chipA",
    cases: Sequence[str] = (),
    device: str = "cpu",
    repeats: int = 7,
    track: Track = silently,
) -> dict[str, Any]:
    """Check the bits on a device, and time each case there.

    Returns:
        The `device`, `processor`, `kernel` path and `threads`. By case, the `seconds` of each contestant: the least of
        `repeats` turns, which they take in rotation; and the `reads` of the default mapping, against the plain one's.
        With the case "memory", the `bytes_a_weight` that each engine holds.
    """
    known, place = [*LAYERS, *NETWORKS, *STEPS, *[_MEMORY] * memory.can_measure()], available_device(device)
    for name in set(cases) - set(known):
        raise CimcError(f"there is no case {name}", suggest(name, known))
    if not cases:
        cases = [name for name in known if name not in (SLOW_ON_CPU if place.type == "cpu" else (_MEMORY,))]
    found: dict[str, Any] = {"seconds": {}, "reads": {}, "bytes_a_weight": {}}
    for name in track(cases, "cases", len(cases)):
        with own_randomness(0), tempfile.TemporaryDirectory() as folder:
            if name == _MEMORY:
                with warnings.catch_warnings(action="ignore", category=CimcWarning):
                    found["bytes_a_weight"] = memory.bytes_a_weight(target, Path(folder))
                continue
            mappings, module, x = _prepared(name, target, place)
            if name in LAYERS:
                works = forwards(mappings, module, x, Path(folder))
            else:
                works = (steps if name in STEPS else inferences)(mappings, module, x)
            found["seconds"][name] = _timed(works, repeats, place)
            found["reads"][name] = _cells_read(mappings.default) / _cells_read(mappings.plain)
    machine = {"device": str(place), "processor": _processor(place), "kernel": current_path()}
    return machine | {"threads": torch.get_num_threads()} | found


def _prepared(name: str, target: TargetLike, device: torch.device) -> tuple[Mappings, nn.Module, Tensor]:
    """A case's compiled models, its float model and its input, on the device."""
    make, shape = (LAYERS | NETWORKS | STEPS)[name]
    module, x = make().eval(), torch.randn(shape)
    if x.ndim == 4:
        x = x.contiguous(memory_format=torch.channels_last)
    if any(module.children()):
        module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    else:
        x = x.relu()
    mappings = Mappings(*(_compiled(module, x, target, copies) for copies in (False, True)))
    for model in mappings:
        _move_and_check(model, x[:_CHECKED_SAMPLES], device)
    return mappings, module.to(device), x.to(device)


def _compiled(module: nn.Module, x: Tensor, target: TargetLike, copies: bool) -> CompiledModel:
    """Without the passes that only tune values. A lone layer gets the target's low widths, as the peers have."""
    options: dict[str, Any] = {"copies": copies, "reconstruct": False, "smooth": False, "quick": True}
    if not any(module.children()):
        precision = find_backend(target).target.precision
        options["layers"] = {"*": {"input_bits": precision.input_bits.low, "weight_bits": precision.weight_bits.low}}
    with warnings.catch_warnings(action="ignore", category=CimcWarning):  # random weights are far from float
        model = compiler.compile(module, target, data=[x[: max(2, 2**17 // x[0].numel())]], **options)
    if not model.graph.calls(ArrayLayer):
        raise CimcError(f"{model.graph.target.name} has no arrays", "give an analog target")
    return model


@torch.no_grad()
def _move_and_check(model: CompiledModel, x: Tensor, device: torch.device) -> None:
    """Put a model on the device, where it must give the bits that NumPy gives on the CPU."""
    with using_path("portable"):
        expected = model(x)
    if not torch.equal(model.to(device)(x.to(device)).cpu(), expected):
        raise CimcError(f"the kernel on {device} and NumPy differ", "this is a fault in cimc: please report it")


def _cells_read(model: CompiledModel) -> int:
    """For one sample, over all pulses and column copies: the multiplications that the kernel has to do."""
    total = 0
    for node, layer in model.graph.calls(ArrayLayer):
        conversions = len(layer.target.conversion_places(*layer.drive))
        planes = layer.weight_quantizer.column_copies * layer.target.cells(layer.weight_quantizer.bits)
        total += model.graph.outputs_per_sample(node) * layer.rows * conversions * planes
    return total


def _timed(works: dict[str, Work], repeats: int, device: torch.device) -> dict[str, float]:
    # One thread's own time leaves out what the machine gives to other processes.
    clock = time.process_time if device.type == "cpu" and torch.get_num_threads() == 1 else time.perf_counter
    turns: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats + 1):  # the first turn makes what later ones reuse, and so is never the least
        for name, work in works.items():
            if sum(turns[name][1:]) > _PATIENCE:
                continue
            if turns[name] and turns[name][-1] < _PATIENCE / 100:
                work()  # the others have emptied the processor's caches
            _wait_for(device)
            start = clock()
            work()
            _wait_for(device)
            turns[name].append(clock() - start)
    return {name: min(seconds) for name, seconds in turns.items()}


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else []
    return names[0] if names else platform.processor() or platform.machine()
