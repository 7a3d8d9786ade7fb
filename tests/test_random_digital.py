"""Random networks for `digital` agree in a default ONNX Runtime session. `pytest --cases N` runs N / 3 of them.

They run on this processor, and under QEMU on two without VNNI. QEMU has no VNNI: only a machine with it tests that.
"""

import platform
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
from random_cases import Draw, random_digital_options, random_network

import cimc

RUN_EACH = """
import sys, numpy, onnxruntime
for folder in sys.argv[1:]:
    session = onnxruntime.InferenceSession(folder + "/model.onnx")
    feed = {session.get_inputs()[0].name: numpy.load(folder + "/x.npy")}
    numpy.save(folder + "/found.npy", session.run(None, feed)[0])
"""


def seeds(config):
    return range(max(1, config.getoption("cases") // 3))


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds(metafunc.config))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @cache
    def exported(seed):
        """A build with unseen inputs in x.npy, and the compiled model's output for them."""
        torch.manual_seed(seed)
        draw, folder = Draw(seed), tmp_path_factory.mktemp(f"seed{seed}_")
        module, x = random_network(draw)
        target, options = random_digital_options(draw, module)
        model = cimc.compile(module, target, data=[x], **options)
        cimc.export(model, folder)
        unseen = torch.cat([x, 2 * x.std() * torch.randn_like(x)])
        np.save(folder / "x.npy", unseen)
        return folder, model(unseen).detach().numpy()

    return exported


def assert_agree(found, expected, seed):
    """The products are float, so a value on the edge of two codes may change a sample, but few."""
    assert found.shape == expected.shape, seed
    agreeing = (np.abs(found - expected) <= 1e-5 * np.abs(expected).max()).reshape(len(found), -1).all(1)
    assert agreeing.mean() >= 0.75, (seed, agreeing)


def test_on_this_processor(case, seed):
    folder, expected = case(seed)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert_agree(session.run(None, {session.get_inputs()[0].name: np.load(folder / "x.npy")})[0], expected, seed)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86")
@pytest.mark.parametrize("cpu", ["Haswell", "Nehalem"], ids=["AVX2", "SSE4"])
@pytest.mark.slow
def test_without_vnni(case, cpu, pytestconfig):
    cases = [case(seed) for seed in seeds(pytestconfig)]
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", RUN_EACH, *(folder for folder, _ in cases)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    for seed, (folder, expected) in enumerate(cases):
        assert_agree(np.load(folder / "found.npy"), expected, seed)
