import copy

import numpy as np
import onnxruntime
import pytest
import torch
from support import assert_refused, chip, engine_outputs, layers_of, lossless, relative_error
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import cimc


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(6, 8, batch_first=True, **options)
        self.head = nn.Linear(options.get("proj_size", 8) * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        output, state = self.rnn(x)
        return self.head(output), state


def flat(result):
    return [result[0], *(result[1] if isinstance(result[1], tuple) else result[1:])]


@pytest.mark.parametrize(
    ("kind", "options", "layers"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "dropout": 0.2}, 9),
        (nn.GRU, {}, 3),
        (nn.LSTM, {"proj_size": 3}, 5),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}, 3),
    ],
)
@pytest.mark.slow_after(2)
def test_recurrent_layers_go_on_arrays_at_any_length(tmp_path, kind, options, layers):
    module = Tagger(kind, **options).eval()
    model = cimc.compile(module, lossless(), data=[torch.randn(32, 12, 6)])
    summary = cimc.export(model, tmp_path)
    assert [each["placed"] for each in summary["layers"]] == ["array"] * layers and not summary["host_products"]
    assert {"rnn.weight_ih_l0", "rnn.weight_hh_l0"} <= {each["name"] for each in summary["layers"]}
    for x in (torch.randn(1, 1, 6).clamp(-2, 2), torch.randn(3, 19, 6).clamp(-2, 2)):
        torch.testing.assert_close(model.reference(x), flat(module(x)))
        assert all(relative_error(*pair) < 0.06 for pair in zip(flat(model(x)), flat(module(x)), strict=True))
        outputs = engine_outputs(model, tmp_path, x)
        for found in outputs.values():
            for ours, theirs in zip(found, outputs["graph"], strict=True):
                assert ours.shape == theirs.shape and np.isclose(ours, theirs, atol=1e-5).mean() > 0.9


def test_the_device_runs_every_step(tmp_path):
    class Counting(cimc.runtime.Simulator):
        calls = 0

        def multiply(self, *arguments):
            self.calls += 1
            return super().multiply(*arguments)

    model = cimc.compile(Tagger(nn.GRU), "chipA", data=[torch.randn(8, 5, 6)])
    cimc.export(model, tmp_path)
    device = Counting(model.graph.target)
    cimc.runtime.load(tmp_path, device).run(np.ones((2, 7, 6), np.float32))
    assert device.calls == 1 + 7 + 1


def test_gradients_through_time_follow_the_float_models_and_noise_is_fresh():
    module, x = Tagger(nn.LSTM), torch.randn(16, 6, 6)
    model = cimc.compile(module, lossless(), data=[x]).train()
    for each in (module, model):
        each(x)[0][:, -1].square().sum().backward()
    assert relative_error(layers_of(model)[1].weight.grad, module.rnn.weight_hh_l0.grad) < 0.15
    noisy = copy.deepcopy(cimc.compile(module, chip(noise={"read": 0.0}), data=[x], digital=["*ih*", "head"])).train()
    assert not torch.equal(noisy(x)[0], noisy(x)[0]) and layers_of(noisy)[1].mode.chip is None


@pytest.mark.parametrize(("target", "options"), [("digital", {}), ("chipB", {"digital": "*hh*"})])
def test_a_loop_on_the_host_trains_and_exports(tmp_path, target, options, any_weights_gain):
    x = torch.randn(16, 5, 6)
    model = cimc.compile(Tagger(nn.LSTM), target, data=[x], **options)
    cimc.train(model, [x, x], epochs=2, build=tmp_path)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})[0]
    assert relative_error(torch.tensor(found), model(x)[0]) < 0.03


class Packing(nn.Module):
    def __init__(self, kind, total=False, ordered=False, **options):
        super().__init__()
        self.total, self.ordered = total, ordered
        self.rnn, self.drop = kind(6, 8, batch_first=True, **options), nn.Dropout(0.1)
        self.head = nn.Linear(options.get("proj_size", 8) * (1 + self.rnn.bidirectional), 3)

    def forward(self, x, lengths):
        packed, state = self.rnn(pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=self.ordered))
        packed = packed._replace(data=self.drop(packed.data))
        output, _ = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1] if self.total else None)
        return self.head(output), state


@pytest.mark.parametrize(
    ("kind", "options", "layers"),
    [
        (nn.LSTM, {"bidirectional": True}, 5),
        pytest.param(nn.LSTM, {"total": True, "num_layers": 2, "proj_size": 3}, 9, marks=pytest.mark.slow),
        pytest.param(nn.GRU, {"ordered": True}, 3, marks=pytest.mark.slow),
    ],
)
def test_packed_sequences_go_on_arrays_and_keep_their_own_lengths(tmp_path, kind, options, layers):
    module, lengths = Packing(kind, **options).eval(), torch.randint(1, 8, (16,)).sort(descending=True).values
    data = [((torch.randn(16, 7, 6), lengths), None)]
    model = cimc.compile(module, lossless(), data=data, copies=False, quick=True)
    summary = cimc.export(model, tmp_path)
    assert [each["placed"] for each in summary["layers"]] == ["array"] * layers and not summary["notes"]
    for steps, given in ((11, [9, 4, 1] if options.get("ordered") else [4, 9, 1]), (1, [1])):
        inputs = torch.randn(len(given), steps, 6).clamp(-2, 2), torch.tensor(given)
        torch.testing.assert_close(model.reference(*inputs), flat(module(*inputs)))
        assert relative_error(model(*inputs)[0], module(*inputs)[0]) < 0.06
        outputs = engine_outputs(model, tmp_path, *inputs)
        for found in outputs.values():
            assert found[0].shape == outputs["graph"][0].shape
            assert np.isclose(found[0], outputs["graph"][0], atol=1e-5).mean() > 0.9
    model.train()(*data[0][0])[0].square().sum().backward()
    assert all(layer.weight.grad.any() for layer in layers_of(model))


def test_a_use_of_packed_rows_that_padding_would_change_is_refused():
    class Averaging(nn.Module):
        def forward(self, x, lengths):
            return pack_padded_sequence(x, lengths, True).data.mean(0)

    example = torch.randn(2, 3, 4), torch.tensor([3, 1])
    assert_refused("packed sequence with mean", cimc.compile, Averaging(), "chipA", example)
