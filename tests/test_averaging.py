"""Moving averages of a compiled model, and state dicts as other people's trainers save them."""

import copy
import io

import pytest
import safetensors.torch
import torch
from support import assert_engines_equal, assert_refused, layers_of, mlp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cimc

X = torch.randn(64, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def compiled():
    torch.manual_seed(0)
    return cimc.compile(mlp().eval(), "chipA", data=[X], copies=False)


def through_state_dicts(model, decay):
    """The walk that timm and many training scripts do."""
    average = copy.deepcopy(model)

    def update():
        for ours, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            ours.lerp_(theirs, 1 - decay) if ours.is_floating_point() else ours.copy_(theirs)

    return average, update


def with_timm(model, decay, **options):
    ema = pytest.importorskip("timm.utils").ModelEmaV3(model, decay, **options)
    return ema.module, lambda: ema.update(model)


def with_torch(model, decay, wrapped=False, **options):
    leader = nn.Sequential(model) if wrapped else model
    average = AveragedModel(leader, multi_avg_fn=get_ema_multi_avg_fn(decay), **options)
    average.update_parameters(leader)
    return average.module[0] if wrapped else average.module, lambda: average.update_parameters(leader)


TOOLS = {
    "state dicts": through_state_dicts,
    "timm": with_timm,
    "timm without buffers": lambda *given: with_timm(*given, exclude_buffers=True),
    "torch": with_torch,
    "torch with buffers": lambda *given: with_torch(*given, use_buffers=True),
    "torch around a wrapper": lambda *given: with_torch(*given, wrapped=True),
}


def train_through_the_stages(model, after_step):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    cimc.start_qat(model)
    layers_of(model)[1].weight_bits = 3
    schedule = cimc.ProgressiveSchedule(model, 3)
    for step in range(6):
        if step == 4:
            cimc.map_to_chip(model, [X])
        optimizer.zero_grad()
        model.train()(X).square().mean().backward()
        optimizer.step()
        schedule.step()
        after_step()


@pytest.mark.parametrize("tool", TOOLS)
def test_an_average_without_memory_is_the_model_at_every_stage(compiled, tool):
    model = copy.deepcopy(compiled).to("cpu")
    average, update = TOOLS[tool](model, 0.0)

    def compare():
        update()
        assert torch.equal(average.eval()(X), model.eval()(X))
        assert model.state_dict()["_extra_state"].shape == compiled.state_dict()["_extra_state"].shape

    train_through_the_stages(model, compare)
    assert average.provenance.trained and layers_of(average)[1].weight_bits == 3


@pytest.mark.parametrize("tool", TOOLS)
def test_weights_are_averaged_and_settings_are_not(compiled, tool, tmp_path):
    model, decay = copy.deepcopy(compiled), 0.9
    average, update = TOOLS[tool](model, decay)
    weight = layers_of(model)[1].weight
    expected = weight.detach().clone()
    train_through_the_stages(model, lambda: (update(), expected.mul_(decay).add_((1 - decay) * weight.detach())))
    ours, theirs = layers_of(average)[1], layers_of(model)[1]
    torch.testing.assert_close(ours.weight, expected)
    assert not torch.allclose(ours.weight, weight)
    assert ours.gains.copies.equal(theirs.gains.copies) and ours.tile_map == theirs.tile_map
    torch.testing.assert_close(ours.weight_quantizer.step(), theirs.weight_quantizer.step(), rtol=0.03, atol=0)
    if tool == "torch with buffers":
        assert_engines_equal(average, tmp_path / "build", X)


def test_an_average_of_other_tiles_is_refused(compiled):
    other = copy.deepcopy(compiled)
    gains = layers_of(other)[0].gains
    gains.copies = gains.copies.repeat(1, 2)
    ours, theirs = (model.state_dict()["_extra_state"] for model in (other, compiled))
    assert_refused("not have the same layers and tiles", ours.copy_, theirs)


def test_a_damaged_state_is_refused(compiled):
    state = compiled.state_dict()
    damaged = state | {"_extra_state": state["_extra_state"] // 2}
    assert_refused("_extra_state of this state dict is damaged", copy.deepcopy(compiled).load_state_dict, damaged)


def test_tied_weights_save_with_safetensors_and_with_torch():
    module = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20, bias=False))
    module[1].weight = module[0].weight
    tokens = torch.randint(20, (8, 5))
    model = cimc.compile(module.eval(), "chipA", data=[tokens], copies=False)
    fresh = copy.deepcopy(model)
    with torch.no_grad():
        layers_of(model)[0].weight.mul_(0.5)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    states = [
        safetensors.torch.load(safetensors.torch.save(model.state_dict())),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        model.state_dict() | model.graph.state_dict(prefix="graph."),  # with both names
    ]
    assert len(states[0]) < len(states[2]) and type(states[1]["_extra_state"]) is torch.Tensor
    for state in states:
        twin = copy.deepcopy(fresh)
        twin.load_state_dict(state)
        assert torch.equal(twin(tokens), model(tokens)) and not torch.equal(twin(tokens), fresh(tokens))
