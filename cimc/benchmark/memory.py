"""The memory that a loaded build holds for inference, measured in a process of its own."""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import cimc
from cimc.backends.registry import TargetLike
from cimc.errors import CimcError

_STATUS = Path("/proc/self/status")
_WIDTH, _LAYERS = 1024, 8
# glibc then returns freed arrays to the system at once, so that what stays resident is what is in use.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def can_measure() -> bool:
    return _STATUS.exists()


def bytes_a_weight(target: TargetLike, folder: Path) -> dict[str, float]:
    """For each engine, how much a process grows by loading a build of linear layers and running one sample."""
    for name, width, layers in (("small", 8, 1), ("large", _WIDTH, _LAYERS)):
        module = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(width, width), nn.ReLU())))
        options: dict[str, Any] = {"copies": False, "reconstruct": False, "smooth": False, "quick": True}
        cimc.export(cimc.compile(module.eval(), target, data=[torch.randn(32, width)], **options), folder / name)
    done = subprocess.run(
        [sys.executable, "-m", __name__, folder], env=os.environ | _ALLOCATOR, capture_output=True, text=True
    )
    if done.returncode:
        raise CimcError(f"the process that measures memory failed: {done.stderr[-300:]}", "leave out the case memory")
    return {name: grown / (_LAYERS * _WIDTH**2) for name, grown in json.loads(done.stdout).items()}


@torch.no_grad()
def _in_torch(build: Path) -> Any:
    model = cimc.load(build)
    model(torch.randn(1, *model.signature.inputs[0].shape[1:]))
    return model


def _in_runtime(build: Path) -> Any:
    session = cimc.runtime.load(build)
    session.run(np.ones((1, *session.program.plan.inputs[0].shape[1:]), np.float32))
    return session


def _resident() -> int:
    gc.collect()
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", _STATUS.read_text())[0])


def _growth(folder: Path) -> dict[str, int]:
    grown, loaded = {}, []
    for name, load in (("cimc.runtime.load", _in_runtime), ("cimc.load", _in_torch)):
        loaded.append(load(folder / "small"))  # pays for the imports
        before = _resident()
        loaded.append(load(folder / "large"))
        grown[name] = _resident() - before
    return grown


if __name__ == "__main__":
    print(json.dumps(_growth(Path(sys.argv[1]))))
