"""Every layer of torch.nn compiles, trains and exports, with options drawn at random.

The layers run side by side in a few models. By default these hold the layers for which cimc has code of its own. Any
`--cases` above 16 draws every layer for a chip and again for `digital`, once for each 500 cases.
"""

import copy
import math

import onnxruntime
import pytest
import torch
from support import assert_engines_equal, assert_refused, lossless, relative_error
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_layers import CHANNELS, FUNCTIONS, LAYERS, NO_LAYERS, Options, drawn

import cimc

PACKS = 12
ALWAYS = {
    "chip": "Bilinear Embedding EmbeddingBag InstanceNorm3d MaxUnpool1d RReLU antialiased cdist cumprod median_along",
    "digital": "AdaptiveMaxPool2d FractionalMaxPool2d TransformerEncoder Upsample pool_over_a_text",
}
TARGETS = {"chip": lossless(array={"rows": 128, "columns": 64, "per_chip": 256}), "digital": "digital"}


class Member(nn.Module):
    """A layer, whose first input comes from a layer on the arrays or straight from the model's input."""

    def __init__(self, case, draw):
        super().__init__()
        self.case, self.layer, self.stem = case, case.layer, None
        first = self.case.inputs(2, 0)[0]
        if first.is_floating_point() and draw.random() < 0.3:
            self.stem = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)[first.ndim - 2](CHANNELS, CHANNELS, 1)

    def forward(self, x, *others):
        # Some layers work in place.
        results = self.case.call(self.layer, self.stem(x) if self.stem else x.clone(), *others)
        return [each for each in tree_leaves(results) if each is not None]


class Pack(nn.ModuleDict):
    def forward(self, inputs):
        return {name: member(*inputs[name]) for name, member in self.items()}

    def inputs(self, batch, growth):
        return {name: member.case.inputs(batch, growth) for name, member in self.items()}


def pytest_generate_tests(metafunc):
    if "names" not in metafunc.fixturenames:
        return
    cases = [pytest.param(names.split(), 0, target, id=target) for target, names in ALWAYS.items()]
    if (count := metafunc.config.getoption("cases")) > 16:
        cases = [
            pytest.param([*LAYERS, *FUNCTIONS][pack::PACKS], seed, target, id=f"{target}-{seed}-{pack}")
            for seed, target in enumerate(list(TARGETS) * math.ceil(count / 500), 1)
            for pack in range(PACKS)
        ]
    metafunc.parametrize(("names", "seed", "target"), cases)


def test_the_table_has_every_layer_of_torch():
    classes = {name for name, kind in vars(nn).items() if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert {name for name in classes if "Loss" not in name} - NO_LAYERS == set(LAYERS)


def differences(what, ours, theirs, tolerance, skipped=()):
    """A line for each layer whose results differ by more than `tolerance`; for those `skipped`, only in shape."""
    for name in theirs:
        for one, other in zip(ours[name], theirs[name], strict=True):
            if one.shape != other.shape or one.dtype != other.dtype:
                yield f"{what} of {name}: {one.dtype}{list(one.shape)} for {other.dtype}{list(other.shape)}"
            elif name not in skipped:
                error, size = (one.double() - other.double()).norm(), other.double().norm()
                if not error <= tolerance * size + 1e-5:
                    yield f"{what} of {name}: off by {error / size:.2g}"


def trained_once(model, inputs):
    """Train mode's outputs, from one seed, and the gradients of the inputs."""
    inputs = {name: (x.clone().requires_grad_(x.is_floating_point()), *rest) for name, (x, *rest) in inputs.items()}
    torch.manual_seed(1)
    outputs = model.train()(inputs)
    floats = [each for each in tree_leaves(outputs) if each.requires_grad]
    sum((each * torch.arange(each.numel()).sin().view(each.shape)).sum() for each in floats).backward()
    return outputs, {name: [x.grad for x in own[:1] if x.grad is not None] for name, own in inputs.items()}


def faults_of(names, seed, target, folder):
    torch.manual_seed(seed)
    module = Pack({name: Member(drawn(name, seed), Options(f"stem {name} {seed}")) for name in names}).eval()
    example, other_sizes = module.inputs(3, 0), module.inputs(2, 3)
    model = cimc.compile(module, target, data=[{"inputs": example}], reconstruct=False)
    cimc.export(model, folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    # The float graph shows what capture made of the layers, without the chip's errors.
    in_float = copy.deepcopy(model)
    in_float.graph = in_float.reference.requires_grad_()
    by_chance = [name for name in names if module[name].case.random_in_eval]
    for inputs in (example, other_sizes):
        yield from differences("eval mode", in_float(inputs), module(inputs), 1e-4, by_chance)
        outputs, tensors = model(inputs), model.signature.flatten((inputs,), {})
        feed = {spec.name: each.numpy() for spec, each in zip(model.signature.inputs, tensors, strict=True)}
        found = model.signature.result.fill(map(torch.tensor, session.run(None, feed)))
        # Between two layers, an operator that differs in its last digit can flip a code.
        yield from differences("the export", found, outputs, 5e-3)
    ours, theirs = (trained_once(each, other_sizes) for each in (in_float, module))
    yield from differences("train mode", ours[0], theirs[0], 1e-4)
    # torch's own backward of CrossMapLRN2d is not quite that of its forward.
    yield from differences("the gradient", ours[1], theirs[1], 1e-3, ["CrossMapLRN2d"])
    cumulative = [name for name in names if getattr(module[name].layer, "momentum", 0) is None]  # cimc takes 0.1
    after = in_float.eval()(example), module.eval()(example)
    yield from differences("eval mode after a step", *after, 1e-4, by_chance + cumulative)
    trained_once(model, example)
    for name, parameter in model.named_parameters():
        if not name.endswith(("log_step", "log_dac", "log_adc")) and parameter.grad is None:
            yield f"{name} has no gradient"
        elif parameter.grad is not None and not parameter.grad.isfinite().all():
            yield f"the gradient of {name} is not finite"


@pytest.mark.filterwarnings("ignore")  # torch's advice on the options that are drawn
@pytest.mark.slow
def test_layers_compile_train_and_export(tmp_path, names, seed, target):
    assert list(faults_of(names, seed, TARGETS[target], tmp_path)) == []


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.linear(x))


def test_an_operator_that_onnx_lacks_is_refused_at_compile():
    x = torch.randn(8, 4)
    assert_refused(r"aten\.lgamma.* in 0, which ONNX", cimc.compile, nn.Sequential(Call(torch.lgamma)), "digital", x)
    assert cimc.compile(Call(torch.atan), "digital", data=[x])(x).shape == (8, 4)


def test_a_convolution_and_a_pooling_take_any_length(tmp_path):
    module = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 2, 1)).eval()
    model = cimc.compile(module, lossless(), data=[torch.randn(32, 3, 12)])
    batches = [torch.randn(2, 3, length) for length in (20, 4, 13)]
    assert_engines_equal(model, tmp_path, *batches)
    assert relative_error(model(batches[0]), module(batches[0])) < 0.05


def test_a_transformer_takes_a_mask_as_an_input():
    module = nn.Transformer(8, 2, 1, 1, 8, dropout=0.0, batch_first=True).eval()
    x, causal = torch.randn(4, 5, 8), nn.Transformer.generate_square_subsequent_mask(5)
    model = cimc.compile(module, "chipA", {"src": x, "tgt": x, "tgt_mask": causal}, stop_after="canonicalize")
    for mask in (causal, causal.T):
        torch.testing.assert_close(model(x, x, tgt_mask=mask), module(x, x, tgt_mask=mask))
