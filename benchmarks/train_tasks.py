"""Train the float models of the zoo's tasks, and write them to models_zoo/assets in half precision.

    python benchmarks/train_tasks.py NAME... --data FOLDER...

`diffusion` trains on all of Fashion-MNIST, from the IDX files in a subfolder `fashion-mnist`. The settings are
fixed, and the test split is scored once, at the end.
"""

import argparse
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from cimc.training.memory import keep_freed_memory
from cimc.zoo import ASSETS
from cimc.zoo.tasks import task_class
from cimc.zoo.tasks.base import Task
from cimc.zoo.tasks.datasets import read_idx

# Steps and peak learning rate.
SETTINGS = {
    "diffusion": (5000, 4e-3),
    "video": (10000, 6e-3),
    "super-resolution": (4000, 2e-3),
    "detection": (4000, 6e-3),
    "keywords": (3000, 8e-3),
    "mobilenet": (3500, 8e-3),
}


def train(task: Task, steps: int, rate: float) -> torch.nn.Module:
    model = type(task).network()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, pct_start=0.15)
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    for _ in range(steps):
        (x, *others), labels = task.draw()
        with torch.autocast("cpu", torch.bfloat16, x.ndim in layouts):
            output = model(x.to(memory_format=layouts.get(x.ndim, torch.contiguous_format)), *others).float()
        usual = functional.mse_loss if labels.is_floating_point() else functional.cross_entropy
        optimizer.zero_grad()
        (task.loss or usual)(output, labels).backward()
        optimizer.step()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="+", choices=SETTINGS)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--output", type=Path, default=ASSETS)
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.names:
        torch.manual_seed(0)
        task, start = task_class(name)(options.data), time.perf_counter()
        if name == "diffusion":
            task.train = torch.tensor(read_idx(options.data[0] / "fashion-mnist", "train")[0])
        model = train(task, *SETTINGS[name]).half().float().eval()
        weights = {key: each.half() if each.is_floating_point() else each for key, each in model.state_dict().items()}
        save_file(weights, options.output / f"{name}.safetensors")
        with torch.no_grad():
            score = task.score(lambda batch, model=model: [model(*batch)])
        print(f"{name}: {task.metric} {score:.4f} {task.baselines()}, in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
