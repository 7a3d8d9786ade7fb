"""The search for a mapping, what it reports, and the tips that go on from it."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_engines_equal, assert_refused, chip, four_classes, layers_of, relative_error
from torch import nn

import cimc
from cimc.analysis.distance import harm_between, random_direction
from cimc.kernels.tiling import dithered

HARSH = chip(array={"rows": 32, "columns": 64})


@pytest.fixture(scope="module")
def learnt():
    module, batches, [(unseen, _)] = four_classes()
    return module, batches, unseen


@torch.no_grad()
def noisy_error(model, module, x):
    errors = []
    for seed in range(6):
        with cimc.programmed(model, seed):
            errors.append(relative_error(model.eval()(x), module(x)))
    return np.mean(errors)


@given(st.integers(1, 16), st.floats(-1, 1))
def test_dithered_copies_add_up_to_the_code_and_differ_by_one_at_most(copies, share):
    code = round(share * 7 * copies)
    shares = dithered(np.array([[code]], np.int16), copies).ravel()
    assert len(shares) == copies and shares.sum() == code and np.ptp(shares) <= 1 and abs(shares).max() <= 7


def test_the_default_spends_idle_cells_and_gets_nearer_to_float(learnt, tmp_path):
    module, batches, unseen = learnt
    plain, default = (cimc.compile(module, HARSH, data=batches, copies=copies, quick=True) for copies in (False, True))
    assert all(layer.plan.column_copies == 1 for layer in layers_of(plain))
    assert cimc.summary(default)["arrays"] == cimc.summary(plain)["arrays"]
    assert noisy_error(default, module, unseen) < 0.8 * noisy_error(plain, module, unseen)
    assert_engines_equal(default, tmp_path / "build", unseen[:32])


def test_copies_in_further_arrays_have_their_own_noise():
    module, x = nn.Linear(32, 64, bias=False), torch.randn(256, 32)
    target = chip("chipB", array={"rows": 32, "columns": 64}, noise={"programming": 0.1})
    one, four = (
        cimc.compile(module, target, data=[x], layers={"*": {"column_copies": count}}, copies=False, reconstruct=False)
        for count in (1, 4)
    )
    assert cimc.summary(four)["arrays"] == 4 * cimc.summary(one)["arrays"]
    assert noisy_error(four, module, x) / noisy_error(one, module, x) == pytest.approx(0.5, abs=0.1)


def test_several_budgets_hold_together_and_more_buys_more(learnt):
    module, batches, unseen = learnt
    errors = []
    for arrays, nanojoules in ((3, 15), (9, 60)):
        budget = [f"arrays={arrays}", f"energy={nanojoules}nJ"]
        model = cimc.compile(module, HARSH, data=batches, budget=budget, quick=True)
        found = cimc.summary(model)
        assert found["arrays"] <= arrays and found["cost"]["energy_pj"] <= 1000 * nanojoules
        errors.append(noisy_error(model, module, unseen))
    assert errors[1] < errors[0]


@pytest.mark.slow
def test_a_tighter_loss_costs_more_and_an_impossible_one_is_refused(learnt):
    module, batches, _ = learnt
    loose, tight = (cimc.compile(module, HARSH, data=batches, budget=f"loss={loss}", quick=True) for loss in (15, 2))
    assert cimc.summary(loose)["cost"]["energy_pj"] < cimc.summary(tight)["cost"]["energy_pj"]
    noisy = chip(array={"rows": 32, "columns": 64}, noise={"programming": 0.5})
    assert_refused(
        "no mapping keeps to loss", cimc.compile, module, noisy, data=batches, budget=["loss=0.01", "arrays=3"]
    )


def test_a_ruined_model_does_not_look_like_a_success(learnt):
    module, batches, _ = learnt
    with pytest.warns(cimc.CimcWarning, match="float"):
        cimc.compile(module, chip(noise={"programming": 0.9, "read": 400.0}), data=batches, copies=False, quick=True)


def test_the_tips_of_diff_compile_and_help(learnt, cli, tmp_path):
    module, batches, unseen = learnt
    x = torch.cat([inputs for inputs, _ in batches])
    np.savez("data.npz", x=x.numpy())
    torch.export.save(torch.export.export(module, (x[:4],), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), "model.pt2")
    common = ["model.pt2", "--target", "chipA", "--data", "data.npz", "--no-copies", "--quick"]
    common += ["--input-bits", 2]
    assert cli("compile", *common, "-o", "plain")[0] == 0
    status, out, _ = cli("diff", "plain", "--data", "data.npz", "--write-layers", "tips.toml", "--json")
    tips = [layer["tip"] for layer in json.loads(out)["layers"] if layer["tip"]]
    assert status == 0 and tips and all(tip["gain"] > 0 and tip["energy_pj"] for tip in tips)
    assert cli("compile", *common, "--layers", "tips.toml", "-o", "tipped")[0] == 0
    plain, tipped = (noisy_error(cimc.load(tmp_path / name), module, unseen) for name in ("plain", "tipped"))
    assert tipped < plain


@pytest.mark.parametrize("factor", [1 / 3, 3])
def test_training_finds_the_right_gain_from_a_planted_wrong_one(factor):
    module, x = nn.Sequential(nn.Linear(64, 32)), torch.randn(2048, 64)
    pins = {"*": {"input_bits": 4, "copies": 1, "dac_level": 2}}
    model = cimc.compile(module, "chipA", data=[x[:256]], layers=pins, copies=False, quick=True)
    [layer] = layers_of(model)
    right = layer.tiles()[0].adc_level
    layer.gains.log_adc.data += np.log(factor)
    assert not 0.5 < layer.tiles()[0].adc_level / right < 2
    cimc.train(model, x.split(32), {"epochs": 6, "stages": {"qat": 0.0, "map": False}})
    assert 0.65 < layer.tiles()[0].adc_level / right < 1.5


def test_a_final_softmax_changes_neither_the_harm_nor_its_directions():
    logits = 4 * torch.randn(50, 6)
    logits = (logits - logits.mean(1, keepdim=True)).requires_grad_()
    errors = 0.1 * torch.randn(50, 6)
    noisy = logits.detach() + errors - errors.mean(1, keepdim=True)
    harm = harm_between([noisy], [logits.detach()])
    torch.testing.assert_close(harm_between([noisy.softmax(1)], [logits.detach().softmax(1)]), harm, rtol=1e-2, atol=0)
    shares = logits.softmax(1)
    gradients = (
        torch.autograd.grad(shares, logits, random_direction(shares), retain_graph=True)[0] for _ in range(500)
    )
    squares = torch.stack([(gradient * errors).sum().square() for gradient in gradients])
    assert squares.mean() / 2 == pytest.approx(harm.item(), rel=0.25)


def test_the_default_trades_low_cells_for_copies_where_the_adc_matters_more():
    module, x, target = torch.nn.Linear(256, 256), torch.randn(60, 256), cimc.backends.find_backend("chipB").target
    coarse = target.model_copy(update={"adc": target.adc.model_copy(update={"bits": 6})})
    plain, chosen = (cimc.compile(module, coarse, data=[x], copies=each, reconstruct=False) for each in (False, True))
    (layer,) = cimc.summary(chosen)["layers"]
    assert (layer["input_bits"], layer["weight_bits"], layer["column_copies"]) == (7, 5, 2)
    assert cimc.summary(chosen)["arrays"] == cimc.summary(plain)["arrays"]
    assert (chosen(x) - module(x)).norm() < 0.7 * (plain(x) - module(x)).norm()
