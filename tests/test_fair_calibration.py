"""Masks, padding and a narrow sample do not spoil what calibration chooses."""

import pytest
import torch
from support import relative_error
from torch import nn

import cimc


class Masked(nn.Module):
    def __init__(self, way, size):
        super().__init__()
        self.way, self.linear = way, nn.Linear(8, 6)
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, size, size]))
        self.linear.weight.data *= 3
        if way == "bias":
            self.linear.bias.data += self.mask

    def forward(self, x, mask):
        scores = self.linear(x)
        if self.way == "fill":
            return scores.masked_fill(mask < 0, self.mask[-1]).softmax(-1)
        return {"buffer": scores + self.mask, "input": scores + mask, "bias": scores}[self.way].softmax(-1)


@pytest.mark.parametrize("size", [-1e4, -1e9, torch.finfo().min])
@pytest.mark.parametrize("way", ["buffer", "input", "bias", "fill"])
@torch.no_grad()
def test_a_mask_does_not_set_the_scale_of_what_it_masks(tmp_path, way, size):
    module = Masked(way, size).eval()
    batch = {"x": torch.randn(48, 8), "mask": module.mask.expand(48, 6).clone()}
    found = cimc.compile(module, "chipB", data=[batch])(**batch)
    assert (found - module(**batch)).abs().max() < 0.03 and not found[:, 4:].any()


class MeanOfTokens(nn.Module):
    """Its padding token is far larger than the others, as in a real encoder."""

    def __init__(self):
        super().__init__()
        self.embedding, self.first, self.second = nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 16)
        self.embedding.weight.data[0] *= 30

    def forward(self, input_ids, attention_mask):
        hidden, kept = self.second(self.first(self.embedding(input_ids)).relu()), attention_mask[..., None]
        return (hidden * kept).sum(1) / kept.sum(1)


@torch.no_grad()
def test_more_padding_in_the_calibration_data_changes_little():
    module, ids = MeanOfTokens().eval(), torch.randint(1, 50, (96, 12))

    def padded(by):
        tokens = nn.functional.pad(ids, (0, by))
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long()}

    tight, loose = (
        relative_error(cimc.compile(module, "chipB", data=[padded(by)])(**padded(by)), module(**padded(by)))
        for by in (0, 36)
    )
    assert loose < 1.5 * tight < 0.05


@pytest.mark.parametrize("target", ["chipA", "chipB"])
@torch.no_grad()
def test_reconstruction_on_a_narrow_sample_does_no_harm_elsewhere(target):
    """The sample hardly uses half of the channels, whose weights are the large ones."""
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).eval()
    module[0].weight[:, 32:] *= 3
    others, narrow = torch.randn(2, 512, 64)
    narrow[:, 32:] *= 0.05
    errors = {}
    for reconstruct in (False, True):
        model = cimc.compile(module, target, data=[narrow], reconstruct=reconstruct, smooth=False, quick=True)
        with cimc.programmed(model, 0):
            errors[reconstruct] = relative_error(model(others), module(others))
    assert errors[True] < 1.1 * errors[False]
