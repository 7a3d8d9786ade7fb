"""A compiled model trains as its module would: its train mode, its gradients and its pruning. Or it refuses by name."""

import copy
import random

import pytest
import torch
from support import assert_engines_equal, assert_refused, layers_of, lossless, relative_error
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import cimc
from cimc import CimcError
from cimc.ops.array_layer import ArrayLayer


class Net(nn.Module):
    """A function of the module and one input, with a body and a head."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.head = function, nn.Linear(8, 3)
        self.body = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


X, Y = (
    torch.randn(64, 6, generator=torch.Generator().manual_seed(1)),
    torch.randint(3, (64,), generator=torch.Generator().manual_seed(2)),
)


def in_float(module, x=X):
    """Compiled as far as the float graph, which must agree with the module to the last digits."""
    return cimc.compile(module, "chipA", data=[x], stop_after="canonicalize")


def run_backward(module, x):
    """The outputs of train mode from one seed, and the gradient of the input."""
    x = x.clone().requires_grad_()
    torch.manual_seed(5)
    outputs = module.train()(x)
    sum(each.square().sum() for each in tree_leaves(outputs)).backward()
    return outputs, x.grad


def assert_trains_alike(model, module, x=X):
    """Parameters are paired by their values."""
    torch.testing.assert_close(run_backward(model, x), run_backward(module, x), atol=1e-4, rtol=1e-4)
    for name, theirs in module.named_parameters():
        for ours in model.parameters():
            if ours.shape == theirs.shape and torch.equal(ours, theirs):
                torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-4, msg=name)
                break
        else:
            assert theirs.grad is None, name
    torch.testing.assert_close(model.eval()(x), module.eval()(x))


def last_state(model, data, **options):
    """A copy of the model as an epoch of `cimc.train` leaves it, whether or not those weights are the best."""
    states = []
    cimc.train(model, data, epochs=1, on_epoch=lambda _: states.append(copy.deepcopy(model)), **options)
    return states[-1]


def plain(self, x):
    return self.head(self.body(x))


def under(context):
    def forward(self, x):
        with context():
            features = self.body(x)
        features += 1
        return self.head(features)

    return forward


FIXED_BODIES = {
    "no_grad": under(torch.no_grad),
    "set_grad_enabled": under(lambda: torch.set_grad_enabled(False)),
    "inference_mode": lambda self, x: self.head(torch.inference_mode()(self.body)(x).clone()),
    "a decorator": lambda self, x: self.head(torch.no_grad()(self.body)(x)),
    "detach": lambda self, x: self.head(self.body(x).detach()),
    "data": lambda self, x: self.head(self.body(x).data),
    "detach, in a graph that is decomposed": lambda self, x: self.head(F.logsigmoid(self.body(x)).detach()),
}


@pytest.mark.parametrize("case", FIXED_BODIES)
def test_a_part_without_gradients_takes_none(case):
    module = Net(FIXED_BODIES[case])
    model = in_float(module)
    assert_trains_alike(model, module)
    assert [layer.weight.requires_grad for layer in layers_of(model)] == [False, False, True]


def test_a_backbone_under_no_grad_stays_fixed_in_training_and_keeps_its_widths(tmp_path):
    module = Net(FIXED_BODIES["a decorator"])
    cimc.export(cimc.compile(module, "chipA", data=[(X, Y)]), tmp_path)
    model, module.function = cimc.load(tmp_path), lambda self, x: self.head(self.body(x))
    plain = cimc.compile(module, "chipA", data=[(X, Y)])
    ours, theirs = ([layer["lgvr"] for layer in cimc.summary(each)["layers"]] for each in (model, plain))
    assert ours == theirs and all(ours)
    before = copy.deepcopy(layers_of(model))
    after = last_state(model, [(X, Y)] * 8)
    unchanged = [
        torch.equal(old.weight, new.weight) and torch.equal(old.bias, new.bias)
        for old, new in zip(before, layers_of(after), strict=True)
    ]
    assert unchanged == [True, True, False]


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.strength, None


class Step(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return (x > 0).float()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0].abs() > 0.3] = 0
        return grad


class Gate(torch.autograd.Function):
    """Several inputs and results."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        ctx.mark_non_differentiable(signs := x.sign())
        return x * scale, signs, x.round()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, product, _, rounded):
        x, scale = ctx.saved_tensors
        return product * scale + rounded / x.shape[0], (product * x).mean(0) if ctx.needs_input_grad[1] else None


class Outside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad if grad.sum() > 0 else -grad


reverse = Reverse.apply


def shared_weights(self, x):
    with torch.no_grad():
        target = self.body(-x)
        with torch.enable_grad():
            online = self.body(x)
    return self.head(online * target)


GRADIENTS = {
    "reversed": lambda self, x: self.head(reverse(self.body(x), 0.5)),
    "a straight-through step": lambda self, x: self.head(Step.apply(self.body(x))),
    "several results": lambda self, x: self.head(sum(Gate.apply(self.body(x), self.scale))),
    "straight through by detach": lambda self, x: self.head((y := self.body(x)) + (y.round() - y).detach()),
    "a checkpoint": lambda self, x: self.head(checkpoint(self.body, x, use_reentrant=True)),
    "the other checkpoint": lambda self, x: self.head(checkpoint(self.body, x, use_reentrant=False)),
    "weights used with and without gradients": shared_weights,
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("case", GRADIENTS)
def test_gradients_are_the_modules(case):
    module = Net(GRADIENTS[case], scale=nn.Parameter(torch.randn(8)))
    assert_trains_alike(in_float(module), module, X[:20])


def noise_and_an_auxiliary_head(self, x):
    features = self.body(x + torch.randn_like(x) if self.training else x)
    if self.training:
        return {"logits": self.head(features), "aux": self.aux(reverse(features, 2.0))}
    return self.head(features)


def auxiliary():
    return nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 3))


def drop_path(self, x):
    y = self.body[0](x)
    branch = self.body[2](y)
    if self.training:
        branch = branch * x.new_empty(x.shape[0], 1).bernoulli_(0.7).div_(0.7)
    return self.head(y + branch)


def overflow_check(self, x):
    y = self.body(x)
    if self.training and (torch.rand([]) < 0.0 or not y.isfinite().all() or y.max() > 100):
        y = y.clamp(-1, 1)
    return self.head(y)


def noisy_weights(self, x):
    weight = self.head.weight + torch.randn_like(self.head.weight) if self.training else self.head.weight
    return F.linear(self.body(x), weight, self.head.bias)


def gradients_by_mode(self, x):
    with torch.set_grad_enabled(self.training):
        return self.head(self.body(x))


MODES = {
    "noise and an auxiliary head": noise_and_an_auxiliary_head,
    "a dropped path": drop_path,
    "noise on the output": lambda self, x: (y := self.head(self.body(x))) + self.training * torch.rand_like(y),
    "softmax in eval mode": lambda self, x: plain(self, x) if self.training else plain(self, x).softmax(1),
    "another constant": lambda self, x: self.head(self.body(x) * torch.tensor(2.0 if self.training else 0.5)),
    "a second view": lambda self, x: tuple(self.head(self.body(each)) for each in (x, -x)[: 1 + self.training]),
    "mixed samples": lambda self, x: plain(self, (x + x[torch.randperm(x.shape[0])]) / 2 if self.training else x),
    "sampled classes": lambda self, x: F.gumbel_softmax(plain(self, x)) if self.training else plain(self, x),
    "a check for overflow": overflow_check,
    "noisy weights": noisy_weights,
    "gradients by mode": gradients_by_mode,
}


@pytest.mark.parametrize("case", MODES)
def test_each_mode_does_what_the_modules_does(case):
    module = Net(MODES[case], aux=auxiliary())
    model = in_float(module)
    assert [layer.name for layer in layers_of(model)] == ["body.0", "body.2", "head"]
    assert_trains_alike(model, module, X[:20])


def test_train_mode_survives_a_build_and_is_not_exported(tmp_path):
    module = Net(noise_and_an_auxiliary_head, aux=auxiliary())
    model = cimc.compile(module, lossless(), data=[X])
    assert_engines_equal(model, tmp_path, X, X[:1])
    assert all(isinstance(layer, ArrayLayer) for layer in layers_of(model))
    assert b"aux" not in (tmp_path / "model.onnx").read_bytes()
    loaded = copy.deepcopy(cimc.load(tmp_path))
    first, second = loaded.train()(X), loaded(X)
    assert list(first) == ["logits", "aux"] and relative_error(first["logits"], second["logits"]) > 0.2
    first["aux"].square().sum().backward()
    assert layers_of(loaded)[0].weight.grad.any() and layers_of(loaded)[2].weight.grad is None
    before = loaded.graph.tensors.aux_3_weight.clone()

    def loss(output, labels):
        return sum(F.cross_entropy(each, labels) for each in output.values())

    assert not torch.equal(last_state(loaded, [(X, Y)] * 8, loss=loss).graph.tensors.aux_3_weight, before)
    cimc.train(model, [(X, Y)] * 2, epochs=1)


def test_a_custom_backward_survives_a_build(tmp_path):
    module = Net(GRADIENTS["reversed"])
    assert_engines_equal(cimc.compile(module, lossless(), data=[X]), tmp_path, X)
    assert relative_error(run_backward(cimc.load(tmp_path), X)[1], run_backward(module, X)[1]) < 0.25


def test_what_only_train_mode_has_leaves_the_chips_bits_alone():
    module = Net(drop_path).eval()
    with_it = cimc.compile(module, "chipA", data=[X])
    module.function = lambda self, x: self.head((y := self.body[0](x)) + self.body[2](y))
    assert torch.equal(with_it(X), cimc.compile(module, "chipA", data=[X])(X))


def test_train_mode_checks_its_branches_and_sizes():
    assert_refused("branches at test_training_modes.py", in_float(Net(overflow_check)), X * 1e4)
    model = in_float(Net(lambda self, x: self.body(x / int(x.shape[0]) if self.training else x)))
    assert_refused(r"in train mode, input x has shape \[5, 6\]", model, X[:5])
    assert model.eval()(X[:5]).shape == (5, 8)


def counting(self, x):
    if self.training:
        self.aux[1].running_mean.add_(1)
    return self.body(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: self.body(-x if self.training and torch.rand([]) < 0.1 else x), "at random at test_train"),
        (lambda self, x: self.body(x * random.random() if self.training else x), "random numbers from Python"),
        (counting, "changes its buffer aux.1.running_mean"),
    ],
)
def test_a_train_mode_that_a_graph_cannot_hold_is_refused_by_name(function, message):
    module = Net(function, aux=auxiliary()).eval()
    model = in_float(module)
    torch.testing.assert_close(model(X), module(X))
    assert_refused(message, model.train(), X)


def hooked(self, x):
    if (y := self.body(x)).requires_grad:
        y.register_hook(torch.neg)
    return self.head(y)


def clamped_unseen(self, x):
    y = self.body(x)
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return self.head(y)


def with_backward_hook(layer):
    layer.register_full_backward_hook(lambda _, gradients, __: (-gradients[0],))
    return layer


def positive_head():
    return Net(plain, head=nn.utils.parametrize.register_parametrization(nn.Linear(8, 3), "weight", nn.Softplus()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(hooked), "a hook on a tensor's gradient"),
        (lambda: Net(clamped_unseen), "by clamp_ under no_grad"),
        (lambda: Net(lambda self, x: F.linear(self.body(x), Step.apply(self.head.weight))), "head.weight .* with Step"),
        (lambda: Net(lambda self, x: F.linear(self.head(self.body(x)), self.head.weight[:2, :3])), "another way too"),
        (lambda: Net(plain, head=with_backward_hook(nn.Linear(8, 3))), "head has a backward hook"),
        (positive_head, "head.parametrizations.weight.original is computed with aten.softplus"),
    ],
)
def test_gradients_that_a_graph_cannot_carry_are_refused_by_name(build, message):
    model = in_float(module := build())
    torch.testing.assert_close(output := model(X), module(X))
    assert_refused(message, output.sum().backward)


def test_a_refusal_to_train_survives_a_build(tmp_path):
    module = Net(lambda self, x: self.head(Outside.apply(self.body(x) * 8)))
    cimc.export(cimc.compile(module, "chipA", data=[X]), tmp_path)
    model = cimc.load(tmp_path)
    assert model(X).shape == (64, 3)
    with pytest.raises(CimcError, match="cannot be trained: the backward of Outside"):
        cimc.train(model, [(X, Y)], epochs=1)
    assert_refused("the backward of Outside", model.train()(X).sum().backward)
    assert_refused("outputs take no gradient", cimc.train, cimc.compile(Net(torch.no_grad()(plain)), "digital", X), [X])


class Pruned(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.twice, self.rnn = nn.Embedding(9, 6), nn.Linear(6, 6), nn.GRU(6, 6, batch_first=True)
        self.causal, self.head = nn.Linear(6, 6), parametrizations.weight_norm(nn.Linear(6, 3))
        for part, name in (self.embed, "weight"), (self.twice, "weight"), (self.twice, "bias"):
            prune.l1_unstructured(part, name, 0.5)
        prune.l1_unstructured(self.rnn, "weight_hh_l0", 0.5)

    def forward(self, tokens):
        y = self.rnn(self.twice(self.twice(self.embed(tokens)).relu()))[0][:, -1]
        return self.head(F.linear(y, self.causal.weight.tril()))


def test_pruned_weights_stay_zero_in_training_and_in_the_cells(tmp_path):
    module, tokens = Pruned(), torch.randint(9, (64, 3))
    cimc.export(cimc.compile(module, "chipA", data=[(tokens, Y)]), tmp_path)
    model = cimc.load(tmp_path)
    before = [layer.filters().clone() for layer in layers_of(model)]
    model = last_state(model, [(tokens, tokens[:, -1] % 3)] * 8)
    cimc.export(model, tmp_path)
    layers, program = layers_of(model), cimc.runtime.load(tmp_path).program
    assert layers[0].weight is layers[1].weight and not any(map(torch.equal, before, (x.filters() for x in layers)))
    masks = [*[module.twice.weight_mask] * 2, None, module.rnn.weight_hh_l0_mask, torch.ones(6, 6).tril(), None]
    for layer, mask, tiles in zip(layers, masks, program.tiles().values(), strict=True):
        if mask is not None:
            assert torch.equal(layer.filters() != 0, mask != 0)
            for _, tile in tiles:
                cells = torch.tensor(program.tensors[tile.cells]).T[:, : mask.shape[1]]
                assert cells.any() and not cells[mask.repeat(tile.column_copies, 1) == 0].any()
    masked = [node for node in model.graph.fx.nodes if "mask" in str(node.target)]
    assert {node.meta["origin"] for node in masked} == {"embed.weight_mask", "twice.bias_mask"}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_pruned_batch_norm_keeps_its_zeros_and_a_weight_norm_trains():
    norm = prune.l1_unstructured(nn.BatchNorm1d(8), "weight", 0.5)
    module = Net(lambda self, x: self.head(self.norm(self.body(x))), norm=norm)
    assert_trains_alike(in_float(module), module)
    nn.utils.weight_norm(module.head)
    torch.testing.assert_close(run_backward(in_float(module), X), run_backward(module, X), atol=1e-4, rtol=1e-4)


def test_a_spectral_norm_runs_and_refuses_to_train():
    module = Net(plain, head=parametrizations.spectral_norm(nn.Linear(8, 3))).eval()
    model = in_float(module)
    torch.testing.assert_close(model(X), module(X))
    assert len(layers_of(model)) == 3
    assert_refused(r"head\.parametrizations\.weight", model.train(), X)
