"""Operators between the layers that the ONNX exporter, or the runtime's segments, would get wrong."""

import numpy as np
import pytest
import torch
from support import assert_engines_equal, engine_outputs
from torch import nn
from torch.nn import functional as F

import cimc


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.last = function, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        return self.last(self.function(self.first(x).relu(), x))


RESIZES = {
    "to a size": lambda y, x: F.interpolate(y, (22, 46)),
    "by a fraction": lambda y, x: F.interpolate(y, scale_factor=(1.7, 3)),
    "to the input's size": lambda y, x: F.interpolate(F.max_pool2d(y, 2), x.shape[2:]),
}


@pytest.mark.parametrize("case", RESIZES)
def test_nearest_upsampling_is_exact_at_every_size(tmp_path, case):
    model = cimc.compile(Between(RESIZES[case]).eval(), "chipB", data=[torch.randn(4, 3, 26, 14)])
    assert_engines_equal(model, tmp_path, *(torch.randn(2, 3, *size) for size in ((26, 14), (52, 28), (9, 41))))


def attention(y, x, as_float):
    rows = y.flatten(2).mT[:, None]
    count = rows.shape[2]
    mask = torch.ones(count, count, dtype=torch.bool).tril() & (x[:, :1].flatten(2) > 0)[:, None]
    mask = torch.zeros_like(mask, dtype=torch.float32).masked_fill(~mask, -torch.inf) if as_float else mask
    return F.scaled_dot_product_attention(rows, rows, rows, mask)[:, 0].mT.reshape(y.shape)


FLOATS = {
    "bilinear, to the input's size": lambda y, x: F.interpolate(F.max_pool2d(y, 2), x.shape[2:], mode="bilinear"),
    "adaptive pooling": lambda y, x: F.adaptive_avg_pool2d(y.tanh(), (2, 4)) + F.adaptive_max_pool2d(y, (2, 4)),
    "a divisor": lambda y, x: F.avg_pool2d(y, 2, padding=1, count_include_pad=False, divisor_override=3),
    "a clamp with mixed bounds": lambda y, x: y.clamp(0, 0.5).clamp(1e-3, 1),
    "rows that attend to nothing": lambda y, x: attention(y, x, False),
    "the same, by a float mask": lambda y, x: attention(y, x, True),
    "a bare squeeze": lambda y, x: y.mean((2, 3), keepdim=True).squeeze().reshape(-1, 4, 1, 1),
}


@pytest.mark.parametrize("case", FLOATS)
def test_float_operators_differ_by_no_more_than_a_flipped_code(tmp_path, case):
    x = torch.randn(8, 3, 4, 4)
    cimc.export(model := cimc.compile(Between(FLOATS[case]).eval(), "chipB", data=[x]), tmp_path)
    for batch in (x, x[:1], torch.randn(3, 3, 6, 5)):
        outputs = engine_outputs(model, tmp_path, batch)
        for name, (found,) in outputs.items():
            np.testing.assert_allclose(found, outputs["graph"][0], atol=0.02, err_msg=name)


def test_a_bare_squeeze_before_a_layer_keeps_its_values_at_a_batch_of_one(tmp_path):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv2d(3, 4, 1), nn.Linear(4, 5)

        def forward(self, x):
            return self.fc(F.adaptive_avg_pool2d(self.conv(x), 1).squeeze())

    x = torch.randn(8, 3, 4, 4)
    cimc.export(model := cimc.compile(Pooled().eval(), "chipB", data=[x]), tmp_path)
    assert {tuple(found.ravel()) for (found,) in engine_outputs(model, tmp_path, x[:1]).values()} == {
        tuple(model(x[:1]).tolist())
    }
