import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import ENCODINGS, SHARED, chip, loop_mvm, needs_shared

import cimc
from cimc import CimcError
from cimc.hardware.target import code_range
from cimc.kernels import product
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.library import available_paths, using_path
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Window, patches_of
from cimc.kernels.programming import programmed
from cimc.kernels.tiling import Block, Tile, blocks_of, split_cells, split_evenly, spread, weights_of
from cimc.ops.rounding import RoundToSteps, Shape, encoded


@needs_shared
def test_mvm_equals_crosssim(kernel_path):
    vectors = np.load(SHARED / "vectors" / "crosssim_mvm.npz")
    names = {key.rpartition(".")[0] for key in vectors}
    assert names
    for name in names:
        rows, bits, signed, dac_bits, adc_bits, level, divisor = map(int, vectors[f"{name}.settings"])
        dac = {"bits": dac_bits, "levels": [1], "max_pulse": None}
        target = chip(array={"rows": rows}, dac=dac, adc={"bits": adc_bits, "levels": [level], "divisor": divisor})
        acc = cimc.mvm(vectors[f"{name}.x"], vectors[f"{name}.w"], target, bits, bool(signed), 4, level, 1)
        np.testing.assert_array_equal(acc.numpy(), vectors[f"{name}.y"], err_msg=name)


@settings(max_examples=200)
@given(st.data())
def test_mvm_equals_a_plain_loop_on_every_path(data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    dac_level, adc_level, signed = draw(1, 4), draw(1, 40), bool(draw(0, 1))
    target = chip(
        array={"rows": draw(1, 150), "columns": draw(1, 90)},
        cell={"bits": draw(1, 8)},
        dac={"bits": draw(1, 8), "max_pulse": data.draw(st.none() | st.integers(1, 300))},
        adc={"bits": draw(1, 8), "divisor": data.draw(st.sampled_from([2, 63, 252, 4096, 100000]))},
        encoding={key: data.draw(st.sampled_from(each)) for key, each in ENCODINGS.items()},
    )
    input_bits, weight_bits, rng = (
        draw(2, 8 if target.encoding.conversion == "once" else 10),
        draw(2, 9),
        np.random.default_rng(draw(0, 2**32)),
    )
    m, n, k = data.draw(st.sampled_from([(1, 1, 1), (14, 3, 70), (2, 83, 9), (3, 18, 200), (50, 2, 5)]))
    x = rng.integers(*code_range(input_bits, signed), (m, k), endpoint=True)
    w = rng.integers(*code_range(weight_bits, True), (n, k), endpoint=True)
    arguments = target, input_bits, signed, weight_bits, adc_level, dac_level
    assume(2 * target.largest_accumulator(input_bits, signed, weight_bits) * -(-k // target.array.rows) < 2**31)
    wanted = loop_mvm(x, w, *arguments)
    for path in available_paths():
        with using_path(path):
            np.testing.assert_array_equal(cimc.mvm(x, w, *arguments).numpy(), wanted, err_msg=path)


def test_halves_round_to_even_with_both_signs(kernel_path):
    target = chip(adc={"levels": [1], "divisor": 2})
    acc = cimc.mvm(torch.ones(1, 1, dtype=torch.int8), torch.arange(-7, 8)[:, None], target, input_bits=2)
    assert acc.tolist() == [[-4, -3, -2, -2, -2, -1, 0, 0, 0, 1, 2, 2, 2, 3, 4]]


@pytest.mark.parametrize("dac_bits", [7, 8])
def test_wide_pulses_do_not_saturate(kernel_path, dac_bits):
    dac = {"bits": dac_bits, "levels": [1], "max_pulse": None}
    target = chip(cell={"bits": 7}, dac=dac, adc={"bits": 22, "levels": [1], "divisor": 1})
    x, w = torch.full((2, 64), 2**dac_bits - 1), torch.tensor([[127] * 64, [-127] * 64])
    assert torch.equal(cimc.mvm(x, w, target, input_bits=dac_bits, weight_bits=8), x @ w.T)


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ([[16]], [[1]], {}, "outside 0..15"),
        ([[-1]], [[1]], {}, "outside 0..15"),
        ([[1]], [[-8]], {}, "outside -7..7"),
        ([[1.0]], [[1]], {}, "float32"),
        ([[1, 2]], [[1]], {}, r"x is \[1, 2\]"),
        ([[1]], [[1]], {"adc_level": 64}, "no adc_level 64"),
        ([[1]], [[1]], {"weight_bits": 0}, "cannot have 0 bits"),
        ([[1]], [[0]], {"weight_bits": 1}, "one signed bit are ±1"),
        ([[1]], [[1]], {"target": "digital"}, "no arrays"),
        ([[1]], [[1]], {"target": "chipB", "input_bits": 16, "weight_bits": 16}, "overflow"),
    ],
)
def test_mvm_refusals(x, w, options, message):
    with pytest.raises(CimcError, match=message):
        cimc.mvm(torch.tensor(x), torch.tensor(w), **{"target": "chipA"} | options)


def test_rows_split_evenly_with_the_larger_tiles_first():
    assert split_evenly(300, 128) == [(0, 100), (100, 100), (200, 100)]
    assert [size for _, size in split_evenly(35, 16)] == [12, 12, 11]


def noisy_convolution(**changes):
    rng, target = np.random.default_rng(0), chip(array={"rows": 40, "columns": 24}, dac={"bits": 2}, **changes)
    cells = split_cells(rng.integers(-60, 61, (70, 90)), 7, target)
    tiles = [Tile(block, j, block.row_tile * 2 + j, 1 + j, 9) for block in blocks_of(90, 70, 1, target) for j in (0, 1)]
    arrays = Arrays(target, 5, True, tiles, [cells[each.cell][weights_of(each.block, 90)] for each in tiles])
    patches = patches_of(rng.integers(-15, 16, (3, 9, 8, 10)).astype(np.int8), Window((3, 3), (1, 2), (2, 1), (2, 1)))
    return programmed(arrays, 90, rng), patches, rng.random((6, 70), np.float32)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"device": {"model": "pcm", "age": "1d", "ir_drop": 1e-3, "adc_gain": 0.1, "adc_offset": 0.5}},
        {"noise": {"short_term": 0.1}, "adc": {"bits": 2, "thresholds": [-4.5, 0.0, 2.25]}},
        {"noise": {"short_term": 0.1}, "device": {"ir_drop": 1e-3}},
    ],
)
def test_noisy_results_do_not_depend_on_path_or_threads(changes):
    noise, results = ReadNoise(4.0, 2**50 + 3, 0.3 if "noise" in changes else 0.0), []
    factors = noisy_convolution()[2]
    rescale = IntegerRescale(
        (factors * 2000 - 1000).astype(np.int32), np.arange(70) * 999, np.arange(70) % 20 - 3, -9999, 9999
    )
    for path in available_paths():
        for threads in (1, 3):
            with using_path(path):
                arrays, patches, _ = noisy_convolution(**changes)
                probed = product.probed(arrays, patches.sample(np.array([5, 77, 5])), noise, threads, drop_limited=True)
                clamped = np.zeros((len(patches.bases), 70), np.float32)
                weighted = product.weighted(arrays, patches, factors, noise, threads, clamped)
                rescaled = product.rescaled(arrays, patches, rescale, noise, threads)
                results.append((weighted, clamped, rescaled, probed))
    for result in results[1:]:
        for ours, theirs in zip(result, results[0], strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_read_noise_is_white_with_the_right_sigma_and_a_sample_keeps_it(kernel_path):
    arrays, patches, _ = noisy_convolution()
    noise = product.probed(arrays, patches, ReadNoise(4.0, 11), 1)[1]
    assert noise.std() == pytest.approx(4, rel=0.01) and abs(noise.mean()) < 0.05
    for axis in range(4):
        along = np.moveaxis(noise, axis, 0)
        assert abs(np.corrcoef(along[:-1].ravel(), along[1:].ravel())[0, 1]) < 0.02
    ids = np.array([100, 3])
    np.testing.assert_array_equal(product.probed(arrays, patches.sample(ids), ReadNoise(4.0, 11), 1)[1], noise[ids])


@pytest.mark.parametrize(
    ("name", "copies"), [("chipA", 1), ("chipA", 4), ("chipA", 100), ("chipB", 1), ("chipB", 4), ("chipB", 9)]
)
@pytest.mark.parametrize("full", [0, 1])
def test_realised_programming_error_is_within_5_percent(name, copies, full):
    target = chip(name)
    cells = np.full((200, 200), full * target.cell.largest, np.int16)
    ideal = Arrays(target, 4, False, [Tile(Block(0, 200, 0, 200, 0), 0, 0, 1, 1, copies)], [cells])
    noisy = programmed(ideal, 200, np.random.default_rng(0))
    sigma = target.noise.programming * target.cell.largest / copies**0.5  # the mean of independent copies
    assert (noisy.cells[0] / noisy.steps - cells).std() == pytest.approx(sigma, rel=0.05)


@pytest.mark.parametrize("noisy", [False, True])
def test_idle_cells_between_groups_follow_the_target(noisy):
    target = chip(array={"noisy_idle_cells": noisy})
    (block,) = blocks_of(9, 2, 8, target)
    cells = spread(np.ones((16, 9), np.int16), block)
    arrays = Arrays(target, 4, False, [Tile(block, 0, 0, 1, 1)], [cells])
    assert programmed(arrays, 9, np.random.default_rng(0)).cells[0][cells == 0].any() == noisy


@settings(max_examples=200)
@given(st.integers(-(2**31), 2**31 - 1), st.integers(-32767, 32767), st.integers(-(2**40), 2**40), st.integers(-15, 36))
def test_rescale_equals_exact_fractions(acc, multiplier, offset, shift):
    from fractions import Fraction

    scale = Fraction(2) ** shift
    wanted = max(-(2**23), min((acc * multiplier + offset + scale / 2) // scale, 2**23))
    rescale = IntegerRescale(np.int32([[multiplier]]), np.int64([offset]), np.int32([shift]), -(2**23), 2**23)
    assert rescale.apply(np.int32([[acc]])).item() == wanted


def rescaled_case(rows, limits):
    """With 40 rows to an array, a column has one tile."""
    rng, target = np.random.default_rng(0), chip(array={"rows": rows, "columns": 21})
    weights = rng.integers(-7, 8, (37, 30)).astype(np.int16)
    tiles = [Tile(block, 0, block.row_tile, 2, 9) for block in blocks_of(30, 37, 1, target)]
    arrays = Arrays(target, 4, False, tiles, [weights[weights_of(each.block, 30)] for each in tiles])
    multiplier = rng.integers(-999, 999, (arrays.parts, 37)).astype(np.int32)
    rescale = IntegerRescale(multiplier, np.arange(37) * 99, np.arange(37) % 16 - 3, *limits)
    return arrays, patches_of(rng.integers(0, 16, (29, 30)).astype(np.uint8), Window()), rescale


@pytest.mark.parametrize("rows", [40, 9])
@pytest.mark.parametrize(("limits", "kind"), [((0, 255), np.uint8), ((-127, 127), np.int8), ((-255, 255), np.int32)])
def test_a_rescale_gives_its_codes_or_real_units_on_every_path(kernel_path, rows, limits, kind):
    arrays, patches, rescale = rescaled_case(rows, limits)
    ones = np.eye(arrays.parts, dtype=np.float32)[:, :, None].repeat(37, 2)
    accumulators = np.int32([product.weighted(arrays, patches, each, product.QUIET, 1) for each in ones])
    alone = IntegerRescale(rescale.multiplier[:1], rescale.offset, rescale.shift, *limits)
    for step in (0, 0.25):
        for found, wanted in (
            (product.rescaled(arrays, patches, rescale, product.QUIET, 1, step), rescale.apply(accumulators)),
            (
                product.rescaled_values(np.float32(accumulators[0] / 8), 8, alone, 1, step),
                alone.apply(accumulators[:1]),
            ),
        ):
            np.testing.assert_array_equal(found, np.float32(wanted * step) if step else kind(wanted), strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (5, 9000)])
@pytest.mark.parametrize("by_row", [False, True])
def test_quantizer_sweeps_equal_torch(kernel_path, shape, by_row):
    x, step = torch.randn(shape), torch.rand(shape[0], 1) + 0.1 if by_row else torch.tensor(0.3)
    codes = (x / step).round().clamp(-7, 7)
    assert torch.equal(RoundToSteps.apply(x, step, -7, 7, 0.0, Shape()), codes * step)
    for kind in (np.int8, np.int16):
        np.testing.assert_array_equal(encoded(x, step, -7, 7, kind), codes.numpy().astype(kind), strict=True)
    x[-1, -1] = torch.nan
    assert encoded(x, step, -7, 7, np.int8) is None


@pytest.mark.parametrize("level", [1, 4, 21])
def test_the_largest_pulses_and_cells_do_not_overflow(kernel_path, level):
    target = chip(dac={"bits": 2, "levels": [level], "max_pulse": None}, cell={"bits": 7})
    (block,) = blocks_of(576, 16, 1, target)
    cells = np.full((16, 576), 127, np.int16) * np.resize(np.int16([1, -1]), (16, 1))
    arrays = Arrays(target, 3, True, [Tile(block, 0, 0, level, 1)], [cells])
    codes = np.int8([[3] * 576, [-3] * 576])
    sums = product.probed(arrays, patches_of(codes, Window()), product.QUIET, 1)[0, :, 0, 0]
    np.testing.assert_array_equal(sums, (codes.astype(np.int64) @ cells.T * level).astype(np.float32))
