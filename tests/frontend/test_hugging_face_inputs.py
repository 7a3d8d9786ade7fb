"""Pictures and texts reach a Hugging Face model as its own processor and tokenizer give them."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_refused

import cimc
from cimc.api.sources import open_source
from cimc.inputs.preprocessing import Preprocessing

transformers = pytest.importorskip("transformers")
has_timm = importlib.util.find_spec("timm") is not None
SIDE = {"height": 32, "width": 32}
PROCESSORS = {
    "MobileViT": {"size": {"shortest_edge": 36}, "crop_size": SIDE},  # BGR
    "EfficientNet": {"size": SIDE, "rescale_offset": True, "rescale_factor": 1 / 127.5},  # normalises twice
    "Levit": {"size": {"shortest_edge": 32}, "crop_size": SIDE},
    "Donut": {"size": {"height": 32, "width": 24}},  # pads
    "Perceiver": {"size": SIDE, "crop_size": {"height": 40, "width": 40}},  # crops first
    "ConvNext": {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
}


@pytest.fixture
def photo(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
    picture = Image.fromarray(coarse).resize((70, 50), Image.Resampling.BICUBIC)
    picture.save(tmp_path / "photo.png")
    return picture, tmp_path / "photo.png"


def image_model(folder, name):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    getattr(transformers, f"{name}ImageProcessor")(**PROCESSORS[name]).save_pretrained(folder)
    return transformers.AutoImageProcessor.from_pretrained(folder)


def first_input(data):
    return data.batch(np.arange(1))[0][0]


@pytest.mark.parametrize("name", PROCESSORS)
def test_pictures_are_what_the_processor_gives(name, photo, tmp_path):
    processor = image_model(tmp_path / "model", name)
    source = open_source(str(tmp_path / "model"), data=[photo[1]])
    assert torch.equal(first_input(source.data), processor(photo[0], return_tensors="pt").pixel_values)
    # Arrays of pixels, as the runtime takes them, get its scale, shift and order of channels.
    height, width = source.inputs[0].shape[2:]
    flat = np.tile(np.uint8([200, 90, 10]), (1, height, width, 1))
    expected = processor(Image.fromarray(flat[0]), return_tensors="pt").pixel_values[..., 16, 12]
    np.testing.assert_allclose(source.preprocessing.prepare(flat, source.inputs[0])[..., 16, 12], expected, atol=1e-5)


def test_a_build_keeps_the_settings_of_processor_config_json(cli, photo, tmp_path):
    processor = image_model(folder := tmp_path / "model", "MobileViT")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    assert cli("compile", folder, "--target", "digital", "--data", photo[1], "-o", "build")[0] == 0
    shutil.rmtree(folder)
    data = cimc.read_data(cimc.load("build"), photo[1])
    assert torch.equal(first_input(data), processor(photo[0], return_tensors="pt").pixel_values)


def test_the_users_size_and_normalisation_win(photo, tmp_path):
    processor = image_model(tmp_path / "model", "ConvNext")
    unit = open_source(str(tmp_path / "model"), data=[photo[1]], normalize="unit").data
    torch.testing.assert_close(
        first_input(unit), processor(photo[0], do_normalize=False, return_tensors="pt").pixel_values
    )
    whole = open_source(str(tmp_path / "model"), data=[photo[1]], input_shape=["1,3,50,70"]).data
    expected = processor(photo[0], do_resize=False, return_tensors="pt").pixel_values
    torch.testing.assert_close(first_input(whole), expected)


def test_a_tokenizer_that_pads_on_the_left(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>", "▁good", "▁film", "▁bad"]
    tokenizer = transformers.XLNetTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    config = transformers.XLNetConfig(vocab_size=12, d_model=8, n_layer=1, n_head=2, d_inner=8)
    model = transformers.XLNetForSequenceClassification(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "data.tsv").write_text("text\tlabel\ngood film good\t1\nbad\t0\n")
    source = open_source(str(tmp_path / "model"), data=[tmp_path / "data.tsv"])
    inputs = dict(zip(source.data.inputs, source.data.batch(np.arange(2))[0], strict=True))
    expected = tokenizer(["good film good", "bad"], padding="max_length", max_length=128, return_tensors="pt")
    assert inputs["input_ids"][1, -4:].tolist() == [5, 11, 4, 3]
    assert {name: each.tolist() for name, each in inputs.items()} == {
        name: each.tolist() for name, each in expected.items()
    }
    assert torch.equal(source.module(**inputs).logits, model(**expected).logits)


def test_a_build_names_no_other_class_and_no_other_folder(photo):
    from cimc.data.dataset import load_data

    record = Preprocessing.model_validate({"processor": {"kind": "pipeline", "settings": "{}"}})
    assert_refused("pipeline is no image processor", load_data, [photo[1]], None, record)
    with pytest.raises(ValueError, match="pattern"):
        Preprocessing.model_validate({"tokenizer": {"files": {"../up.json": ""}}})


@pytest.mark.skipif(has_timm, reason="timm is installed")
def test_a_timm_model_asks_for_timm(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18", "pretrained_cfg": {}}))
    assert_refused("pip install timm", open_source, str(tmp_path))


def test_a_timm_model_has_its_classifier_and_its_preprocessing(photo, tmp_path):
    timm = pytest.importorskip("timm")
    original = timm.create_model("resnet18.a1_in1k").eval()
    timm.models._hub.save_for_hf(original, tmp_path / "model", safe_serialization=True)
    source = open_source(str(tmp_path / "model"), data=[photo[1]])
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(original))(photo[0])[None]
    assert torch.equal(first_input(source.data), pixels)
    model = cimc.compile(source.module, "chipB", data=source.data, stop_after="canonicalize")
    assert len(cimc.summary(model)["layers"]) == 21
    torch.testing.assert_close(model(pixels).logits, original(pixels), atol=1e-4, rtol=1e-4)
