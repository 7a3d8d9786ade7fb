"""Count the outputs of a build that differ between the trainable graph, the runtime and stock ONNX Runtime.

python benchmarks/exactness.py BUILD --data FILE
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import cimc
from cimc.training.memory import keep_freed_memory

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("build", type=Path)
parser.add_argument("--data", type=Path, required=True)
options = parser.parse_args()
keep_freed_memory()

model = cimc.load(options.build)
data = cimc.read_data(model, options.data)
names = [spec.name for spec in model.signature.inputs]
runtime = cimc.runtime.load(options.build)
stock = onnxruntime.InferenceSession(options.build / "model.onnx")
compared, differing = 0, {"runtime": 0, "ONNX Runtime": 0}
for first in range(0, len(data), 25):
    batch = data.batch(np.arange(first, min(first + 25, len(data))))[0]
    named = dict(zip(names, (each.numpy() for each in batch), strict=True))
    with torch.no_grad():
        wanted = [each.numpy() for each in model.graph(*batch)]
    compared += sum(each.size for each in wanted)
    for engine, found in zip(differing, (runtime.compute(named), stock.run(None, named)), strict=True):
        differing[engine] += sum(int((ours != theirs).sum()) for ours, theirs in zip(found, wanted, strict=True))
split = sum(len({(t.dac_level, t.adc_level) for _, t in tiles}) > 1 for tiles in runtime.program.tiles().values())
print(f"{len(data)} samples, {compared} outputs, {split} layers with tiles of different gains; differing: {differing}")
sys.exit(any(differing.values()))
