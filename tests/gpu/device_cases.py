"""Models on a GPU or, without one, on the stand-in device. test_gpu.py runs these in a process of their own."""

import contextlib
import copy
import os
import pickle

import pytest
import torch
from support import Residual, assert_engines_equal, chip, layers_of, mlp, relative_error, settled
from torch import nn

import cimc
from cimc import CimcError
from cimc.ops import accelerator, gpu_product
from cimc.ops.rounding import RoundToSteps, Shape
from cimc.training.run import Run

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    import stand_in_device

SMALL = {"rows": 70, "columns": 24}
CASES = {
    "convolution": (lambda: nn.Conv2d(10, 30, (3, 3), (2, 1), (1, 2), (1, 2)), (3, 10, 7, 5), chip(array=SMALL)),
    "whole vectors": (lambda: nn.Conv2d(16, 70, 3, padding=1), (2, 16, 4, 3), chip(array={"rows": 48})),
    "packed groups": (lambda: nn.Conv1d(6, 12, 3, groups=3), (2, 6, 9), chip(array=SMALL)),
    "three axes": (lambda: nn.Conv3d(2, 3, 2, padding=(1, 0, 2)), (2, 2, 3, 4, 2), chip()),
    "two cells": (lambda: nn.Linear(80, 17), (2, 35, 80), chip("chipB", array=SMALL)),
    "two bytes a cell": (lambda: nn.Linear(5, 3), (9, 5), chip("chipB")),
    "branches": (lambda: settled(Residual(), torch.randn(8, 3, 4, 4)), (4, 3, 4, 4), chip()),
    "physics, on the host": (lambda: nn.Linear(9, 4), (5, 9), chip("chipC")),
}


@pytest.fixture(scope="module")
def device():
    """The stand-in also leaves the kinds of each kernel's arguments, for test_gpu.py to compile them."""
    if HAS_GPU:
        yield torch.device("cuda")
        return
    with stand_in_device.in_use() as place:
        yield place
    if path := os.environ.get("LAUNCHES"):
        with open(path, "wb") as file:  # noqa: PTH123
            pickle.dump(stand_in_device.launches, file)


@contextlib.contextmanager
def without_waiting():
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        stand_in_device.waits.clear()
        yield
        assert not stand_in_device.waits


def three_ways(model, x):
    with torch.no_grad():
        layer = layers_of(model)[0]
        outputs = [model(x), layer.accumulated(layer.source(x))]
        with cimc.programmed(model, seed=3):
            return [each.cpu() for each in (*outputs, model(x))]


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_as_the_cpu_with_noise_too(device, case):
    make, shape, target = CASES[case]
    x = torch.rand(shape) if case in ("packed groups", "whole vectors") else torch.randn(shape)
    model = cimc.compile(make().eval(), target, data=[x], layers={"*": {"input_bits": 8 if "cell" in case else 3}})
    assert gpu_product.takes(target, 8, device) == ("host" not in case)
    wanted = three_ways(model, x)
    for ours, theirs in zip(three_ways(model.to(device), x.to(device)), wanted, strict=True):
        assert torch.equal(ours, theirs)


@pytest.fixture
def without_a_compiler(monkeypatch):
    def launch(*arguments, **constants):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(accelerator, "launch", launch)
    accelerator._compiles_for.cache_clear()
    yield
    accelerator._compiles_for.cache_clear()


def test_where_triton_cannot_compile_the_bits_are_the_same_and_training_runs(device, without_a_compiler):
    x = torch.randn(4, 3, 4, 4)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    wanted = three_ways(model, x)
    with pytest.warns(UserWarning, match="run on the CPU, with the same bits: .*Failed to find C compiler"):
        found = three_ways(model.to(device), x.to(device))
    assert all(map(torch.equal, found, wanted))
    model.train()(x.to(device)).square().sum().backward()
    assert all(layer.weight.grad.cpu().any() for layer in layers_of(model))


@pytest.fixture
def tf32_products():
    """For convolutions, TF32 is torch's default."""
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_digital_layers_keep_float32_and_the_users_tf32_comes_back(device, tf32_products):
    x, seen = torch.randn(4, 32, 8, 8), []
    model = cimc.compile(nn.Conv2d(32, 32, 3).eval(), "digital", data=[x])
    wanted, settings = model(x), (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    layers_of(model)[0].register_forward_hook(lambda *_: seen.extend(setting.fp32_precision for setting in settings))
    assert relative_error(model.to(device)(x.to(device)).cpu(), wanted) < 1e-5
    assert seen == ["ieee", "ieee"] and [setting.fp32_precision for setting in settings] == ["tf32", "tf32"]
    assert torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("by_row", [False, True])
def test_the_quantizer_equals_the_cpus(device, by_row):
    x = torch.randn(3, 50, 5, 6).contiguous(memory_format=torch.channels_last)
    step, grad, results = torch.rand(3, 1, 1, 1) + 0.1 if by_row else torch.tensor(0.3), torch.randn(x.shape), []
    for place in ("cpu", device):
        inputs = [each.to(place).requires_grad_() for each in (x.clone(), step.clone())]
        rounded = RoundToSteps.apply(*inputs, -7, 7, 0.4, Shape())
        results.append([each.cpu() for each in (rounded, *torch.autograd.grad(rounded, inputs, grad.to(place)))])
    assert torch.equal(results[0][0], results[1][0])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sees_clamping", [False, True])
def test_training_has_the_cpus_gradients(device, sees_clamping):
    x, target = torch.rand(20, 80), chip("chipB", array=SMALL, noise={"programming": 0.0, "read": 0.0})
    model = cimc.compile(nn.Linear(80, 30), target, data=[x])
    model.graph.set_mode(sees_clamping=sees_clamping)
    layers_of(model)[0].gains.scale(0, 1)
    wanted = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    found = torch.autograd.grad(model.to(device)(x.to(device)).square().sum(), list(model.parameters()))
    torch.testing.assert_close([each.cpu() for each in found], list(wanted), rtol=1e-3, atol=1e-3)
    assert model(torch.full_like(x, torch.nan).to(device)).isnan().all()


@pytest.mark.parametrize("target", [chip(adc={"bits": 8}), chip("chipB", noise={"programming": 0.04})])
def test_noise_drawn_on_the_device_is_as_large_as_the_cpus(device, target):
    x = torch.rand(16, 30)
    model = cimc.compile(nn.Linear(30, 60).eval(), target, data=[x], layers={"*": {"input_bits": 3}})
    quiet = model(x).detach()
    wanted = sum(relative_error(model.train()(x), quiet) for _ in range(6))
    model.to(device)
    assert sum(relative_error(model(x.to(device)).cpu(), quiet) for _ in range(6)) == pytest.approx(wanted, rel=0.12)


@pytest.mark.parametrize("target", ["chipA", "digital"])
def test_training_runs_on_the_device_and_a_step_never_waits_for_it(device, tmp_path, monkeypatch, target):
    x, y = torch.randn(4, 3, 4, 4), torch.arange(4)
    model = cimc.compile(settled(Residual(), x), target, data=[x], layers={"*": {"input_bits": 3}})
    step, watched = Run.step, []

    def watched_step(run, labelled):
        # A stage's first step fills caches, and RGR's probe is in the run's first.
        if run.progress.step % 2:
            watched.append(run.progress.entered)
        with without_waiting() if run.progress.step % 2 else contextlib.nullcontext():
            step(run, labelled)

    monkeypatch.setattr(Run, "step", watched_step)
    recipe = {"epochs": 3, "stages": {"float": 1.0, "qat": 1.0, "bat": 1.0}, "qat": {"ramp": 0.0}}
    recipe["rgr"] = {"probe_every": 2}
    log = cimc.train(model, [(x, y)] * 2, recipe, val=[(x, y)], device=device, build=tmp_path)
    assert watched == [each["stage"] for each in log] == ["float", "qat", "bat"]
    assert model.graph.device.type == device.type and all(0 < each["loss"] < 9 for each in log)
    scores, layers = cimc.evaluate(model, [(x, y)], trials=1), cimc.diff(model, [x])
    assert len(layers) == len(cimc.summary(model)["layers"]) == 4
    if target == "chipA":
        assert scores == cimc.evaluate(model.cpu(), [(x, y)], trials=1)
        assert_engines_equal(model, tmp_path, x)


def test_a_nan_that_is_read_late_is_named_and_never_applied(device, monkeypatch):
    monkeypatch.setattr(Run, "steps_to_score", lambda run: set())  # a score would read the steps early
    x, calls = torch.randn(8, 12), []

    def loss(output, labels):
        if torch.is_grad_enabled():  # not while the run is scored
            calls.append(output)
        return (output * (len(calls) != 2)).square().sum().sqrt()

    model = cimc.compile(mlp(), "chipA", data=[x], layers={"*": {"input_bits": 2}})
    with pytest.raises(CimcError, match=r"at step 2, .* the gradient of 5 is not finite"):
        cimc.train(model, [x] * 4, epochs=1, stages=["bat"], loss=loss, device=device)
    assert len(calls) == 4 and all(each.isfinite().all() for each in model.parameters())


def test_a_recurrent_model_calibrates_and_trains(device):
    x = torch.randn(3, 4, 5)
    model = cimc.compile(nn.GRU(5, 6, batch_first=True), "chipA", data=[x], layers={"*": {"input_bits": 3}})
    cimc.calibrate(model.to(device), [x])
    assert cimc.train(model, [x], epochs=1, stages=["bat"])[0]["loss"] > 0


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_step_replays_as_a_cuda_graph_with_fresh_noise(device):
    x = torch.randn(8, 3, 6, 6)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x]).train().to(device)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(model), (x.to(device),), allow_unused_input=True)
    first, second = (graphed(x.to(device)).clone() for _ in range(2))
    assert not torch.equal(first, second) and relative_error(first, model(x.to(device))) < 1
