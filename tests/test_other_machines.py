"""Machines that lack something, as near as mocks get, and forked processes."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import ROOT, assert_refused, layers_of, mlp
from torch.overrides import TorchFunctionMode

import cimc
from cimc.kernels import library
from cimc.ops import accelerator

BUILD = ROOT / "tests" / "format1" / "build"


def samples_for(session):
    (spec,) = session.program.plan.inputs
    return {spec.name: np.random.default_rng(0).random((8, *spec.shape[1:]), np.float32)}


def test_a_t4_is_never_given_tritons_kernels(monkeypatch):
    monkeypatch.setattr(accelerator, "_has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.warns(UserWarning, match="with the same bits: Triton needs an Ampere or later, and cuda:7 is a Tesla"):
        assert not accelerator.runs_on(torch.device("cuda", 7))
    accelerator._compiles_for.cache_clear()


class NoFloat64(TorchFunctionMode):
    """Makes the meta device refuse float64 as MPS does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta and result.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64")
        return result


def test_a_device_without_float64_is_refused_and_the_model_stays_where_it_is():
    x = torch.randn(32, 12)
    model = cimc.compile(mlp().eval(), "digital", data=[x])
    wanted = model(x)
    with NoFloat64():
        assert_refused("meta has no float64", model.to, "meta")
        assert_refused("meta has no float64", cimc.train, model, [x], device="meta")
    assert torch.equal(model(x), wanted)


def test_a_global_wish_for_narrow_products_does_not_reach_the_bits_and_survives_an_error():
    x, seen, setting = torch.randn(32, 12), [], torch.backends.mkldnn.matmul
    model = cimc.compile(mlp().eval(), "digital", data=[x])

    def fail(*_):
        seen.append(setting.fp32_precision)
        raise KeyboardInterrupt

    layers_of(model)[0].register_forward_hook(fail)
    setting.fp32_precision = "bf16"
    with pytest.raises(KeyboardInterrupt):
        model(x)
    afterwards, setting.fp32_precision = setting.fp32_precision, "none"
    assert seen == ["ieee"] and afterwards == "bf16"


@pytest.mark.skipif(library.current_path() == "portable", reason="the C kernel was not built")
def test_without_libgomp_numpy_gives_the_same_bits(monkeypatch):
    def missing(path):
        raise OSError("libgomp.so.1: cannot open shared object file: No such file or directory")

    session = cimc.runtime.load(BUILD)
    wanted = session.compute(samples_for(session))
    monkeypatch.setattr(ctypes, "CDLL", missing)
    try:
        library._library.cache_clear()
        library.available_paths.cache_clear()
        with pytest.warns(UserWarning, match="libgomp.so.1.*the same bits"):
            found = cimc.runtime.load(BUILD).compute(samples_for(session))
        assert library.current_path() == "portable"
    finally:
        library._library.cache_clear()
        library.available_paths.cache_clear()
    np.testing.assert_array_equal(found[0], wanted[0])


FORKS = """
import gc, os, signal, sys
import numpy as np
import cimc
from cimc.runtime.device import Simulator

session = cimc.runtime.load(sys.argv[1])
driven = cimc.runtime.load(sys.argv[1], Simulator(session.program.plan.target))
(spec,) = session.program.plan.inputs
inputs = {spec.name: np.random.rand(2000, *spec.shape[1:]).astype(np.float32)}
(wanted,) = session.compute(inputs)
if not os.fork():
    signal.alarm(30)
    print(np.array_equal(session.compute(inputs)[0], wanted))
    try:
        driven.compute(inputs)
    except cimc.CimcError as error:
        print("forked from" in error.message)
    del session
    gc.collect()
    sys.exit()
print(os.wait()[1] == 0, np.array_equal(driven.compute(inputs)[0], wanted))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_the_runtime_has_run_gives_the_same_bits_and_ends():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    done = subprocess.run(
        [sys.executable, "-c", FORKS, BUILD],
        env=environment | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.split() == ["True"] * 4, done.stderr
