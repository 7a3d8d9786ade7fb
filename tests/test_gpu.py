"""The Triton kernel: on a GPU where there is one, and else in Triton's interpreter."""

import contextlib
import copy
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT, Residual, chip, layers_of, relative_error, settled
from torch import nn

import cimc
from cimc.ops import accelerator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
triton = pytest.importorskip("triton")
SMALL = {"rows": 70, "columns": 24}
CASES = {
    "convolution": (lambda: nn.Conv2d(10, 30, (3, 3), (2, 1), (1, 2), (1, 2)), (3, 10, 7, 5), chip(array=SMALL)),
    "packed groups": (lambda: nn.Conv1d(6, 12, 3, groups=3), (2, 6, 9), chip(array=SMALL)),
    "two cells": (lambda: nn.Linear(80, 17), (2, 35, 80), chip("chipB", array=SMALL)),
    "two bytes a cell": (lambda: nn.Linear(5, 3), (9, 5), chip("chipB")),
}


@pytest.fixture
def in_triton(monkeypatch):
    """Turns a copy of a model over to the kernel, and counts the launches."""
    launches, launch = [], accelerator.launch

    def move(model):
        if DEVICE == "cpu":
            monkeypatch.setattr(accelerator, "DEVICES", ("cpu",))
        monkeypatch.setattr(accelerator, "launch", lambda *arguments: (launches.append(1), launch(*arguments)))
        return copy.deepcopy(model).to(DEVICE)

    yield move
    assert launches


def three_ways(model, x):
    with torch.no_grad():
        layer = layers_of(model)[0]
        outputs = [model(x), layer.accumulated(layer.source(x))]
        with cimc.programmed(model, seed=3):
            return [each.cpu() for each in (*outputs, model(x))]


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_as_the_cpu_with_noise_too(in_triton, case):
    make, shape, target = CASES[case]
    x = torch.randn(shape) if case != "packed groups" else torch.rand(shape)
    model = cimc.compile(
        make().eval(), target, data=[x], layers={"*": {"input_bits": 4 if case == "convolution" else 8}}
    )
    wanted = three_ways(model, x)
    for ours, theirs in zip(three_ways(in_triton(model), x.to(DEVICE)), wanted, strict=True):
        assert torch.equal(ours, theirs)


def test_training_has_the_cpus_gradients(in_triton):
    x, target = torch.rand(20, 80), chip(array=SMALL, noise={"programming": 0.0, "read": 0.0})
    model = cimc.compile(nn.Linear(80, 30), target, data=[x])
    wanted = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    moved = in_triton(model)
    found = torch.autograd.grad(moved(x.to(DEVICE)).square().sum(), list(moved.parameters()))
    torch.testing.assert_close([each.cpu() for each in found], list(wanted), rtol=1e-3, atol=1e-3)
    assert moved(torch.full_like(x, torch.nan).to(DEVICE)).isnan().all()


def test_noise_drawn_on_the_device_is_as_large_as_the_cpus(in_triton):
    x = torch.rand(16, 30)
    model = cimc.compile(nn.Linear(30, 60).eval(), chip(adc={"bits": 8}), data=[x], layers={"*": {"input_bits": 3}})
    quiet = model(x)
    wanted = sum(relative_error(model.train()(x), quiet) for _ in range(8))
    moved = in_triton(model)
    assert sum(relative_error(moved(x.to(DEVICE)).cpu(), quiet) for _ in range(8)) == pytest.approx(wanted, rel=0.12)


def test_a_training_step_reads_nothing_back(monkeypatch):
    """A tensor on the meta device has no values, so any read by the host raises an error."""
    x = torch.randn(8, 3, 6, 6)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x]).train().to("meta")
    monkeypatch.setattr(accelerator, "DEVICES", ("meta",))
    monkeypatch.setattr(accelerator, "launch", lambda *arguments: None)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)  # autocast does not know that device
    monkeypatch.setattr(torch, "autocast", lambda *arguments, enabled: contextlib.nullcontext())
    model(x.to("meta")).sum().backward()
    assert all(each.grad is not None for each in model.parameters())


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from cimc.kernels.gpu import product

for mode, wide, factors in ((0, False, "fp32"), (1, True, "i32"), (2, False, "fp32")):
    pointers = f"u8 i64 i64 i64 {'i16' if wide else 'i8'} i32 i32 fp32 {factors} i64 i64 i64 fp32".split()
    kinds = ["*" + each for each in pointers] + ["i32"] * 5 + ["fp32"] * 4 + ["i32"] * 2 + ["constexpr"] * 10
    constants = dict(zip(product.arg_names[-10:], (mode, 2, 4, 4, 2, wide, True, 64, 16 if wide else 64, 64)))
    source = ASTSource(product, dict(zip(product.arg_names, kinds, strict=True)), constants)
    text = triton.compile(source, GPUTarget("cuda", 90, 32), {"enable_fp_fusion": False}).asm["ptx"]
    assert ".s32.s8.s8" in text and "fma.rn.f32" not in text
"""


def test_the_kernel_compiles_to_int8_tensor_core_code(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILE], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_torch_compile_gives_the_same_outputs_and_gradients():
    x = torch.randn(8, 3, 6, 6)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    results = []
    for run in (model, torch.compile(model, backend="aot_eager")):
        output = run(x)
        results.append((output, *torch.autograd.grad(output.square().sum(), layers_of(model)[0].weight)))
    assert all(map(torch.equal, *results))
