"""Random integer networks and random targets, each of which follows from a seed."""

import numpy as np
import torch
from support import ENCODINGS, chip, settled
from torch import nn

from cimc import CimcError
from cimc.backends.registry import with_changes


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def among(self, *choices):
        return choices[self(0, len(choices) - 1)]

    def chance(self, share=0.5):
        return bool(self.rng.random() < share)


class Branches(nn.Module):
    def __init__(self, join, *branches):
        super().__init__()
        self.join, self.branches = join, nn.ModuleList(branches)

    def forward(self, x):
        one, other = (each(x) for each in self.branches)
        return torch.cat([one, other], 1) if self.join == "cat" else one + other if self.join == "add" else one - other


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(list(range(2, x.ndim)))


def random_target(draw):
    while True:
        try:
            return _any_target(draw)
        except CimcError as error:
            assert "overflow" in error.message or "no room" in error.message


def _any_target(draw):
    encoding = {key: each[draw.chance(0.3)] for key, each in ENCODINGS.items()}
    unsigned = encoding == {"inputs": "twos-complement", "cells": "offset", "conversion": "each-pulse"}
    widths = [sorted(draw(2, most) for _ in range(3)) for most in (9, 10)]
    return chip(
        array={
            "rows": draw(4, 90),
            "columns": draw(2, 40),
            "gain_scope": draw.among("array", "tile"),
            "max_copies": draw.among(None, None, 1, 3),
            "max_groups": draw.among(None, None, 1, 2),
        },
        cell={"bits": draw(1, 8)},
        dac={
            "bits": draw(1, 8),
            "levels": draw.among([1], [1, 2, 3], [2, 5]),
            "max_pulse": draw(2, 300) if draw.chance() else None,
        },
        adc={
            "bits": draw(3, 8),
            "levels": {"first": 1, "last": 200},
            "divisor": 2 ** draw(6, 13) + draw.among(0, 1, 0.3),
            "signed": not (unsigned and draw.chance()),
        },
        precision={
            name: dict(zip(("low", "high", "max"), each, strict=True))
            for name, each in zip(("weight_bits", "input_bits"), widths, strict=True)
        },
        rescale={"multiplier_bits": draw(8, 24), "value_bits": draw.among(24, 24, 16, 12)},
        encoding=encoding,
    )


def random_constraints(draw, target):
    """The target with some of the constraints of real chips, and pins that use them."""
    for _ in range(20):
        plain = target.encoding.cells == "differential" and target.encoding.conversion == "each-pulse"
        bits = draw(2, 4)
        changes = {
            "array": {"active_rows": draw(3, 30) if draw.chance(0.4) else None},
            "cell": {"side_by_side": draw.chance(0.4)},
            "adc": {"columns": draw(1, 4), "gain_per": draw.among("tile", "pulse", "column") if plain else "tile"},
        }
        if draw.chance(0.3):
            thresholds = np.cumsum(draw.rng.uniform(1.5, 6, 2**bits - 1))
            changes["adc"] |= {
                "bits": bits,
                "thresholds": (thresholds - thresholds.mean() * target.adc.signed).tolist(),
            }
        kinds = {"fine": {"cell": {"bits": draw(1, 4)}, "array": {"rows": draw(9, 70), "per_chip": 3}}}
        try:
            changed = with_changes(target, changes | {"kinds": kinds}, "test")
        except CimcError as error:
            assert "overflow" in error.message or "no room" in error.message
            continue
        choices = {"array_kind": "fine"}, {"weight_bits": 1}, {"input_bits": 1}, {"replicas": 3}, {"placed": "array"}
        return changed, {"layers": {"*": draw.among(*choices), "0": draw.among(*choices)}}
    return target, {}


def random_network(draw):
    """A module and a batch for it. The module holds only what must fold to integers."""
    rank = draw.among(0, 1, 2, 2, 2, 3)
    x = torch.randn(6, draw.among(1, 3, 4, 6), *(draw(5, 7 if rank == 3 else 10) for _ in range(rank)))
    x = x.abs() if draw.chance(0.2) else x * draw.among(0.01, 1, 1, 300)

    def of_rank(name):
        return getattr(nn, f"{name}{rank or 1}d")

    def layer(channels, out, keeps_size):
        groups = draw.among(*(each for each in range(1, 7) if not (channels % each or out % each)))
        kernel, settings = tuple(draw(1, 3) for _ in range(rank)), {"groups": groups, "bias": draw.chance()}
        if not rank:
            product = nn.Linear(channels, out, settings["bias"])
        elif keeps_size:
            product = of_rank("Conv")(channels, out, kernel, padding="same", dilation=draw(1, 2), **settings)
        elif draw.chance(0.15):
            product = of_rank("ConvTranspose")(channels, out, kernel, draw(1, 2), **settings)
        else:
            mode = draw.among("zeros", "zeros", "zeros", "replicate")
            product = of_rank("Conv")(channels, out, kernel, draw(1, 2), draw(1, 2), padding_mode=mode, **settings)
        after = [of_rank("BatchNorm")(out)] * draw(0, 1) + [draw.among(nn.ReLU, nn.ReLU, nn.ReLU6)()] * draw(0, 1)
        return nn.Sequential(product, *after)

    network = nn.Sequential(layer(x.shape[1], draw.among(4, 6, 8, 12), False))
    for _ in range(draw(0, 2)):
        channels = network(x).shape[1]
        out, kind = draw.among(2, 4, 6, 12, 18), draw.among("layer", "add", "sub", "cat")
        if kind == "layer":
            network.append(layer(channels, out, False))
        elif draw.chance():
            network.append(Branches(kind, layer(channels, channels, True), nn.Identity()))
        else:
            network.append(Branches(kind, layer(channels, out, True), layer(channels, out, True)))
        if rank and min(network(x).shape[2:]) > 2 and draw.chance():
            pool = of_rank(draw.among("MaxPool", "AvgPool"))
            network.append(pool(draw(2, 3), draw(1, 2), draw(0, 1), ceil_mode=draw.chance()))
    if draw.chance(0.8):
        network.append(draw.among(nn.Flatten(), Mean()) if rank else nn.Dropout(0.2))
        network.append(nn.Linear(network(x).shape[1], draw(1, 9)))
    return settled(network, x), x


def random_digital_options(draw, module):
    """A target without arrays, and options that give each layer widths of its own, or leave a side of it float."""
    widest = draw.among(8, 8, 8, 12)
    widths = {"low": 4, "high": 8, "max": widest}
    target = chip("digital", precision={"weight_bits": widths, "input_bits": widths})
    layers = {
        name: {side: draw.among(2, 4, 8, 8, draw(2, widest), "float") for side in ("input_bits", "weight_bits")}
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
    }
    return target, {"layers": layers, "quantize_outputs": draw.chance(0.2)}
