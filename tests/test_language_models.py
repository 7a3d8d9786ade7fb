"""Compiled Hugging Face models: their config, generation, the key-value cache, and labels."""

import copy
import json
import pickle
import shutil
import sys

import pytest
import torch
from support import relative_error

import cimc
from cimc.backends import find_backend
from cimc.capture.tracer import capture
from cimc.errors import CimcError
from cimc.frontend.hugging_face_model import with_interface
from cimc.inputs.preprocessing import Preprocessing
from cimc.ir.provenance import Provenance
from cimc.ops.array_layer import ArrayLayer

transformers = pytest.importorskip("transformers")
WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, 50))]
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = (
    SIZES
    | TOKENS
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "initializer_range": 0.5}
)
BOTH = {"d_model": 16, "init_std": 0.5, **TOKENS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
QUICK = {"quick": True, "copies": False, "reconstruct": False, "smooth": False}
slow = pytest.mark.slow


def tokens(count, length):
    return torch.randint(3, 50, (count, length))


def padded_prompts():
    mask = torch.ones(3, 5, dtype=torch.int64)
    mask[0, :2] = 0
    return {"input_ids": tokens(3, 5) * mask, "attention_mask": mask}


def in_float(module, **example):
    """The captured graph with the compiled model's interface, so that it must equal transformers' own results."""
    captured = capture(module, (), example, find_backend("chipB").target)
    graph = captured.graph
    model = cimc.CompiledModel(graph, copy.deepcopy(graph), captured.signature, Provenance(backend="chipB"))
    return with_interface(model), captured.notes


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A Llama of the default configuration, compiled, and its build."""
    import tokenizers

    torch.manual_seed(0)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = cimc.compile(module, "chipB", data=[tokens(16, 12)], tokenizer=tokenizer, **QUICK)
    model.generation_config.max_new_tokens = 7
    cimc.export(model, folder := tmp_path_factory.mktemp("llama") / "build")
    return module.eval(), model.eval(), folder


def greedy(model, ids, count):
    """By plain calls on the whole prefix."""
    for _ in range(count):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids


def test_the_chip_generates_the_same_with_and_without_the_cache_and_after_loading(llama):
    module, model, folder = llama
    loaded, prompt = cimc.load(folder), tokens(2, 4)
    expected = greedy(model, prompt, 7)
    assert module.config.use_cache and len(expected[:, 4:].unique()) > 3
    for each in (model, loaded, copy.deepcopy(loaded).train(), pickle.loads(pickle.dumps(loaded))):
        assert isinstance(each, cimc.CompiledModel) and each.config.to_dict() == module.config.to_dict()
        for use_cache in (True, False):
            assert torch.equal(each.generate(prompt, use_cache=use_cache, eos_token_id=None), expected)
    assert loaded.signature.input_names() == ["input_ids"]


def test_with_the_cache_the_arrays_see_each_token_once(llama):
    model, seen = copy.deepcopy(llama[1]), []
    for layer in model.graph.every(ArrayLayer):
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    model.generate(tokens(1, 9), min_new_tokens=7)
    assert seen == [9] * 8 + [1] * 8 * 6


def test_generation_follows_the_weights_and_the_chip(llama):
    model, prompt = copy.deepcopy(llama[1]), tokens(1, 4)

    def logits():
        return model.generate(prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]

    exact = logits()
    with cimc.programmed(model, seed=1):
        assert 0 < relative_error(logits(), exact) < 0.5
    list(model.graph.every(ArrayLayer))[-1].weight.data.neg_()
    assert relative_error(logits(), -exact) < 0.05


def test_a_call_takes_the_cache_that_it_returned(llama):
    model, ids = llama[1], tokens(2, 6)
    _, cache = model(ids[:, :4], return_dict=False)
    step = model(ids[:, 4:], past_key_values=cache, logits_to_keep=1)
    assert cache.get_seq_length() == 6 and relative_error(step.logits, model(ids).logits[:, -1:]) < 0.01
    with pytest.raises(CimcError, match=r"these tokens need \[2, 12\]"):
        model(ids, attention_mask=torch.ones_like(ids), past_key_values=cache)
    with pytest.raises(CimcError, match="in train mode"):
        copy.deepcopy(model).train()(ids, past_key_values=cache)
    with pytest.raises(CimcError, match="packed sequences"):
        model(ids, position_ids=torch.arange(6)[None] % 3)
    with pytest.raises(CimcError, match="no static cache"):
        model.generate(ids, cache_implementation="static")


def test_labels_give_the_loss(llama):
    model, batch = llama[1], padded_prompts()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    output = model(**batch, labels=labels)
    total = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")
    torch.testing.assert_close(output[0], total / 11)
    torch.testing.assert_close(model(**batch, labels=labels, num_items_in_batch=40).loss, total / 40)


def test_a_collators_labels_are_scored_on_the_next_token(llama):
    model, ids = copy.deepcopy(llama[1]), tokens(4, 8)
    model.provenance.preprocessing = Preprocessing()  # so that no tokenizer says what the model is
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    shifted = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    for data in ([batch], torch.utils.data.TensorDataset(ids, ids), [(ids, shifted)]):
        scores = cimc.evaluate(model, data, trials=0)
        assert scores["noise_free"] == pytest.approx(model(**batch).loss.exp().item(), rel=1e-4)


def test_a_build_runs_without_transformers(llama, monkeypatch):
    model, ids = cimc.load(llama[2]), tokens(1, 3)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert torch.equal(model(ids)["logits"], llama[1].graph(ids)[0])
    with pytest.raises(CimcError, match="pip install 'transformers"):
        model.generate(ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": "[]"}, "graph.json is damaged"),
        ({"name": "not a name"}, "graph.json is damaged"),
        ({"base": "pipeline"}, "has no model pipeline"),
        ({"config": '{"model_type": "llama", "hidden_size": "wide"}'}, "cannot read the model's config"),
    ],
)
def test_a_wrong_record_in_a_build_is_refused(llama, tmp_path, changes, message):
    file = shutil.copytree(llama[2], tmp_path / "build") / "graph.json"
    record = json.loads(file.read_text())
    record["signature"]["hugging_face"] |= changes
    file.write_text(json.dumps(record | {"crc32": None}))
    with pytest.raises(CimcError, match=message):
        cimc.load(file.parent).generate(tokens(1, 3))


def test_run_takes_a_prompt(llama, cli):
    _, model, folder = llama
    expected = model.generate(torch.tensor([[5, 9, 7]]), max_new_tokens=4)[0].tolist()
    command = "run", folder, "--prompt", "w5 w9 w7", "--max-new-tokens", 4
    assert cli(*command)[:2] == (0, " ".join(WORDS[token] for token in expected) + "\n")
    for options in (["--no-cache"], ["--engine", "runtime"]):
        result = json.loads(cli(*command, *options, "--json")[1])
        assert (result["tokens"], result["cache"]) == (expected[3:], False)
    drawn = [cli(*command, "--temperature", 50, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    for words, message in (
        (["--prompt", "w5", "--max-new-tokens", 33], "has 32 positions"),
        (["--prompt", "w5", "--input", "x.npy"], "either --input"),
        ([], "either --input"),
    ):
        status, _, err = cli("run", folder, *words)
        assert status == 2 and message in err


def model_of(name, **config):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**config)).eval()


def text_to_text():
    ids = tokens(2, 7)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "decoder_input_ids": ids[:, :5]}


GENERATORS = {
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.5, **TOKENS},
    "BartForConditionalGeneration": BOTH,
    "LlamaForCausalLM": DECODER,
    "MistralForCausalLM": DECODER | {"sliding_window": 4},
    "Gemma2ForCausalLM": DECODER | {"sliding_window": 4, "head_dim": 8, "num_hidden_layers": 2},
    "OPTForCausalLM": SIZES | TOKENS | {"ffn_dim": 24, "word_embed_proj_dim": 16, "init_std": 0.5},
    "BloomForCausalLM": {"hidden_size": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5, **TOKENS},
    "GPTNeoForCausalLM": {"hidden_size": 16, "num_layers": 1, "num_heads": 2, "attention_types": [[["local"], 1]]}
    | {"window_size": 4, "max_position_embeddings": 32, "initializer_range": 0.5, **TOKENS},
    "T5ForConditionalGeneration": {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 0, **TOKENS},
    "WhisperForConditionalGeneration": BOTH
    | {"num_mel_bins": 8, "max_source_positions": 10, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (i > 0)) for i, name in enumerate(GENERATORS)])
def test_the_graph_generates_and_scores_as_transformers_does(name):
    module, prompts = model_of(name, **GENERATORS[name]), padded_prompts()
    example = text_to_text() if module.config.is_encoder_decoder else {"input_ids": tokens(2, 7)}
    if name.startswith("Whisper"):
        prompts = {"input_features": torch.randn(3, 8, 20)}
        example = prompts | {"decoder_input_ids": tokens(3, 4)}
    model, notes = in_float(module, **example)
    assert not notes
    for options in ({}, {"use_cache": False}, {"num_beams": 3}, {"do_sample": True}):
        results = []
        for each in (model, module):
            torch.manual_seed(1)
            details = {"return_dict_in_generate": True, "output_logits": "num_beams" not in options}
            results.append(each.generate(**prompts, max_new_tokens=6, **details, **options))
        assert torch.equal(results[0].sequences, results[1].sequences)
        torch.testing.assert_close(results[0].get("logits"), results[1].get("logits"), rtol=1e-3, atol=1e-3)
    labels = tokens(3, 5).index_fill(1, torch.tensor(4), -100)
    torch.testing.assert_close(model(**prompts, labels=labels).loss, module(**prompts, labels=labels).loss)


@slow
def test_an_encoder_runs_once(tmp_path):
    model = cimc.compile(model_of("BartForConditionalGeneration", **BOTH), "chipB", data=[text_to_text()], **QUICK)
    cimc.export(model, tmp_path)
    model, prompts, calls = cimc.load(tmp_path), padded_prompts(), []
    expected = model.generate(**prompts, min_new_tokens=4, max_new_tokens=4, use_cache=False)
    for layer in model.graph.every(ArrayLayer):
        layer.register_forward_pre_hook(lambda layer, _: calls.append(layer.name))
    assert torch.equal(model.generate(**prompts, min_new_tokens=4, max_new_tokens=4), expected)
    for name in set(calls):
        once = ".encoder." in name or name.endswith(("encoder_attn.k_proj", "encoder_attn.v_proj"))
        assert calls.count(name) == (1 if once else 4), name


@slow
def test_a_model_with_another_state_generates_without_a_cache():
    module = model_of("Lfm2ForCausalLM", layer_types=["conv", "full_attention"], **DECODER | {"num_hidden_layers": 2})
    model, notes = in_float(module, input_ids=tokens(2, 7))
    assert "without a key-value cache" in notes[0]
    prompt = tokens(2, 4)
    assert torch.equal(model.generate(prompt, max_new_tokens=5), module.generate(prompt, max_new_tokens=5))


HEADS = {
    "BertForSequenceClassification": ({"num_labels": 3}, lambda: {"labels": torch.tensor([2, 0, 1])}),
    "BertForTokenClassification": ({"num_labels": 3}, lambda: {"labels": tokens(3, 5) % 3}),
    "BertForMaskedLM": ({}, lambda: {"labels": tokens(3, 5)}),
    "BertForQuestionAnswering": ({}, lambda: dict.fromkeys(("start_positions", "end_positions"), torch.arange(3))),
    "RobertaForSequenceClassification": ({"num_labels": 1}, lambda: {"labels": torch.randn(3)}),
    "ElectraForSequenceClassification": ({"num_labels": 4}, lambda: {"labels": torch.rand(3, 4).round()}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (i > 0)) for i, name in enumerate(HEADS)])
def test_each_head_has_its_own_loss(name):
    module, batch, labels = model_of(name, **SIZES, **TOKENS, **HEADS[name][0]), padded_prompts(), HEADS[name][1]()
    model, _ = in_float(module, **batch, token_type_ids=torch.zeros_like(batch["input_ids"]))
    assert transformers.utils.find_labels(type(model)) == list(labels)
    for call in (batch | labels, {"input_ids": tokens(3, 5)} | labels):
        torch.testing.assert_close(model(**call).loss, module(**call).loss)
    with pytest.raises(CimcError, match="does not generate"):
        model.generate(batch["input_ids"])


@slow
def test_a_loss_of_ones_own_is_not_replaced_by_the_usual_one():
    class Doubled(transformers.BertForSequenceClassification):
        def forward(self, input_ids, labels=None):
            output = super().forward(input_ids, labels=labels)
            return output if labels is None else type(output)(loss=2 * output.loss, logits=output.logits)

    module, ids = Doubled(transformers.BertConfig(**SIZES, **TOKENS)).eval(), tokens(2, 5)
    with pytest.raises(CimcError, match="none of the usual losses"):
        in_float(module, input_ids=ids)[0](ids, labels=torch.arange(2))


def train(model, folder, resume=None, **options):
    """With examples of different lengths, accumulated batches, and a column that the model does not take."""
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_ids": torch.randint(3, 9, (4 + i % 5,), generator=generator), "source": "x"} for i in range(16)]

    def collate(rows):
        assert all(row.keys() == {"input_ids"} for row in rows)
        ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    settings = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01} | options
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, report_to=[], **settings
    )
    trainer = transformers.Trainer(model, arguments, collate, rows, rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=resume)
    return before, trainer.evaluate()["eval_loss"], [row["loss"] for row in trainer.state.log_history if "loss" in row]


def test_trainer_trains_and_resumes(llama, tmp_path):
    pytest.importorskip("accelerate")
    whole, resumed = cimc.load(llama[2]), cimc.load(llama[2])
    before, after, _ = train(whole, tmp_path / "whole")
    assert after < 0.9 * before
    assert train(resumed, tmp_path / "resumed", str(tmp_path / "whole" / "checkpoint-2"))[1] == after
    assert all(map(torch.equal, whole.parameters(), resumed.parameters())) and resumed.provenance.trained


@slow
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing_factor": 0.1}, {"bf16": True}, {"gradient_checkpointing": True}], ids=str
)
def test_trainer_takes_the_same_steps_as_with_the_float_model(options, tmp_path):
    pytest.importorskip("accelerate")
    module = model_of("LlamaForCausalLM", tie_word_embeddings=True, **DECODER)
    ours = train(in_float(module, input_ids=tokens(2, 7))[0], tmp_path / "ours", **options)
    theirs = train(module, tmp_path / "theirs", **options)
    assert [*ours[:2], *ours[2]] == pytest.approx([*theirs[:2], *theirs[2]], rel=0.05 if "bf16" in options else 1e-3)
