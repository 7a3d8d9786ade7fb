"""Distillation of each block's output."""

import pytest
import torch
from support import layers_of
from torch import nn

import cimc
from cimc.analysis.blocks import Blocks


def compiled():
    module, x = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 2)).eval(), torch.randn(256, 12)
    module[2].weight.data[:, 12:] = 0  # so the output says nothing of half the first layer
    pins = {"*": {"weight_bits": 8, "input_bits": 8}}
    model = cimc.compile(module, "digital", data=[x], layers=pins, reconstruct=False)
    layers_of(model)[0].weight.data[12:] *= 0.5
    return model, x


def blocks_of(model, x):
    ours, theirs = Blocks(model.graph), Blocks(model.reference)
    model.graph(x, visit=ours.visit)
    model.reference(x, visit=theirs.visit)
    return ours, theirs


def test_the_mismatch_and_its_gradient_are_those_of_the_formula():
    model, x = compiled()
    ours, theirs = blocks_of(model, x)
    pairs = [(ours.found[key].flatten(), wanted.flatten()) for key, wanted in theirs.found.items()]
    terms = [2 - 2 * torch.cosine_similarity(a, b, 0) + (a.norm() / b.norm()).log() ** 2 for a, b in pairs]
    found, expected = ours.mismatch(theirs), sum(terms) / 2
    assert len(terms) == 2 and found.item() == pytest.approx(expected.item(), rel=1e-3)
    gradients = [torch.autograd.grad(each, list(model.parameters()), retain_graph=True) for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_training_keeps_the_blocks_near_float_and_logs_the_loss_without_them(any_weights_gain):
    mismatches, first_losses = [], []
    for blocks in (0, 7):
        torch.manual_seed(0)
        model, x = compiled()
        recipe = {"epochs": 40, "held_out": 0, "optimizer": {"rate": 0.02}, "distillation": {"blocks": blocks}}
        first_losses.append(cimc.train(model, [x], recipe | {"kl": {"enabled": False}})[0]["loss"])
        mismatches.append(Blocks.mismatch(*blocks_of(model, x)).item())
    assert mismatches[1] < 0.3 * mismatches[0] and first_losses[0] == first_losses[1]
