"""cimc's `digital` target beside Brevitas (`pip install brevitas`), at the same widths, batches, loss and steps.

    python benchmarks/against_brevitas.py --data cifar10-train.npz --seeds 1

Both keep the first and the last layer at 8 bits. Brevitas has learned per-channel weight scales and learned input
scales, started from the least squared error and a percentile, and the better of two learning rates.
"""

import copy

import torch
from brevitas import nn as qnn
from brevitas.graph.calibrate import calibration_mode
from brevitas.quant import Int8ActPerTensorFloat, Int8WeightPerChannelFloatMSE, Uint8ActPerTensorFloat
from short_runs import EPOCH, Study
from torch import nn
from torch.nn import functional

from cimc.training.feed import augmented
from cimc.training.recipe import Augmentation

study = Study(__doc__, ["4", "2"])


def in_brevitas(bits):
    model = copy.deepcopy(study.module)
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        width = 8 if name in ("conv1", "fc") else bits
        settings = {
            "bias": False,
            "weight_quant": Int8WeightPerChannelFloatMSE,
            "weight_scaling_impl_type": "parameter_from_stats",
            "weight_bit_width": width,
            "input_quant": Int8ActPerTensorFloat if name == "conv1" else Uint8ActPerTensorFloat,
            "input_bit_width": width,
            "input_high_percentile_q": {2: 97.0, 4: 99.9, 8: 99.999}[width],
        }
        if isinstance(layer, nn.Linear):
            twin = qnn.QuantLinear(layer.in_features, layer.out_features, **settings)
        else:
            twin = qnn.QuantConv2d(
                layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding, **settings
            )
        twin.weight.data.copy_(layer.weight)
        model.set_submodule(name, twin)
    with torch.no_grad(), calibration_mode(model):
        for _ in range(8):
            model(*study.batches.draw()[0])
    return model.to(memory_format=torch.channels_last)


def train(model, rate):
    optimizer = torch.optim.Adam(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, study.options.steps, pct_start=0.03)
    for _ in range(study.options.steps // EPOCH):
        for (x,), labels in study.batches:
            x = augmented(x, Augmentation(flip=True)).contiguous(memory_format=torch.channels_last)
            with torch.no_grad():
                teacher = (study.module(x) / 2).softmax(1)
            output = model(x)
            distilled = 4 * functional.kl_div((output / 2).log_softmax(1), teacher, reduction="batchmean")
            optimizer.zero_grad()
            (0.9 * distilled + 0.1 * functional.cross_entropy(output, labels)).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return study.measure(torch.cat([model.eval()(batch) for batch in study.held_out]))


for bits in map(int, study.options.only):
    for seed in range(study.options.seeds):
        model = study.compile("digital", weight_bits=bits, input_bits=bits)
        study.train(model, seed, {})
        study.record(f"W{bits}A{bits}, cimc", **study.score(model))
        torch.manual_seed(seed)
        runs = [train(in_brevitas(bits), rate) for rate in {4: (1e-4, 5e-4), 2: (1e-3, 4e-3)}[bits]]
        study.record(f"W{bits}A{bits}, Brevitas", **max(runs, key=lambda run: run["accuracy"]))
study.report()
