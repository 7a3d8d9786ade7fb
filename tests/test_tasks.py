"""The zoo's tasks, on a little made-up data."""

import gzip
import json
import wave

import numpy as np
import pytest
import torch
from PIL import Image

from cimc import CimcError
from cimc.zoo.tasks import TASKS, task_class
from cimc.zoo.tasks.base import psnr
from cimc.zoo.tasks.detection import mean_average_precision


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each data set in its published form."""
    root, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("mnist", "cifar10", "photos", "fsdd/recordings"):
        (root / name).mkdir(parents=True)
    for split in ("train", "t10k"):
        (root / "mnist" / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + rng.bytes(10 * 784)))
        (root / "mnist" / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + bytes(range(10))))
    for name in (*(f"data_batch_{part}" for part in range(1, 6)), "test_batch"):
        (root / "cifar10" / f"{name}.bin").write_bytes(b"\x03" + rng.bytes(3072))
    for index in range(10):
        Image.fromarray(rng.integers(255, size=(30, 40, 3), dtype=np.uint8)).save(root / "photos" / f"{index}.JPG")
        with wave.open(str(root / "fsdd" / "recordings" / f"{index}_someone_{index}.wav"), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes(rng.bytes(6000))
    return root


@pytest.mark.parametrize("name", ["diffusion", "video", "super-resolution", "detection", "keywords", "mobilenet"])
def test_a_task_draws_batches_scores_and_shows_its_shipped_model(data, tmp_path, monkeypatch, name):
    monkeypatch.setattr("cimc.zoo.tasks.diffusion._SAMPLES", 10)
    task = task_class(name)([data])
    module, (inputs, labels) = task.model(), task.draw()
    with torch.no_grad():
        output, score = module(*inputs), task.score(lambda batch: [module(*batch)])
        pictures = task.show({"float": task.example(lambda batch: [module(*batch)])}, tmp_path)
    assert output.isfinite().all() and len(output) == len(labels) and np.isfinite(score)
    assert len(pictures) == (name not in ("keywords", "mobilenet")) and all(
        Image.open(each).width > 100 for each in pictures
    )


@pytest.mark.slow
def test_a_run_goes_from_float_to_a_verified_export(cli, data, monkeypatch):
    monkeypatch.setattr(task_class("video"), "options", {"input_bits": 6, "copies": False, "quick": True})
    monkeypatch.setattr(task_class("video"), "recipe", {"epochs": 6})
    status, out, err = cli("zoo", "run", "video", "--data", data, "--epochs", 0.02, "--chips", 1, "--json")
    assert status == 0, err
    result = json.loads(out)
    assert (
        list(result["scores"]) == ["float", "compiled", "noise-only QAT", "BAT"] and result["distances"]["onnx"] < 1e-6
    )
    assert Image.open(result["pictures"][0]).n_frames == 8


@pytest.mark.parametrize("name", [name for name, each in TASKS.items() if each.data != "none needed"])
def test_missing_data_says_where_to_get_it(tmp_path, name):
    with pytest.raises(CimcError, match=r"the data set \w+ is not in .*\nhint: give --data a folder with .*https://"):
        task_class(name)([tmp_path])


def test_metrics_on_cases_worked_by_hand():
    objects = torch.tensor([[0, 1, 0, 0, 10, 10], [1, 1, 0, 0, 10, 10], [0, 2, 20, 20, 30, 30.0]])
    hit, again, elsewhere, late = (
        [0, 1, 1, 0, 11, 10, 0.9],
        [0, 1, 0, 0, 10, 10, 0.8],
        [1, 1, 6, 0, 16, 10, 0.7],
        [1, 1, 0, 0, 9, 9, 0.6],
    )
    assert mean_average_precision(torch.tensor([late, hit, elsewhere, again]), objects) == pytest.approx(
        (1 + 2 / 4) / 2 / 2
    )
    assert psnr(torch.full((2, 3, 4), 0.6), torch.full((2, 3, 4), 0.5)) == pytest.approx(20, abs=1e-4)
