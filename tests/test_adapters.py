"""Low-rank adapters on the host: cimc's own, and PEFT's."""

import copy
import json

import numpy as np
import pytest
import torch
from support import (
    Residual,
    assert_engines_equal,
    assert_refused,
    four_classes,
    layers_of,
    mlp,
    relative_error,
    settled,
)
from torch import nn
from torch.nn import functional

import cimc
from cimc.ops.adapter import Adapter

QUICK = {"copies": False, "quick": True}


@pytest.fixture(scope="module")
def task():
    module, train, test = four_classes()
    return cimc.compile(module, "chipA", data=train, **QUICK), train, test


def arrays_of(folder):
    program = cimc.runtime.Program.read(folder)
    return program.plan.arrays, {key: cells for key, cells in program.tensors.items() if key.startswith("array.")}


@pytest.mark.slow
def test_the_recipe_gains_and_leaves_the_arrays_as_they_are(task, cli, tmp_path):
    model, train, test = task
    cimc.export(copy.deepcopy(model), "b")
    np.savez("train.npz", x=torch.cat([x for x, _ in train]), y=torch.cat([y for _, y in train]))
    before = arrays_of(tmp_path / "b")
    status, out, err = cli("train", "b", "--data", "train.npz", "--recipe", "adapters", "--epochs", 12)
    # Ranks 8, 8 and 3, beside 24x12, 16x24 and 4x16.
    assert status == 0 and "3 adapters: 668 weights, and 668 multiplications" in out, out + err
    np.testing.assert_equal(arrays_of(tmp_path / "b"), before)
    trained = cimc.load("b")
    assert cimc.summary(trained)["macs_on_arrays"] == 736 / (736 + 668)
    assert all(parameter.requires_grad for parameter in trained.parameters())
    after = cimc.evaluate(trained, test, 3, "runtime", build="b")
    assert after["mean"] > cimc.evaluate(model, test, 3)["mean"] + 0.02
    assert after["noise_free"] == cimc.evaluate(trained, test, 0)["noise_free"]
    assert cli("report", "b")[0] == 0 and "a low-rank adapter" in json.dumps(cimc.summary(trained)["host_products"])


def test_every_engine_adds_the_same_low_rank_product(tmp_path):
    x = torch.randn(16, 3, 6, 6)
    module = Residual()
    module.conv1 = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
    model = cimc.compile(settled(module, x), "chipA", data=[x], **QUICK)
    before = model(x)
    parameters = cimc.add_adapters(model, [x], rank=2)
    assert len(parameters) == 8 and relative_error(model(x), before) < 0.01
    seen = []
    for _, adapter in model.graph.calls(Adapter):
        nn.init.normal_(adapter.up, std=0.3)
        adapter.register_forward_hook(lambda *call: seen.append(call))
    model(x).sum().backward()
    assert all(parameter.grad.any() for parameter in parameters)
    for adapter, (y, inputs), result in seen:
        weights, window = torch.tensordot(adapter.up, adapter.down, 1), adapter.layer.window
        inputs = inputs / (adapter.layer.source.factors if adapter.layer.source.smoothed else 1)
        if window.kernel:
            added = functional.conv2d(inputs, weights, None, window.stride, window.padding, window.dilation)
        else:
            added = functional.linear(inputs, weights)
        assert relative_error(result - y, added) < 2e-3
    assert_engines_equal(model, tmp_path / "b", torch.randn(40, 3, 7, 9))
    loaded = cimc.load(tmp_path / "b")
    loaded.provenance.trained = True
    cimc.calibrate(loaded, [x])
    assert_engines_equal(loaded, tmp_path / "b", x)
    assert cimc.diff(loaded, [x]) and cimc.sweep(loaded, {"adc.bits": [6]}, [x], [x], trials=0)


@pytest.mark.slow
def test_a_run_resumes_and_one_without_gain_leaves_no_adapter(task, tmp_path):
    model, train, _ = task
    recipe, unbroken, broken = (
        {"epochs": 4, "adapters": {"rank": 2, "layers": ["0", "3"]}},
        *map(copy.deepcopy, [model] * 2),
    )
    assert cimc.train(unbroken, train, recipe).outcome.gained

    def stop(entry):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cimc.train(broken, train, recipe, build=tmp_path / "b", on_epoch=stop)
    assert not cimc.summary(broken)["adapters"]
    cimc.train(broken, train, recipe, build=tmp_path / "b", resume=True)
    torch.testing.assert_close(broken.graph.state_dict(), unbroken.graph.state_dict(), rtol=0, atol=0)
    wrecked = copy.deepcopy(model)
    assert not cimc.train(wrecked, train, {"epochs": 0.5, "adapters": {"rank": 2, "rate": 1e3}}).outcome.gained
    assert torch.equal(wrecked(train[0][0]), model(train[0][0])) and not cimc.summary(wrecked)["adapters"]


def test_what_cannot_have_adapters_is_refused(task):
    model, train, _ = task
    assert_refused("every stage but bat", cimc.train, model, train, "adapters", stages=["qat"])
    assert_refused("no layer matches fc", cimc.train, model, train, {"adapters": {"rank": 1, "layers": "fc"}})
    assert_refused("rank of the adapters is 0", cimc.add_adapters, model, train, 0)
    digital = cimc.compile(mlp().eval(), "digital", data=train, quick=True)
    assert_refused("can have an adapter", cimc.add_adapters, digital, train)
    cimc.start_qat(in_qat := copy.deepcopy(model))
    assert_refused("middle of QAT", cimc.add_adapters, in_qat, train)


@pytest.mark.slow
def test_a_peft_model_trains_its_adapters_on_the_host(tmp_path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=30, **sizes))
    module = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM")).eval()
    tokens = torch.randint(30, (4, 6))
    pins = {"*.v_proj.lora_A": {"placed": "array"}}
    model = cimc.compile(module, "chipB", data=[{"input_ids": tokens}], layers=pins, **QUICK)
    on_host = [layer["name"].split(".")[-3:-1] for layer in cimc.summary(model)["layers"] if layer["reason"]]
    assert on_host == [["q_proj", "lora_A"], ["q_proj", "lora_B"], ["v_proj", "lora_B"]]
    weights = {layer.name: layer.weight.clone() for layer in layers_of(model)}
    optimizer, before = torch.optim.Adam(model.parameters(), 0.01), model(tokens, labels=tokens).loss
    for _ in range(15):
        optimizer.zero_grad()
        model.train()(tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert all(layer.weight.equal(weights[layer.name]) != ("lora" in layer.name) for layer in layers_of(model))
    cimc.export(model, tmp_path / "b")
    assert cimc.load(tmp_path / "b")(tokens, labels=tokens).loss < before - 0.02
