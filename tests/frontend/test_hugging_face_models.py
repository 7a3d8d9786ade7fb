import json
import sys

import numpy as np
import pytest
import torch

from cimc.data.dataset import load_data
from cimc.errors import CimcError
from cimc.frontend.model_file import load_model

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "film"]
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture
def bert(tmp_path):
    config = transformers.BertConfig(vocab_size=7, max_position_embeddings=6, id2label={0: "no", 1: "yes"}, **TINY)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(
        tmp_path / "bert"
    )
    return model, tmp_path / "bert"


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_text_classifier_reads_a_table(bert, tmp_path):
    model, folder = bert
    loaded = load_model(f"hf:{folder}", zoo={})
    (tmp_path / "data.tsv").write_text("sentence\tlabel\nGood film\tyes\n")
    inputs, labels = load_data([tmp_path / "data.tsv"], loaded.inputs, loaded.preprocessing).batch(np.arange(1))
    by_name = {spec.name: value for spec, value in zip(loaded.inputs, inputs, strict=True)}
    assert (loaded.name, by_name["input_ids"].tolist(), labels.tolist()) == ("bert", [[2, 5, 6, 3, 0, 0]], [1])
    torch.testing.assert_close(loaded.module(**by_name).logits, model(torch.tensor([[2, 5, 6, 3]])).logits)


def test_a_pickled_model_loads_without_its_kernel(bert, tmp_path):
    model, ids = bert[0], torch.tensor([[2, 5, 3]])
    expected = model(ids).logits
    model.config._attn_implementation = "flash_attention_2"
    torch.save(model, tmp_path / "model.pt")
    torch.testing.assert_close(load_model(str(tmp_path / "model.pt"), zoo={}).module(ids).logits, expected)


def test_a_language_model_has_no_cache(tmp_path):
    config = transformers.GPT2Config(vocab_size=7, n_positions=6, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).half().save_pretrained(tmp_path)
    edit_config(tmp_path, attn_implementation="flash_attention_2")
    loaded = load_model(str(tmp_path), zoo={})
    assert ([spec.name for spec in loaded.inputs], loaded.preprocessing.tokenizer) == (["input_ids"], None)
    output = loaded.module(torch.zeros(loaded.inputs[0].shape, dtype=torch.int64))
    assert (list(output), output.logits.dtype) == (["logits"], torch.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Mine"], "auto_map": {"AutoModel": "mine.Mine"}}, "not part of transformers"),
        ({"architectures": ["BertForMaskedLM"]}, "partly random"),
        ({"quantization_config": {}}, "already quantized"),
        ({"hidden_size": 16}, "cannot load"),
    ],
)
def test_refusals(changes, message, bert):
    edit_config(bert[1], **changes)
    with pytest.raises(CimcError, match=message):
        load_model(str(bert[1]), zoo={})


def test_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CimcError, match="pip install 'transformers"):
        load_model("hf:some/model", zoo={})
