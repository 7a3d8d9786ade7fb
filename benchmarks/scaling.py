"""Memory of a training step, and compile time and memory as models grow. Each figure has a process of its own.

python benchmarks/scaling.py
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import cimc
from cimc.backends import find_backend
from cimc.zoo.networks import ResNet20


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured(work):
    """Seconds, and the MB by which the peak rose above what the process held before."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = status("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, status("VmHWM") - before


def step(rows=None, input_bits=None):
    model = ResNet20()
    x = torch.randn(128, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    if rows:
        chip = find_backend("chipA").target
        target = chip.model_copy(update={"array": chip.array.model_copy(update={"rows": rows})})
        model = cimc.compile(model, target, data=[x[:2]], input_bits=input_bits, copies=False)
    model(x[:2]).sum().backward()
    return measured(lambda: model(x).sum().backward())


def build(layers, width):
    def work(count, size):
        model = nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(size, size), nn.ReLU())))
        with tempfile.TemporaryDirectory() as folder:
            cimc.export(cimc.compile(model, "chipB", data=[torch.randn(256, size)]), folder)

    work(1, 8)  # pays for the imports
    return measured(lambda: work(layers, width))


CASES = {
    "step, float": (step, ()),
    "step, chipA": (step, (576,)),
    "step, 8 pulses and 64-row arrays": (step, (64, 8)),
    "compile, 6 layers of 256": (build, (6, 256)),
    "compile, 60 layers of 256": (build, (60, 256)),
    "compile, 6 layers of 810": (build, (6, 810)),
}

if __name__ == "__main__":
    for name, (function, arguments) in CASES.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print("{}: {:.2f} s, {:.0f} MB".format(name, *pool.apply(function, arguments)), flush=True)
