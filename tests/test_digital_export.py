"""The `digital` target's model.onnx is the compiled model in a default ONNX Runtime session."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto
from torch import nn

import cimc


class Fusable(nn.Module):
    """One output for each pattern that ONNX Runtime would like to fuse."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Linear(8, 4)
        self.wide = nn.Sequential(nn.Linear(8, 64, bias=False), nn.ReLU(), nn.Linear(64, 16, bias=False))
        self.rectified = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
        self.flattened = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5))
        self.pooled = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1))

    def forward(self, x):
        return tuple(branch(x) for branch in self.children())


@pytest.mark.parametrize(
    ("input_bits", "weight_bits", "stored_as"),
    [
        (8, 8, TensorProto.UINT8),
        (8, 2, TensorProto.INT2),
        (4, 4, TensorProto.INT4),
        ("float", 8, TensorProto.UINT8),
        (8, "float", TensorProto.FLOAT),
    ],
)
def test_a_default_session_loads_the_file_and_agrees(tmp_path, input_bits, weight_bits, stored_as):
    x, widths = torch.randn(16, 3, 8, 8), {"input_bits": input_bits, "weight_bits": weight_bits}
    model = cimc.compile(Fusable().eval(), "digital", data=[x], layers={"*": widths})
    cimc.export(model, tmp_path)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    for ours, theirs in zip(model(x), found, strict=True):
        # The products are float, so a value on the edge of two codes may change one sample.
        samples_that_agree = np.isclose(theirs, ours.detach(), atol=1e-5).reshape(len(x), -1).all(1)
        assert samples_that_agree.sum() >= len(x) - 1
    file = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in file.graph.node} == {""} and not file.functions
    assert b"pkg.torch" not in file.SerializeToString()  # the exporter's notes, which name this machine's files
    assert {tensor.data_type for tensor in file.graph.initializer if len(tensor.dims) > 1} == {stored_as}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 128), nn.Linear(128, 1000, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


class Repeated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, x):
        for _ in range(4):
            x = self.layer(x).relu()
        return x


@pytest.mark.parametrize(("module", "target"), [(Tied, "digital"), (Repeated, "chipA")])
def test_past_the_limit_tensors_go_into_a_data_file_with_shared_weights_counted_as_written(
    cli, tmp_path, monkeypatch, module, target
):
    x = torch.randint(1000, (4, 5)) if module is Tied else torch.randn(8, 256)
    model, build = cimc.compile(module().eval(), target, data=[x], copies=False, quick=True), tmp_path / "build"
    np.save("x.npy", x.numpy())
    cimc.export(model, build)
    written = (build / "model.onnx").stat().st_size
    feed = {model.signature.inputs[0].name: x.numpy()}
    (wanted,) = onnxruntime.InferenceSession(build / "model.onnx").run(None, feed)

    monkeypatch.setattr("cimc.runtime.external_data._MOST_BYTES", 0.85 * written)
    assert "model.onnx.data" in cimc.export(model, build)["files"]
    assert (build / "model.onnx").stat().st_size < 0.15 * written
    assert np.array_equal(onnxruntime.InferenceSession(build / "model.onnx").run(None, feed)[0], wanted)
    run = "run", build, "--input", "x.npy", "-o", "y.npy", "--engine"
    for engine in ["onnx"] if target == "digital" else ["onnx", "runtime"]:
        assert cli(*run, engine)[0] == 0 and np.array_equal(np.load("y.npy"), wanted)

    data = build / "model.onnx.data"
    content = data.read_bytes()
    data.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "model.onnx.data is damaged" in cli(*run, "onnx")[2]
    data.unlink()
    assert "model.onnx.data is missing" in cli(*run, "onnx")[2]
    (tmp_path / "outside").write_bytes(content)
    data.symlink_to(tmp_path / "outside")
    assert "leads out of the build" in cli(*run, "onnx")[2]

    monkeypatch.setattr("cimc.runtime.external_data._MOST_BYTES", written)
    cimc.export(model, build)
    assert not list(build.glob("*.data"))
