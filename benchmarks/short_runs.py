"""For comparisons with other quantizers: ResNet-20, short runs at equal steps, and held-out images.

Defaults are chosen from these comparisons, so they never see the test split. They score the last 5,000 training
images instead, which are left out of the runs. The float model has learnt those, so each is turned by up to 10° and
scaled by up to 12%.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

import cimc
from cimc.api.sources import open_source
from cimc.training.memory import keep_freed_memory
from cimc.zoo.tasks.base import Draws

HELD_OUT, BATCH, EPOCH = 5000, 64, 25


class Study:
    def __init__(self, description, arms):
        parser = argparse.ArgumentParser(description=description.partition("\n")[0])
        parser.add_argument("--data", type=Path, required=True, help="CIFAR-10's training set, as an .npz file")
        parser.add_argument("--steps", type=int, default=125)
        parser.add_argument("--seeds", type=int, default=3)
        parser.add_argument("--only", nargs="+", choices=arms, default=arms)
        self.options = parser.parse_args()
        keep_freed_memory()
        with tempfile.TemporaryDirectory() as folder:
            cimc.zoo.save("resnet20", Path(folder) / "model.pt")
            source = open_source(f"{folder}/model.pt", data=[self.options.data])
        self.module = source.module
        self.data = source.data
        self.rows = defaultdict(list)
        self.batches = Draws(lambda: self.data.batch(torch.randint(len(self.data) - HELD_OUT, (BATCH,)).numpy()), EPOCH)
        (x,), self.labels = self.data.batch(np.arange(len(self.data) - HELD_OUT, len(self.data)))
        turn, zoom = torch.rand(2, len(x), generator=torch.Generator().manual_seed(0))
        turn, zoom = (turn - 0.5) * 0.35, 0.88 + 0.2 * zoom
        warps = torch.stack([turn.cos(), -turn.sin(), 0 * turn, turn.sin(), turn.cos(), 0 * turn], 1) * zoom[:, None]
        places = functional.affine_grid(warps.view(-1, 2, 3), x.shape, align_corners=False)
        self.held_out = functional.grid_sample(x, places, "bicubic", "reflection", align_corners=False).split(250)
        with torch.no_grad():
            self.wanted = torch.cat([self.module(each) for each in self.held_out])
        self.record("float", **self.measure(self.wanted))

    def compile(self, target, **options):
        return cimc.compile(self.module, target, data=self.batches, **options)

    def train(self, model, seed, recipe):
        return cimc.train(model, self.batches, recipe, epochs=self.options.steps / EPOCH, seed=seed)

    @torch.no_grad()
    def score(self, model, seed=0):
        """Each batch of 250 images runs on a chip of its own."""
        outputs = []
        for index, batch in enumerate(self.held_out):
            with cimc.programmed(model, seed=100 * seed + index):
                outputs.append(model(batch))
        return self.measure(torch.cat(outputs))

    def measure(self, outputs):
        divergence = functional.kl_div(outputs.log_softmax(1), self.wanted.softmax(1), reduction="batchmean")
        return {"accuracy": 100 * (outputs.argmax(1) == self.labels).double().mean().item(), "KL": divergence.item()}

    def record(self, arm, **figures):
        self.rows[arm].append(figures)

    def report(self):
        for arm, runs in self.rows.items():
            cells = []
            for name in runs[0]:
                values = [run[name] for run in runs]
                spread = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 else ""
                cells.append(f"{name} {statistics.fmean(values):.4g}{spread}")
            print(f"{arm}: {', '.join(cells)}")
