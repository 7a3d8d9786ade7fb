"""Progressive QAT, the KL loop, gradient redirection and bit-aligned training in a training loop of your own."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import cimc


def fashion(split: str) -> DataLoader:
    with tempfile.TemporaryDirectory() as folder:
        cimc.zoo.save_data(f"fashion-mnist-{split}", Path(folder) / "data.npz")
        arrays = dict(np.load(Path(folder) / "data.npz"))
    return DataLoader(TensorDataset(torch.tensor(arrays["x"]) / 255, torch.tensor(arrays["y"])), 100, shuffle=True)


def update(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor) -> None:
    optimizer.zero_grad()
    functional.cross_entropy(model.train()(x), y).backward()
    optimizer.step()


torch.manual_seed(0)
train, test = fashion("train"), fashion("test")
module = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = torch.optim.Adam(module.parameters(), 2e-3)
for _ in range(8):
    for x, y in train:
        update(module, optimizer, x, y)

model = cimc.compile(module, "chipA", data=train)
optimizer = torch.optim.Adam(model.parameters(), 3e-4)  # it holds the steps and the gains too

# QAT: widths fall from 8 bits to the plan in the first epoch, while the noise rises.
cimc.start_qat(model)
schedule = cimc.ProgressiveSchedule(model, steps=len(train))
redirection = cimc.Redirection(model)
loop = cimc.KLLoop(model, train, redirection=redirection)
for _ in range(3):
    for x, y in train:
        update(model, optimizer, x, y)
        schedule.step()
    redirection.probe(lambda x=x, y=y: functional.cross_entropy(model(x), y))
    redirection.end_epoch()
    loop.step()

# BAT: from here on, every forward pass is the chip's own arithmetic.
cimc.map_to_chip(model, train)
for _ in range(3):
    for x, y in train:
        update(model, optimizer, x, y)

result = cimc.evaluate(model, test)
print(f"float {result['float']:.1%}, on {result['trials']} noisy chips {result['mean']:.1%}")
cimc.export(model, "build/own-loop")
