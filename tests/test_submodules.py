"""Compiling the submodules of a model whose tail cannot be captured."""

import copy

import pytest
import torch
from support import relative_error
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import cimc
from cimc.errors import CimcError

QUICK = {"quick": True, "copies": False, "reconstruct": False}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.linear = 3, nn.Linear(8, 3)

    def forward(self, levels, scale=None):
        return {"scores": self.linear(levels[0] + levels[1]) * scale}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.ModuleList([nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))])
        self.head, self.unused = Head(), nn.Linear(1, 1)
        self.same_head = self.head

    def scores(self, x):
        features = self.body[0](x.mul(30))  # a scale that only the model's own run shows
        return self.same_head([features, features.relu()], scale=2.0)["scores"].view(-1, self.head.classes)

    def forward(self, x):
        return [row[row > 0] if row.sum() > 0 else row for row in self.scores(x)]


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    module, x = Detector(), torch.randn(700, 6)
    x[:350] *= 0.01  # sorted, so that its start would calibrate badly
    state = copy.deepcopy(module.state_dict())
    names = {"body.*": {}, "head": {"weight_bits": 8}}
    model = cimc.compile_submodules(module, names, "chipB", DataLoader(TensorDataset(x), 50), **QUICK)
    assert model.training and all(torch.equal(tensor, state[key]) for key, tensor in module.state_dict().items())
    return module.eval(), model.eval(), x[-20:]


def test_the_users_model_comes_back_with_its_submodules_compiled(detector):
    module, model, x = detector
    with pytest.raises(CimcError, match="compile_submodules"):
        cimc.compile(module, "chipB", x)
    compiled = [name for name, part in model.named_modules() if isinstance(part, cimc.CompiledModel)]
    assert (type(model), compiled, model.same_head) == (Detector, ["body.0", "head"], model.head)
    assert len(model(x)) == 20 and 0 < relative_error(model.scores(x), module.scores(x)) < 0.05


def test_each_submodule_gets_its_own_errors_on_a_chip(detector):
    _, model, x = detector
    exact, runs = model.scores(x), []
    for seed in (1, 1, 2):
        with cimc.programmed(model, seed):
            runs.append(model.scores(x))
            assert model.body[0].graph.mode.chip.seed != model.head.graph.mode.chip.seed
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2]) and torch.equal(model.scores(x), exact)
    with pytest.raises(CimcError, match="takes a compiled model"), cimc.programmed(detector[0]):
        pass


def test_gradients_and_states_pass_through_the_submodules(detector):
    model, other, x = copy.deepcopy(detector[1]).train(), copy.deepcopy(detector[1]), detector[2]
    torch.cat(model(x)).square().sum().backward()
    assert all(any(each.grad is not None and each.grad.any() for each in part.parameters()) for part in model.body)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert not torch.equal(other.scores(x), model.eval().scores(x))
    other.load_state_dict(model.state_dict())
    assert torch.equal(other.scores(x), model.scores(x))


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ("heed", {}, "did you mean head"),
        ([], {}, "no submodule is named"),
        ("body", {}, r"never called body .*\n.*body\.\*"),
        ("unused", {}, "never called unused"),
        ("head", {"data": [torch.zeros(2, 5)]}, "does not run on the data"),
        ("head", {"data": []}, "holds no batches"),
        ("head", {"weight_bitz": 4}, "head: .* no option"),
        ("head", {"call": lambda model, x: (model(x), model.head.linear), **QUICK}, "with its submodules compiled"),
    ],
)
def test_refusals(names, options, message):
    with pytest.raises(CimcError, match=message):
        cimc.compile_submodules(Detector(), names, "chipB", **{"data": [torch.randn(4, 6)]} | options)


@pytest.mark.slow
def test_ssdlite_keeps_its_non_maximum_suppression(tmp_path):
    detection = pytest.importorskip("torchvision.models.detection")
    module = detection.ssdlite320_mobilenet_v3_large(weights=None, weights_backbone=None, num_classes=3)
    pictures = [torch.rand(3, 200, 260), torch.rand(3, 240, 180)]
    targets = [{"boxes": torch.tensor([[10.0, 20.0, 90.0, 120.0]]), "labels": torch.tensor([1])}] * 2
    torch.optim.swa_utils.update_bn([[module.transform(pictures)[0].tensors]], module.backbone)
    data, call = [(pictures, targets)], lambda model, batch: model(batch[0])
    model = cimc.compile_submodules(module.eval(), ["backbone", "head"], "chipB", data, call=call, **QUICK)
    found = model(pictures[:1])
    assert type(model) is type(module) and found[0].keys() == {"boxes", "scores", "labels"} and len(found[0]["boxes"])
    assert cimc.export(model.head, tmp_path)["macs_on_arrays"] == 1
    model.head = cimc.load(tmp_path)
    assert torch.equal(model(pictures[:1])[0]["boxes"], found[0]["boxes"])
    sum(model.train()(pictures, targets).values()).backward()
    assert any(each.grad is not None and each.grad.any() for each in model.backbone.parameters())
