"""An export is refused unless its model.onnx is the compiled model, and a right one never is."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from support import assert_refused, mlp, relative_error
from torch import nn

import cimc
from cimc.api.export_example import runnable_example
from cimc.backends import Backend
from cimc.ir.model import evaluating
from cimc.runtime.onnx_file import write_model


@dataclass(frozen=True, kw_only=True)
class Planted(Backend):
    """Writes a given file, or none."""

    file: onnx.ModelProto | None

    def emit(self, model, folder):
        if self.file:
            write_model(self.file, folder)


def export_as(file, model, folder):
    model.backend = Planted(model.graph.target, file=file)
    return cimc.export(model, folder)


def last_node(file, op_type):
    return [node for node in file.graph.node if node.op_type == op_type][-1]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("integer") / "build"
    cimc.export(cimc.compile(mlp().eval(), "chipA", data=[300 * torch.randn(64, 12)]), folder)
    return folder


def off_by_one_unit(file):
    constants = {tensor.name: tensor for tensor in file.graph.initializer}
    offset, shift = (constants[name] for name in last_node(file, "Rescale").input[2:4])
    moved = numpy_helper.to_array(offset) + 2 ** numpy_helper.to_array(shift)
    offset.CopyFrom(numpy_helper.from_array(moved, offset.name))


def unloadable(file):
    last_node(file, "Mul").op_type = "Multiply"


def with_another_output(file):
    file.graph.output.append(helper.make_empty_tensor_value_info(last_node(file, "Rescale").output[0]))


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (off_by_one_unit, "not the compiled model: output differs in 16 of 16 values"),
        (unloadable, "cannot load model.onnx"),
        (with_another_output, r"it gives float32\[4, 4\], float32\[4, 4\], and the model float32\[4, 4\]"),
    ],
)
def test_a_faulty_file_is_refused_and_the_old_build_stays(build, plant, message):
    before, file = contents(build.parent), onnx.load(build / "model.onnx")
    plant(file)
    assert_refused(message, export_as, file, cimc.load(build), build)
    assert contents(build.parent) == before


def test_a_backend_may_write_no_file_or_one_for_its_own_runtime(build, tmp_path):
    assert "model.onnx" not in export_as(None, cimc.load(build), tmp_path)["files"]
    file = onnx.load(build / "model.onnx")
    last_node(file, "Mul").domain = file.producer_name = "vendor"
    file.opset_import.append(helper.make_opsetid("vendor", 1))
    assert "model.onnx" in export_as(file, cimc.load(build), tmp_path)["files"]


def test_the_check_ignores_the_callers_chip_and_keeps_the_random_state(build, tmp_path):
    model, file = cimc.load(build), onnx.load(build / "model.onnx")
    state = torch.get_rng_state()
    with cimc.programmed(model, seed=1), torch.autocast("cpu"):
        export_as(file, model, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_example_uses_the_codes_that_calibration_chose(build):
    with evaluating(model := cimc.load(build)):
        (x,), _ = runnable_example(model)
    assert 150 < x.std() < 900


class Deep(nn.Module):
    """Wide enough that last digits flip some codes, and deep enough that the flips spread."""

    def __init__(self):
        super().__init__()
        self.embedding, self.recurrent = nn.Embedding(50, 64), nn.GRU(64, 64, batch_first=True)
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(5))

    def forward(self, tokens):
        x = self.recurrent(self.embedding(tokens))[0]
        for block in self.blocks:
            x = nn.functional.layer_norm(nn.functional.gelu(block(x)), [64])
        return x


@pytest.mark.parametrize("target", ["chipB", "digital"])
def test_flipped_codes_raise_no_alarm_and_hide_no_wrong_operator(tmp_path, target):
    model = cimc.compile(Deep().eval(), target, data=[torch.randint(50, (4, 12))], weight_bits=8, input_bits=8)
    cimc.export(model, tmp_path)

    # An engine whose last digits are much worse than ONNX Runtime's.
    file = onnx.load(tmp_path / "model.onnx")
    for node in file.graph.node:
        if node.op_type == "LayerNormalization":
            scale = numpy_helper.from_array(np.full(64, 1 + 5e-5, np.float32), node.name + "/scale")
            file.graph.initializer.append(scale)
            node.input[1] = scale.name
    with evaluating(model), torch.random.fork_rng():
        torch.manual_seed(0)
        (tokens,), (expected,) = runnable_example(model)
    assert tokens.unique().numel() > 20
    (found,) = onnxruntime.InferenceSession(file.SerializeToString()).run(None, {"tokens": tokens.numpy()})
    assert relative_error(torch.from_numpy(found), expected) > 2e-3
    export_as(file, model, tmp_path)

    # In the middle of the model, a LayerNorm that is 1% off.
    scale = next(tensor for tensor in file.graph.initializer if tensor.name.endswith("/scale"))
    scale.CopyFrom(numpy_helper.from_array(np.full(64, 1.01, np.float32), scale.name))
    assert_refused(r"first codes to differ are those of blocks\.1", export_as, file, model, tmp_path)


class Unstable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 40)

    def forward(self, x, mask):
        scores = self.layer(x.log()).masked_fill(mask, 0.0).relu()
        return scores.topk(30).indices, scores + torch.randn_like(scores)


def test_ties_in_a_sort_random_numbers_and_a_narrow_domain_raise_no_alarm(tmp_path):
    inputs = torch.rand(16, 8), torch.rand(16, 40) < 0.5
    model = cimc.compile(Unstable().eval(), "chipA", inputs, data=[dict(zip(("x", "mask"), inputs, strict=True))])
    with evaluating(model):
        assert runnable_example(model)[0][0].min() >= 0
    assert "model.onnx" in cimc.export(model, tmp_path)["files"]
