"""Proxy gradients against autograd references."""

import copy
import math

import pytest
import torch
from support import Residual, chip, layers_of, mlp, relative_error, settled, small_arrays
from torch import nn
from torch.nn import functional as F

import cimc
from cimc.ops.gains import Gains
from cimc.ops.quantizer import Quantizer
from cimc.ops.rounding import Shape

QUIET = {"programming": 0.0, "read": 0.0}


def through(value, path):
    return value.detach() + (path - path.detach())


def lsq(x, step, low, high):
    held = (x / step).clamp(low, high)
    return through(held.round(), held)


def sliced_reference(layer, x, weight, input_step, weight_step, sees_clamping):
    """The chip's product slice by slice, where each slice returns 1/S of the gradient, relative to its place."""
    target, tiles = layer.target, layer.tiles()
    codes, weights = (
        lsq(x, input_step, *layer.source.codes),
        lsq(weight, weight_step.view(-1, 1, 1, 1), *layer.weight_quantizer.codes),
    )
    rows, weights = (
        F.unfold(codes, 3, padding=1).unflatten(1, (-1, 9)).permute(0, 3, 2, 1).flatten(2),
        weights.movedim(1, -1).flatten(1),
    )
    pulses, cells = (
        len(target.pulse_places(layer.source.bits, layer.source.signed)),
        target.cells(layer.weight_quantizer.bits),
    )

    def digit(value, index, bits, count):
        exact = value.sign() * (value.abs().long() >> index * bits & 2**bits - 1)
        return through(exact, value / 2 ** (index * bits) / count)

    chip_total = plain_total = clamped = 0
    for tile in tiles:
        gain = tile.dac_level * tile.copies * tile.adc_level / target.adc.divisor
        for s in range(pulses):
            p = (
                digit(rows[..., tile.row_slice], s, target.dac.bits, pulses)
                @ digit(weights[:, tile.row_slice], tile.cell, target.cell.bits, cells).T
            )
            place = 2 ** (s * target.dac.bits + tile.cell * target.cell.bits)
            analog = (p.detach() * tile.dac_level * tile.copies).float() * torch.tensor(
                tile.adc_level / target.adc.divisor
            )
            clamped = clamped + (analog != analog.clamp(*target.adc.codes)) / (pulses * len(tiles))
            chip_total, plain_total = (
                chip_total + analog.round().clamp(*target.adc.codes) / gain * place,
                plain_total + p * place,
            )
    assert clamped.any()
    if sees_clamping:
        plain_total = plain_total * (1 - clamped)
    return through(chip_total * input_step * weight_step, plain_total * input_step * weight_step).mT.unflatten(
        2, x.shape[2:]
    )


@pytest.mark.parametrize(
    ("input_bits", "weight_bits", "dac_bits", "sees_clamping"), [(4, 4, 1, False), (8, 4, 1, True), (6, 7, 2, False)]
)
def test_backward_equals_a_slice_by_slice_reference(kernel_path, input_bits, weight_bits, dac_bits, sees_clamping):
    target = small_arrays(noise=QUIET, dac={"bits": dac_bits, "max_pulse": None}, precision={"weight_bits": {"max": 8}})
    x, pins = torch.randn(3, 4, 5, 5), {"*": {"input_bits": input_bits, "weight_bits": weight_bits}}
    model = cimc.compile(
        nn.Conv2d(4, 6, 3, padding=1, bias=False), target, data=[x], layers=pins, smooth=False, copies=False
    ).train()
    (layer,) = layers_of(model)
    model.graph.set_mode(sees_clamping=sees_clamping)
    layer.gains.scale(0, 1)
    x, grad = (1.2 * x).requires_grad_(), torch.randn(3, 6, 5, 5)
    leaves = [x, layer.weight, layer.source.log_step, layer.weight_quantizer.log_step]
    ours, theirs = (
        model(x),
        sliced_reference(layer, x, layer.weight, layer.source.step(), layer.weight_quantizer.step(), sees_clamping),
    )
    torch.testing.assert_close(ours, theirs)
    for found, wanted in zip(
        torch.autograd.grad(ours, leaves, grad), torch.autograd.grad(theirs, leaves, grad), strict=True
    ):
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("max_pulse", [None, 4])
def test_gain_gradients_equal_autograd(max_pulse):
    target = small_arrays(noise=QUIET, dac={"bits": 2, "max_pulse": max_pulse})
    x, grad = torch.rand(20, 40), torch.randn(20, 5)
    model = cimc.compile(nn.Linear(40, 5, bias=False), target, data=[x], copies=False).train()
    (layer,) = layers_of(model)
    for block, levels in enumerate([(3, 30), (1, 63), (3, 9)]):
        layer.gains.set(0, block, *levels, 1)
    model(x).backward(grad)
    codes = (x / layer.source.step()).round().clamp(0, 255).long()
    weights = (layer.weight / layer.weight_quantizer.step()[:, None]).round().clamp(-7, 7).detach()
    for block, tile in enumerate(layer.tiles()):
        dac, adc = torch.tensor([float(tile.dac_level), tile.adc_level / 252], requires_grad=True).unbind()
        value = 0
        for s in range(4):
            analog = (
                (dac * (codes[:, tile.row_slice] >> 2 * s & 3)).clamp(max=max_pulse or 99)
                @ weights[:, tile.row_slice].T
                * adc
            )
            code = analog.round().clamp(-8, 7)
            value = value + torch.where(code == analog.round(), through(code, analog), code.detach()) * 4**s / (
                dac * adc
            )
        wanted = torch.autograd.grad(value * layer.source.step() * layer.weight_quantizer.step(), [dac, adc], grad)
        assert layer.gains.log_dac.grad[0, block].item() == pytest.approx((wanted[0] * dac).item(), rel=1e-3, abs=1e-4)
        assert layer.gains.log_adc.grad[0, block].item() == pytest.approx((wanted[1] * adc).item(), rel=1e-3, abs=1e-4)


def test_read_noise_moves_the_two_gains_apart():
    target, x = (
        chip(array={"max_copies": 1}, adc={"bits": 8}, noise={"programming": 0.0, "read": 8.0}),
        torch.rand(256, 16),
    )
    module = nn.Linear(16, 8, bias=False)
    model = cimc.compile(module, target, data=[x]).train()
    gains = layers_of(model)[0].gains
    gains.set(0, 0, 1, 40, 1)
    optimizer, wanted = torch.optim.SGD(gains.parameters(), 0.2), module(x).detach()
    for _ in range(40):
        optimizer.zero_grad()
        F.mse_loss(model(x), wanted).log().backward()
        optimizer.step()
    assert gains.log_dac[0, 0] > math.log(3) and abs(gains.log_adc[0, 0] - math.log(40)) < gains.log_dac[0, 0] / 2


@pytest.mark.parametrize("form", ["residual", "curvature", "threshold"])
@pytest.mark.parametrize(("redirection", "beta"), [(0.0, 1.0), (0.0, 2.0), (0.3, 1.0), (-0.4, 2.5)])
def test_quantizer_gradients(kernel_path, redirection, beta, form):
    quantizer = Quantizer("q", nn.Parameter(torch.tensor(-1.0)), 3)
    quantizer.redirection, quantizer.shape = redirection, Shape(beta, form)
    x, grad = torch.randn(40000, requires_grad=True), torch.randn(40000)
    step = quantizer.step()
    ours, theirs = quantizer(x), lsq(x, step, -3, 3) * step
    torch.testing.assert_close(ours, theirs)
    (x_grad, step_grad), (_, lsq_grad) = (
        torch.autograd.grad(each, [x, quantizer.log_step], grad) for each in (ours, theirs)
    )
    steps = (x / step).detach()
    residual, ste = steps - steps.round(), grad * (steps.abs() <= 3)
    size = (2 * residual).abs() ** beta
    correction = {
        "residual": residual.sign() * size / 2,
        "curvature": residual.sign() * grad.sign() * size / 2,
        "threshold": size - 1 / (beta + 1),
    }
    torch.testing.assert_close(x_grad, ste * (1 + redirection * correction[form]))
    assert torch.equal(x_grad, ste) == (redirection == 0)
    assert step_grad.item() == pytest.approx(lsq_grad.item(), rel=1e-3)


def test_training_draws_new_noise_and_a_seed_repeats_it_on_any_thread_count():
    x, threads = torch.randn(16, 3, 8, 8), torch.get_num_threads()
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    results = []
    for count in (1, 3):
        torch.set_num_threads(count)
        with cimc.programmed(model, seed=5):
            results.append(model(x))
    torch.set_num_threads(threads)
    with cimc.programmed(model, seed=6):
        assert torch.equal(*results) and not torch.equal(model(x), results[0])
    assert torch.equal(model(x), model(x)) and not torch.equal(model(x), results[0])
    model.train()
    assert not torch.equal(model(x), model(x))


def test_a_chip_keeps_its_programming_errors_and_follows_the_weights():
    x = torch.randn(16, 12)
    model = cimc.compile(mlp().eval(), chip(noise={"read": 0.0}), data=[x])
    with cimc.programmed(model, seed=1):
        first = model(x)
        assert torch.equal(model(x), first)
        layers_of(model)[0].weight.data.neg_()
        assert not torch.equal(model(x), first)


def test_eval_mode_has_gradients_and_autocast_keeps_the_sums():
    x = torch.randn(16, 12)
    model = cimc.compile(settled(mlp(), x), chip(noise=QUIET), data=[x])
    with torch.no_grad():
        exact = model(x)
    assert torch.equal(model(x), exact)
    model(x).sum().backward()
    wanted = layers_of(model)[0].weight.grad.clone()
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        model(x).sum().backward()
        narrow = model.train()(x)
    assert 0 < relative_error(layers_of(model)[0].weight.grad, wanted) < 0.03
    assert torch.equal(narrow, model(x))


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam])
def test_a_learning_rate_of_10_keeps_steps_positive_and_gains_on_the_levels(optimizer):
    x, y = torch.randn(32, 12), torch.randint(4, (32,))
    model = cimc.compile(mlp(), "chipA", data=[x])
    optimizer = optimizer(model.parameters(), 10)
    for _ in range(20):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert model(x).isfinite().all() and model.eval()(x).isfinite().all()
    assert all(((each.step() > 0) & each.step().isfinite()).all() for each in model.graph.every(Quantizer))
    assert all(0 <= each.log_adc.min() <= each.log_adc.max() <= math.log(63.01) for each in model.graph.every(Gains))
    assert all(
        1 <= tile.dac_level <= 4 and 1 <= tile.adc_level <= 63 for each in layers_of(model) for tile in each.tiles()
    )


def test_eval_mode_follows_every_tensor_however_it_is_changed():
    """Cells and rescales are kept between calls, and torch does not count changes through `.data`."""
    x = torch.randn(16, 3, 6, 6)
    model = cimc.compile(settled(Residual(), x), "chipA", data=[x])
    with torch.no_grad():
        for tensor in model.graph.state_dict(keep_vars=True).values():
            model(x)
            tensor.data.copy_((tensor.data * 0.7).clamp(min=1 if not tensor.is_floating_point() else -9))
            assert torch.equal(model(x), copy.deepcopy(model)(x))
        without_gradients = model(x)
    assert torch.equal(model(x), without_gradients)
