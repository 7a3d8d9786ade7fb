"""Targets, small models, and the arithmetic as plain loops."""

import itertools
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import cimc
from cimc.backends import find_backend
from cimc.ops.layer import Layer
from cimc.settings import merged
from cimc.target import target_from

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference data is not beside the checkout")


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


def loop_tile(x, w, target, pulses, cell, dac_level, adc_level, copies=1):
    """One accumulator, from lists of Python integers."""
    acc, d, c = 0, target.dac.bits, target.cell.bits
    for s in range(pulses):
        p = 0
        for code, weight in zip(x, w, strict=True):
            pulse = min(dac_level * (abs(code) >> s * d & 2**d - 1), target.dac.max_pulse or 2**30)
            p += (pulse if code > 0 else -pulse) * (abs(weight) >> cell * c & 2**c - 1) * (1 if weight > 0 else -1)
        code = round(float(np.float32(p * copies) * np.float32(adc_level / target.adc.divisor)))
        acc += max(-(2 ** (target.adc.bits - 1)), min(code, 2 ** (target.adc.bits - 1) - 1)) * 2 ** (s * d + cell * c)
    return acc


def loop_mvm(x, w, target, input_bits, signed, weight_bits, adc_level, dac_level):
    pulses, cells = -(-(input_bits - signed) // target.dac.bits), -(-(weight_bits - 1) // target.cell.bits)
    tiles = np.array_split(np.arange(x.shape[1]), -(-x.shape[1] // target.array.rows))
    acc = np.zeros((len(x), len(w)), np.int64)
    for m, n, rows, cell in itertools.product(range(len(x)), range(len(w)), tiles, range(cells)):
        acc[m, n] += loop_tile(x[m, rows].tolist(), w[n, rows].tolist(), target, pulses, cell, dac_level, adc_level)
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
