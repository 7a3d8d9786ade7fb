"""The C kernel's other ways to a partial sum, and its sharing of columns among threads."""

import numpy as np
import pytest
from support import chip, loop_mvm

import cimc
from cimc.hardware.target import code_range
from cimc.kernels import library, packing, product
from cimc.kernels.arrays import Arrays, IntegerRescale
from cimc.kernels.noise import ReadNoise
from cimc.kernels.patches import Window, patches_of
from cimc.kernels.programming import programmed
from cimc.kernels.tiling import blocks_of, split_cells, spread, tiles_of, weights_of

CHANNELS = 21


def arrays_of(weights, groups, target, input_bits, signed, weight_bits, dac_level, adc_level):
    rows = weights.shape[1]
    blocks = blocks_of(rows, len(weights) // groups, groups, target)
    tiles = tiles_of(blocks, weight_bits, target, lambda *_: (dac_level, adc_level, 1))
    cells = split_cells(weights, weight_bits, target)
    held = [spread(cells[tile.cell][weights_of(tile.block, rows)], tile.block) for tile in tiles]
    return Arrays(target, input_bits, signed, tiles, held)


@pytest.mark.parametrize("input_bits", range(2, 9))
def test_many_positions_of_one_bit_pulses_equal_a_plain_loop(kernel_path, input_bits):
    rng, target = np.random.default_rng(input_bits), chip(array={"rows": 250, "columns": 41})
    x, w = rng.integers(2**input_bits, size=(53, 477)), rng.integers(-7, 8, (60, 477))
    arguments = target, input_bits, False, 4, 9, 3
    positions, columns = [0, 47, 52], [0, 9, 16, 29, 30, 59]
    found = cimc.mvm(x, w, *arguments).numpy()
    np.testing.assert_array_equal(found[positions][:, columns], loop_mvm(x[positions], w[columns], *arguments))


@pytest.mark.parametrize("columns", [16, 32])
def test_every_row_driven_through_the_largest_cells_does_not_overflow(kernel_path, columns):
    target = chip(cell={"bits": 7}, array={"rows": 896})
    weights = np.full((columns, 896), 127, np.int16) * np.resize(np.int16([1, -1, -1]), (columns, 1))
    arrays = arrays_of(weights, 1, target, 4, False, 8, 4, 1)
    sums = product.probed(arrays, patches_of(np.full((48, 896), 15, np.uint8), Window()), product.QUIET, 1)[0]
    np.testing.assert_array_equal(sums, np.broadcast_to(np.float32(4 * weights.sum(1)), sums.shape))


def depthwise_case(dac, input_bits, signed, kernel, **array):
    rng, target = np.random.default_rng(0), chip(dac=dac, adc={"bits": 6}, array={"columns": 13} | array)
    window = Window(kernel, (1, 2), (2, 1), (2, 1), CHANNELS)
    weights = rng.integers(-60, 61, (CHANNELS, kernel[0] * kernel[1])).astype(np.int16)
    codes = rng.integers(*code_range(input_bits, signed), (1, 6, 5, CHANNELS), endpoint=True)
    arrays = arrays_of(weights, CHANNELS, target, input_bits, signed, 7, 2, 40)
    return arrays, patches_of(codes.astype(np.int8 if signed else np.uint8), window), weights


DEPTHWISE = [
    ({"bits": 1, "max_pulse": 1}, 4, False, (3, 3)),
    ({"bits": 1}, 8, False, (2, 2)),
    ({"bits": 1}, 7, True, (1, 1)),
    ({"bits": 3, "max_pulse": None}, 8, True, (5, 3)),
    ({"bits": 8, "max_pulse": None}, 8, False, (3, 1)),
    ({"bits": 2, "max_pulse": 5}, 6, False, (3, 3)),  # the limit cuts these pulses
]


@pytest.mark.parametrize("case", DEPTHWISE)
def test_depthwise_tiles_equal_a_plain_loop(kernel_path, case):
    arrays, patches, weights = depthwise_case(*case)
    inputs = patches.codes[patches.bases[:, None] + patches.offsets].reshape(len(patches.bases), CHANNELS, -1)
    arguments = arrays.target, arrays.input_bits, arrays.signed, 7, 40, 2
    wanted = [loop_mvm(inputs[:, channel], weights[[channel]], *arguments) for channel in range(CHANNELS)]
    np.testing.assert_array_equal(product.accumulated(arrays, patches, product.QUIET, 1), np.hstack(wanted))


@pytest.mark.parametrize("case", DEPTHWISE)
@pytest.mark.parametrize("noisy_idle_cells", [False, True])
def test_noisy_depthwise_tiles_do_not_depend_on_the_path(case, noisy_idle_cells):
    arrays, patches, weights = depthwise_case(*case, noisy_idle_cells=noisy_idle_cells)
    arrays, noise = programmed(arrays, weights.shape[1], np.random.default_rng(0)), ReadNoise(4.0, 5)

    def results():
        probed = product.probed(arrays, patches, noise, 1, drop_limited=True)
        return [probed.tobytes(), product.accumulated(arrays, patches, noise, 1).tobytes()]

    with library.using_path("portable"):
        wanted = results()
    assert results() == wanted


@pytest.mark.skipif(library.current_path() == "portable", reason="the C kernel was not built")
def test_depthwise_tiles_skip_their_zeros():
    arrays, patches, _ = depthwise_case(*DEPTHWISE[0])
    assert packing.pack(arrays, patches.offsets).fields["tiles"]["is_diagonal"].all()


@pytest.mark.parametrize(("positions", "threads"), [(1, 2), (1, 7), (13, 5)])
def test_threads_that_share_the_columns_give_one_threads_bits(positions, threads):
    rng, target = np.random.default_rng(0), chip(array={"rows": 300, "columns": 100})
    arrays = arrays_of(rng.integers(-7, 8, (450, 700)).astype(np.int16), 1, target, 4, False, 4, 2, 9)
    patches, noise = patches_of(rng.integers(16, size=(positions, 700)).astype(np.uint8), Window()), ReadNoise(4.0, 5)
    factors = rng.random((arrays.parts, 450), np.float32)
    rescale = IntegerRescale(np.int32(factors * 999), np.arange(450), np.arange(450) % 9, -(2**20), 2**20)
    for kernel, tables in ((product.weighted, factors), (product.rescaled, rescale)):
        with library.using_path("portable"):
            wanted = kernel(arrays, patches, tables, noise, 1)
        np.testing.assert_array_equal(kernel(arrays, patches, tables, noise, threads), wanted)
