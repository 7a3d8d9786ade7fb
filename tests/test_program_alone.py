"""The deployment IR holds all that a chip needs: plain loops over its two files give the runtime's bits."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from support import assert_engines_equal, chip, loop_tile
from torch import nn

import cimc


def computed_from_program(folder, x, target):
    """For a chain of linear layers whose weights take one cell."""
    program = json.loads((folder / "program.json").read_text())
    tensors = safetensors.numpy.load_file(folder / "program.safetensors")
    tiles = [tile for array in program["arrays"] for tile in array["tiles"]]
    for [key] in program["schedule"]:
        layer = program["layers"][key]
        bits, signed, rescale = layer["input_bits"], layer["signed"], program["rescales"][layer["rescale"]]
        if layer["input_factors"]:
            x = x * tensors[layer["input_factors"]].ravel()
        greatest = 2 ** (bits - signed) - 1
        codes = np.rint(x / np.float32(layer["input_step"])).clip(-greatest * signed, greatest).astype(int)
        if layer["zero_points"]:
            codes, bits, signed = codes - tensors[layer["zero_points"]], bits + 1, True
        multiplier, offset, shift = (
            tensors[f"{layer['rescale']}.{name}"] for name in ("multiplier", "offset", "shift")
        )
        total = np.tile(offset, (len(x), 1)).astype(object)
        for tile in (tile for tile in tiles if tile["layer"] == key):
            cells, gains = tensors[tile["cells"]], (tile["dac_level"], tile["adc_level"], tile["copies"])
            for sample, held in np.ndindex(len(x), tile["columns"]):
                copy, column = divmod(held, tile["columns"] // tile["column_copies"])
                inputs = codes[sample, tile["row"] : tile["row"] + tile["rows"]].tolist()
                acc = loop_tile(inputs, cells[:, held].tolist(), target, bits, signed, layer["weight_bits"], 0, *gains)
                column += tile["column"]
                total[sample, column] += acc * int(multiplier[tile["part"] + copy, column])
        shift = shift.astype(object)
        rounded = ((total + 2**shift // 2) // 2**shift).astype(np.int64).clip(rescale["low"], rescale["high"])
        x = (rounded * np.float32(rescale["step"])).astype(np.float32)
    return x, program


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
    found, program = computed_from_program(tmp_path / "build", x[:8].numpy(), target)
    first = next(iter(program["layers"].values()))
    assert first[key] and first["column_copies"] == 3
    np.testing.assert_array_equal(found, cimc.runtime.load(tmp_path / "build").run(x[:8].numpy()))
