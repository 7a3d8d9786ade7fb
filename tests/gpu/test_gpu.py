"""The GPU path: on a GPU where there is one, and else on a stand-in device, with Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, Residual, layers_of, settled

import cimc
from cimc.ops import accelerator

triton = pytest.importorskip("triton")
HERE = Path(__file__).parent


def run(*command, **environment):
    done = subprocess.run(
        [sys.executable, *command], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


@pytest.mark.skipif(
    not torch.cuda.is_available()
    and triton.__version__.startswith("3.6")
    and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="the interpreter of Triton 3.6 fails with NumPy 2.4",
)
@pytest.mark.slow
def test_the_cases_pass_on_the_device_and_their_kernels_compile_to_tensor_core_code(tmp_path):
    run("-m", "pytest", "--tb=short", HERE / "device_cases.py", LAUNCHES=str(tmp_path / "launches"))
    if not torch.cuda.is_available():
        names = run(
            HERE / "compile_kernels.py", tmp_path / "launches", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)
        )
        assert names.split() == [
            "encode",
            "exponential",
            "gain_tables",
            "product",
            "program",
            "quantize",
            "quantize_backward",
            "rescale",
        ]


def test_the_trial_launch_suits_the_kernel():
    """Where it does not, every GPU is taken for one that Triton cannot serve."""
    assert accelerator._obstacle(torch.device("cuda" if torch.cuda.is_available() else "cpu")) is None


def test_without_triton_the_install_command_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(UserWarning, match="pip install triton"):
        assert not accelerator._has_triton.__wrapped__()


def test_torch_compile_gives_the_same_outputs_and_gradients():
    x = torch.randn(8, 3, 6, 6)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    results = []
    for run in (model, torch.compile(model, backend="aot_eager")):
        output = run(x)
        results.append((output, *torch.autograd.grad(output.square().sum(), layers_of(model)[0].weight)))
    assert all(map(torch.equal, *results))
