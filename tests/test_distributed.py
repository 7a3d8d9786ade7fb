"""Two gloo ranks on this machine."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, mlp

import cimc
from cimc.data import large_files

SCRIPT = """
import sys, torch, cimc
from torch import distributed
from torch.nn import functional
sys.path.insert(0, sys.argv[1])
from support import mlp

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(0)
module = mlp()
torch.manual_seed(rank + 1)
data = [((torch.randn(32, 12) * 5 if rank else torch.rand(32, 12)), torch.randint(4, (32,))) for _ in range(3)]
model = cimc.compile(module, "chipA", data=data, threshold=99 * rank)
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.Adam(model.parameters())
for stage in (lambda: None, lambda: cimc.start_qat(model), lambda: cimc.map_to_chip(model, data)):
    stage()
    for x, y in data:
        optimizer.zero_grad()
        functional.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
own = [each.detach().clone() for each in (*model.parameters(), model.get_extra_state())]
recipe = {"epochs": 3, "stages": {"qat": 0.5, "bat": 0.5}, "kl": {"threshold": 1e-9, "patience": 1}}
log = cimc.train(model, data, recipe,
           track=lambda items, *_: (own.extend(each.detach().clone() for each in model.parameters()), items)[1])
torch.save((own, model.state_dict(), cimc.summary(model), vars(log.outcome), log[-1]["layers"]), f"rank{rank}.pt")
distributed.destroy_process_group()
"""


def torchrun(*words):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    done = subprocess.run([*command, *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.slow
def test_ranks_that_calibrate_on_different_batches_end_the_same(cli, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun("script.py", ROOT / "tests")
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first[:2], second[:2], rtol=0, atol=0)
    assert first[2:4] == second[2:4] and first[4][1]["input_bits"] == second[4][1]["input_bits"] > 6


@pytest.mark.slow
def test_commands_share_batches_and_trials(cli):
    x = torch.randn(290, 12)  # two batches, once a tenth is held out
    np.savez("data.npz", x=x.numpy(), y=x[:, :4].argmax(1).numpy())
    cimc.export(cimc.compile(mlp(), "chipA", data=[x]), "b")
    trained = json.loads(torchrun("-m", "cimc", "train", "b", "--data", "data.npz", "--epochs", 3, "--json"))
    assert [each["step"] for each in trained["log"]] == [2, 4, 6]
    assert cimc.summary(cimc.load("b"))["trained"] == trained["outcome"]["gained"]
    line = ["eval", "b", "--data", "data.npz", "--trials", 3, "--json"]
    assert json.loads(torchrun("-m", "cimc", *line)) == json.loads(cli(*line)[1])


def test_large_files_stay_on_disk_and_give_the_same_batches(tmp_path, monkeypatch):
    x, y = np.random.default_rng(0).normal(size=(50, 12)), np.arange(50) % 4
    np.savez(tmp_path / "a.npz", y=y, x=np.asfortranarray(x))
    np.savez_compressed(tmp_path / "b.npz", x=x, y=y)
    np.save(tmp_path / "c.npy", x)
    monkeypatch.setattr(large_files, "LARGE", 1000)
    model = cimc.compile(mlp(), "digital")
    for names in (["a.npz"], ["c.npy"], ["a.npz", "b.npz"]):
        data = cimc.read_data(model, *(tmp_path / each for each in names))
        held = next(iter(data.inputs.values()))
        assert isinstance(held, np.memmap) or isinstance(held.base, np.memmap)
        np.testing.assert_array_equal(data.batch(np.array([-1, 3]))[0][0], x[[-1, 3]].astype(np.float32))
