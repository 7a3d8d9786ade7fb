"""Train the zoo's Fashion-MNIST models, and write them and the data slices to models_zoo/assets.

    python benchmarks/train_zoo.py [--data FOLDER] [--output FOLDER] [--score-only]

The settings are fixed, and the test split is scored once, after the last epoch.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from cimc import zoo
from cimc.zoo.tasks.datasets import read_idx

EPOCHS = {"mlp": 8, "cnn": 3}
BATCH = 128
SLICES = {"train": 5000, "test": 1000}  # the first images of each official split


def train(model: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=epochs * -(-len(x) // BATCH))
    model.train().to(memory_format=torch.channels_last)  # pooling is several times faster on a CPU
    for _ in range(epochs):
        for indices in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the zoo's Fashion-MNIST models.")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the IDX files")
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "models_zoo" / "assets")
    parser.add_argument("--score-only", action="store_true", help="score the saved weights, and write nothing")
    options = parser.parse_args()
    torch.set_num_threads(1)

    splits = {split: read_idx(options.data, split) for split in SLICES}
    if not options.score_only:
        options.output.mkdir(parents=True, exist_ok=True)
        for split, count in SLICES.items():
            x, y = splits[split]
            np.savez_compressed(options.output / f"fashion-mnist-{split}.npz", x=x[:count], y=y[:count])

    for entry in zoo.entries():
        if entry.name not in EPOCHS:
            continue
        tensors = {
            split: (torch.from_numpy(entry.normalization.apply(x, "x")), torch.from_numpy(y))
            for split, (x, y) in splits.items()
        }
        torch.manual_seed(0)
        model = zoo.architectures()[entry.name]()
        file = options.output / f"{entry.name}.safetensors"
        if not options.score_only:
            start = time.perf_counter()
            train(model, *tensors["train"], EPOCHS[entry.name])
            print(f"{entry.name}: trained in {time.perf_counter() - start:.0f} s")
            save_file({key: value.flatten().view(value.shape) for key, value in model.state_dict().items()}, file)
        model.load_state_dict(load_file(file))
        model.eval()
        images, labels = tensors["test"]
        with torch.no_grad():
            right = (torch.cat([model(batch).argmax(1) for batch in images.split(500)]) == labels).float()
        print(f"{entry.name}: {right.mean():.2%} on the test split, {right[: SLICES['test']].mean():.2%} on its slice")


if __name__ == "__main__":
    main()
