import copy
import json
import math

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import Residual, assert_engines_equal, chip, four_classes, layers_of, mlp, relative_error, settled
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import cimc
from cimc import CimcError
from cimc.ops.quantizer import Quantizer
from cimc.training.feed import augmented
from cimc.training.recipe import Augmentation, built_in_recipes, find_recipe

HARSH = chip(adc={"bits": 3}, array={"max_copies": 1})


@pytest.fixture(scope="module")
def task():
    return four_classes()


@pytest.fixture(scope="module")
def compiled(task):
    return cimc.compile(task[0], HARSH, data=task[1], input_bits=3, copies=False, quick=True)


@pytest.fixture
def model(compiled):
    return copy.deepcopy(compiled)


def widths(model):
    return [(each["input_bits"], each["weight_bits"]) for each in cimc.summary(model)["layers"]]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.slow_after(1)
def test_training_wins_accuracy_back_and_stays_exact(task, model, tmp_path, labelled):
    _, data, unseen = task
    before = cimc.evaluate(model, unseen)
    log = cimc.train(model, data if labelled else [x for x, _ in data], epochs=12, build=tmp_path)
    assert cimc.evaluate(model, unseen)["mean"] > before["mean"] + 0.02 and not model.training
    assert [json.loads(line) for line in (tmp_path / "training" / "log.jsonl").read_text().splitlines()] == log
    assert [each["stage"] for each in (log[0], log[-1])] == ["bat", "bat"] and log[-1]["val"] > 0.5
    assert {"kl", "lambda", "adc_levels", "input_bits", "adc_clamp_rate", "input_clamp_rate"} <= log[-1]["layers"][
        0
    ].keys()
    assert_engines_equal(model, tmp_path, data[0][0])


@pytest.mark.parametrize("stages", [["qat"], ["map"], ["bat"], ["qat", "map"]])
def test_each_stage_runs_alone(task, model, compiled, stages, any_weights_gain):
    log = cimc.train(model, task[1], epochs=1, stages=stages)
    assert [each["stage"] for each in log] == [each for each in stages if each != "map"]
    assert torch.equal(layers_of(model)[0].weight, layers_of(compiled)[0].weight) == (stages == ["map"])
    assert widths(model) == widths(compiled) and all(each.mode.bit_aligned for each in layers_of(model))


@pytest.mark.slow
def test_an_untrained_model_learns_in_the_float_stage_and_a_guess_is_replaced(task):
    data = [(50 * x, y) for x, y in task[1]]
    model = cimc.compile(mlp(), "chipB")
    with pytest.raises(CimcError, match=r"calibration without data guessed .*\nhint: compile again with --data"):
        cimc.evaluate(model, data)
    cimc.train(model, data, "scratch", epochs=20)
    result = cimc.evaluate(model, [(50 * x, y) for x, y in task[2]], trials=1)
    assert result["float"] > 0.8 and result["mean"] > 0.8 and cimc.summary(model)["calibration"] == "data"


def test_regression_and_a_loss_of_ones_own():
    x, unseen = torch.randn(2, 256, 6)
    data, module = list(zip(x.split(32), x.sum(1).split(32), strict=True)), nn.Linear(6, 1)
    recipe = {"epochs": 15, "distillation": {"weight": 0.0}, "optimizer": {"rate": 0.3, "step_rate": 0.05}}
    for loss, sign in ((None, 1), (lambda output, y: (output[:, 0] + y).abs().mean(), -1)):
        model = cimc.compile(module, "chipB", data=data)
        cimc.train(model, data, recipe, loss=loss)
        assert relative_error(model(unseen)[:, 0], sign * unseen.sum(1)) < 0.2


def test_the_schedule_lowers_widths_and_raises_noise(model):
    cimc.start_qat(model)
    layer = layers_of(model)[1]
    bound = layer.source.step() * layer.source.codes[1]
    schedule, seen = cimc.ProgressiveSchedule(model, 5), []
    for _ in range(7):
        seen.append((layer.source.bits, layer.weight_quantizer.bits, layer.mode.noise_share))
        schedule.step()
    assert seen == [(8, 8, 0), (7, 8, 0.2), (6, 7, 0.4), (5, 6, 0.6), (4, 5, 0.8), (3, 4, 1), (3, 4, 1)]
    assert (layer.source.step() * layer.source.codes[1]).item() == pytest.approx(bound.item(), rel=1e-5)


def test_a_drop_of_bits_in_bat_scales_steps_and_gains_by_powers_of_two(model):
    layer = layers_of(model)[1]
    layer.gains.set(0, 0, 2, 10, 1)
    steps = layer.source.step(), layer.weight_quantizer.step()
    layer.set_bits(input_bits=2, weight_bits=2)
    torch.testing.assert_close((layer.source.step(), layer.weight_quantizer.step()), (2 * steps[0], 4 * steps[1]))
    assert [(tile.dac_level, tile.adc_level) for tile in layer.tiles()] == [(2, 40)]
    layer.set_bits(weight_bits=5)
    assert [(tile.cell, tile.adc_level) for tile in layer.tiles()] == [(0, 10), (1, 40)]


def test_the_range_is_a_moving_average():
    quantizer = Quantizer("q", nn.Parameter(torch.zeros(())), 8, signed=False)
    quantizer.momentum = 0.75
    assert not quantizer(torch.linspace(0, 55, 1000)).requires_grad
    assert quantizer.step().item() * 255 == pytest.approx(0.75 * 255 + 0.25 * 55)
    quantizer.eval()(torch.rand(9))
    assert quantizer.step().item() * 255 == pytest.approx(0.75 * 255 + 0.25 * 55)


def test_the_closed_loop_widens_after_its_patience_and_the_export_follows(task, tmp_path):
    target = chip(precision={"weight_bits": {"max": 5}})
    model = cimc.compile(task[0], target, data=task[1], layers={"0": {"input_bits": 3, "weight_bits": 3}}, threshold=99)
    rgr = cimc.Redirection(model)
    loop, planned = cimc.KLLoop(model, task[1], threshold=1e-9, patience=2, redirection=rgr), [(3, 3), (4, 4), (8, 5)]
    schedule = cimc.ProgressiveSchedule(model, 1)
    loop.step(), loop.step(), schedule.step(), loop.step()
    assert widths(model) == planned
    loop.threshold = 1e9
    loop.step()
    loop.threshold = 1e-9
    loop.step()
    assert widths(model) == planned
    loop.step()
    assert widths(model) == [(3, 3), (5, 5), (8, 5)] and rgr.strengths.tolist() == pytest.approx([0.4] * 6)
    assert_engines_equal(model, tmp_path, task[1][0][0])
    assert len(json.loads((tmp_path / "program.json").read_text())["arrays"]) == 1 + 2 + 2


def test_kl_is_small_for_a_faithful_layer_and_large_for_a_damaged_one(task):
    model = cimc.compile(task[0], "chipB", data=task[1])
    layers_of(model)[2].bias.data += 3
    first, _, last = cimc.KLLoop(model, task[1]).divergences().values()
    assert first < 0.02 and last > 0.5


def test_at_its_default_threshold_the_loop_widens_the_hurt_layer_and_no_other():
    x = torch.randn(256, 32)
    module = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(32, 32), nn.ReLU())))
    model = cimc.compile(module, "digital", data=[x], reconstruct=False)
    for index, layer in enumerate(layers_of(model)):
        layer.input_bits = layer.weight_bits = 2 if index == 1 else 6
        layer.set_bits(layer.input_bits, layer.weight_bits)
    cimc.calibrate(model, [x], start="fake-quant")
    loop = cimc.KLLoop(model, [x])
    loop.step(), loop.step()
    assert widths(model) == [(6, 6), (3, 3), (6, 6), (6, 6)]


def test_a_probe_measures_angles_and_changes_nothing_but_alpha(task, model):
    cimc.start_qat(model.train())
    rgr, (x, y), before = cimc.Redirection(model), task[1][0], copy.deepcopy(model.graph.state_dict())
    first = rgr.probe(lambda: F.cross_entropy(model(x), y))
    assert 1 < first.ste == first.rgr < 90 and 0 < rgr.alphas().abs().max() <= 1
    assert all(torch.equal(each, before[key]) for key, each in model.graph.state_dict().items())
    assert all(each.grad is None for each in model.parameters())
    rgr.end_epoch()
    assert rgr.quantizers[0].redirection == pytest.approx(0.24 * rgr.alphas()[0].item())


def test_the_fit_finds_an_alpha_that_is_there(model):
    rgr = cimc.Redirection(model, strength=0.5)
    rgr.quantizers[-1].smoothed = False
    step, grad = rgr.quantizers[-1].step().detach(), torch.randn(4000)
    steps = 5 * torch.rand(4000)
    seen, wanted = (steps * step, grad), (steps * step, grad * (1 + 0.5 * 0.6 * (steps - steps.round())))
    for _ in range(8):
        rgr._fit({5: seen}, {5: wanted})
    assert rgr.alphas()[5].item() == pytest.approx(0.6, abs=0.1)


class Interrupt:
    def __init__(self, after):
        self.left = after

    def __call__(self, items, description, total=None):
        for item in items:
            self.left -= 1
            if self.left < 0:
                raise KeyboardInterrupt
            yield item


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    torch.manual_seed(0)
    x, folder = torch.randn(32, 3, 16, 16), tmp_path_factory.mktemp("unbroken")
    loader = DataLoader(TensorDataset(x, torch.arange(32) % 5), batch_size=8, shuffle=True)
    start = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    recipe = {
        "epochs": 5,
        "stages": {"float": 1.0, "qat": 2.5, "bat": 1.5},
        "rgr": {"probe_every": 3},
        "kl": {"threshold": 1e-9, "patience": 1},
    }
    model = copy.deepcopy(start)
    return (
        start,
        loader,
        recipe,
        cimc.train(model, loader, recipe, build=folder),
        (folder / "graph.safetensors").read_bytes(),
    )


@pytest.mark.parametrize("after", [3, 5, 10, 15, 19])
@pytest.mark.slow_after(1)
def test_a_resumed_run_equals_an_unbroken_one(unbroken, tmp_path, monkeypatch, after):
    start, loader, recipe, log, weights = unbroken
    monkeypatch.setattr("cimc.training.checkpointer._CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        cimc.train(copy.deepcopy(start), loader, recipe, build=tmp_path, track=Interrupt(after))
    with pytest.raises(CimcError, match="unfinished run"):
        cimc.train(copy.deepcopy(start), loader, recipe, build=tmp_path)
    with pytest.raises(CimcError, match=r"started with epochs = 5\.0, and now it is 6\.0"):
        cimc.train(copy.deepcopy(start), loader, recipe, epochs=6, build=tmp_path, resume=True)
    assert cimc.train(copy.deepcopy(start), loader, recipe, build=tmp_path, resume=True) == log
    assert (tmp_path / "graph.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("broken", "message"), [("5", "the output of 5 is not finite"), ("0", "the input of 3 holds NaN")]
)
def test_a_nan_names_the_layer_and_keeps_the_last_good_checkpoint(task, model, tmp_path, broken, message):
    def poison(entry):
        next(each for each in layers_of(model) if each.name == broken).bias.data.fill_(math.nan)

    fresh = copy.deepcopy(model)
    with pytest.raises(CimcError, match=message):
        cimc.train(model, task[1], epochs=2, stages=["bat"], build=tmp_path, on_epoch=poison)
    assert len(cimc.train(fresh, task[1], epochs=2, stages=["bat"], build=tmp_path, resume=True)) == 2


def test_a_nan_gradient_stops_the_run_before_it_is_applied(task, model):
    with pytest.raises(CimcError, match="the gradient of 5 is not finite"):
        cimc.train(model, task[1], stages=["bat"], loss=lambda output, y: (output * 0).sqrt().sum())
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.slow
def test_pinned_gains_do_not_train(task, any_weights_gain):
    model = cimc.compile(task[0], "chipA", data=task[1], layers={"3": {"adc_level": 5, "dac_level": 2}})
    cimc.train(model, task[1], {"epochs": 2, "optimizer": {"gain_rate": 0.5}})
    assert {(tile.dac_level, tile.adc_level) for tile in layers_of(model)[1].tiles()} == {(2, 5)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "ful"}, "did you mean full"),
        ({"recipe": {"optimizer": {"rat": 1.0}}}, r"unknown key optimizer.rat\nhint: did you mean rate"),
        ({"recipe": {"rgr": {"beta": 4}}}, "rgr.beta is 4"),
        ({"epochs": 0}, "epochs is 0"),
        ({"stages": ["bta"]}, "no stage bta"),
        ({"stages": []}, "every stage is skipped"),
        ({"resume": True}, "no checkpoint"),
        ({"device": "abacus"}, "device abacus is not available"),
        ({"data": []}, "does not fill one batch"),
        ({"data": [(torch.randn(4, 12), torch.tensor([0, 1, 2, 4]))]}, "a label is 4, and the model has 4 classes"),
        ({"data": [(torch.randn(4, 12), torch.randn(4))]}, "float labels"),
        ({"data": [torch.randn(4, 12)], "stages": ["float"]}, "no labels"),
    ],
)
def test_refusals(task, model, options, message):
    with pytest.raises(CimcError, match=message):
        cimc.train(model, **{"data": task[1]} | options)


@pytest.mark.parametrize(
    ("stages", "shares"), [({}, (0, 0, 0.9)), ({"bat": 0.0}, (0, 0.9, 0)), ({"qat": 0.1}, (0, 0.1, 0.9))]
)
def test_qat_runs_where_it_is_asked_for_or_bat_is_skipped(stages, shares):
    assert find_recipe({"stages": stages}).stages.shares() == shares


def test_recipe_files_start_from_a_built_in_one(tmp_path):
    (tmp_path / "My.TOML").write_text('base = "full"\r\nepochs = 3\r\n', encoding="utf-8-sig")
    assert find_recipe(tmp_path / "My.TOML") == find_recipe("full").changed({"epochs": 3})
    assert len({find_recipe(name) for name in built_in_recipes()}) == len(built_in_recipes()) >= 3


def test_augmentation_shifts_and_flips():
    pictures = torch.zeros(400, 2, 8, 8)
    pictures[:, :, 4, 2] = 1
    for flip, columns in ((False, {1, 2, 3}), (True, {1, 2, 3, 4, 5, 6})):
        found = augmented(pictures, Augmentation(shift=0.125, flip=flip)).nonzero()
        assert len(found) == 800 and set(found[:, 2].tolist()) == {3, 4, 5} and set(found[:, 3].tolist()) == columns


@pytest.mark.parametrize(("bits", "stored"), [(2, 2), (3, 4), (4, 4), (8, 8)])
@pytest.mark.slow_after(2)
def test_digital_exports_standard_qdq_with_packed_weights(tmp_path, bits, stored):
    x = torch.randn(64, 3, 8, 8)
    model = cimc.compile(settled(Residual(), x), "digital", data=[x], weight_bits=bits, input_bits=bits)
    cimc.train(model, list(x.split(16)), epochs=2, build=tmp_path)
    proto = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    assert [len(each.raw_data) for each in proto.graph.initializer if list(each.dims) == [8, 8, 3, 3]] == [
        576 * stored // 8
    ] * 2
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    # Float sums may differ in the last digit, and now and then that flips a code.
    assert np.isclose(found, cimc.load(tmp_path)(x).detach().numpy(), atol=1e-4).all(1).mean() > 0.8


@pytest.mark.slow
def test_idle_arrays_go_to_row_copies_and_such_a_run_resumes(task, tmp_path, monkeypatch, any_weights_gain):
    start = cimc.compile(task[0], chip(array={"rows": 24, "per_chip": 6}), data=task[1])
    recipe, model = {"epochs": 1, "bat": {"copies": 4}}, copy.deepcopy(start)
    cimc.train(model, task[1], recipe)
    before, after = cimc.summary(start), cimc.summary(model)
    assert (before["arrays"], after["arrays"], after["chips"]) == (3, 6, 1)
    monkeypatch.setattr("cimc.training.checkpointer._CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        cimc.train(copy.deepcopy(start), task[1], recipe, build=tmp_path, track=Interrupt(5))
    cimc.train(start, task[1], recipe, build=tmp_path, resume=True)
    assert torch.equal(start(task[1][0][0]), model(task[1][0][0]))
    assert_engines_equal(start, tmp_path, task[1][0][0])


def test_widths_from_options_outlast_the_closed_loop(task, any_weights_gain):
    model = cimc.compile(task[0], "digital", data=task[1], weight_bits=2, input_bits=3)
    cimc.train(model, task[1], {"epochs": 3, "kl": {"threshold": 1e-9, "patience": 1}})
    assert widths(model)[1] == (3, 2)
