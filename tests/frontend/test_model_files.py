import argparse
import io
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from cimc import zoo
from cimc.errors import CimcError
from cimc.frontend.model_file import load_model
from cimc.zoo.networks import CNN, MLP

NET = """
import enum, functools, torch
from os import system
from torch import nn
from sibling_blocks import Block

class Size(enum.Enum):
    SMALL = 1

def double(module, inputs, output):
    return 2 * output

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.size, self.squash, self.step = Block(), Size.SMALL, torch.tanh, self.shift
        self.activation = functools.partial(nn.functional.leaky_relu, negative_slope=0.3)
        self.block.register_forward_hook(double)

    def shift(self, x):
        return x + 1

    def forward(self, x):
        return self.step(self.squash(self.activation(self.block(x))))

def needs_width(width):
    pass

def not_a_model():
    return 3

print("imported")
"""
BLOCKS = """
from torch import nn

class Block(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
"""


def load(path, **options):
    return load_model(str(path), zoo=zoo.architectures(), **options)


def saved(content, folder, **options):
    torch.save(content, folder / "моя модель.PT", **options)
    return folder / "моя модель.PT"


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A user's net.py, and a model that it made while it ran as __main__."""
    (tmp_path / "net.py").write_text(NET)
    (tmp_path / "sibling_blocks.py").write_text(BLOCKS)
    with monkeypatch.context() as patch:
        main = type(sys)("__main__")
        patch.syspath_prepend(tmp_path)
        patch.setitem(sys.modules, "__main__", main)
        exec(NET, vars(main))
        model = main.Net()
        torch.save(model, tmp_path / "whole.pt")
    del sys.modules["sibling_blocks"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "net.py", model
    sys.modules.pop("sibling_blocks", None)


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (CNN, (2, 1, 28, 28)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8, activation="gelu"), (2, 3, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 8), (2, 3, 8)),
        (lambda: nn.GRU(4, 4), (2, 3, 4)),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), (2, 4)),
        (lambda: nn.DataParallel(nn.Linear(4, 4)), (2, 4)),
    ],
)
def test_a_whole_model(build, shape, tmp_path):
    model, x = build(), torch.randn(shape)
    loaded = load(saved(model, tmp_path))
    torch.testing.assert_close(loaded.module(x), model.eval()(x))
    assert (loaded.name, loaded.inputs) == ("моя модель", None)
    assert not isinstance(loaded.module, nn.DataParallel)


def test_half_precision_becomes_float32(tmp_path):
    assert load(saved(nn.Linear(2, 2).half(), tmp_path)).module.weight.dtype == torch.float32


def test_own_classes(script, tmp_path, capsys):
    (code, model), x = script, torch.randn(2, 4)
    with pytest.raises(CimcError, match=r"(?s)__main__\.Net.*--code"):
        load(tmp_path / "whole.pt")
    capsys.readouterr()
    torch.testing.assert_close(load(tmp_path / "whole.pt", code=code).module(x), model(x))
    torch.testing.assert_close(load(saved(model.state_dict(), tmp_path), code=code, arch="Net").module(x), model(x))
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {f"module._orig_mod.{key}": value for key, value in state.items()},
        lambda state: {"state_dict": {f"net.{key}": value for key, value in state.items()}},
        lambda state: {"model": state, "best": np.float64(1), "args": argparse.Namespace(out=Path()), "ema": {}},
        lambda state: {"weights": state, "history": np.ones(3), "epoch": 3},
        lambda state: {key: value for key, value in state.items() if "num_batches" not in key},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_state_dicts(wrap, zipped, tmp_path):
    state = CNN().state_dict()
    path = saved(wrap(state), tmp_path, _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load(path, arch="cnn").module.state_dict(), state)


def test_safetensors_under_any_name(tmp_path):
    state = MLP().state_dict()
    safetensors.torch.save_file(state, tmp_path / "weights.bin")
    torch.testing.assert_close(load(tmp_path / "weights.bin", arch="cimc.zoo.networks:MLP").module.state_dict(), state)


@pytest.mark.parametrize(
    ("arch", "message"),
    [
        (None, "without their architecture"),
        ("cnn", r"lacks conv1\.weight.*adds fc3\.weight.*fc1\.weight is \[128, 784\]"),
        ("Nett", "did you mean Net"),
        ("no_such_package:Net", "No module named"),
        ("torch.nn:Linaer", "did you mean Linear"),
        ("needs_width", "without arguments"),
        ("not_a_model", "returned a int"),
    ],
)
def test_wrong_architectures(arch, message, script, tmp_path):
    with pytest.raises(CimcError, match=message):
        load(saved(MLP().state_dict(), tmp_path), code=script[0], arch=arch)


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "not a file"), ("def", "SyntaxError"), ("raise SystemExit(1)", "__name__"), ("", "does not define")],
)
def test_wrong_code(text, message, script, tmp_path):
    if text is not None:
        (tmp_path / "other.py").write_text(text)
    with pytest.raises(CimcError, match=message):
        load(tmp_path / "whole.pt", code=tmp_path / "other.py")


def test_a_pickle_runs_nothing(script, tmp_path):
    marker = tmp_path / "ran"
    for content in (Calls(os.system, f"touch '{marker}'"), Calls(exec, f"open({str(marker)!r}, 'w')")):
        with pytest.raises(CimcError, match="could run code"):
            load(saved({"model": MLP(), "extra": content}, tmp_path), code=script[0])  # net.py imports `system`
    assert not marker.exists()


def onnx_model(file):
    import onnx

    file.write(onnx.helper.make_model(onnx.helper.make_graph([], "net", [], [])).SerializeToString())


def half_of(writer):
    buffer = io.BytesIO()
    writer(buffer)
    return lambda file: file.write(buffer.getvalue()[: buffer.tell() // 2])


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (lambda file: None, "is empty"),
        (lambda file: file.write(b"<html>"), "unknown format"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (half_of(lambda file: torch.save(MLP(), file)), "cut short"),
        (half_of(lambda file: torch.save([0.5] * 99, file, _use_new_zipfile_serialization=False)), "cut short"),
        (
            half_of(lambda file: torch.save(torch.ones(999), file, _use_new_zipfile_serialization=False)),
            "save it again",
        ),
        (half_of(lambda file: file.write(safetensors.torch.save(MLP().state_dict()))), "cut short"),
        (onnx_model, "no outputs"),
        (lambda file: torch.save(torch.fx.symbolic_trace(MLP()), file), "pickled GraphModule"),
        (lambda file: pickle.dump(MLP(), file), "plain pickle"),
        (lambda file: np.savez(file, x=np.ones(2)), "--data"),
        (lambda file: torch.save(torch.ones(2), file), "holds a Tensor"),
        (lambda file: torch.save({"epoch": 1}, file), "where the weights are"),
        (lambda file: torch.save(MLP(), file, pickle_protocol=4), "pickle_protocol"),
        (lambda file: torch.save(Calls(nn.Linear, 2, 2), file), "does not load from a file"),
        (lambda file: torch.save(torch.load, file), "does not load from a file"),
        (lambda file: torch.save(Calls(getattr, MLP(), "__class__"), file), "attribute __class__"),
    ],
)
def test_files_that_are_refused(writer, message, tmp_path):
    with (tmp_path / "model.pt").open("wb") as file:
        writer(file)
    with pytest.raises(CimcError, match=message):
        load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("module", "message"), [("timm.models.resnet", "pip install timm"), ("torch._dynamo.eval_frame", "_orig_mod")]
)
def test_classes_from_elsewhere(module, message, tmp_path, monkeypatch):
    foreign = type("Foreign", (nn.Module,), {"__module__": module})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "timm", type(sys)("timm"))
        patch.setitem(sys.modules, module, argparse.Namespace(Foreign=foreign))
        path = saved(foreign(), tmp_path)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(CimcError, match=message):
        load(path)


def test_wrong_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, message in {"model.pt": "does not exist", "cnn": "cimc zoo get cnn", ".": "without config"}.items():
        with pytest.raises(CimcError, match=message):
            load(source)
    zoo.save("mlp", "model.pt")
    with pytest.raises(CimcError, match="leave out --arch"):
        load("model.pt", arch="cnn")
