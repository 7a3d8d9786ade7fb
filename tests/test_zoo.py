import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from cimc import zoo
from cimc.data.dataset import load_data
from cimc.errors import CimcError
from cimc.frontend.model_file import load_model
from cimc.torch_files.state_dicts import load_safetensors

CIFAR_TEST = Path(__file__).parents[2] / "shared/data/cifar10/test.npz"
ENTRIES = {entry.name: entry for entry in zoo.entries()}


def get(name, folder):
    zoo.save(name, folder / "model.pt")
    return load_model(str(folder / "model.pt"), zoo=zoo.architectures())


def accuracy(loaded, file, count):
    inputs, labels = load_data([file], loaded.inputs, loaded.preprocessing).batch(np.arange(count))
    with torch.no_grad():
        return (loaded.module(*inputs).argmax(1) == labels).float().mean().item()


def test_listing_imports_no_torch():
    script = "import sys; from cimc import zoo; zoo.entries(); zoo.data_entries(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_saved_model_matches_its_entry(name, tmp_path):
    loaded, entry = get(name, tmp_path), ENTRIES[name]
    assert sum(parameter.numel() for parameter in loaded.module.parameters()) == entry.parameters
    assert loaded.module(torch.zeros(loaded.inputs[0].shape)).shape == (1, len(entry.classes))
    assert (loaded.sample is None) == (entry.train_data is None)


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_fashion_models_score_as_listed(name, tmp_path):
    zoo.save_data(ENTRIES[name].test_data, tmp_path / "test.npz")
    assert accuracy(get(name, tmp_path), tmp_path / "test.npz", 1000) == pytest.approx(ENTRIES[name].accuracy, abs=0.02)


@pytest.mark.skipif(not CIFAR_TEST.exists(), reason="needs the CIFAR-10 test set")
def test_resnet20_scores_as_listed(tmp_path):
    assert accuracy(get("resnet20", tmp_path), CIFAR_TEST, 300) == pytest.approx(ENTRIES["resnet20"].accuracy, abs=0.04)


def test_the_sample_is_training_data_and_the_slices_do_not_overlap(tmp_path):
    images = {}
    for entry in zoo.data_entries():
        zoo.save_data(entry.name, tmp_path / entry.name)
        with np.load(tmp_path / entry.name) as data:
            assert (data["x"].dtype, data["x"].shape) == (np.uint8, (entry.samples, 1, 28, 28))
            images[entry.name] = {image.tobytes() for image in data["x"]}
    assert not images["fashion-mnist-train"] & images["fashion-mnist-test"]
    assert {image.tobytes() for image in get("cnn", tmp_path).sample.inputs["x"]} < images["fashion-mnist-train"]


@pytest.mark.parametrize(("save", "name"), [(zoo.save, "mlp"), (zoo.save_data, "fashion-mnist-test")])
def test_only_force_replaces_another_file(save, name, tmp_path):
    path = tmp_path / "new folder" / "file"
    save(name, path)
    written = path.read_bytes()
    save(name, path)
    path.write_bytes(b"my work")
    with pytest.raises(CimcError, match="--force"):
        save(name, path)
    assert path.read_bytes() == b"my work"
    save(name, path, force=True)
    assert path.read_bytes() == written
    assert list(path.parent.iterdir()) == [path]


def test_wrong_names_and_places(tmp_path):
    with pytest.raises(CimcError, match="did you mean resnet20"):
        zoo.save("resnet-20", tmp_path / "model.pt")
    with pytest.raises(CimcError, match="is a folder"):
        zoo.save("mlp", tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(CimcError, match="cannot write"):
        zoo.save("mlp", tmp_path / "file" / "model.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "zoo format 2"), ({"architecture": "vit"}, "not in this zoo"), ({"inputs": 3}, "damaged header")],
)
def test_a_header_that_this_version_cannot_read(change, message, tmp_path):
    path = tmp_path / "model.pt"
    zoo.save("mlp", path)
    tensors, metadata = load_safetensors(path)
    safetensors.torch.save_file(tensors, path, {"cimc.zoo": json.dumps(json.loads(metadata["cimc.zoo"]) | change)})
    with pytest.raises(CimcError, match=message):
        load_model(str(path), zoo=zoo.architectures())
