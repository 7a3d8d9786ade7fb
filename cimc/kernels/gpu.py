"""The array product in Triton, on int8 tensor cores. Importing this needs triton; its arguments are torch tensors."""

import triton
import triton.language as tl


@triton.jit
def _mix(hashes: tl.tensor) -> tl.tensor:
    hashes = (hashes ^ hashes >> 16) * 0x7FEB352D
    hashes = (hashes ^ hashes >> 15) * tl.full((), 0x846CA68B, tl.uint32)
    return hashes ^ hashes >> 16


@triton.jit
def rint(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 · 2^23 pushes the fraction out, half to even. It holds up to 2^22."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def _digits(code: tl.tensor, shift: tl.tensor, BITS: tl.constexpr, SIGNED: tl.constexpr) -> tl.tensor:
    if SIGNED:
        digit = tl.abs(code.to(tl.int32)) >> shift & (1 << BITS) - 1
        digit = tl.where(code < 0, -digit, digit)
    else:
        digit = code.to(tl.int32) >> shift & (1 << BITS) - 1
    return digit.to(tl.int8)


@triton.jit
def product(  # type: ignore[no-untyped-def]  # Triton reads annotations as types of its own
    codes,  # flat; row k at position p is codes[bases[p] + offsets[k]]
    bases,
    ids,  # each position's number in the stream of read noise
    offsets,
    cells,  # [column copy × cell, column, row], in fixed point
    edges,  # where the row tiles begin and end
    scales,  # these three are [part, column]: the DAC level times the copies,
    gains,  # the ADC's gain,
    factors,  # and a float factor or an integer multiplier
    streams,  # [3, part, column]: the tile's number, the column within it, and its width
    rescale,  # [2, column]: offset and shift
    seed,
    poison,  # 0, or NaN where an input was: an integer code cannot carry that
    out,
    clamped,  # like `out`, where COUNTS: how many conversions lay outside the ADC's range
    positions,
    rows,
    width,  # of a group
    columns,
    row_tiles,
    unit,
    read_step,
    adc_low,
    adc_high,
    out_low,
    out_high,
    MODE: tl.constexpr,  # 0 weighs the accumulators, 1 rescales them, and 2 gives the residuals of the gains
    CELLS: tl.constexpr,
    COPIES: tl.constexpr,  # of the columns
    CELL_BITS: tl.constexpr,
    PULSES: tl.constexpr,
    DAC_BITS: tl.constexpr,
    SIGNED: tl.constexpr,
    RUN: tl.constexpr,  # rows that lie together and aligned, in every tile, and so load as one vector
    WIDE: tl.constexpr,  # cells take two bytes, and so two products
    NOISY: tl.constexpr,
    COUNTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    golden = tl.full((), 0x9E3779B9, tl.uint32)
    strips = tl.cdiv(width, WIDTH)
    across = tl.program_id(0) % (columns // width * strips)
    position = (tl.program_id(0) // (columns // width * strips)).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    group = across // strips
    within = across % strips * WIDTH + tl.arange(0, WIDTH)
    column = group * width + within
    is_position = position < positions
    is_column = within < width
    base = tl.multiple_of(tl.load(bases + position, is_position, 0), RUN)
    inside = is_position[:, None] & is_column[None, :]
    whole_seed = tl.load(seed)
    places = _mix(tl.load(ids + position, is_position, 0).to(tl.uint32) + whole_seed.to(tl.uint32))
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    outside = tl.zeros((HEIGHT, WIDTH), tl.float32)
    integers = tl.zeros((HEIGHT, WIDTH), tl.int64)
    entries = row_tiles * COPIES * CELLS * columns
    for part in range(row_tiles * COPIES * CELLS):
        cell, entry = part % CELLS, part * columns + column
        first = tl.load(edges + part // (COPIES * CELLS)) // RUN
        end = tl.load(edges + part // (COPIES * CELLS) + 1) // RUN * RUN
        scale = tl.load(scales + entry, is_column, 0)[None, :]
        gain = tl.load(gains + entry, is_column, 0)[None, :]
        if NOISY:
            tile = tl.load(streams + entry, is_column, 0).to(tl.uint32)
            keys = _mix(places[:, None] + (whole_seed >> 32).to(tl.uint32) + tile[None, :] * golden)
            keys += tl.load(streams + entries + entry, is_column, 0).to(tl.uint32)[None, :] * golden
            next_pulse = tl.load(streams + 2 * entries + entry, is_column, 0).to(tl.uint32)[None, :] * golden
        acc = tl.zeros((HEIGHT, WIDTH), tl.int32)
        for_dac = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for_adc = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for pulse in range(PULSES):
            sums = tl.zeros((HEIGHT, WIDTH), tl.int32)
            for start in range(first, end // RUN, DEPTH // RUN):
                row = start * RUN + tl.arange(0, DEPTH)
                offset = tl.multiple_of(tl.load(offsets + group * rows + row // RUN * RUN, row < end, 0), RUN)
                code = tl.load(
                    codes + base[:, None] + (offset + tl.arange(0, DEPTH) % RUN)[None, :], (row < end)[None, :], 0
                )
                digit = _digits(code, pulse * DAC_BITS, DAC_BITS, SIGNED)
                at = (part % (COPIES * CELLS) * columns + column).to(tl.int64)[None, :] * rows + row[:, None]
                held = tl.load(cells + at, (row < end)[:, None] & is_column[None, :], 0)
                if WIDE:
                    lower = held.to(tl.int8)
                    sums += tl.dot(digit, ((held.to(tl.int32) - lower) >> 8).to(tl.int8), out_dtype=tl.int32) << 8
                    held = lower
                sums += tl.dot(digit, held, out_dtype=tl.int32)
            quiet = (sums * scale).to(tl.float32) * unit
            analog = quiet
            if NOISY:
                hashes = _mix(keys + tl.cast(pulse, tl.uint32) * next_pulse)
                halves = (hashes & 0x00FF00FF) + (hashes >> 8 & 0x00FF00FF)
                analog += (((halves & 0xFFFF) + (halves >> 16)).to(tl.int32) - 510).to(tl.float32) * read_step
            analog *= gain
            converted = rint(tl.minimum(tl.maximum(analog, adc_low), adc_high))
            if COUNTS:
                outside += ((analog < adc_low) | (analog > adc_high)).to(tl.float32)
            acc += converted.to(tl.int32) << pulse * DAC_BITS
            if MODE == 2:
                place = tl.cast(1 << pulse * DAC_BITS, tl.float32)
                unclamped = converted == rint(analog)
                for_dac += (tl.where(unclamped, quiet * gain, 0.0) - converted) * place
                for_adc += (tl.where(unclamped, analog, 0.0) - converted) * place
        factor = tl.load(factors + entry, is_column, 0)[None, :]
        if MODE == 0:
            total += (acc << cell * CELL_BITS).to(tl.float32) * factor
        elif MODE == 1:
            integers += (acc << cell * CELL_BITS).to(tl.int64) * factor
        else:
            factor *= tl.cast(1 << cell * CELL_BITS, tl.float32)
            tl.store(out + position[:, None] * entries + entry[None, :], for_dac * factor, inside)
            tl.store(out + (positions + position[:, None]) * entries + entry[None, :], for_adc * factor, inside)
    if MODE == 1:
        integers += tl.load(rescale + column, is_column, 0)[None, :]
        integers >>= tl.load(rescale + columns + column, is_column, 0)[None, :]
        total = tl.minimum(tl.maximum(integers, out_low), out_high).to(tl.float32)
    if MODE != 2:
        tl.store(out + position[:, None] * columns + column[None, :], total + tl.load(poison), inside)
    if COUNTS:
        tl.store(clamped + position[:, None] * columns + column[None, :], outside, inside)
