"""Kinds of model, and kinds of call."""

import collections
import copy
import dataclasses
import sys

import numpy as np
import pytest
import torch
from support import (
    Residual,
    assert_engines_equal,
    chip,
    engine_outputs,
    layers_of,
    loop_mvm,
    lossless,
    mlp,
    relative_error,
    settled,
    small_arrays,
)
from torch import nn
from torch.nn import functional as F

import cimc
from cimc import CimcError


class Call(nn.Module):
    """A function of the module and one input, with the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.function(self, x)


def placements(model):
    return [(each["name"], each["placed"]) for each in cimc.summary(model)["layers"]]


def codes_of(layer, x):
    weight = layer.filters().flatten(1) / layer.weight_quantizer.step()[:, None]
    return (x / layer.source.step()).round().clamp(*layer.source.codes).long(), weight.round().clamp(
        *layer.weight_quantizer.codes
    ).long()


@pytest.mark.parametrize("size", [17, 16, 1])
def test_a_lossless_adc_gives_the_integer_product(size):
    x = torch.randn(9, size)
    (layer,) = layers_of(
        cimc.compile(nn.Linear(size, size, bias=False).eval(), lossless(array={"max_copies": 1}), data=[x])
    )
    inputs, weights = codes_of(layer, x)
    acc = layer.accumulated(layer.source(x)).double() / layer.source.step() / layer.weight_quantizer.step()
    assert torch.equal(acc.round().long(), inputs @ weights.T)


def test_linear_and_a_1x1_convolution_agree_with_the_loop_when_the_adc_clamps():
    x, linear, conv = torch.randn(6, 40), nn.Linear(40, 5, bias=False).eval(), nn.Conv2d(40, 5, 1, bias=False).eval()
    conv.weight.data = linear.weight.data[..., None, None]
    pins, target = {"*": {"dac_level": 2, "adc_level": 63}}, small_arrays()
    first, second = (
        cimc.compile(module, target, data=[each], layers=pins, copies=False)
        for module, each in ((linear, x), (nn.Sequential(conv, nn.Flatten()).eval(), x[..., None, None]))
    )
    assert torch.equal(first(x), second(x[..., None, None]))
    (layer,) = layers_of(first)
    inputs, weights = codes_of(layer, x)
    wanted = loop_mvm(inputs.numpy(), weights.numpy(), target, 8, True, 4, 63, 2)
    assert not np.array_equal(
        wanted, loop_mvm(inputs.numpy(), weights.numpy(), small_arrays(adc={"bits": 9}), 8, True, 4, 63, 2)
    )
    assert (
        first(x).double() / layer.source.step() / layer.weight_quantizer.step() / 2
    ).round().tolist() == wanted.tolist()


def sliced_in_place(self, x):
    y = self.a(x)
    y[:, :2] *= 2
    y[:, 3] = 0
    return self.b(y)


FORMS = {
    "groups": (lambda: nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 8, 1, groups=2)), (4, 6, 6), 2),
    "same": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same", dilation=(2, 1)), (2, 7, 9), 1),
    "reflect": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.Conv2d(3, 3, 3, padding=1, padding_mode="reflect")),
        (2, 7, 9),
        2,
    ),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 2), (1, 0), 2, dilation=(1, 2)), (4, 5, 4), 1),
    "3-D transposed": (
        lambda: nn.Sequential(nn.Conv3d(2, 3, 2), nn.ReLU(), nn.ConvTranspose3d(3, 2, 2, 2)),
        (2, 3, 4, 4),
        2,
    ),
    "functional": (
        lambda: Call(
            lambda self, x: F.linear(torch.addmm(self.b, x, self.a) @ self.w, self.a) @ self.a.t().t(),
            a=torch.randn(6, 5),
            b=torch.randn(5),
            w=torch.randn(5, 5),
        ),
        (6,),
        4,
    ),
    "weight on the left": (lambda: Call(lambda self, x: self.w @ x, w=torch.randn(4, 6)), (6, 3), 1),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), (3, 8), 1),
    "3-D input": (lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)), (4, 6), 2),
    "called twice": (
        lambda: Call(
            lambda self, x: self.conv(self.bn(self.conv(x)).relu()), conv=nn.Conv2d(3, 3, 3), bn=nn.BatchNorm2d(3)
        ),
        (3, 7, 7),
        2,
    ),
    "in place": (lambda: Call(sliced_in_place, a=nn.Linear(5, 6), b=nn.Linear(6, 2)), (5,), 2),
    "view and size": (
        lambda: Call(
            lambda self, x: self.fc(F.avg_pool2d(y := self.conv(x), y.size()[3]).view(x.size(0), -1)),
            conv=nn.Conv2d(2, 4, 3),
            fc=nn.Linear(4, 3),
        ),
        (2, 7, 7),
        2,
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_product_goes_on_arrays(tmp_path, form):
    build, shape, count = FORMS[form]
    x = torch.randn(24, *shape)
    module = settled(build(), x)
    model = cimc.compile(module, lossless(), data=[x])
    assert [placed for _, placed in placements(model)] == ["array"] * count
    assert model(x).shape == module(x).shape and relative_error(model(x), module(x)) < 0.04
    assert_engines_equal(model, tmp_path, x, x[:1])
    model.train()(x).square().sum().backward()
    assert all(layer.weight.grad.any() for layer in layers_of(model))


def test_groups_share_arrays():
    x, module = torch.randn(2, 8, 5, 5), nn.Conv2d(8, 8, 3, groups=8)
    assert cimc.summary(cimc.compile(module, "chipA", data=[x]))["arrays"] == 1
    assert cimc.summary(cimc.compile(module, chip(array={"max_groups": 3}), data=[x]))["arrays"] == 3


def test_attention_projections_go_on_arrays(tmp_path):
    module, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(16, 5, 8)
    with torch.no_grad():
        model = cimc.compile(module, lossless(), data=[x])
    assert placements(model) == [
        (name, "array") for name in ("self_attn.in_proj", "self_attn.out_proj", "linear1", "linear2")
    ]
    assert [each["reason"] for each in cimc.summary(model)["host_products"]] == ["a product of two activations"]
    assert "rate=0.1" in [each.details()[0] for each in model.graph.ops.values() if each.kind == "dropout_rate"]
    cimc.export(model, tmp_path)
    longer = torch.randn(1, 9, 8)
    for (found,) in engine_outputs(model, tmp_path, longer).values():
        assert relative_error(torch.from_numpy(found), module(longer)) < 0.03


def test_tied_weights_stay_tied(tmp_path):
    module = Call(
        lambda self, x: self.head(self.b(self.a(self.embed(x)))),
        embed=nn.Embedding(9, 6),
        a=nn.Linear(6, 6),
        b=nn.Linear(6, 6),
        head=nn.Linear(6, 9),
    )
    module.b.weight, module.head.weight = module.a.weight, module.embed.weight
    tokens = torch.randint(9, (4, 7))
    cimc.export(model := cimc.compile(module.eval(), lossless(), data=[tokens]), tmp_path)
    for each in (model, cimc.load(tmp_path), copy.deepcopy(model)):
        a, b, head = layers_of(each)
        assert (a.name, b.name, head.name) == ("a", "b", "head")
        assert a.weight is b.weight and head.weight is next(each.graph.tensors.parameters())
        assert relative_error(each(tokens), module(tokens)) < 0.03


@pytest.mark.parametrize(
    "drop",
    [lambda self, y: F.dropout(y, 0.5, self.training), lambda self, y: F.dropout(y, 0.5) if self.training else y],
)
def test_dropout_follows_the_mode_and_the_module_is_untouched(drop):
    module, x = Call(lambda self, x: drop(self, self.net(x)), net=mlp()).train(), torch.randn(64, 12)
    before = copy.deepcopy(module.state_dict())
    model = cimc.compile(module, lossless(), data=[x])
    assert module.training and all(torch.equal(before[key], each) for key, each in module.state_dict().items())
    assert model.training and not cimc.summary(model)["notes"]
    assert 0.35 < (model(x) == 0).float().mean() < 0.65
    assert torch.equal(model.eval()(x), model(x)) and model(x).all()


def test_a_branch_on_size_never_gives_the_other_branch_silently():
    x = torch.randn(4, 6, 3)
    even = cimc.compile(
        Call(lambda self, x: self.fc(x if x.shape[1] % 2 else -x), fc=nn.Linear(3, 2)), "chipA", data=[x]
    )
    long = cimc.compile(
        Call(lambda self, x: self.fc(x if x.shape[1] > 4 else -x), fc=nn.Linear(3, 2)), "chipA", data=[x]
    )
    assert long(torch.randn(1, 50, 3)).shape == (1, 50, 2)
    with pytest.raises(CimcError, match=r"takes \[\?,6,3\]"):
        even(x[:, :5])
    with pytest.raises(CimcError, match="axis 1 must be 5 or more"):
        long(x[:, :4])


def test_a_pinned_axis_is_traced_as_a_number_in_both_modes():
    lengths = []

    def forward(self, x):
        x = self.first(x if x.shape[1] % 2 else -x)
        lengths.append(x.shape[1])
        return self.second(x.reshape(x.shape[0], x.shape[1] // 2, -1))

    module, x = Call(forward, first=nn.Linear(3, 2), second=nn.Linear(4, 2)), torch.randn(4, 6, 3)
    model = cimc.compile(module, "chipA", x, stop_after="canonicalize")
    assert model.signature.inputs[0].pattern() == "[?,6,3]" and {type(length) for length in lengths} == {int}
    assert len(layers_of(model)) == 2 and torch.equal(model(x[:3]), module(x[:3]))


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    pair: Pair
    note: str


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x, extra=None, return_loss=False, **kw):
        y = self.fc(x + extra["bias"])
        return {"logits": y, "loss": y.sum() if return_loss else None, "more": Result(Pair(y[:, 0], x), "text")}


def test_the_call_and_the_output_keep_their_structure(tmp_path, monkeypatch):
    x, extra = torch.randn(4, 3), {"bias": torch.randn(4, 3)}
    cimc.export(cimc.compile(Flagged().eval(), "chipA", data=[{"x": x, "extra": extra}]), tmp_path)
    model = cimc.load(tmp_path)
    out = model(x, extra)
    assert out["loss"] is None and out["more"].note == "text" and torch.equal(out["more"].pair.low, out["logits"][:, 0])
    assert torch.equal(model(extra=extra, x=x, return_loss=False)["logits"], out["logits"])
    found = cimc.runtime.load(tmp_path).run(x.numpy(), extra_bias=extra["bias"].numpy())
    assert (
        list(found) == ["logits", "more_pair_0", "more_pair_1"] and found["logits"].tolist() == out["logits"].tolist()
    )
    for arguments, message in [
        ({"extra": extra, "return_loss": True}, "return_loss was False when the model was compiled, and is now True"),
        ({"extra": extra, "scale": 2}, "without the argument scale"),
        ({}, "extra is missing"),
    ]:
        with pytest.raises(CimcError, match=message):
            model(x, **arguments)
    monkeypatch.delitem(sys.modules, __name__)  # as where the output's classes are not installed
    more = cimc.load(tmp_path)(x, extra)["more"]
    assert type(more) is dict and type(more["pair"]) is tuple


def test_memory_layout_batch_size_and_precision_do_not_change_the_bits(kernel_path):
    x = torch.randn(4, 3, 6, 6).half().float()
    module = settled(Residual(), x).half()
    model = cimc.compile(module, "chipA", data=[x.half()])
    wanted = cimc.compile(copy.deepcopy(module).float(), "chipA", data=[x])(x)
    for same in (x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT, x.half(), x.double()):
        assert torch.equal(model(same), wanted)
    assert torch.equal(model(x[:1]), wanted[:1])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("zeroed", ["row", "matrix", "data"])
def test_zeros_give_no_nan(tmp_path, zeroed):
    module, x = mlp().eval(), torch.randn(8, 12)
    module[3].weight.data[: {"row": 1, "matrix": 16, "data": 0}[zeroed]] = 0
    model = cimc.compile(module, "chipA", data=[x * (zeroed != "data")])
    assert_engines_equal(model, tmp_path, x)
    assert model(x).isfinite().all()
    model.train()(x).sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("scale", [1000, 1e-4])
def test_large_and_small_activations_keep_their_precision(scale):
    module, x = (
        nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 4, bias=False)).eval(),
        scale * torch.randn(64, 8),
    )
    assert relative_error(cimc.compile(module, lossless(), data=[x])(x), module(x)) < 0.03


def test_a_graph_module_and_a_fixed_batch():
    x = torch.randn(5, 12)
    assert len(layers_of(cimc.compile(torch.fx.symbolic_trace(mlp()), "chipA", data=[x]))) == 3
    fixed = Call(lambda self, x: self.fc(x.view(3, 12)), fc=nn.Linear(12, 4)).eval()
    model = cimc.compile(fixed, lossless(), data=[x[:3]])
    assert cimc.summary(model)["inputs"] == {"x": "float32[3,12]"}


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(3))

    def forward(self, x):
        self.seen += x.sum(0)
        return x + self.seen


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Call(lambda self, x: x if x.sum() > 0 else -x), "cannot be captured at .*test_models.py"),
        (Call(lambda self, x: torch.linalg.qr(x)[0]), "uses aten.linalg_qr"),
        (Call(lambda self, x: {x}), "output holds a set"),
        (Counting(), "changes its buffer seen"),
        (nn.Linear(5, 2), r"does not run on an input of shape \[4, 3\]"),
        (Call(lambda self, x: x * self.w, w=torch.tensor([1.0, torch.nan, 0])), "w holds NaN"),
        ({"weight": torch.ones(1)}, "takes an nn.Module"),
    ],
)
def test_refusals(module, message):
    with pytest.raises(CimcError, match=message):
        cimc.compile(module, "chipA", data=[torch.randn(4, 3)])


def test_nan_in_the_data_never_turns_into_a_number():
    x, bad = torch.randn(4, 12), torch.full((4, 12), torch.nan)
    with pytest.raises(CimcError, match="holds NaN"):
        cimc.compile(mlp(), "chipA", data=[x, bad])
    with pytest.raises(CimcError, match="the input of 0 holds NaN"):
        cimc.compile(mlp().eval(), "chipA", data=[x])(bad)


def test_a_host_operator_that_fails_is_named():
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2))
    model = cimc.compile(module, "chipA", data=[torch.randint(5, (8, 3))])
    with pytest.raises(CimcError, match=r"embedding.* in 0 failed: index out of range"):
        model(torch.full((1, 3), 5))


def test_a_batch_norm_in_eval_mode_rests_until_the_next_train():
    module, x = mlp().train(), torch.randn(64, 12) + 3
    module[1].eval()
    model = cimc.compile(module, lossless(), data=[x])
    assert model.training and relative_error(model(x), module(x)) < 0.03
    assert relative_error(model.train()(x), module.train()(x)) < 0.03
