"""FSDP on two gloo ranks of this machine, against DistributedDataParallel."""

import pytest
import torch
from support import assert_engines_equal, assert_refused
from test_distributed import torchrun
from torch import nn

import cimc

SCRIPT = """
import copy, torch, cimc
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn import functional

distributed.init_process_group("gloo")
rank = distributed.get_rank()
tokens = torch.randint(20, (4, 8, 5), generator=torch.Generator().manual_seed(rank))


def train(model, wrapped, parameters):
    optimizer = torch.optim.SGD(parameters, 0.05, momentum=0.9)
    torch.manual_seed(rank)
    scores = []
    for step, x in enumerate(tokens):
        if step == 2:
            cimc.start_qat(model)
        with torch.no_grad():
            scores.append(model.eval()(x))
        optimizer.zero_grad()
        functional.mse_loss(wrapped.train()(x), model.reference(x)[0]).backward()
        optimizer.step()
    return scores


plain, sharded, resumed = (torch.load("model.pt", weights_only=False) for _ in range(3))
wanted = train(plain, torch.nn.parallel.DistributedDataParallel(plain), plain.parameters())
torch.testing.assert_close(train(sharded, sharded, cimc.shard(sharded)), wanted)
held = {key: tensor.to_local().numel() for key, tensor in sharded.state_dict().items() if key.endswith("weight")}
try:
    cimc.export(sharded, "b")
except cimc.CimcError as error:
    refusal = error.message

checkpoint.save(sharded.state_dict(), checkpoint_id="checkpoint")
cimc.shard(resumed)
checkpoint.load(state := resumed.state_dict(), checkpoint_id="checkpoint")
resumed.load_state_dict(state)
whole = get_model_state_dict(resumed, options=StateDictOptions(full_state_dict=True))
torch.save((plain.state_dict(), whole, held, refusal), f"rank{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 20))
    module[4].weight = module[0].weight
    return cimc.compile(module.eval(), "chipB", data=[torch.randint(20, (8, 5))], copies=False, quick=True)


@pytest.mark.slow
def test_sharded_training_is_data_parallel_training(model, cli, tmp_path):
    torch.save(model, "model.pt")
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun("script.py")
    (plain, whole, held, refusal), (_, of_other_rank, *_) = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(whole, plain, rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(whole, of_other_rank, rtol=0, atol=0)
    assert len(held) == 3 and all(2 * count == whole[key].numel() for key, count in held.items())
    assert not any(model.state_dict()[key].equal(whole[key]) for key in held)
    assert refusal == "cimc.export needs a whole model, and this one is sharded"
    model.load_state_dict(whole)
    cimc.map_to_chip(model, [tokens := torch.randint(20, (8, 5))])
    assert_engines_equal(model, tmp_path / "b", tokens)


def test_sharding_needs_ranks(model):
    assert_refused("no ranks to shard over", cimc.shard, model)
