"""Data that does not suit the float model stops a command before it writes; data that is merely hard does not."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import SHARED, assert_refused, chip, needs_shared, settled
from torch import nn

import cimc
from cimc.api.sources import open_source
from cimc.data.checks import check_training_data


@pytest.fixture(scope="module")
def fashion():
    with np.load(cimc.zoo.ASSETS / "fashion-mnist-train.npz") as data:
        return torch.tensor(data["x"][:512]) / 255, torch.tensor(data["y"][:512]).long()


@pytest.fixture(scope="module")
def networks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("mlp", "cnn", "resnet20"):
        cimc.zoo.save(name, folder / name)
    return {path.name: open_source(str(path)).module for path in folder.iterdir()}


@pytest.fixture(scope="module")
def build(networks, fashion):
    """Without a known normalisation, as a user's own model is."""
    return cimc.compile(networks["mlp"], "chipB", data=[fashion], reconstruct=False, smooth=False)


def check(module, *data, **options):
    return cimc.compile(module, "chipB", data=[data], stop_after="capture", **options)


def standardised(x):
    return (x - x.mean()) / x.std()


SCALES = {
    "divided by 255 once too often": lambda x: x / 255,
    "is standardised": standardised,
}


@pytest.mark.parametrize("cause", SCALES)
@pytest.mark.parametrize("witness", ["normalisation", "BatchNorm", "labels"])
def test_compile_refuses_a_wrong_scale(cause, witness, networks, fashion):
    x, y = SCALES[cause](fashion[0]), fashion[1]
    if witness == "normalisation":
        assert_refused(f"{cause}.*normalisation gives 0 to 1", check, networks["mlp"], x, normalize="unit")
    elif witness == "BatchNorm":
        assert_refused(f"{cause}.*first BatchNorm", check, networks["cnn"], x)
    else:
        assert_refused(rf"{cause}.*scores \d+% on it, and 9\d%", check, networks["mlp"], x, y)


@needs_shared
def test_colour_pictures_normalised_never_or_twice(networks):
    with np.load(SHARED / "data" / "cifar10" / "test.npz") as data:
        x = torch.tensor(data["x"][:64]) / 255
    x = x if x.shape[1] == 3 else x.permute(0, 3, 1, 2)
    once = (x - 0.473) / 0.251
    model = check(networks["resnet20"], once, normalize="0.473:0.251")
    assert model.provenance.input_statistics["x"].std == pytest.approx(once.std().item(), 1e-2)  # of 7 in 8
    for wrong, cause in [
        ((once - 0.473) / 0.251, "normalised twice"),
        (x, "is 0 to 1, and the model takes standardised.*first BatchNorm"),
    ]:
        assert_refused(cause, check_training_data, model, [wrong], [((once,), None)], False, True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y: y + 1, "one more than"),
        (lambda y: (y - 1) % 10, "one less than"),
        (lambda y: y - (y > 3).long(), r"another order .*\(3 is its 4, 4 is its 5"),
    ],
)
def test_shifted_labels_are_refused(change, message, networks, fashion):
    x, y = (each[fashion[1] != 3] for each in fashion)
    assert_refused(message, check, networks["mlp"], x, change(y))


def test_hard_or_synthetic_data_passes(networks, fashion):
    x, y = (each[:128] for each in fashion)
    hard = [(x.flip(2), y), (x * 0.4, y), (x + 0.3 * torch.randn_like(x), y), (torch.rand_like(x), y), (x, y.flip(0))]
    model = check(networks["cnn"], x, y, normalize="unit")
    for batch in hard:
        check_training_data(model, [batch], [((x,), y)], new_task=False, plain_labels=True)
    counts = nn.Linear(4, 3)
    nn.init.normal_(counts.weight)
    assert check(counts, torch.randint(4, (40, 4)).float(), normalize="none").provenance.calibration == "data"
    clusters = torch.arange(90) % 3
    points = 20 * torch.eye(3)[clusters] + torch.randn(90, 3)
    for _ in range(2):  # an untrained model sorts clusters well, in an order of its own
        module = settled(nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), torch.randn(50, 3))
        assert check(module, points, clusters, normalize="unit").provenance.calibration == "data"


@pytest.mark.parametrize("cause", SCALES)
def test_train_stops_before_it_writes(cause, build, fashion, cli):
    cimc.export(build, "b")
    np.save("x.npy", SCALES[cause](fashion[0]))
    before = {path: path.read_bytes() for path in Path("b").rglob("*") if path.is_file()}
    status, _, error = cli("train", "b", "--data", "x.npy")
    assert status == 2 and cause in " ".join(error.split()) and "--new-task" in error
    assert {path: path.read_bytes() for path in Path("b").rglob("*") if path.is_file()} == before
    assert_refused(cause, cimc.train, build, [fashion], val=[(SCALES[cause](fashion[0]), fashion[1])])


def test_a_new_task_is_learnt_when_the_user_says_so(build, fashion):
    model, x, y = copy.deepcopy(build), fashion[0], (fashion[1] + 1) % 10
    batches = list(zip(x[:384].split(32), y[:384].split(32), strict=True))
    assert_refused("one more than", cimc.train, model, batches)
    cimc.train(model, batches, epochs=12, new_task=True)
    assert (model(x[384:]).argmax(1) == y[384:]).float().mean() > 0.6


def test_a_missing_subfolder_is_refused_by_its_count(build, networks, fashion, cli):
    for label, name in enumerate("abcdefghi"):
        Path("pictures", name).mkdir(parents=True)
        Image.fromarray((fashion[0][fashion[1] == label][0, 0] * 255).byte().numpy()).save(f"pictures/{name}/0.png")
    model = copy.deepcopy(build)
    model.provenance.preprocessing = model.provenance.preprocessing.with_normalize("unit")
    data, message = cimc.read_data(model, "pictures"), "9 subfolders, and the model has 10 classes"
    assert_refused(message, cimc.evaluate, model, data)
    assert_refused(message, cimc.train, model, data)
    assert_refused(message, cimc.compile, networks["mlp"], "chipB", data=data)
    Path("pictures/j").mkdir()
    assert cimc.evaluate(model, cimc.read_data(model, "pictures"), trials=0)["float"] > 0.7


def test_a_chip_is_not_calibrated_on_what_is_scored(build, fashion, cli):
    cimc.export(build, "b")
    np.savez("data.npz", x=fashion[0][:10], y=fashion[1][:10])
    np.save("other.npy", fashion[0][10:20])
    seen = []
    calibrate = cimc.runtime.Session.calibrate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cimc.runtime.Session, "calibrate", lambda self, some: calibrate(self, seen.extend(some) or seen))
        scored = []
        data = cimc.read_data(build, "data.npz")

        def track(batches, description, count):
            batches = list(batches)
            scored.extend(batch[0] for batch, _ in batches if description == "float")
            return batches

        cimc.evaluate(build, data, 1, "runtime", build="b", track=track, calibrate_chip=data)
    used = [{float(sample.sum()) for batch in each for sample in batch} for each in ([seen[0]["x"]], np.array(scored))]
    assert (len(used[0]), len(used[1]), len(used[0] | used[1])) == (2, 8, 10)
    words = "eval", "b", "--data", "data.npz", "--trials", 1, "--calibrate-chip"
    assert "set aside" in cli(*words)[1] and "set aside" in cli(*words, "--chip-data", "data.npz")[1]
    assert "set aside" not in cli(*words, "--chip-data", "other.npy")[1]
    assert "in both" in cli(*words, "--chip-data", "other.npy", "--chip-data", "data.npz")[2]


def test_a_chip_that_does_not_age_takes_no_age(build, fashion, cli):
    cimc.export(build, "b")
    np.save("x.npy", fashion[0][:8])
    status, _, error = cli("eval", "b", "--data", "x.npy", "--age", "10y")
    assert status == 2 and "chipB does not age" in error
    assert_refused("does not age", cimc.runtime.load, "b", seed=0, age="1d")
    assert_refused("does not age", cimc.programmed(build, age="1d").__enter__)
    assert_refused(
        "does not age", cimc.runtime.Simulator, chip(device={"model": "table", "table": [[1, 0.1, 0]]}), 0, 9
    )


def test_run_checks_its_output_before_the_work(build, fashion, cli, monkeypatch):
    cimc.export(build, "b")
    np.save("x.npy", fashion[0][:8])
    np.save("mine.npy", np.arange(3))
    Path("folder.npy").mkdir()
    assert (
        cli("run", "b", "--input", "x.npy", "-o", "y.npy")[0]
        == cli("run", "b", "--input", "x.npy", "-o", "y.npy")[0]
        == 0
    )
    monkeypatch.setattr("cimc.api.engines.outputs_for", lambda *_: pytest.fail("the work began"))
    for output, message in [("x.npy/y.npy", "cannot write"), ("folder.npy", "is a folder"), ("mine.npy", "other than")]:
        status, _, error = cli("run", "b", "--input", "x.npy", "-o", output)
        assert status == 2 and message in error
