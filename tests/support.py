"""Targets, small models, and the arithmetic as plain loops."""

import itertools
import runpy
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import cimc
from cimc.backends import find_backend
from cimc.hardware.target import target_from
from cimc.ops.layer import Layer
from cimc.settings import merged

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data is not beside the checkout")
ENCODINGS = {
    "inputs": ["sign-magnitude", "twos-complement"],
    "cells": ["differential", "offset"],
    "conversion": ["each-pulse", "once"],
}


def chip(base="chipA", **changes):
    return target_from(merged(find_backend(base).target.model_dump(mode="json"), changes), "test")


def small_arrays(**changes):
    return chip(**merged({"array": {"rows": 16, "columns": 16}}, changes))


def lossless(**changes):
    """Converts every partial sum exactly, at 8 bits."""
    wide = {"low": 8, "high": 8, "max": 8}
    exact = {
        "adc": {"bits": 16, "levels": [1], "divisor": 1},
        "dac": {"levels": [1]},
        "precision": {"weight_bits": wide, "input_bits": wide},
        "noise": {"programming": 0.0, "read": 0.0},
    }
    return small_arrays(**merged(exact, changes))


def loop_conversion(analog, adc):
    if adc.thresholds:
        return adc.results()[sum(analog >= np.float32(threshold) for threshold in adc.thresholds)]
    least = -(2 ** (adc.bits - 1)) if adc.signed else 0
    return max(least, min(round(float(analog)), least + 2**adc.bits - 1))


def loop_tile(x, w, target, input_bits, signed, weight_bits, cell, dac_level, adc_level, copies=1, pulse_levels=()):
    """One accumulator, from lists of Python integers."""
    input_bits, weight_bits = max(input_bits, 1 + signed), max(weight_bits, 2)  # ±1 need a sign and a magnitude
    d, c, encoding, gain = target.dac.bits, target.cell.bits, target.encoding, adc_level / target.adc.divisor
    lift = 2 ** (weight_bits - 1) if encoding.cells == "offset" else 0
    cells = [(abs(weight + lift) >> cell * c & 2**c - 1) * (1 if weight + lift > 0 else -1) for weight in w]

    def partial_sum(digits):
        limit = target.dac.max_pulse or 2**30
        return sum(max(-limit, min(dac_level * digit, limit)) * each for digit, each in zip(digits, cells, strict=True))

    shifts = range(0, input_bits - signed, d)
    if signed and encoding.inputs == "twos-complement":
        low = [code & 2 ** (input_bits - 1) - 1 for code in x]
        sums = {2**s: partial_sum([each >> s & 2**d - 1 for each in low]) for s in shifts}
        sums[-(2 ** (input_bits - 1))] = partial_sum([int(code < 0) for code in x])
    else:
        sums = {
            2**s: partial_sum([(abs(code) >> s & 2**d - 1) * (1 if code > 0 else -1) for code in x]) for s in shifts
        }
    if encoding.conversion == "once":
        sums = {1: sum(place * p for place, p in sums.items())}
    acc = 0
    for pulse, (place, p) in enumerate(sums.items()):
        level = pulse_levels[pulse] if pulse_levels else adc_level
        weight = int(Fraction(16 * place * adc_level, level) + Fraction(1, 2)) if pulse_levels else place
        acc += weight * loop_conversion(np.float32(p * copies) * np.float32(level / target.adc.divisor), target.adc)
    zero = lift >> cell * c & 2**c - 1
    return (acc - round(float(np.float32(sum(x)) * np.float32(zero * dac_level * gain)))) * 2 ** (cell * c)


def loop_mvm(x, w, target, input_bits, signed, weight_bits, adc_level, dac_level):
    cells = -(-(max(weight_bits, 2) - (target.encoding.cells != "offset")) // target.cell.bits)
    tiles = np.array_split(np.arange(x.shape[1]), -(-x.shape[1] // target.array.rows))
    tiles = [
        part for rows in tiles for part in np.array_split(rows, -(-len(rows) // (target.array.active_rows or 2**16)))
    ]
    acc, widths = np.zeros((len(x), len(w)), np.int64), (input_bits, signed, weight_bits)
    for m, n, rows, cell in itertools.product(range(len(x)), range(len(w)), tiles, range(cells)):
        acc[m, n] += loop_tile(x[m, rows].tolist(), w[n, rows].tolist(), target, *widths, cell, dac_level, adc_level)
    return acc


def layers_of(model):
    return [layer for _, layer in model.graph.calls(Layer)]


def relative_error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


def engine_outputs(model, folder, *inputs):
    """Every engine's outputs for a model that was exported to `folder`."""
    named = {spec.name: each.numpy() for spec, each in zip(model.signature.inputs, inputs, strict=True)}
    with torch.no_grad():
        return {
            "graph": [each.numpy() for each in model.eval().graph(*inputs)],
            "loaded": [each.numpy() for each in cimc.load(folder).graph(*inputs)],
            "runtime": cimc.runtime.load(folder).compute(named),
            "onnx": onnxruntime.InferenceSession(folder / "model.onnx").run(None, named),
        }


def interpreted(folder, *inputs):
    """The outputs of the example that reads nothing but the program."""
    return runpy.run_path(ROOT / "examples" / "interpreter.py")["Interpreter"](folder).run(*inputs)


def assert_engines_equal(model, folder, *batches):
    cimc.export(model, folder)
    for batch in batches:
        outputs = engine_outputs(model, folder, *(batch if isinstance(batch, tuple) else (batch,)))
        assert any(each.any() for each in outputs["graph"])
        for name, found in outputs.items():
            for ours, theirs in zip(found, outputs["graph"], strict=True):
                np.testing.assert_array_equal(ours, theirs, err_msg=name, strict=True)


def settled(module, x):
    """In eval mode, with BatchNorm statistics that suit `x` and affine parameters of both signs."""
    with torch.no_grad():
        for norm in module.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
                norm.weight.uniform_(0.5, 1.5)[::3] *= -1
                norm.bias.uniform_(-0.3, 0.5)
        for _ in range(30):
            module.train()(x)
    return module.eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.conv1, self.bn1 = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.bn2(self.conv2(torch.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.fc(self.pool(torch.relu(y)).flatten(1))


def mlp():
    return nn.Sequential(
        nn.Linear(12, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 4)
    )


def assert_refused(message, call, *arguments, **options):
    with pytest.raises(cimc.CimcError, match=message):
        call(*arguments, **options)


def four_classes():
    """A float model that has learnt four classes, the batches that it learnt from, and batches that it has not seen."""
    torch.manual_seed(0)
    x = torch.cat([torch.randn(1024, 12), torch.randn(2048, 12, generator=torch.Generator().manual_seed(1))])
    y = (x[:, 0] * x[:, 1] > 0).long() + 2 * (x[:, 2:].sum(1) > 0)
    module = mlp()
    optimizer = torch.optim.Adam(module.parameters(), 0.02)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[:1024]), y[:1024], label_smoothing=0.1).backward()
        optimizer.step()
    return module.eval(), list(zip(x[:1024].split(64), y[:1024].split(64), strict=True)), [(x[1024:], y[1024:])]


def contents(folder):
    """Every file's bytes, by its path within the folder."""
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}
