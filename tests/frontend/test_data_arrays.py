import numpy as np
import pytest
import safetensors.torch
import torch

from cimc.data.dataset import load_data
from cimc.errors import CimcError
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

X = np.random.default_rng(0).integers(0, 256, (4, 3, 6, 8), np.uint8)
Y = np.array([0, 1, 2, 1], np.uint8)
TX, TY = torch.from_numpy(X), torch.from_numpy(Y)
SPECS = [InputSpec(name="image", shape=(1, 3, 6, 8))]
UNIT = Preprocessing(classes=("a", "b", "c")).with_normalize("unit")
WRITERS = {
    "npz": lambda file: np.savez(file, x=X, y=Y),
    "input's name": lambda file: np.savez_compressed(file, image=X, labels=Y[:, None]),
    "unnamed": lambda file: np.savez(file, X, Y),
    "channels last": lambda file: np.savez(file, X=X.transpose(0, 2, 3, 1), Y=Y),
    "float64": lambda file: np.savez(file, x=X / 255, y=Y.astype(float)),
    "tuple": lambda file: torch.save((TX, TY), file),
    "nested": lambda file: torch.save([(TX,), Y.tolist()], file),
    "dict": lambda file: torch.save({"x": X, "y": TY}, file),
    "dict and labels": lambda file: torch.save(({"x": TX}, TY), file),
    "dataset": lambda file: torch.save(torch.utils.data.TensorDataset(TX, TY), file),
    "safetensors": lambda file: file.write(safetensors.torch.save({"x": TX, "y": TY})),
}


def write(path, writer):
    with path.open("wb") as file:
        writer(file)
    return path


@pytest.mark.parametrize("specs", [SPECS, None])
@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_same_batch(form, specs, tmp_path):
    data = load_data([write(tmp_path / "мои данные.NPZ", WRITERS[form])], specs, UNIT)
    (x,), y = data.batch(np.array([2, 0]))
    assert (len(data), data.specs[0].shape, y.dtype, y.tolist()) == (4, (1, 3, 6, 8), torch.int64, [2, 0])
    torch.testing.assert_close(x, TX[[2, 0]] / 255)


def test_grey_images_without_labels_stay_bytes(tmp_path):
    np.save(tmp_path / "x.npy", X[:, 0])
    data = load_data([tmp_path / "x.npy"], None, UNIT)
    assert (data.inputs["x"].dtype, data.specs[0].shape, data.labels) == (np.uint8, (1, 1, 6, 8), None)


def test_several_inputs_come_in_the_order_of_the_specs(tmp_path):
    np.savez(tmp_path / "d.npz", b=np.ones((4, 2)), ids=np.zeros((4, 3), np.int32), y=np.ones(4))
    inferred = load_data([tmp_path / "d.npz"], None, Preprocessing()).specs
    (ids, b), y = load_data([tmp_path / "d.npz"], inferred[::-1], Preprocessing()).batch(np.arange(2))
    assert (ids.dtype, b.dtype, y.dtype) == (torch.int64, torch.float32, torch.float32)


def test_pixels_joined_to_floats_are_still_normalised(tmp_path):
    paths = [write(tmp_path / form, WRITERS[form]) for form in ("npz", "float64")]
    (x,), y = load_data(paths, SPECS, UNIT).batch(np.arange(8))
    torch.testing.assert_close(x, torch.cat([TX, TX]) / 255)
    assert y.tolist() == Y.tolist() * 2


@pytest.mark.parametrize(
    ("writer", "message"),
    [
        (lambda file: None, "is empty"),
        (lambda file: file.write(b"PK\x03\x04 and no more"), "cut short"),
        (lambda file: file.write(b"hello"), "unknown format"),
        (lambda file: np.save(file, np.array([{}])), "cannot read its arrays"),
        (lambda file: np.savez(file, a=X, b=X), "holds a, b"),
        (lambda file: np.savez(file, X, X, Y), "3 unnamed"),
        (lambda file: np.savez(file, x=X[:0]), "no samples"),
        (lambda file: np.savez(file, x=X, y=Y[:3]), "4 in image, 3 in labels"),
        (lambda file: np.savez(file, x=X[..., :5]), r"takes \[\?,3,6,8\]"),
        (lambda file: np.savez(file, x=np.where(X[-1, 0, 0, 0] == X, np.nan, 0)), "NaN"),
        (lambda file: np.savez(file, x=X, y=Y * np.nan), "labels hold NaN"),
        (lambda file: np.savez(file, x=X, y=Y + 1), "1 to 3, and the model has 3"),
        (lambda file: np.savez(file, x=X, y=Y.astype(str)), "class numbers"),
        (lambda file: torch.save("text", file), "holds a str"),
        (lambda file: torch.save(print, file), "builtins.print"),
    ],
)
def test_a_bad_file_is_named(writer, message, tmp_path):
    with pytest.raises(CimcError, match=f"(?s)bad.npz: .*{message}"):
        load_data([write(tmp_path / "bad.npz", writer)], SPECS, UNIT)


def test_bad_lists_of_files(tmp_path):
    good = write(tmp_path / "good", WRITERS["npz"])
    bare = write(tmp_path / "bare", lambda file: np.save(file, X))
    cases = {"no data file": [], "does not exist": [tmp_path / "no"], "twice": [good, good], "no labels": [good, bare]}
    for message, paths in cases.items():
        with pytest.raises(CimcError, match=message):
            load_data(paths, SPECS, UNIT)
    with pytest.raises(CimcError, match="--normalize"):
        load_data([good], SPECS, Preprocessing())
