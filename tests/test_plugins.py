"""Backends of other people's making."""

import importlib.util
import json
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from support import mlp

import cimc
from cimc import CimcError
from cimc.testing import Conformance

has_isaac = pytest.mark.skipif(not importlib.util.find_spec("cimc_isaac"), reason="pip install ./examples/isaac")


class TestChipC(Conformance):
    target = "chipC"


@has_isaac
class TestIsaac(Conformance):
    target = "isaac"


@has_isaac
def test_the_example_adds_a_pass_a_file_and_a_board_in_another_process(cli):
    torch.save(mlp(), "model.pt")
    Path("odd.toml").write_text('base = "isaac"\n[precision.weight_bits]\nlow = 5\nhigh = 5\n')
    status, out, _ = cli("compile", "model.pt", "--target", "odd.toml", "-o", "b", "--json")
    summary = json.loads(out)
    assert status == 0 and summary["layers"][1]["weight_bits"] == 6 and "arrays.bin" in summary["files"]
    assert cli("verify", "b")[:2] == (0, "all 11 tiles on 11 arrays answer as they should\n")
    driver = cimc.backends.find_backend("isaac").device(None)
    driver.board.kill()
    with pytest.raises(CimcError, match=r"programming array 0 \(_0\), the driver failed"):
        cimc.runtime.verify("b", driver)


@pytest.mark.slow
def test_a_new_backend_installs_and_passes_its_suite(cli, tmp_path):
    assert cli("new-backend", "My-chip")[0] == 0 and "already exists" in cli("new-backend", "My-chip")[2]
    assert "cannot name" in cli("new-backend", "../up")[2] and "already installed" in cli("new-backend", "chipa")[2]
    assert tomllib.loads((tmp_path / "My-chip" / "pyproject.toml").read_text())["project"]["name"] == "cimc-My-chip"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-build-isolation",
            "--no-index",
            "--target",
            "site",
            "./My-chip",
        ],
        check=True,
    )
    script = "import site, sys, pytest; site.addsitedir('site'); sys.exit(pytest.main(['-q', 'My-chip/tests']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "6 passed" in done.stdout, done.stdout


def test_a_driver_that_hangs_lies_or_answers_nonsense_is_caught(tmp_path):
    model, released = cimc.compile(mlp(), "chipA", data=[torch.randn(8, 12)], copies=False), threading.Event()
    cimc.export(model, tmp_path)

    def driver(fault):
        class Faulty(cimc.runtime.Simulator):
            def multiply(self, array, *arguments):
                sums = super().multiply(array, *arguments)
                return fault(sums) if array == 1 else sums

        return Faulty(model.graph.target)

    with pytest.raises(CimcError, match=r"running array 1 .* did not answer within 0.5 s"):
        cimc.runtime.load(tmp_path, driver(lambda sums: released.wait()), timeout=0.5).run(np.ones((1, 12), np.float32))
    released.set()
    with pytest.raises(CimcError, match=r"returned float64\[6, 16\]"):
        cimc.runtime.verify(tmp_path, driver(lambda sums: sums / 1))
    assert [each["array"] for each in cimc.runtime.verify(tmp_path, driver(lambda sums: sums + 1))["differing"]] == [1]
    assert cimc.runtime.verify(tmp_path, driver(lambda sums: sums + 1), tolerance=0.5)["passed"]

    class Wrong(cimc.backends.Backend):
        def device(self, seed):
            return driver(lambda sums: sums + 1)

    suite = type("Suite", (Conformance,), {"target": Wrong(model.graph.target)})()
    with pytest.raises(AssertionError):
        suite.test_the_device_answers_the_test_vectors()
