"""Build folders and state dicts."""

import copy
import json
import shutil

import pytest
import torch
from support import assert_refused, chip, layers_of, mlp
from torch.nn import functional as F

import cimc
from cimc import CimcError
from cimc.backends import Backend

X, Y = torch.randn(32, 12, generator=torch.Generator().manual_seed(1)), torch.arange(32) % 4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("original") / "build"
    cimc.export(cimc.compile(mlp(), "chipA", data=[X]), folder)
    return folder


@pytest.fixture
def build(original, tmp_path):
    return shutil.copytree(original, tmp_path / "build")


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def take_steps(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        F.cross_entropy(model.train()(X), Y).backward()
        optimizer.step()
    return model.eval()(X)


def test_three_steps_a_save_and_three_more_equal_six(build):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05)

    unbroken, first = cimc.load(build), cimc.load(build)
    wanted = take_steps(unbroken, sgd(unbroken), range(6))
    take_steps(first, sgd(first), range(3))
    cimc.export(first, build)
    from_state = cimc.compile(mlp(), "chipA", data=[X.abs() * 9], input_bits=2)
    optimizer = sgd(from_state)
    from_state.load_state_dict(first.state_dict())
    assert torch.equal(take_steps(from_state, optimizer, range(3, 6)), wanted)
    for second in (cimc.load(build), copy.deepcopy(first)):
        assert torch.equal(take_steps(second, sgd(second), range(3, 6)), wanted)


def test_no_parameter_is_ever_replaced(build):
    model = cimc.load(build)
    before = list(model.parameters())
    with torch.inference_mode():
        model(X)
    cimc.calibrate(model, [3 * X])
    model.load_state_dict(cimc.load(build).state_dict())
    layers_of(model)[1].set_bits(3, 8)
    take_steps(model, torch.optim.Adam(before), range(2))
    assert all(one is other for one, other in zip(before, model.parameters(), strict=True))


def test_state_for_another_chip_is_refused_whole(build):
    model = cimc.compile(mlp().eval(), chip(adc={"bits": 3}), data=[X])
    before = model(X)
    with pytest.raises(CimcError, match=r"saved for adc\.bits = 4, and this model has 3"):
        model.load_state_dict(cimc.load(build).state_dict())
    assert torch.equal(model(X), before)
    with pytest.raises(CimcError, match="another graph"):
        cimc.compile(mlp(), "chipA", data=[X], digital="5").load_state_dict(cimc.load(build).state_dict())


def test_a_whole_compiled_model_pickles(build):
    import pickle

    model = cimc.load(build)
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), model(X))


def test_a_trained_build_survives_and_so_do_the_users_files(build):
    untrained, trained = cimc.load(build), cimc.load(build)
    (build / "notes.txt").write_text("mine")
    take_steps(trained, torch.optim.SGD(trained.parameters(), 0.1), range(1))
    cimc.export(trained, build)
    before = contents(build)
    with pytest.raises(CimcError, match="holds a trained model"):
        cimc.export(untrained, build)
    assert contents(build) == before
    assert not cimc.export(untrained, build, force=True)["trained"]
    assert (build / "notes.txt").read_text() == "mine" and [each.name for each in build.parent.iterdir()] == ["build"]


def test_a_failed_write_leaves_the_old_build(build):
    class FullDisk(Backend):
        def emit(self, model, folder):
            (folder / "model.onnx").write_text("half")
            raise OSError(28, "No space left on device")

    model, before = cimc.load(build), contents(build)
    model.backend = FullDisk(model.graph.target)
    with pytest.raises(CimcError, match="No space left"):
        cimc.export(model, build)
    assert contents(build) == before and [each.name for each in build.parent.iterdir()] == ["build"]


def test_what_cannot_be_exported(build, tmp_path, monkeypatch):
    def refused(model, message, folder=build):
        with pytest.raises(CimcError, match=message):
            cimc.export(model, folder)

    refused(cimc.load(build), "neither empty nor a build", tmp_path)
    refused(cimc.load(build), "is a file", build / "model.onnx")
    refused(cimc.compile(mlp(), "chipA", data=[X], stop_after="tile"), "all the passes")
    cimc.ProgressiveSchedule(model := cimc.load(build), 10)
    refused(model, "weight_bits = 8, and chipA takes at most 4")
    cimc.start_qat(model := cimc.load(build))
    refused(model, "not mapped")
    layers_of(model := cimc.load(build))[0].weight.data[0, 0] = torch.nan
    refused(model, "holds NaN")
    monkeypatch.chdir(build)
    refused(cimc.load(build), "holds the working directory")


def edit(path, change):
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))


def call_node(target):
    return lambda record: record["float"]["nodes"][1].update(op="call_function", target=target)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("graph.json", lambda record: record.update(format=3), "has format 3"),
        ("graph.json", call_node("os.system.default"), "not an allowed operator"),
        ("graph.json", call_node("aten.from_file.default"), "not an allowed operator"),
        ("graph.json", lambda record: record["graph"]["nodes"][1].update(op="call_method"), "not a kind of node"),
        ("graph.json", lambda record: record["graph"]["ops"].popitem(), "graph.json is damaged"),
        ("program.json", lambda record: record.update(format=3), "has format 3"),
        ("program.json", lambda record: record["arrays"].pop(), "do not cover"),
        ("program.json", lambda record: record["arrays"][0]["tiles"][0].update(copies=99), "array 0 cannot hold"),
        ("program.json", lambda record: record["schedule"].pop(), "each layer once"),
    ],
)
def test_an_edited_build_is_refused(build, name, change, message):
    edit(build / name, lambda record: (record.pop("crc32", None), change(record)))
    with pytest.raises(CimcError, match=message):
        (cimc.load if name == "graph.json" else cimc.runtime.load)(build)


@pytest.mark.parametrize(
    "name",
    ["graph.json", "graph.safetensors", "float.safetensors", "program.json", "program.safetensors", "model.onnx"],
)
def test_a_cut_or_missing_file_is_named(build, name):
    load = cimc.runtime.load if name.startswith(("program", "model")) else cimc.load
    (build / name).write_bytes((build / name).read_bytes()[:300])
    with pytest.raises(CimcError, match=f"{name} is damaged"):
        load(build)
    (build / name).unlink()
    with pytest.raises(CimcError, match=f"{name} is missing|no program"):
        load(build)


def test_a_layer_name_stays_text_in_the_mapping_table(tmp_path):
    module = torch.nn.Sequential()
    module.add_module("=1+1", torch.nn.Linear(12, 2))
    cimc.export(cimc.compile(module, "chipA", data=[X]), tmp_path)
    assert (tmp_path / "mapping.csv").read_text().splitlines()[1].startswith("0,0,'=1+1,")


def test_a_chip_reaches_neither_a_copy_nor_the_noise_free_score(build):
    model = cimc.load(build)
    wanted, scores = model(X), cimc.evaluate(model, [X], trials=1, metric="mse")
    with cimc.programmed(model, seed=4):
        twin = copy.deepcopy(model)
        assert cimc.evaluate(model, [X], trials=1, metric="mse") == scores and not torch.equal(model(X), wanted)
    assert torch.equal(twin(X), wanted)


def test_a_model_loaded_in_inference_mode_trains(build):
    with torch.inference_mode():
        model = cimc.load(build)
    before = model(X)
    assert not torch.equal(take_steps(model, torch.optim.SGD(model.parameters(), 0.1), range(1)), before)


def test_slips_in_python_are_named(build):
    model, wrapped = cimc.load(build), torch.nn.Sequential(cimc.load(build))
    assert_refused("compiled already", cimc.compile, wrapped, "chipA", data=[X])
    assert_refused("cimc.export takes a compiled model, not a Sequential", cimc.export, wrapped, build)
    assert_refused("lazy layers", cimc.compile, torch.nn.LazyLinear(2), "chipA", data=[X])
    retiled = cimc.compile(mlp(), "chipA", data=[X], layers={"0": {"tile_rows": 5}})
    model.load_state_dict(retiled.state_dict())
    assert torch.equal(model.eval()(X), retiled.eval()(X))
    assert_refused("every parameter .* is frozen", cimc.train, model.requires_grad_(False), [X])
    assert_refused(
        "has no arrays, and so no adc.bits",
        cimc.sweep,
        cimc.compile(mlp(), "digital", data=[X]),
        {"adc.bits": [3]},
        [X],
    )
    crowded = cimc.compile(mlp(), chip(array={"per_chip": 1, "max_chips": 1}), data=[X])
    [roomy] = cimc.sweep(crowded, {"array.max_chips": [9]}, [X], trials=0)
    assert roomy["arrays"] > cimc.summary(crowded)["arrays"]
