import gc
import os
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, settings

from cimc.cli import main
from cimc.kernels.library import available_paths, using_path

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=4, help="how many random networks and targets to compare")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=available_paths())
def kernel_path(request):
    with using_path(request.param):
        yield request.param


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main([str(word) for word in words])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def any_weights_gain(monkeypatch):
    """For runs that are too short to gain, and whose weights are to be looked at."""
    monkeypatch.setattr("cimc.training.validation.Score.gains_on", lambda self, start: True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("slow_after"):
            seen[item.function] += 1
            if seen[item.function] > mark.args[0]:
                item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every full sweep visits all that the tests have imported


def pytest_sessionfinish():
    gc.unfreeze()
