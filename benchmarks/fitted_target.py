"""Whether a target that was fitted to a simulated chip's answers predicts that chip's score.

    python benchmarks/fitted_target.py MODEL --calibration train.npz --data test.npz

The fit sees only the hidden chip's answers to the test patterns. The model is compiled for the fitted target, and its
program runs on chips of three kinds, which each score an equal part of the data.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import cimc
from cimc.api.sources import compile_source, open_source
from cimc.backends import find_backend
from cimc.backends.registry import with_changes
from cimc.runtime import Simulator
from cimc.training.memory import keep_freed_memory

HIDDEN = {
    "adc": {"divisor": 270.0},
    "noise": {"programming": 0.08, "read": 7.0},
    "device": {"stuck_low": 0.005, "stuck_high": 0.001, "adc_gain": 0.03, "adc_offset": 0.1},
}

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("model")
parser.add_argument("--calibration", type=Path, required=True)
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--chips", type=int, default=20)
options = parser.parse_args()
keep_freed_memory()

data_sheet = find_backend("chipA").target
hidden = with_changes(data_sheet, HIDDEN, "the hidden chip")
with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    cimc.measuring.write_patterns("chipA", folder / "patterns")
    cimc.measuring.measure(folder / "patterns", Simulator(hidden, seed=1000))
    result = cimc.measuring.fit(folder / "patterns", folder / "fitted.toml")
    print(result["fitted"], result["held_out"], sep="\n", flush=True)
    fitted = find_backend(folder / "fitted.toml")
    model = compile_source(open_source(options.model, data=[options.calibration]), fitted, copies=False, quick=True)
    cimc.export(model, folder / "build")
    data, session = cimc.read_data(model, options.data), cimc.runtime.load(folder / "build")

nominal = with_changes(data_sheet, {"adc": {"divisor": result["fitted"]["adc.divisor"]}}, "the data sheet")
for index, (kind, target) in enumerate({"hidden": hidden, "fitted": fitted.target, "data sheet": nominal}.items()):
    scores = []
    for chip, rows in enumerate(np.array_split(np.arange(len(data)), options.chips)):
        session.attach(Simulator(target, seed=index * options.chips + chip))
        batches = (data.batch(part) for part in np.array_split(rows, -(-len(rows) // 50)))
        hits = [session.run(inputs[0].numpy()).argmax(1) == labels.numpy() for inputs, labels in batches]
        scores.append(100 * np.concatenate(hits).mean())
    print(f"{kind}: {np.mean(scores):.2f}%", flush=True)
