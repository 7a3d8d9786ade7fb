"""Each large architecture at toy size, with random weights."""

import pytest
import torch
from support import relative_error

import cimc
from cimc.api.engines import distances

transformers = pytest.importorskip("transformers")
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
BOTH = {"d_model": 16} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def tokens(count, length):
    return torch.randint(3, 50, (count, length))


def text(count, length):
    return {
        "input_ids": tokens(count, length),
        "attention_mask": (torch.arange(length) < length - torch.arange(count)[:, None] % 2).long(),
    }


def resnet(**more):
    return transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16], depths=[1, 1], **more)


CASES = {
    "ResNetForImageClassification": (resnet, lambda count, size: {"pixel_values": torch.randn(count, 3, 4 * size, 32)}),
    "ViTForImageClassification": (
        lambda: transformers.ViTConfig(image_size=16, patch_size=8, **ENCODER),
        lambda count, _: {"pixel_values": torch.randn(count, 3, 16, 16)},
    ),
    "SwinForImageClassification": (
        lambda: transformers.SwinConfig(
            image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
        ),
        lambda count, _: {"pixel_values": torch.randn(count, 3, 16, 16)},
    ),
    "DistilBertForSequenceClassification": (
        lambda: transformers.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=24, **TOKENS),
        text,
    ),
    "GPT2LMHeadModel": (
        lambda: transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, **TOKENS),
        lambda *shape: {"input_ids": tokens(*shape)},
    ),
    "T5ForConditionalGeneration": (
        lambda: transformers.T5Config(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, **TOKENS),
        lambda count, length: text(count, length) | {"decoder_input_ids": tokens(count, length - 3)},
    ),
    "WhisperForConditionalGeneration": (
        lambda: transformers.WhisperConfig(
            num_mel_bins=8, max_source_positions=10, decoder_start_token_id=1, **BOTH, **TOKENS
        ),
        lambda count, length: {"input_features": torch.randn(count, 8, 20), "decoder_input_ids": tokens(count, length)},
    ),
    "DetrForObjectDetection": (
        lambda: transformers.DetrConfig(backbone_config=resnet(out_features=["stage2"]), num_queries=5, **BOTH),
        lambda count, _: {"pixel_values": torch.randn(count, 3, 32, 32)},
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("Detr", "Swin", "T5", "Whisper")))
        for name in CASES
    ],
)
@pytest.mark.slow_after(1)
def test_every_weight_goes_on_arrays_and_the_engines_agree_at_other_sizes(tmp_path, name):
    config, inputs = CASES[name]
    module = getattr(transformers, name)(config()).eval()
    model = cimc.compile(module, "chipB", data=[inputs(16, 12)])
    summary = cimc.export(model, tmp_path)
    assert summary["macs_on_arrays"] == 1
    assert {each["reason"] for each in summary["host_products"]} <= {"a product of two activations"}
    call = inputs(3, 7)
    ours, theirs = cimc.load(tmp_path)(**call), module(**call)
    assert type(ours) is type(theirs) and relative_error(ours.logits, theirs.logits) < 0.25
    found = distances(model, tmp_path, model.signature.flatten((), call))
    assert max(found["runtime"], found["onnx"]) < found["float"] / 2
    model.train()(**call).logits.sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)
