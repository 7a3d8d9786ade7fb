"""A build has one writer and a lineage, and its scores, log and checkpoint belong to its weights."""

import copy
import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, assert_refused, contents, mlp

import cimc
from cimc.storage import measurements

X = torch.randn(64, 12, generator=torch.Generator().manual_seed(1))
TRAIN = ["train", "build", "--data", "x.npy", "--epochs", 2]
WRITER = """
import sys, pathlib
from cimc.storage.locks import sole_writer
with sole_writer(pathlib.Path("build")):
    print("locked", flush=True)
    sys.stdin.read()
"""


def fresh_model(seed):
    torch.manual_seed(seed)
    return cimc.compile(mlp(), "chipA", data=[X])


def stepped(model):
    model.train()(X).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return model.eval()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "build"
    cimc.export(stepped(fresh_model(0)), folder)
    return folder


@pytest.fixture
def build(trained, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    return shutil.copytree(trained, tmp_path / "build")


def logged_runs(build):
    return [json.loads(line)["run"] for line in (build / "training" / "log.jsonl").read_text().splitlines()]


def stop_a_run(build):
    def interrupt(entry):
        raise KeyboardInterrupt

    model = cimc.load(build)
    with pytest.raises(KeyboardInterrupt):
        cimc.train(model, cimc.read_data(model, build.parent / "x.npy"), epochs=2, build=build, on_epoch=interrupt)


def test_only_a_descendant_replaces_a_trained_build(build):
    stranger, before = fresh_model(1), contents(build)
    stranger.train()(X)
    assert_refused("does not descend from it", cimc.export, stranger, build)
    assert_refused("does not descend from it", cimc.train, stranger, [X], build=build)
    assert contents(build) == before
    child, sibling = stepped(copy.deepcopy(cimc.load(build))), stepped(stepped(cimc.load(build)))
    stranger.load_state_dict(child.state_dict())
    cimc.export(stranger, build)
    assert_refused("does not descend from it", cimc.export, sibling, build)
    cimc.export(stepped(stranger), build)
    assert torch.equal(cimc.load(build)(X), stranger(X))


def test_equal_compiles_write_equal_files_and_an_untrained_build_is_compiled_over(tmp_path):
    cimc.export(fresh_model(1), tmp_path / "a")
    for name in "ab":
        cimc.export(fresh_model(2), tmp_path / name)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_trained_build_of_format_1_is_replaced_only_by_what_was_loaded_from_it(tmp_path):
    build = shutil.copytree(ROOT / "tests" / "format1" / "build", tmp_path / "b", ignore=lambda *_: ["training"])
    summary = json.loads((build / "summary.json").read_text())
    (build / "summary.json").write_text(json.dumps(summary | {"trained": True}))
    assert_refused("does not descend from it", cimc.export, stepped(fresh_model(1)), build)
    model = cimc.load(build)
    next(model.parameters()).data += 0.01
    assert cimc.export(model, build)["weights"] == measurements.weights_in(build)


def test_a_second_writer_is_refused_and_a_killed_one_leaves_no_lock(cli, build, tmp_path):
    cimc.zoo.save("mlp", Path("model.pt"))
    Path("link").symlink_to(build)
    before = contents(build)
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline().strip() == b"locked"
        for words in (TRAIN, ["compile", "model.pt", "--target", "chipA", "-o", "link", "--force"]):
            status, out, err = cli(*words)
            assert status == 2 and "is being written by another run" in err and "epoch" not in err and not out
        assert_refused("being written", cimc.export, cimc.load(build), build, force=True)
        assert contents(build) == before
        writer.kill()
    cimc.export(cimc.load(build), build)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["build", "link", "model.pt", "x.npy"]


def test_a_run_holds_its_build_from_start_to_end(build):
    def intrude(entry):
        with ThreadPoolExecutor() as pool:
            refusals.append(pool.submit(cimc.export, other, build, force=True).exception().message)

    other, refusals = cimc.load(build), []
    cimc.train(cimc.load(build), [X], epochs=2, build=build, on_epoch=intrude)
    assert refusals == [f"{build} is being written by another run"] * 2


def test_a_score_belongs_to_its_weights(cli, build, monkeypatch):
    assert cli("eval", build, "--data", "x.npy", "--trials", 0)[0] == 0
    (score,) = measurements.evaluations(build)
    evaluate = cimc.evaluate

    def beside_an_export(*arguments, **options):
        cimc.export(stepped(cimc.load(build)), build)
        return evaluate(*arguments, **options)

    monkeypatch.setattr(cimc, "evaluate", beside_an_export, raising=False)
    assert "was replaced while it was scored" in cli("eval", build, "--data", "x.npy", "--trials", 0)[2]
    assert not (build / "evaluations.json").exists()
    measurements.remember(build, score, score["weights"])  # as if the swap had come just after that check
    assert measurements.evaluations(build) == []


@pytest.mark.slow
def test_the_history_grows_but_not_by_a_run_that_was_given_up(cli, build):
    assert cli(*TRAIN)[0] == 0
    first = (build / "training" / "log.jsonl").read_text()
    stop_a_run(build)
    assert logged_runs(build) == [1, 1, 2] and cli(*TRAIN, "--resume")[0] == 0
    stop_a_run(build)
    assert cli(*TRAIN, "--force")[0] == 0 and logged_runs(build) == [1, 1, 2, 2, 3, 3]
    assert (build / "training" / "log.jsonl").read_text().startswith(first)
    stop_a_run(build)
    cimc.export(cimc.load(build), build, force=True)
    assert logged_runs(build) == [1, 1, 2, 2, 3, 3] and "no checkpoint" in cli(*TRAIN, "--resume")[2]
    cimc.export(fresh_model(1), build, force=True)
    assert not (build / "training" / "log.jsonl").exists()


@pytest.mark.parametrize("finished", [False, True])
def test_an_old_checkpoint_never_replaces_an_export(cli, build, finished):
    if finished:
        assert cli(*TRAIN)[0] == 0
    else:
        stop_a_run(build)
        assert_refused("holds an unfinished run", cimc.export, stepped(cimc.load(build)), build)
    cimc.export(stepped(cimc.load(build)), build, force=not finished)
    before = contents(build)
    status, _, err = cli(*TRAIN, "--resume")
    assert status == 2 and "no checkpoint to resume from" in err and contents(build) == before


def test_resuming_nothing_and_scoring_beside_a_killed_run_say_so(cli, build):
    status, _, err = cli(*TRAIN, "--resume")
    assert status == 2 and "has no checkpoint to resume from" in err
    line = ["eval", build, "--data", "x.npy", "--trials", 0, "--json"]
    assert "unfinished" not in cli(*line)[2]
    stop_a_run(build)
    _, out, err = cli(*line)
    assert "these are the weights from before it" in err and json.loads(out)["notes"][0] in err


def test_resuming_a_finished_run_gives_its_weights_and_writes_nothing(tmp_path, any_weights_gain):
    model, again = fresh_model(0), fresh_model(0)
    log = cimc.train(model, [X], epochs=2, build=tmp_path)
    before, resumed = contents(tmp_path), cimc.train(again, [X], epochs=2, build=tmp_path, resume=True)
    assert (resumed, resumed.outcome) == (log, log.outcome) and contents(tmp_path) == before
    assert torch.equal(again(X), model(X))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_what_was_private_stays_private(cli, build):
    assert cli(*TRAIN)[0] == 0
    modes = {build: 0o700, build / "model.onnx": 0o600, build / "training": 0o750, build / "training/log.jsonl": 0o640}
    for path, mode in modes.items():
        path.chmod(mode)
    assert cli(*TRAIN)[0] == 0
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
