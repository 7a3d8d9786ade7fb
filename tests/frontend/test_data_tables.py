"""Parquet files, and the data sets of Hugging Face and PyTorch."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_refused, mlp
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import cimc
from cimc.data.dataset import load_data
from cimc.inputs.preprocessing import Preprocessing
from cimc.inputs.specs import InputSpec

datasets = pytest.importorskip("datasets")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

X = np.random.default_rng(0).normal(size=(40, 12)).astype(np.float32)
Y = np.arange(40) % 4
ROW = [InputSpec(name="input", shape=(1, 12))]
TOKENS = [InputSpec(name=name, dtype="int64", shape=(1, 3)) for name in ("input_ids", "attention_mask")]


def saved(folder, columns, name="data.parquet"):
    parquet.write_table(pa.table(columns), folder / name)
    return folder / name


def read(path, specs=ROW, **preprocessing):
    return load_data([path], specs, Preprocessing(**preprocessing))


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return cimc.compile(mlp().eval(), "digital", data=[X], quick=True)


def test_every_form_of_a_table_gives_the_same_samples(tmp_path):
    columns = {"idx": range(40), "features": X.tolist(), "label": Y}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved", num_shards=3)
    (tmp_path / "hub" / "data").mkdir(parents=True)
    for part in range(2):
        parquet.write_table(pa.table(columns)[part * 20 :][:20], tmp_path / "hub" / "data" / f"train-{part}.parquet")
    wide = {f"f{index}": X[:, index] for index in range(12)} | {"Target": Y, "__index_level_0__": range(40)}
    tensors = {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(40, 3, 4)), "y": Y}
    files = saved(tmp_path, columns), saved(tmp_path, wide, "wide.parquet"), saved(tmp_path, tensors, "tensors.pq")
    for path in (tmp_path / "saved", tmp_path / "hub", *files):
        (inputs,), labels = read(path).batch(np.arange(40))
        np.testing.assert_array_equal(inputs, X, strict=True)
        np.testing.assert_array_equal(labels, Y)


def test_pictures_and_class_names_follow_the_model(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
    features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"]))
    data = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, pixels)), "label": [0, 1, 1, 0]}, features)
    data.save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "data.parquet")
    for name in ("saved", "data.parquet"):
        found = load_data([tmp_path / name], None, Preprocessing(classes=("Cat", "Dog")).with_normalize("none"))
        np.testing.assert_array_equal(found.inputs["x"], pixels.transpose(0, 3, 1, 2))
        assert found.labels.tolist() == [1, 0, 0, 1]
    named = saved(tmp_path, {"x": X[:2].tolist(), "label": ["dog", "cat"]})
    assert read(named, classes=("cat", "dog")).labels.tolist() == [1, 0]


def test_tokens_are_padded_and_a_language_models_labels_shifted(tmp_path):
    ids = [[5, 6, 7], [8, 9]]
    data = read(saved(tmp_path, {"sentence": ["a", "b"], "input_ids": ids, "label": [1, 0]}), TOKENS)
    assert data.inputs["input_ids"].tolist() == [[5, 6, 7], [8, 9, 0]] and data.labels.tolist() == [1, 0]
    assert data.inputs["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    data = read(saved(tmp_path, {"input_ids": ids, "labels": ids}), TOKENS[:1])
    assert data.labels.tolist() == [[6, 7, -100], [9, -100, -100]]
    assert read(saved(tmp_path, {"input_ids": ids, "label": [-1, -1]}), TOKENS).labels is None
    assert_refused("takes no attention_mask", read, tmp_path / "data.parquet", TOKENS[:1])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [[1.0], [1.0, 2.0]]}, "arrays in column x differ in size"),
        ({"x": [X[0], None]}, "row 1 has no x"),
        ({"x": [[1.0, None]]}, "column x has missing values"),
        ({"x": list(X), "fine_label": Y}, "whether column fine_label is the label"),
        ({"a": list(X), "b": list(X)}, "has the columns a, b, and the model needs input"),
        ({"a": [1.0], "city": ["Oslo"]}, "column city holds string values"),
        ({"text": ["Hello"]}, "is text, and the model has no tokenizer"),
        ({"x": X[:1].tolist(), "label": ["cat"]}, "label cat is neither a number nor a class"),
        ({"x": pa.array([], pa.float32())}, "has no rows"),
        ({"image": [b"not a picture"]}, "cannot read the picture in row 0 of column image"),
        ({"image": pa.array([{"path": "../a.png"}], datasets.Image.pa_type)}, "which is not in"),
    ],
)
def test_a_table_that_does_not_suit_is_refused_by_name(tmp_path, columns, message):
    assert_refused(f"data.parquet: .*{message}", read, saved(tmp_path, columns))


def test_damaged_files_and_folders_of_splits_are_refused(tmp_path):
    file = saved(tmp_path, {"x": list(X)})
    file.write_bytes(file.read_bytes()[:-20])
    assert_refused("cannot read the table .*data.parquet", read, file)
    data = datasets.Dataset.from_dict({"x": X})
    datasets.DatasetDict(test=data, train=data).save_to_disk(tmp_path / "both")
    assert_refused("a data set for each split\n.*both/test", read, tmp_path / "both")
    shard = next((tmp_path / "both" / "test").glob("*.arrow"))
    shard.write_bytes(shard.read_bytes()[:900])
    assert_refused("cannot read the table .*arrow", read, shard.parent)
    shard.unlink()
    assert_refused("cannot read the table .*arrow", read, shard.parent)
    (shard.parent / "state.json").write_text("{")
    assert_refused("state.json is damaged", read, shard.parent)
    for split in ("train", "test"):
        saved(tmp_path, {"x": list(X)}, f"{split}-0.parquet")
    assert_refused("holds several splits", read, tmp_path)


def test_data_sets_in_python_score_as_their_batches_do(model):
    tensors = TensorDataset(torch.tensor(X), torch.tensor(Y))
    table = datasets.Dataset.from_dict({"input": X, "label": Y})
    doubled = datasets.concatenate_datasets([table.map(lambda row: {"label": 0}), table])
    forms = [
        tensors,
        Subset(tensors, range(40)),
        table,
        doubled.select(range(40, 80)),
        table.with_transform(lambda rows: rows | {"input": torch.tensor(rows["input"])}),
        table.to_iterable_dataset(),
        DataLoader(table.with_format("torch"), 16),
    ]
    wanted = cimc.evaluate(model, [(X, Y)], metric=nn.functional.cross_entropy)["mean"]
    for data in forms:
        assert cimc.evaluate(model, data, metric=nn.functional.cross_entropy)["mean"] == pytest.approx(wanted)
    assert_refused("holds the splits test", cimc.evaluate, model, datasets.DatasetDict(test=table))
    for data in forms[:3]:
        log = cimc.train(copy.deepcopy(model), data, {"epochs": 1, "batch_size": 10, "held_out": 0.0})
        assert log.outcome.steps == 4
    assert cimc.diff(model, table)


def test_a_model_compiles_from_a_data_set():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(12, 4)

        def forward(self, left, right):
            return self.linear(left - right)

    x, module = torch.tensor(X), Pair().eval()
    table = datasets.Dataset.from_dict({"right": X[::-1], "left": X, "label": Y})
    first, second = (
        cimc.compile(module, "digital", data=data, quick=True) for data in (TensorDataset(x, x.flip(0)), table)
    )
    assert torch.equal(first(left=x, right=2 * x), second(x, 2 * x))
    torch.testing.assert_close(first(x, x.flip(0)), module(x, x.flip(0)), atol=0.2, rtol=0)
