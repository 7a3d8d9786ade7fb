"""The deployment IR holds all that a chip needs: the example interpreter gives the runtime's bits from it."""

import json

import numpy as np
import pytest
import torch
from support import assert_engines_equal, chip, interpreted
from torch import nn

import cimc


def with_outlier_channel():
    x = torch.randn(256, 40)
    x[:, 3] *= 40
    module = nn.Sequential(nn.Linear(40, 12), nn.ReLU(), nn.Linear(12, 4))
    module[0].weight.data[:, 3] /= 40
    return module, x


def with_large_means():
    return nn.Sequential(nn.Linear(40, 12), nn.ReLU(), nn.Linear(12, 4)), 3 + torch.rand(256, 40)


@pytest.mark.parametrize(("make", "key"), [(with_outlier_channel, "input_factors"), (with_large_means, "zero_points")])
def test_the_program_alone_gives_the_bits_of_every_engine(tmp_path, make, key):
    (module, x), target = make(), chip(array={"rows": 32, "columns": 32})
    pins = {"*": {"input_bits": 4}, "0": {"column_copies": 3}}
    model = cimc.compile(module.eval(), target, data=[x], layers=pins, quick=True)
    assert_engines_equal(model, tmp_path / "build", x[:8])
    (found,) = interpreted(tmp_path / "build", x[:8].numpy())
    program = json.loads((tmp_path / "build" / "program.json").read_text())
    first = next(iter(program["layers"].values()))
    assert first[key] and first["column_copies"] == 3
    np.testing.assert_array_equal(found, cimc.runtime.load(tmp_path / "build").run(x[:8].numpy()))
