import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx_cases import CASES, export, graph_model, keras_like, weights
from onnxruntime import quantization
from PIL import Image
from support import ROOT, assert_refused, layers_of, lossless, mlp, relative_error, settled
from torch import nn

import cimc
from cimc.frontend.model_file import load_model
from cimc.frontend.onnx_import.operators import OPERATORS, Operator

SHARED = ROOT.parent / "shared" / "models" / "onnx"
slow = pytest.mark.slow


def float_graph(source, **options):
    """The captured model, with its layers found and nothing quantized."""
    return cimc.compile(source, "chipA", stop_after="canonicalize", **options)


def run(model, *arrays):
    session = onnxruntime.InferenceSession(model if isinstance(model, Path) else model.SerializeToString())
    return session.run(None, {each.name: array for each, array in zip(session.get_inputs(), arrays, strict=True)})


def exports():
    quick = {("encoder", False, 14, "1"), ("listener", False, 14, "1")}
    ways = [(False, 11, "free"), (False, 14, "1"), (False, 20, "free"), (True, 18, "1"), (True, 23, "free")]
    cases = [(name, *way) for name in CASES for way in ways if (name, way[1]) != ("encoder", 11)]
    cases += [("detector", False, 17, "4"), ("listener", False, 17, "4")]
    return [pytest.param(*case, marks=() if case in quick else slow) for case in cases]


@pytest.mark.parametrize(("name", "dynamo", "opset", "batch"), exports())
def test_what_pytorch_exports_comes_back_at_any_batch_and_at_the_free_sizes(tmp_path, name, dynamo, opset, batch):
    kind, made, layers = CASES[name]
    module, example = kind().eval(), made(2 if batch == "free" else int(batch), 10)
    # The new exporter fixes the length of a recurrent layer's sequence.
    free = range(0 if batch != "free" else 1 if dynamo and name == "listener" else 2 if name != "detector" else 4)
    free = [axis for axis in free if (name, axis) != ("detector", 1)]
    model = float_graph(
        export(module, example, tmp_path / "m.onnx", dynamo, free, opset_version=opset), input_shape=example.shape
    )
    assert len(layers_of(model)) == layers and not cimc.summary(model)["notes"]
    # The old exporter writes the example's length into torch's attention.
    resizes = len(free) > 1 and (dynamo or name != "encoder")
    for x in (made(1, 10), made(5, 14 if resizes else 10)):
        torch.testing.assert_close(model(x), module(x), rtol=1e-4, atol=1e-4)
    if not free:
        assert_refused("has shape", model, made(1, 14))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "resnet20"])
def test_zoo_models_come_back_equal(tmp_path, name, dynamo):
    cimc.zoo.save(name, tmp_path / "zoo.pt")
    loaded = load_model(tmp_path / "zoo.pt", zoo=cimc.zoo.architectures())
    x = torch.rand(5, *loaded.inputs[0].shape[1:])
    imported = cimc.import_model(export(loaded.module, x[:1], tmp_path / "m.onnx", dynamo))
    torch.testing.assert_close(imported(x), loaded.module(x), rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_file_gives_the_build_that_its_pytorch_model_gives(tmp_path, name):
    cimc.zoo.save(name, tmp_path / "zoo.pt")
    module, x = cimc.import_model(tmp_path / "zoo.pt"), torch.rand(32, 1, 28, 28)
    file = export(module, x[:1], tmp_path / "m.onnx", do_constant_folding=False)
    ours, theirs = (cimc.compile(each, "chipA", data=[x], copies=False, quick=True) for each in (file, module))
    assert torch.equal(ours(x), theirs(x))


def test_a_tensorflow_style_file_compiles_trains_and_runs_under_its_own_names(cli):
    onnx.save(file := keras_like(), "net.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(24, 10, 10, 3), dtype=np.uint8)
    np.savez("last.npz", x=pixels, y=np.arange(24) % 4)
    np.save("first.npy", pixels.transpose(0, 3, 1, 2))
    Path("pictures").mkdir()
    for index, picture in enumerate(pixels):
        Image.fromarray(picture).save(f"pictures/{index:02}.png")
    options = "--normalize", "imagenet", "--data", "last.npz", "--quick", "--no-copies", "--new-task", "--json"
    summary = json.loads(cli("compile", "net.onnx", "--target", "chipB", *options)[1])
    assert [layer["name"] for layer in summary["layers"]] == ["model/conv2d/Conv2D", "model/dense/MatMul"]
    assert (summary["inputs"], summary["outputs"]) == ({"serving_default_x:0": "float32[?,10,10,3]"}, ["Identity:0"])

    build = Path("build/net-chipB")
    model = cimc.load(build)
    x = ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    wanted = np.concatenate([run(file, sample[None])[0] for sample in x])
    np.testing.assert_allclose(model.reference(torch.tensor(x))[0].detach(), wanted, atol=1e-4)
    assert all(layer.bias is not None for layer in layers_of(model))
    compiled = model(**{"serving_default_x:0": torch.tensor(x)}).detach().numpy()
    stock = onnxruntime.InferenceSession(build / "model.onnx").run(["Identity:0"], {"serving_default_x:0": x})
    np.testing.assert_array_equal(stock[0], compiled)
    for data in ("last.npz", "first.npy", "pictures"):
        np.testing.assert_allclose(cimc.read_data(model, data).batch(np.arange(24))[0][0], x, atol=1e-5)

    model.train()(torch.tensor(x)).square().sum().backward()
    assert all(layer.weight.grad.any() and layer.bias.grad.any() for layer in layers_of(model))


def test_several_inputs_and_outputs_go_by_name_and_masks_do_not_train():
    file = graph_model(
        """net (float[1, N, 4] x, float[2, 1, 4] state) => (float[1, N, 4] mixed, float[2, 1, 4] next) {
            gained = Mul(x, gain)
            kept = Mul(gained, mask)
            mean = ReduceMean <axes = [0]> (state)
            mixed = Add(kept, mean)
            next = Tanh(state)
        }""",
        gain=weights(4),
        mask=np.float32([1, 0, 1, 1]),
    )
    module, x, state = cimc.import_model(file), torch.randn(3, 7, 4), torch.randn(2, 3, 4)
    assert [tuple(parameter.shape) for parameter in module.parameters()] == [(4,)]
    found = module(state=state, x=x)
    for index in range(3):
        mixed, following = run(file, x[index, None].numpy(), state[:, index, None].numpy())
        np.testing.assert_allclose(found["mixed"][index].detach(), mixed[0], atol=1e-6)
        np.testing.assert_allclose(found["next"][:, index], following[:, 0], atol=1e-6)
    assert_refused("takes the inputs x, state", module, x)
    assert_refused("has no input y", cimc.import_model, file, ["y=1,5,4", "state=2,1,4"])
    assert_refused(r"takes x as \[1, N, 4\]", cimc.import_model, file, ["x=1,5,3", "state=2,1,4"])
    assert cimc.import_model(file, "x=1,5,4").specs[0].shape == (1, 5, 4)


def test_samples_that_depend_on_each_other_keep_their_batch_size():
    module = cimc.import_model(graph_model("net (float[4, 3] x) => (float[4, 3] y) { y = Softmax <axis = 0> (x) }"))
    assert "batch size stays" in module.notes[0]
    torch.testing.assert_close(module(x := torch.randn(4, 3)), x.softmax(0))
    assert_refused("has shape", module, x[:2])


def test_batch_norm_and_ties_train_as_in_pytorch(tmp_path):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.body = nn.Embedding(20, 12), nn.Sequential(mlp(), nn.Linear(4, 12))

        def forward(self, tokens):
            return self.body(self.words(tokens).mean(1)) @ self.words.weight.T

    tokens = torch.randint(20, (16, 3))
    module = settled(Tied(), tokens)
    imported = cimc.import_model(export(module, tokens[:1], tmp_path / "m.onnx", do_constant_folding=False))
    for each in (module, imported):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        each.train()(tokens).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(imported.eval()(tokens), module.eval()(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", ["uint8", "int8 by channel", "dynamic", "operators"])
def test_quantized_files_become_their_float_model(tmp_path, form):
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Flatten())
    module, x = module.append(nn.Linear(72, 4)), 10 * torch.randn(16, 3, 8, 8)
    file, quantized = export(module, x[:1], tmp_path / "m.onnx"), tmp_path / "q.onnx"

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(x.numpy())

        def get_next(self):
            return None if (sample := next(self.remaining, None)) is None else {"input.1": sample[None]}

    unsigned = {"activation_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(file, quantized, weight_type=quantization.QuantType.QUInt8)
    elif form == "operators":
        quantization.quantize_static(file, quantized, Samples(), quantization.QuantFormat.QOperator, **unsigned)
        return assert_refused(r"does not import: QLinearConv(.|\n)*QDQ format", cimc.import_model, quantized)
    else:
        options = unsigned if form == "uint8" else {"per_channel": True}
        quantization.quantize_static(file, quantized, Samples(), **options)
        assert not {"Relu", "Clip"} & {node.op_type for node in onnx.load(quantized).graph.node}
    imported = cimc.import_model(quantized)
    assert 0 < relative_error(imported(x), module(x)) < 0.02 and "quantized" in imported.notes[0]
    assert sum(map(torch.numel, imported.parameters())) == sum(map(torch.numel, module.parameters()))


def test_external_data_is_read_from_the_models_folder_only(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path, x = folder / "m.onnx", np.ones((1, 10, 10, 3), np.float32)
    wanted = run(file := keras_like(), x)[0]
    onnx.save(file, path, save_as_external_data=True, location="m.data", size_threshold=100)
    np.testing.assert_allclose(cimc.import_model(path)(torch.tensor(x)).detach(), wanted, atol=1e-5)
    assert_refused("without its external data", cimc.import_model, onnx.load(path, load_external_data=False))

    (linked := tmp_path / "snapshot").mkdir()  # as in the hub's cache
    for name in ("m.onnx", "m.data"):
        (linked / name).symlink_to(folder / name)
    assert cimc.import_model(linked / "m.onnx").specs[0].name == "serving_default_x:0"

    content = (folder / "m.data").read_bytes()
    (folder / "m.data").write_bytes(content[:-1])
    assert_refused("m.data ends before the tensor", cimc.import_model, path)
    (folder / "m.data").unlink()
    assert_refused("m.data, which is missing", cimc.import_model, path)
    (tmp_path / "m.data").write_bytes(content)
    (folder / "m.data").symlink_to(tmp_path / "m.data")
    assert_refused("outside its folder", cimc.import_model, path)
    for location in ("../m.data", str(tmp_path / "m.data")):
        file = onnx.load(path, load_external_data=False)
        for tensor in file.graph.initializer:
            for entry in tensor.external_data[:1]:
                entry.value = location
        path.write_bytes(file.SerializeToString())
        assert_refused("outside its folder", cimc.import_model, path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("z = Det(x) y = NonZero(z)", r"does not import: Det \(node z\), NonZero \(node y\)"),
        ("y = com.microsoft.FastGelu(x)", "does not import: com.microsoft.FastGelu"),
        ("z, y = Dropout(x)", "the Dropout node z has 2 results"),
        (
            "z = ArgMax <axis = 1, keepdims = 0> (x) t = Mul(z, zero) y = Unsqueeze(x, t)",
            "`axes` that is computed from",
        ),
        ("y = Add(x, nothing)", "ONNX Runtime cannot load"),
        ("y = Reshape(x, five)", "ONNX Runtime cannot"),
    ],
)
def test_unsupported_and_broken_graphs_are_refused_by_name(body, message):
    file = graph_model(f"net (float[1, 4] x) => (y) {{ {body} }}", zero=[0], five=[5])
    assert_refused(message, cimc.import_model, file)


def test_damaged_files_get_an_error_or_load(cli):
    content, random = keras_like().SerializeToString(), np.random.default_rng(0)
    for end in (3, 100, len(content) // 2, len(content) - 1):
        Path("m.onnx").write_bytes(content[:end])
        status, _, err = cli("compile", "m.onnx", "--target", "chipA")
        assert status == 2 and "m.onnx is cut short or damaged" in err
    refused = 0
    for place in [*random.integers(4, 600, 100), *random.integers(-120, 0, 40)]:  # the nodes, and the inputs
        damaged = bytearray(content)
        damaged[place] ^= 1 << random.integers(8)
        Path("m.onnx").write_bytes(damaged)
        try:
            cimc.import_model("m.onnx")
        except cimc.CimcError:
            refused += 1
    assert refused > 100


def test_an_import_that_differs_from_onnx_runtime_is_refused(monkeypatch):
    leaky = Operator(lambda x: nn.functional.leaky_relu(x), "broadcast", OPERATORS["Relu"].parameters)
    monkeypatch.setitem(OPERATORS, "Relu", leaky)
    file = graph_model("net (float[N, 40] x) => (float[N, 40] y) { y = Relu(x) }")
    assert_refused(r"differs from ONNX Runtime: its output y is \d.*% off", cimc.import_model, file)


def test_older_opsets_half_precision_and_branches_on_sizes_load(tmp_path):
    module, x = mlp().eval(), torch.randn(3, 12)
    torch.testing.assert_close(cimc.import_model(export(module, x, tmp_path / "m", opset_version=9))(x), module(x))
    half = graph_model("net (float16[N, 4] x) => (y) { y = MatMul(x, w) }", w=(w := np.float16(weights(4, 2))))
    torch.testing.assert_close(cimc.import_model(half)(x[:, :4]), x[:, :4] @ torch.tensor(w).float())
    branching = graph_model(
        """net (float[N, M] x) => (y) {
            sizes = Shape(x) length = Gather(sizes, one) long = Greater(length, one)
            y = If(long) <
                then_branch = a () => (float[N, M] rising) { rising = CumSum(x, one) },
                else_branch = b () => (float[N, M] flat) { flat = Neg(x) }
            >
        }""",
        one=1,
    )
    for given in (x, x[:, :1]):
        np.testing.assert_allclose(cimc.import_model(branching)(given), run(branching, given.numpy())[0], atol=1e-6)


@slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the MLPerf Tiny files")
@pytest.mark.parametrize(("name", "shape"), [("resnet8", (3, 32, 32)), ("deepautoencoder", (640,))])
def test_mlperf_tiny_files_compile_train_and_export(tmp_path, name, shape, any_weights_gain):
    file, x = SHARED / f"{name}.onnx", torch.rand(32, *shape)
    model = cimc.compile(file, lossless(), data=[x], copies=False, quick=True)
    wanted = np.concatenate([run(file, sample[None].numpy())[0] for sample in x])
    np.testing.assert_allclose(model.reference(x)[0].detach(), wanted, rtol=1e-3, atol=1e-3)
    assert [layer["placed"] for layer in cimc.summary(model)["layers"]] == ["array"] * 10
    before = layers_of(model)[0].weight.clone()
    cimc.train(model, [x, x], epochs=1, build=tmp_path)
    assert not torch.equal(layers_of(model)[0].weight, before)
    np.testing.assert_allclose(run(tmp_path / "model.onnx", x.numpy())[0], model.eval()(x).detach(), atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["model.onnx", "model_quantized.onnx"])
def test_a_sentence_encoder_from_optimum_takes_texts_of_any_length(tmp_path, name):
    hub, repository = pytest.importorskip("huggingface_hub"), "Xenova/all-MiniLM-L6-v2"
    try:
        for each in ("tokenizer.json", "tokenizer_config.json", "config.json", "onnx/model.onnx", f"onnx/{name}"):
            file = Path(hub.hf_hub_download(repository, each))
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    (tmp_path / "texts.txt").write_text("A short one.\nAnd a sentence that is a good deal longer than that.\n")
    model = float_graph(file)
    inputs, _ = cimc.read_data(model, tmp_path / "texts.txt").batch(np.arange(2))
    assert len(layers_of(model)) == 36 and not inputs[1].all()
    wanted = run(file.with_name("model.onnx"), *(each.numpy() for each in inputs))[0]
    assert relative_error(model(*inputs)[inputs[1] == 1], torch.tensor(wanted)[inputs[1] == 1]) < (
        0.2 if "quantized" in name else 1e-4
    )


@slow
def test_padding_from_arithmetic_on_sizes_and_lengths_of_sequences_stay_free(tmp_path):
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm = nn.Conv1d(3, 4, 3, 2), nn.LSTM(4, 5, bidirectional=True)

        def forward(self, x, lengths):
            size = torch.as_tensor(x.shape[2])
            total = (((size / 2).ceil() - 1) * 2 + 3 - size).clamp(min=0).long()  # TensorFlow's "same", as timm has it
            steps = self.conv(nn.functional.pad(x, [total // 2, total - total // 2])).permute(2, 0, 1)
            output, (last, _) = self.lstm(nn.utils.rnn.pack_padded_sequence(steps, lengths, enforce_sorted=False))
            return nn.utils.rnn.pad_packed_sequence(output)[0].sum(0)[:, :5] + last.sum(0)

    module, axes = Padded().eval(), {"x": {0: "batch", 2: "time"}, "lengths": {0: "batch"}}
    example, options = (torch.randn(2, 3, 9), torch.tensor([3, 5])), {"input_names": list(axes), "dynamic_axes": axes}
    with pytest.warns():  # of the old exporter
        torch.onnx.export(module, example, tmp_path / "m.onnx", dynamo=False, **options)
    model = float_graph(tmp_path / "m.onnx")
    for time in (11, 14):
        inputs = torch.randn(3, 3, time), torch.tensor([2, 6, 4])
        torch.testing.assert_close(model(*inputs), module(*inputs))
