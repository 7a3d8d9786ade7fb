"""Steps to converge for DistilBERT on `digital` at 4 bits, with RGR and with the straight-through estimator.

    python benchmarks/sentiment_convergence.py --data FOLDER

Both runs see the same batches. One has converged at the end of the first 10 steps whose loss is within 10% of the
mean loss of STE's last 20.
"""

import argparse
import copy
from pathlib import Path

import cimc
from cimc.api.engines import engine
from cimc.training.memory import keep_freed_memory
from cimc.zoo.tasks.base import Draws
from cimc.zoo.tasks.sentiment import Sentiment

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--data", type=Path, nargs="+", required=True)
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()
keep_freed_memory()

task = Sentiment(options.data)
start = cimc.compile(task.model(), "digital", data=task.calibration(), weight_bits=4, input_bits=4)
with engine(start, "torch") as run:
    print(f"compiled: accuracy {task.score(run):.2%}", flush=True)
recipe = {"stages": {"qat": 0.0}, "kl": {"enabled": False}, "optimizer": {"rate": 0.001}}
for name, rgr in (("STE", {"strength": 0.0}), ("RGR", {"probe_every": 10})):
    model = copy.deepcopy(start)
    log = cimc.train(model, Draws(task.draw, 10), recipe | {"rgr": rgr}, epochs=options.steps / 10)
    if name == "STE":
        goal = 1.1 * (log[-1]["loss"] + log[-2]["loss"]) / 2
    steps = next((each["step"] for each in log if each["loss"] <= goal), None)
    with engine(model, "torch") as run:
        print(
            f"{name}: converged at step {steps}, accuracy {task.score(run):.2%}, losses",
            [round(each["loss"], 3) for each in log],
            flush=True,
        )
