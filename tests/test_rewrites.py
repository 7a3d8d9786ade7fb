"""The example passes through a model's whole life, and the replay of a stored pipeline."""

import copy
import importlib.metadata
import json
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from cimc_rewrites.gelu_to_relu import GeluToRelu
from cimc_rewrites.lookup_table import GeluToTable
from cimc_rewrites.low_rank import LowRank
from cimc_rewrites.prune import Prune
from cimc_rewrites.split import Split, SplitPlanned
from support import ROOT, assert_engines_equal, assert_refused, chip, layers_of, relative_error, settled
from torch import nn

import cimc
from cimc.api.sweeps import retargeted
from cimc.backends import Backend
from cimc.backends.authoring import Block, Layer, MappedTile, Op, Pass, Rewriter, Stage, TileMap, Window
from cimc.backends.registry import with_changes
from cimc.data.batches import batches_of
from cimc.ir.printing import graph_text
from cimc.training.replay import Replay

X, OTHER = torch.randn(2, 96, 3, 5, 5, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.stem, self.act = nn.Conv2d(3, 8, 3, padding=1), activation()
        self.body, self.norm, self.head = nn.Conv2d(8, 12, 3), nn.BatchNorm2d(12), nn.Linear(12, 4)

    def forward(self, x):
        return self.head(self.norm(self.body(self.act(self.stem(x)))).relu().mean((2, 3)))


def with_pass(step):
    after = {Stage.CANONICAL: "canonicalize", Stage.PLANNED: "sensitivity", Stage.QUANTIZED: "fake-quant"}[step.needs]
    return lambda standard: standard.after(after, step)


def body_shapes(model):
    return [(layer.columns, layer.rows) for layer in layers_of(model) if layer.name == "body"]


def half_is_zero(model):
    body = layers_of(model)[1]
    return body.mask.mean() == 0.5 and not body.weight_codes()[body.mask.movedim(1, -1).flatten(1) == 0].any()


# Each pass, the activation that it wants, and what shows that it has acted.
EXAMPLES = {
    "gelu-to-relu": (GeluToRelu(), nn.GELU, lambda model: "gelu" not in graph_text(model.graph)),
    "split": (Split("body"), nn.ReLU, lambda model: body_shapes(model) == [(6, 72)] * 2),
    "split-planned": (SplitPlanned("body", 2, "rows"), nn.ReLU, lambda model: body_shapes(model) == [(12, 36)] * 2),
    "low-rank": (LowRank("body", 9), nn.ReLU, lambda model: body_shapes(model) == [(9, 72), (12, 9)]),
    "prune": (Prune("body"), nn.ReLU, half_is_zero),
    "gelu-to-table": (GeluToTable(), nn.GELU, lambda model: "lookup_table" in graph_text(model.graph)),
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow_after(1)
def test_an_example_survives_every_step(name, cli, tmp_path):
    step, activation, has_acted = EXAMPLES[name]
    module = settled(Net(activation), X)
    model = cimc.compile(module, "chipA", data=[X], passes=with_pass(step))
    assert has_acted(model) and relative_error(model(X), module(X)) < 0.5
    assert all(layer["cost"]["energy_pj"] > 0 for layer in cimc.summary(model)["layers"])

    parameters = list(model.parameters())
    cimc.calibrate(model, [OTHER])
    fresh = cimc.compile(module, "chipA", data=[OTHER], passes=with_pass(step))
    assert torch.equal(model(X), fresh(X)) and all(
        old is new for old, new in zip(parameters, model.parameters(), strict=True)
    )

    optimizer, before = torch.optim.Adam(model.parameters(), 0.01), model(X)
    model.train()(X).square().sum().backward()
    assert all(layer.weight.grad.any() for layer in layers_of(model))
    optimizer.step()
    assert not torch.equal(model.eval()(X), before)
    assert cimc.train(model, [X, OTHER], epochs=3).outcome.steps and has_acted(model)
    cimc.calibrate(model, [X])
    assert_engines_equal(model, tmp_path / "build", X)

    loaded = cimc.load(tmp_path / "build")
    assert has_acted(loaded) and name in cimc.summary(loaded)["passes"] and not Replay(loaded, ()).obstacles()
    torch.testing.assert_close(loaded.reference(X)[0], module(X))
    assert {layer["name"] for layer in cimc.diff(loaded, [X])} == {"stem", "body", "head"}
    assert has_acted(retargeted(Replay(loaded, [X]), chip(array={"rows": 32})))
    rows = cimc.sweep(loaded, {"adc.bits": [2, 4]}, [X], calibration=[OTHER], trials=1, metric="mse")
    assert rows[0]["mean"] > rows[1]["mean"] == cimc.evaluate(model, [X], 1, metric="mse")["mean"]
    assert cli("report", tmp_path / "build")[0] == 0 and "<td>body</td>" in (tmp_path / "build/report.html").read_text()


def test_the_examples_are_short_and_use_only_the_public_names():
    for path in (ROOT / "examples/rewrites/cimc_rewrites").glob("*.py"):
        lines = path.read_text().splitlines()
        assert len(lines) < 40
        assert all(line.startswith("from cimc.backends.authoring ") for line in lines if "from cimc" in line)


@pytest.mark.parametrize("step", [Split("*", 3), Split("*", 3, "rows"), LowRank("body", 12)])
def test_a_rewrite_keeps_the_float_function_and_every_origin(step):
    module = settled(Net(), X)
    model = cimc.compile(module, "chipA", data=[X], passes=with_pass(step), stop_after=step.name)
    torch.testing.assert_close(model(X), module(X), atol=1e-5, rtol=1e-4)
    joins = [node for node in model.graph.fx.nodes if "cat" in node.name or "add" in node.name or "slice" in node.name]
    assert len(layers_of(model)) > 3 and all(node.meta["origin"] in ("stem", "body", "head") for node in joins)


def test_the_parts_of_the_first_and_last_layers_are_widest_too():
    model = cimc.compile(Net(), "chipA", data=[X], passes=with_pass(Split("*")), input_bits=3, copies=False)
    assert [layer.input_bits for layer in layers_of(model)] == [8, 8, 3, 3, 8, 8]


def test_an_op_adds_its_cost_and_exports_for_digital_too(tmp_path):
    module, table = settled(Net(nn.GELU), X), with_pass(GeluToTable())
    summary = cimc.summary(cimc.compile(module, chip(cost={"host_pj": 0.0}), data=[X], passes=table))
    (op,) = summary["other_ops"]
    assert (op["name"], op["cost"]["energy_pj"], op["cost"]["latency_ns"]) == ("act", 0.2 * 8 * 25, 8 * 25 / 16)
    before, after, _ = (row["cost"] for row in summary["layers"])
    assert (op["cost"]["start_ns"], op["cost"]["end_ns"]) == (before["end_ns"], after["start_ns"])
    assert summary["cost"]["energy_pj"] == pytest.approx(
        sum(row["cost"]["energy_pj"] for row in (op, *summary["layers"]))
    )
    assert "model.onnx" in cimc.export(cimc.compile(module, "digital", data=[X], passes=table), tmp_path)["files"]


@dataclass(frozen=True)
class Vandal(Pass):
    name = "vandal"
    needs = leaves = Stage.CAPTURED

    def run(self, graph, context):
        for tensor in (*graph.parameters(), *context.float_model().parameters()):
            tensor.data.mul_(0.5)


def test_no_pass_can_touch_the_float_model():
    module = settled(Net(), X)
    model = cimc.compile(module, "chipB", data=[X], passes=lambda standard: standard.before("canonicalize", Vandal()))
    torch.testing.assert_close(model.reference(X)[0], module(X))
    weights = layers_of(model)[0].weight.clone()
    cimc.calibrate(model, [OTHER])
    assert torch.equal(layers_of(model)[0].weight, weights)


@dataclass(frozen=True)
class Silence(Pass):
    """Changes weights without a mask, as a pass written for the first release would."""

    name = "silence"
    needs = leaves = Stage.QUANTIZED

    def run(self, graph, context):
        graph.calls(Layer)[1][1].weight.data[:3] = 0


def test_calibrate_runs_a_backends_pass_again_or_says_that_it_cannot(tmp_path):
    class Chip(Backend):
        def passes(self, standard):
            return standard.after("reconstruct", Silence())

        def refusal(self, layer):
            return "too small" if layer.name == "head" else None

    cimc.export(cimc.compile(Net(), Chip(chip()), data=[X]), tmp_path)
    model = cimc.load(tmp_path)
    cimc.calibrate(model, [OTHER])
    assert not layers_of(model)[1].weight[:3].any() and layers_of(model)[2].plan.reason == "too small"
    with pytest.warns(cimc.CimcWarning, match="cannot replay the pass silence: it has no refit"):
        cimc.calibrate(model, [X], start="fake-quant")
    assert not layers_of(model)[1].weight[:3].any()
    assert_refused("has no pass tiles", cimc.calibrate, model, [X], start="tiles")


def renamed(build, old, new):
    """As if the plug-in that gave `old` were not installed."""
    record = json.loads((build / "graph.json").read_text().replace(old, new))
    record.pop("crc32", None)
    (build / "graph.json").write_text(json.dumps(record))


def test_a_build_whose_plug_in_is_missing_works_and_says_so(cli, tmp_path):
    model, build = cimc.compile(settled(Net(), X), "chipA", data=[X], passes=with_pass(Split("body"))), tmp_path / "b"
    cimc.export(model, build)
    renamed(build, '"split"', '"absent"')
    renamed(build, '"backend": "chipA"', '"backend": "gone"')
    loaded = cimc.load(build)
    assert torch.equal(loaded(X), model(X))
    with pytest.warns(cimc.CimcWarning, match="the backend gone is not installed"):
        assert_engines_equal(loaded, tmp_path / "again", X)
    np.save("x.npy", X)
    status, _, err = cli("sweep", build, "--vary", "adc.bits=5", "--data", "x.npy", "--trials", "0")
    assert status == 0 and "note: cannot replay the pass absent: its plug-in is not installed" in err
    np.savez("labelled.npz", x=X, y=np.arange(len(X)) % 2)
    status, _, err = cli("train", build, "--data", "labelled.npz", "--recipe", "scratch")
    assert status == 2 and "absent cannot" in err


@pytest.mark.skipif(not importlib.metadata.entry_points(group="cimc.ops"), reason="pip install ./examples/rewrites")
def test_a_new_process_finds_an_op_and_a_pass_by_their_entry_points(tmp_path):
    cimc.export(cimc.compile(Net(nn.GELU), "chipA", data=[X], passes=with_pass(GeluToTable())), tmp_path)
    script = "import cimc, sys, torch; cimc.calibrate(cimc.load(sys.argv[1]), [torch.randn(8, 3, 5, 5)])"
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path], check=True)
    renamed(tmp_path, '"kind": "lookup_table"', '"kind": "os.system"')
    assert_refused("uses the op os.system, which no installed plug-in provides", cimc.load, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"gains": "maximum", "threshold": 0.2, "widest_last": False, "smooth": False, "seed": 3},
        {"budget": "energy=0.05uJ", "pack": True, "reconstruct": False},
        {"layers": {"body": {"tile_rows": 30, "column_copies": 3}}, "digital": "head", "quantize_outputs": True},
    ],
)
@pytest.mark.slow_after(1)
def test_a_sweep_replays_the_options_of_the_build(options, tmp_path):
    module = settled(Net(), X)
    cimc.export(cimc.compile(module, "chipA", data=[X], **options), tmp_path)
    model = cimc.load(tmp_path)
    rows = cimc.sweep(model, {"adc.bits": [4, 5]}, [OTHER], calibration=[X], trials=2, metric="mse")
    finer = with_changes(chip(), {"adc": {"bits": 5}}, "test")
    for row, built in zip(rows, (model, cimc.compile(module, finer, data=[X], **options)), strict=True):
        assert row["mean"] == cimc.evaluate(built, [OTHER], 2, metric="mse")["mean"]
        assert row["energy_pj"] == cimc.summary(built)["cost"]["energy_pj"]
    assert torch.equal(retargeted(Replay(model, [X]), chip())(OTHER), model(OTHER))


def test_a_sweep_does_not_score_what_it_calibrates_on(monkeypatch):
    model, scored = cimc.compile(Net(), "chipA", data=[X]), []
    monkeypatch.setattr(
        Replay,
        "compiled_afresh",
        lambda self, target: scored.append(self._sample.more + self._sample.held_out) or model.graph,
    )
    monkeypatch.setattr(
        "cimc.api.sweeps.evaluate",
        lambda _, data, *a, **k: scored.append(list(batches_of(data, model.signature, 1))) or SCORES,
    )
    cimc.sweep(model, {"adc.bits": [5]}, [OTHER])
    first, second = ({float(value) for (x,), _ in part for value in x[:, 0, 0, 0]} for part in scored)
    assert first and second and not first & second and len(first | second) == len(OTHER)


SCORES = dict.fromkeys(("metric", "float", "noise_free", "mean", "std"))


def test_a_sweep_of_trained_weights_keeps_them_and_follows_the_options():
    model = cimc.compile(settled(Net(), X), "chipA", data=[X], widest_last=False, threshold=0, copies=False)
    model.provenance.trained = True
    layers_of(model)[1].weight.data *= 1.25
    other = retargeted(Replay(model, [X]), chip(precision={"input_bits": {"high": 5}}))
    assert [layer.source.bits for layer in layers_of(other)] == [8, 5, 5]
    assert torch.equal(layers_of(other)[1].weight, layers_of(model)[1].weight)


@dataclass(frozen=True)
class Remap(Pass):
    """Gives the body a tile map by hand."""

    name = "remap"
    needs = leaves = Stage.LOWERED
    tile_map: TileMap

    def run(self, graph, context):
        Rewriter(graph).layers("body")[0][1].tile_map = self.tile_map


UNEVEN = TileMap((Block(0, 60, 0, 12, 0), Block(60, 12, 0, 12, 1)), (MappedTile(0, row_copies=2), MappedTile(1)))


def remapped(tile_map):
    return cimc.compile(Net(), "chipA", data=[X], copies=False, passes=lambda all: all.after("lower", Remap(tile_map)))


def test_a_tile_map_that_no_rule_derives_is_stored_and_exact(tmp_path):
    assert_engines_equal(remapped(UNEVEN), tmp_path, X)
    loaded = cimc.load(tmp_path)
    cimc.calibrate(loaded, [OTHER])
    assert [(tile.block.rows, tile.copies <= 2) for tile in layers_of(loaded)[1].tiles()] == [(60, True), (12, True)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": UNEVEN.blocks[:1] * 2}, "do not cut the matrix along a grid"),
        ({"tiles": UNEVEN.tiles[:1]}, "each copy of each block once"),
        ({"tiles": (MappedTile(0, row_copies=10), MappedTile(1))}, "600 × 12 cells does not fit"),
        ({"tiles": (MappedTile(0, column_copies=2), MappedTile(1, column_copies=2))}, "column copies of its weights"),
        ({"tiles": (*UNEVEN.tiles, MappedTile(0, replica=2), MappedTile(1, replica=2))}, "numbered from 0"),
        ({"tiles": (MappedTile(0, positions=(1, 2)), MappedTile(1, positions=(1, 2)))}, "whole kernels in one tile"),
    ],
)
def test_a_wrong_tile_map_is_refused(changes, message):
    assert_refused(message, remapped, replace(UNEVEN, **changes))


def test_a_tile_map_can_say_several_positions_a_read_and_replicas():
    window, block = Window((3, 3), (1, 1), (1, 1), (1, 1)), Block(0, 144, 0, 16, 0)
    tiles = tuple(MappedTile(0, positions=(2, 4), replica=replica) for replica in range(3))
    assert tiles[0].footprint(block, window) == (4 * 6 * 16, 8 * 16)
    assert not list(TileMap((block,), tiles).faults(144, 16, window, chip()))
    assert Remap(TileMap((block,), tiles)).stored().options["tile_map"]["tiles"][2]["replica"] == 2


def test_the_dump_gives_each_value_its_type_and_step():
    model = cimc.compile(Net(), "chipA", data=[X])
    stem, body, _ = layers_of(model)
    text = graph_text(model.graph)
    assert "%x0 = input : real[96x3x5x5]" in text
    assert f": codes<u{body.source.bits}, step={body.source.step().item():.4g}>[96x8x5x5]  # stem" in text
    assert f": fixed<step=2^{-body.rescale.fraction_bits}>[96x12x3x3]  # body" in text and stem.source.signed


def test_the_rewriters_refusals():
    def compiled(step):
        return cimc.compile(Net(), "chipA", data=[X], passes=with_pass(step))

    @dataclass(frozen=True)
    class Late(Split):
        needs = leaves = Stage.QUANTIZED

    assert_refused("no layer matches bdy", compiled, Split("bdy"))
    assert_refused("body cannot have 13 parts", compiled, Split("body", 13))
    assert_refused("body is quantized already", compiled, Late("body"))
    assert_refused(
        "did you mean tile", cimc.compile, Net(), "chipA", X, passes=lambda standard: standard.after("tiles")
    )
    assert_refused("has an op of kind rescale already", type, "Mine", (Op,), {"kind": "rescale"})


def test_a_state_dict_carries_the_mapping():
    module = settled(Net(), X)
    plain = cimc.compile(module, "chipA", data=[X], copies=False)
    spread = cimc.compile(module, "chipA", data=[X], layers={"body": {"tile_rows": 20, "column_copies": 12}})
    twin = copy.deepcopy(plain)
    twin.load_state_dict(spread.state_dict())
    assert torch.equal(twin(X), spread(X)) and cimc.summary(twin)["arrays"] == cimc.summary(spread)["arrays"]
