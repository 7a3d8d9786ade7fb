import enum
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from onnx_cases import CASES
from support import Residual, assert_refused, layers_of, mlp, settled
from torch import nn

import cimc

pytestmark = pytest.mark.filterwarnings("ignore")  # of torch.jit
slow = pytest.mark.slow


class Layout(enum.Enum):
    FLAT = "flat"
    STACKED = "stacked"


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.gain = nn.ModuleList([mlp(), nn.Linear(4, 4)]), torch.rand(4)
        self.layout = Layout.FLAT

    def features(self, x):
        for block in self.blocks:
            x = block(x)
        return x.flatten(1) if self.layout == Layout.FLAT else x[None]

    def forward(self, x, repeats: int = 2):
        x = self.features(x)
        parts: list[torch.Tensor] = []
        while len(parts) < repeats:
            parts.append(x.double().float() * self.gain + len(parts))
        with torch.no_grad():
            fixed = x.view(x.size(0) * 2, -1)
        return {"joined": torch.cat(parts[::-1], 1), "fixed": fixed}


def saved(script, path):
    torch.jit.save(script, path)
    return path


@pytest.mark.parametrize(
    ("name", "scripted"),
    [
        ("listener", False),
        *(pytest.param(name, False, marks=slow) for name in ("detector", "encoder")),
        *(pytest.param(name, True, marks=slow) for name in ("encoder", "listener")),
    ],
)
def test_traced_and_scripted_models_come_back_at_any_size(tmp_path, name, scripted):
    kind, made, layers = CASES[name]
    module, example = kind().eval(), made(1, 10)
    script = torch.jit.script(module) if scripted else torch.jit.trace(module, example, check_trace=False)
    options = {"example_inputs": example} if scripted else {}
    model = cimc.compile(saved(script, tmp_path / "m.pt"), "chipA", stop_after="canonicalize", **options)
    assert len(layers_of(model)) == layers and not cimc.summary(model)["notes"]
    for x in (example, made(5, 14)):
        torch.testing.assert_close(model(x), module(x), rtol=1e-4, atol=1e-4)


def test_a_scripted_model_keeps_its_call_its_names_and_its_train_mode(tmp_path):
    module, x = Branching(), torch.randn(8, 12)
    imported = cimc.import_model(saved(torch.jit.script(module), tmp_path / "m.pt"))
    assert imported.state_dict().keys() == module.state_dict().keys()
    for each in (module, imported):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each.train()(x)["joined"].square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(imported.eval()(x, repeats=3), module.eval()(x, repeats=3))
    model = cimc.compile(imported, "chipA", x, stop_after="canonicalize")
    assert [layer.name for layer in layers_of(model)] == ["blocks.0.0", "blocks.0.3", "blocks.0.5", "blocks.1"]
    torch.testing.assert_close(model(x=x[:3]), module(x[:3]))


@slow
def test_a_trace_compiles_to_the_bits_of_its_module_even_from_train_mode(tmp_path):
    x = torch.rand(16, 3, 8, 8)
    module = settled(Residual(), x)
    file = saved(torch.jit.trace(module.train(), x[:2], check_trace=False), tmp_path / "m.pt")
    ours, theirs = (cimc.compile(each, "chipA", data=[x], copies=False, quick=True) for each in (file, module.eval()))
    assert [layer.name for layer in layers_of(ours)] == ["stem.0", "conv1", "conv2", "fc"]
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_fused_attention_in_a_trace_is_written_out(tmp_path, norm_first):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, padding):
            x = self.block(x, src_key_padding_mask=padding if norm_first else None)
            return self.attention(x, x, x, key_padding_mask=padding)

    module, inputs = Attending().eval(), (torch.randn(3, 5, 8), torch.arange(5) > torch.tensor([[4], [1], [2]]))
    with torch.no_grad():
        trace = torch.jit.trace(module, inputs, check_trace=False)
    assert "_transformer_encoder_layer_fwd" in trace.block.code and "_native_multi_head" in trace.attention.code
    torch.testing.assert_close(cimc.import_model(saved(trace, tmp_path / "m.pt"))(*inputs), module(*inputs))


def edited(path, suffix, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, change(content) if name.endswith(suffix) else content)
    return path


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('torch.save(input, "touched")', "the operator save"),
        ('torch.from_file("touched", True, 4)', "the operator from_file"),
        ('open("touched", "w")', "a call of open"),
        ('__import__("pathlib").Path("touched").touch()', "a call of __import__"),
        ("input.__class__", "the attribute __class__"),
        ("self._parameters", "has no attribute _parameters"),
        ("ops.torchvision.nms(input)", "a call of ops.torchvision.nms"),
        ("import os", "the statement `import os`"),
        ("self.weight = input", "a change of self.weight"),
        ("while True: pass", "a loop of more than"),
    ],
)
def test_code_that_is_no_graph_is_refused_and_has_no_effect(cli, monkeypatch, line, message):
    monkeypatch.setattr("cimc.frontend.torchscript.interpreter._MOST_STEPS", 1000)
    path = saved(torch.jit.script(nn.Linear(4, 4)), Path("m.pt"))
    edited(path, ".py", lambda code: code.replace(b"    return ", f"    {line}\n    return ".encode()))
    assert_refused(message, cimc.compile, path, "chipA", input_shape=(1, 4))
    assert not Path("touched").exists()


def test_other_pickles_own_restoring_and_damage_are_refused(cli):
    class Touching:
        def __reduce__(self):
            return open, ("touched", "w")

    def fresh():
        return saved(torch.jit.script(nn.Linear(4, 4)), Path("m.pt"))

    assert_refused(
        "holds _?io.open", cimc.import_model, edited(fresh(), "data.pkl", lambda _: pickle.dumps(Touching()))
    )
    for suffix in ("data.pkl", "data/0", ".py"):
        halved = edited(fresh(), suffix, lambda content: content[: len(content) // 2 - 1])
        assert_refused("damaged TorchScript file|without a forward", cimc.import_model, halved)
    assert_refused("restores its state by code", cimc.import_model, saved(torch.jit.script(Restoring()), "m.pt"))
    assert not Path("touched").exists()


class Restoring(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def __getstate__(self):
        return 1, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        torch.save(torch.ones(1), "touched")
        self.training = state[1]
