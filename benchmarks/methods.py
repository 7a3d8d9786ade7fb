"""Compares the training methods at equal cost, over whole epochs of CIFAR-10 and several seeds.

    python benchmarks/methods.py --data cifar10-train.npz --out build/methods

The network is a ResNet-8 that works at half the resolution, so that an epoch takes half a minute and there is little
redundancy to hide an error in. It is trained here. Defaults are chosen from these runs, so they never see the test
split: they are scored on the last 5,000 training images, which neither the float model nor any run has seen.

Each run is added to OUT/runs.jsonl as it ends, and a later call goes on from there.
"""

import argparse
import copy
import json
import statistics
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import cimc
from cimc.hardware.target import target_from
from cimc.training.feed import augmented
from cimc.training.memory import keep_freed_memory
from cimc.training.recipe import Augmentation
from cimc.training.validation import Score
from cimc.zoo.networks import BasicBlock

SCORED, FLOAT_EPOCHS = 5000, 8
QAT = {"stages": {"qat": 1.0, "bat": 0.0}, "qat": {"ramp": 0.0}, "rgr": {"strength": 0.0}}
# For each arm: its mapping, and its changes to the default recipe. The loop is off unless an arm says otherwise.
ARMS = {
    "STE": ("W2A2", QAT),
    "RGR, residual": ("W2A2", QAT | {"rgr": {"form": "residual"}}),
    "RGR, curvature": ("W2A2", QAT | {"rgr": {"form": "curvature"}}),
    "RGR, threshold": ("W2A2", QAT | {"rgr": {"form": "threshold"}}),
    "STE, twice as long": ("W2A2", QAT | {"epochs": 2}),
    "the same with the KL loop": ("W2A2", QAT | {"epochs": 2, "kl": {"enabled": True, "patience": 1}}),
    "uniform weights": ("W3A4", QAT),
    "LGVR weights": ("W2/4A4", QAT),
    "3 bits from the start, twice as long": ("W3A3", QAT | {"epochs": 2}),
    "noise-only QAT": ("chipA, LGVR", QAT),
    "BAT with the identity gradient": ("chipA, LGVR", {"bat": {"gradient": "identity"}}),
    "BAT": ("chipA, LGVR", {}),
    "BAT, uniform inputs": ("chipA, uniform", {}),
    "BAT, the search's inputs": ("chipA, search", {}),
}

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--data", type=Path, required=True, help="CIFAR-10's training set, as an .npz file")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=1, help="twice as many for the KL loop, which acts between them")
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--only", nargs="*", choices=ARMS, default=ARMS)
options = parser.parse_args()
options.out.mkdir(parents=True, exist_ok=True)
keep_freed_memory()
Score.gains_on = lambda *_: True  # a method that loses must show it, and not go back to its start

stored = np.load(options.data)
pictures, labels = (torch.tensor(stored["x"]) / 255 - 0.473) / 0.251, torch.tensor(stored["y"]).long()
training = DataLoader(TensorDataset(pictures[:-SCORED], labels[:-SCORED]), 128, shuffle=True, drop_last=True)


@cache
def float_model():
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = BasicBlock(16, 16, 1), BasicBlock(16, 32, 2), BasicBlock(32, 64, 2)
    module, saved = (
        nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        options.out / "float.pt",
    )
    if not saved.exists():
        optimizer = torch.optim.AdamW(module.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, FLOAT_EPOCHS * len(training))
        for x, y in (batch for _ in range(FLOAT_EPOCHS) for batch in training):
            x = augmented(x, Augmentation(flip=True)).contiguous(memory_format=torch.channels_last)
            optimizer.zero_grad()
            functional.cross_entropy(module(x), y).backward()
            optimizer.step()
            schedule.step()
        torch.save(module.state_dict(), saved)
    module.load_state_dict(torch.load(saved))
    return module.eval()


def digital(weights, inputs):
    """Widths come through the target, since those from options are pinned against the loop."""
    widths = {"weight_bits": weights, "input_bits": inputs}
    precision = {name: {"low": low, "high": high, "max": 8} for name, (low, high) in widths.items()}
    return target_from({"name": "digital", "precision": precision}, "the benchmark")


def threshold_for_half(model, cost):
    """The LGVR above which the inner layers have as nearly as possible half of some cost."""
    inner = cimc.summary(model)["layers"][1:-1]
    half = sum(layer[cost] for layer in inner) / 2
    thresholds = [0.999 * layer["lgvr"] for layer in inner]
    return min(thresholds, key=lambda least: abs(sum(each[cost] for each in inner if each["lgvr"] > least) - half))


@cache
def compiled(mapping):
    def with_options(target, **settings):
        sample = zip(pictures[:512].split(128), labels[:512].split(128), strict=True)
        return cimc.compile(float_model(), target, data=list(sample), quick=True, **settings)

    match mapping:
        case "W2A2":
            return with_options(digital((2, 2), (2, 2)))
        case "W3A3":
            return with_options(digital((3, 3), (3, 3)))
        case "W3A4":
            return with_options(digital((3, 3), (4, 4)))
        case "W2/4A4":
            return with_options(digital((2, 4), (4, 4)), threshold=threshold_for_half(compiled("W3A4"), "weights"))
        case "chipA, uniform":
            return with_options("chipA", copies=False, input_bits=5)
        case "chipA, LGVR":
            return with_options("chipA", copies=False, threshold=threshold_for_half(compiled("chipA, uniform"), "macs"))
    energy = cimc.summary(compiled("chipA, uniform"))["cost"]["energy_pj"]
    return with_options("chipA", copies=False, budget=f"energy={energy / 1e6}uJ")


@torch.no_grad()
def scores(model):
    """Each batch of 250 images runs on a chip of its own."""
    ours, theirs = [], []
    for chip, batch in enumerate(pictures[-SCORED:].split(250)):
        with cimc.programmed(model, seed=chip):
            ours.append(model.eval()(batch).log_softmax(1))
        theirs.append(float_model()(batch).log_softmax(1))
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    hits = [100 * (each.argmax(1) == labels[-SCORED:]).double().mean().item() for each in (ours, theirs)]
    divergence = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True).item()
    return {"accuracy": hits[0], "KL": divergence, "float": hits[1]}


@cache
def untrained(mapping):
    return scores(compiled(mapping))["accuracy"]


def costs(model):
    summary = cimc.summary(model)
    inner = summary["layers"][1:-1]
    found = {
        name: statistics.fmean([layer[name] for layer in inner], [layer[weight] for layer in inner])
        for name, weight in (("weight_bits", "weights"), ("input_bits", "macs"))
    }
    return found | ({"µJ": summary["cost"]["energy_pj"] / 1e6} if summary["arrays"] else {})


def run(arm, seed):
    mapping, changes = ARMS[arm]
    model = copy.deepcopy(compiled(mapping))
    epochs = options.epochs * changes.get("epochs", 1)
    log = cimc.train(model, training, {"kl": {"enabled": False}} | changes, epochs=epochs, seed=seed)
    angles = {key: statistics.fmean(each[key] for each in log) for key in log[0] if key.startswith("direction_error")}
    return {
        "untrained": untrained(mapping),
        **scores(model),
        **costs(model),
        "mean loss": statistics.fmean(each["loss"] for each in log),
        **angles,
    }


record = options.out / "runs.jsonl"
record.touch()
for seed in range(options.seeds):
    for arm in options.only:
        if not any((arm, seed) == tuple(json.loads(line)[:2]) for line in record.read_text().splitlines()):
            line = json.dumps([arm, seed, run(arm, seed)])
            with record.open("a") as file:
                print(line, file=file)
for arm in ARMS:
    if runs := [figures for name, _, figures in map(json.loads, record.read_text().splitlines()) if name == arm]:
        columns = {name: [figures[name] for figures in runs] for name in runs[0]}
        cells = (
            f"{name} {np.mean(values):.4g} ± {np.std(values, ddof=len(runs) > 1):.2g}"
            for name, values in columns.items()
        )
        print(f"{arm}, {len(runs)} seeds: {', '.join(cells)}")
