"""The trainable graph, a loaded build, the runtime and stock ONNX Runtime give the same bits."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from support import (
    Residual,
    assert_engines_equal,
    chip,
    layers_of,
    loop_tile,
    lossless,
    relative_error,
    settled,
    small_arrays,
)
from torch import nn
from torch.nn import functional as F

import cimc


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    torch.manual_seed(0)
    x, folder = torch.randn(16, 3, 8, 8), tmp_path_factory.mktemp("residual") / "build"
    model = cimc.compile(settled(Residual(), x), small_arrays(), data=[x])
    cimc.export(model, folder)
    return model, folder, x


def test_split_layers_with_different_gains_at_any_size(residual):
    model, folder, x = residual
    assert len({(tile.dac_level, tile.adc_level) for tile in layers_of(model)[1].tiles()}) > 1
    assert_engines_equal(model, folder, x, x[:1], torch.randn(3, 3, 11, 5), 50 * x)


def test_onnx_has_custom_ops_with_bodies_and_no_paths(residual):
    proto = onnx.load(residual[1] / "model.onnx")
    onnx.checker.check_model(proto)
    called = [(node.op_type, node.overload) for node in proto.graph.node if node.domain == "ai.cimc"]
    assert [name for name, _ in called if name in ("Conv", "Linear")] == ["Conv", "Conv", "Conv", "Linear"]
    assert set(called) == {(each.name, each.overload) for each in proto.functions}
    assert b".py" not in proto.SerializeToString()


def test_the_runtime_imports_no_torch(residual):
    model, folder, x = residual
    np.save(folder.parent / "x.npy", x.numpy())
    code = "import sys, cimc, numpy as np; print(cimc.runtime.load('build').run(np.load('x.npy')).tolist())"
    code += "; sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder.parent, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == model(x).tolist()


def test_a_device_of_plain_loops_agrees(residual):
    class Loops:
        def __init__(self):
            self.cells = {}

        def program(self, array, tile, cells):
            self.cells[array] = cells.T.tolist()

        def multiply(self, array, tile, codes, input_bits, signed):
            gains = input_bits, signed, 4, 0, tile.dac_level, tile.adc_level, tile.copies
            return np.array(
                [[loop_tile(x, w, model.graph.target, *gains) for w in self.cells[array]] for x in codes.tolist()]
            )

    model, folder, x = residual
    x = x[:1, :, :3, :4]
    assert cimc.runtime.load(folder, Loops()).run(x.numpy()).tolist() == model(x).tolist()


def test_the_simulators_noise_is_like_the_graphs(residual):
    model, folder, x = residual
    ideal, session = model(x).detach(), cimc.runtime.load(folder)
    ours, theirs = [], []
    for seed in range(30):
        with cimc.programmed(model, seed), torch.no_grad():
            ours.append(relative_error(model(x), ideal))
        session.attach(cimc.runtime.Simulator(model.graph.target, seed))
        theirs.append(relative_error(torch.from_numpy(session.run(x.numpy())), ideal))
    assert np.mean(theirs) == pytest.approx(np.mean(ours), rel=0.25) and len(set(theirs)) == 30


def test_tiles_in_the_graph_and_the_program(tmp_path):
    x = torch.randn(4, 4, 6, 6)
    model = cimc.compile(nn.Conv2d(4, 20, 3).eval(), small_arrays(), data=[x])
    assert_engines_equal(model, tmp_path, x)
    plan = json.loads((tmp_path / "program.json").read_text())
    found = [
        [tile[key] for key in ("row", "rows", "column", "columns")]
        for array in plan["arrays"]
        for tile in array["tiles"]
    ]
    assert found == [[row, 12, column, 10] for row in (0, 12, 24) for column in (0, 10)]
    assert len((tmp_path / "mapping.csv").read_text().splitlines()) == 1 + 6
    # Rows go by kernel position, then by channel: the second tile holds the kernel's second line.
    (layer,) = layers_of(model)
    codes = (layer.weight / layer.weight_quantizer.step().view(-1, 1, 1, 1)).round().clamp(-7, 7)
    cells = cimc.runtime.Program.read(tmp_path).tensors[plan["arrays"][2]["tiles"][0]["cells"]]
    assert cells.tolist() == codes[:10, :, 1].permute(2, 1, 0).flatten(0, 1).tolist()


class Everything(nn.Module):
    """Each op that must fold to integers."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = (
            nn.Conv2d(3, 6, 3, padding=1),
            nn.Conv2d(6, 3, 1),
            nn.Conv2d(6, 3, 3, padding=1),
        )
        self.input_norm, self.norm, self.late = nn.BatchNorm2d(3), nn.BatchNorm2d(6), nn.BatchNorm2d(9)
        self.inner, self.last = nn.Conv2d(9, 4, 1), nn.Conv2d(4, 7, 1)
        self.drop, self.fc = nn.Dropout(0.3), nn.Linear(7 * 6, 3)

    def forward(self, x):
        y = self.first(self.input_norm(x))
        z = F.relu(self.norm(y))
        y = torch.cat([torch.cat([self.left(z), self.right(z)], 1) + y, x], 1)
        y = F.relu6(self.late(F.avg_pool2d(y, 3, 2, 1, ceil_mode=True, count_include_pad=False)))
        y = self.last(F.max_pool2d(F.relu(self.inner(F.interpolate(y, scale_factor=2))), 2))
        return self.fc(self.drop(F.adaptive_avg_pool2d(F.avg_pool2d(y, 2, 1, 1), (2, 3)).flatten(1))), y.mean((2, 3)), y


@pytest.mark.parametrize("options", [{}, {"quantize_outputs": True}])
@pytest.mark.slow_after(1)
def test_every_integer_op_is_exact_and_close_to_float(tmp_path, options):
    x = torch.randn(32, 3, 10, 10)
    module = settled(Everything(), x)
    model = cimc.compile(module, lossless(), data=[x], **options)
    for batch in (x, torch.randn(2, 3, 13, 16)):
        assert all(
            relative_error(ours, theirs) < 0.05 for ours, theirs in zip(model(batch), module(batch), strict=True)
        )
    if options:  # a rounded output joins float operators, so only closeness is promised
        cimc.export(model, tmp_path)
        assert (
            relative_error(torch.from_numpy(cimc.runtime.load(tmp_path).run(x.numpy())["output_0"]), model(x)[0]) < 0.01
        )
    else:
        assert_engines_equal(model, tmp_path, x, torch.randn(2, 3, 13, 16))


def test_halves_give_the_same_codes_in_every_engine(tmp_path):
    module = nn.Linear(1, 15, bias=False).eval()
    module.weight.data = torch.arange(-7.0, 8)[:, None]
    x = torch.arange(-254.0, 255)[:, None] / 2
    model = cimc.compile(
        module,
        chip(adc={"levels": [1], "divisor": 2}, dac={"levels": [1]}, array={"max_copies": 1}),
        data=[x],
        reconstruct=False,
    )
    (layer,) = layers_of(model)
    layer.weight_quantizer.log_step.data.zero_()
    layer.source.log_step.data.zero_()
    assert model(torch.ones(1, 1)).tolist() == [[2 * round(weight / 2) for weight in range(-7, 8)]]
    assert_engines_equal(model, tmp_path, x)
