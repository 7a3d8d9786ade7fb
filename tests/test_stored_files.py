"""What users have stored: it opens as long as it is whole, and is refused by name when it is not."""

import json
import random
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT

import cimc
from cimc import CimcError
from cimc.backends import find_backend

STORED = ROOT / "tests" / "format1"
ODD_VALUES = [None, -1, 0, 1, 3, 10**9, 2.5, True, "", "../x", [], {}, [0], {"node": "x0"}, {"op": "conv"}]


@pytest.fixture
def build(tmp_path):
    return shutil.copytree(STORED / "build", tmp_path / "build")


def test_a_build_of_format_1_gives_the_outputs_that_it_gave(build):
    x, wanted = (np.load(STORED / "samples.npz")[name] for name in ("x", "outputs"))
    model = cimc.load(build)
    from_file = find_backend(STORED / "target.toml").target
    assert model.graph.target == from_file.model_copy(update={"cost": model.graph.target.cost})
    assert cimc.runtime.verify(build)["passed"]
    stock = onnxruntime.InferenceSession(build / "model.onnx")
    for found in (model(torch.tensor(x)).detach(), cimc.runtime.load(build).run(x), stock.run(None, {"x": x})[0]):
        np.testing.assert_array_equal(found, wanted)


def test_a_build_of_format_2_gives_the_outputs_that_it_gave():
    """It has column copies in two arrays, centred inputs and smoothing factors."""
    stored = ROOT / "tests" / "format2"
    x, wanted = (np.load(stored / "samples.npz")[name] for name in ("x", "outputs"))
    model, runtime = cimc.load(stored / "build"), cimc.runtime.load(stored / "build")
    for found in (model(torch.tensor(x)).detach(), runtime.run(x)):
        np.testing.assert_array_equal(found, wanted)
    cimc.calibrate(model, [torch.tensor(x)])


def test_a_checkpoint_of_format_1_resumes_to_the_end(cli, build):
    status, out, err = cli(
        "train", build, "--data", STORED / "samples.npz", "--recipe", STORED / "recipe.toml", "--resume", "--json"
    )
    assert status == 0, err
    stored = json.loads((STORED / "build" / "training" / "log.jsonl").read_text())
    assert json.loads(out)["log"][0] == stored and len(json.loads(out)["log"]) == 2


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list) and path[-1:] not in (("levels",), ("diagnosis",), ("passes",)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


@pytest.mark.parametrize("name", ["graph.json", "program.json"])
def test_a_record_with_one_value_changed_runs_or_is_refused(build, name, request):
    """The stored graph.json has no checksum of its own, so only the readers' checks stand in the way."""
    text, x = (build / name).read_text(), np.load(STORED / "samples.npz")["x"][:2]
    rng, count, refused = random.Random(0), 32 * request.config.getoption("cases"), 0
    for *parents, key in rng.choices(list(leaves(json.loads(text)))[1:], k=count):
        record = holder = json.loads(text)
        for parent in parents:
            holder = holder[parent]
        holder[key] = rng.choice(ODD_VALUES)
        (build / name).write_text(json.dumps(record))
        try:
            if name == "graph.json":
                model = cimc.load(build)
                cimc.summary(model), model(torch.tensor(x))
            else:
                cimc.runtime.load(build).run(x)
        except CimcError as error:
            assert len(str(error)) < 600
            refused += 1
    assert count / 2 < refused < count
