"""Sweeps over memory in Triton: quantizers, the rescale, and what prepares an array product.

A tensor comes as spans, each with a step of its own: a weight's rows, or a whole activation.
Triton reads annotations as types of its own, so the kernels have only those.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from cimc.kernels.gpu import rint


@triton.jit
def _elements(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _in_span(span, BLOCK: tl.constexpr):
    """Where no program crosses a span: this one's span, its elements, and which of them exist."""
    index = tl.program_id(0) // tl.cdiv(span, BLOCK)
    within = tl.program_id(0) % tl.cdiv(span, BLOCK)
    place = within.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index, index.to(tl.int64) * span + place, place < span


@triton.jit
def _held(x, low, high):
    """A clamp that keeps a NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def exponential(x, out, size, limit, BLOCK: tl.constexpr):
    at = _elements(BLOCK)
    held = _held(tl.load(x + at, at < size, 0.0).to(tl.float32), -limit, limit)
    tl.store(out + at, tl.exp(held.to(tl.float64)).to(tl.float32), at < size)


@triton.jit
def quantize(x, steps, out, span, low, high, BLOCK: tl.constexpr):
    index, at, inside = _in_span(span, BLOCK)
    step = tl.load(steps + index)
    tl.store(out + at, rint(_held(tl.div_rn(tl.load(x + at, inside, 0.0), step), low, high)) * step, inside)


@triton.jit
def quantize_backward(x, grad, steps, x_grad, sums, span, low, high, redirection, BLOCK: tl.constexpr):
    """`sums` takes each program's share of LSQ's gradient for the step."""
    index, at, inside = _in_span(span, BLOCK)
    ratio = tl.div_rn(tl.load(x + at, inside, 0.0), tl.load(steps + index))
    held = _held(ratio, low, high)
    gradient = tl.load(grad + at, inside, 0.0)
    code, unclamped = rint(held), (held == ratio).to(tl.float32)
    tl.store(x_grad + at, unclamped * gradient * (1 + redirection * (held - code)), inside)
    tl.store(sums + tl.program_id(0), tl.sum(gradient * (code - unclamped * held)))


@triton.jit
def encode(x, step, starts, codes, poison, size, line, low, high, BLOCK: tl.constexpr):
    """Line i of `x` goes to `codes[starts[i]:]`, which leaves room for padding. Any NaN goes to `poison`."""
    at = _elements(BLOCK)
    code = rint(_held(tl.div_rn(tl.load(x + at, at < size, 0.0), tl.load(step)), low, high))
    tl.store(poison + at * 0, code, code != code)
    target = tl.load(starts + at // line, at < size, 0) + at % line
    tl.store(codes + target, tl.where(code == code, code, 0.0).to(tl.int32), at < size)


@triton.jit
def rescale(x, tables, out, size, channels, per_unit, low, high, step, BLOCK: tl.constexpr):
    """Of fixed-point values in real units, channels last. `tables` is [3, channel]: multiplier, offset and shift."""
    at = _elements(BLOCK)
    units = _held(tl.load(x + at, at < size, 0.0) * per_unit, -1073741824.0, 1073741824.0)
    # A float of 2^23 or more is whole already.
    bias = tl.where(tl.abs(units) < 8388608.0, tl.where(units < 0, -8388608.0, 8388608.0), 0.0)
    whole = ((units + bias) - bias).to(tl.int64)
    entry = tables + at % channels
    code = (whole * tl.load(entry) + tl.load(entry + channels)) >> tl.load(entry + 2 * channels)
    tl.store(out + at, tl.minimum(tl.maximum(code, low), high).to(tl.float32) * step, at < size)


@triton.jit
def _nearest(latent, levels, COUNT: tl.constexpr, HALVINGS: tl.constexpr):
    wanted = tl.exp(latent.to(tl.float64))
    index = tl.zeros(latent.shape, tl.int32)
    for halving in tl.static_range(HALVINGS):
        tried = tl.minimum(index + (1 << HALVINGS - 1 - halving), COUNT - 1)
        index = tl.where((tl.load(levels + tried - 1) + tl.load(levels + tried)) / 2 < wanted, tried, index)
    return tl.load(levels + index)


@triton.jit
def gain_tables(
    log_dac,  # these three are [cell, block]
    log_adc,
    copies,
    owners,  # [part, column]: the tile's entry in those
    constants,  # float64: the ADC's divisor, the DAC's levels, and the ADC's
    weight_steps,
    input_step,
    scales,  # the results, as the product takes them: [part, column]
    gains,
    units,
    size,
    columns,
    DAC_COUNT: tl.constexpr,
    DAC_HALVINGS: tl.constexpr,
    ADC_COUNT: tl.constexpr,
    ADC_HALVINGS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    at = _elements(BLOCK)
    owner, divisor = tl.load(owners + at, at < size, 0), tl.load(constants)
    scale = _nearest(tl.load(log_dac + owner), constants + 1, DAC_COUNT, DAC_HALVINGS) * tl.load(copies + owner)
    adc = _nearest(tl.load(log_adc + owner), constants + 1 + DAC_COUNT, ADC_COUNT, ADC_HALVINGS)
    steps = tl.load(weight_steps + at % columns).to(tl.float64) * tl.load(input_step).to(tl.float64)
    tl.store(scales + at, scale.to(tl.int32), at < size)
    tl.store(gains + at, (adc / divisor).to(tl.float32), at < size)
    tl.store(units + at, (steps / (scale * adc / divisor)).to(tl.float32), at < size)


@triton.jit
def program(
    filters,  # [column, row], already on their steps
    steps,
    copies,
    owners,
    row_tile_of,
    seed,
    cells,  # the results: [column copy × cell, column, row] in fixed point,
    errors,  # and how far each weight is from its code
    columns,
    rows,
    fixed_steps,  # in a cell unit
    spread,  # of one copy's error, in those steps
    least_spread,  # from which rounding's own variance is taken off the draw
    greatest,
    CELLS: tl.constexpr,
    COPIES: tl.constexpr,  # of the columns
    CELL_BITS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    column, at, inside = _in_span(rows, BLOCK)
    code = rint(tl.div_rn(tl.load(filters + at, inside, 0.0), tl.load(steps + column)))
    whole = tl.where(code == code, code, 0.0).to(tl.int32)
    part, error = tl.load(row_tile_of + at % rows) * (COPIES * CELLS), -code
    for copy in range(COPIES):
        # As `tiling.dithered`. The lift keeps the dividend positive, since this division rounds toward zero.
        share = (whole + ((copy + at % rows) % COPIES).to(tl.int32) + COPIES * 65536) // COPIES - 65536
        for cell in tl.static_range(CELLS):
            plane = copy * CELLS + cell
            digit = (tl.abs(share) >> cell * CELL_BITS & (1 << CELL_BITS) - 1).to(tl.float32)
            row_copies = tl.load(copies + tl.load(owners + (part + plane) * columns + column))
            sigma = spread * tl.rsqrt(row_copies.to(tl.float32))
            sigma = tl.sqrt(sigma * sigma - tl.where(sigma >= least_spread, 1 / 12, 0.0))
            drawn = tl.randn(tl.load(seed) + plane, at.to(tl.int32)) * sigma
            held = rint(_held(tl.where(share < 0, -digit, digit) * fixed_steps + drawn, -greatest, greatest))
            tl.store(cells + plane * tl.cast(columns, tl.int64) * rows + at, held.to(tl.int32), inside)
            error += tl.div_rn(held * (1 << cell * CELL_BITS), fixed_steps)
    tl.store(errors + at, error, inside)
