/* The array product for one instruction set; fused.c defines the macros. */

typedef int32_t NAME(ints) __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint32_t NAME(words) __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef float NAME(floats) __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int8_t NAME(bytes) __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
#define ints NAME(ints)
#define words NAME(words)
#define floats NAME(floats)
#define bytes NAME(bytes)

/* Copy the inputs of a tile's rows, for each position of a block. Copies overshoot, and later ones repair that. */
TARGET static void NAME(gather)(const Job *job, const Tile *tile, int64_t first, uint8_t *window, int64_t stride) {
    for (int64_t p = 0; p < BLOCK && first + p < job->positions; p++) {
        const uint8_t *base = job->codes + job->bases[first + p];
        uint8_t *to = window + p * stride;
        for (int64_t run = 0; run < tile->run_count; run++) {
            int64_t offset = tile->runs[2 * run], length = tile->runs[2 * run + 1];
            for (int64_t k = 0; k < length; k += sizeof(bytes)) *(bytes *)(to + k) = *(const bytes *)(base + offset + k);
            to += length;
        }
    }
}

/* Codes to pulses, laid out as [chunk][position][pulse][CHUNK]. Digits of up to 4 bits go through a byte shuffle. */
TARGET static void NAME(slice)(const Job *job, const Tile *tile, const uint8_t *window, int64_t stride, uint8_t *pulses) {
    if (job->wide || job->dac_bits > 4) {
        slice_any(job, tile, window, stride, pulses);
        return;
    }
    uint8_t levels[16];
    for (int digit = 0; digit < 16; digit++) levels[digit] = (uint8_t)pulse_of(job, tile, digit);
    const VECTOR table = SPREAD16(_mm_loadu_si128((const __m128i *)levels));
    const int64_t count = job->pulses, plane = BLOCK * count * CHUNK, rows = tile->rows, is_signed = job->is_signed;
    const int step = (int)job->dac_bits;
    const int8_t digit_mask = (int8_t)((1 << step) - 1), kept = (int8_t)(0xFF >> step), zero = (int8_t)job->zero_point;
    for (int64_t p = 0; p < BLOCK; p++)
        for (int64_t k = 0; k < rows; k += sizeof(bytes)) {
            const bytes code = *(const bytes *)(window + p * stride + k);
            uint8_t *to = pulses + k / CHUNK * plane + p * count * CHUNK + k % CHUNK;
            const bytes negative = (bytes)(code < 0);
            bytes rest = is_signed ? (bytes)SIMD(abs_epi8)((VECTOR)code) : code;
            for (int64_t s = 0; s < count; s++) {
                bytes pulse = (bytes)SIMD(shuffle_epi8)(table, (VECTOR)(rest & digit_mask));
                if (is_signed) pulse = (bytes)SIMD(add_epi8)((VECTOR)(pulse ^ negative), (VECTOR)(zero - negative));
                *(bytes *)(to + s * CHUNK) = pulse;
                rest = (bytes)((words)rest >> step) & kept;
            }
        }
}

/* The partial sums of `width` vectors of columns, for every row of pulses. `width` and `wide` are constants. */
TARGET INLINE void NAME(multiply)(const Tile *tile, int64_t column, const uint8_t *pulses, int64_t rows, ints *sums,
                                  const int width, const int wide) {
    const int64_t depth = tile->depth;
    const int height = HEIGHT(width);
    const int32_t *cells = tile->cells + column / 16 * depth * 16 + column % 16;
    const int64_t next = LANES == 16 ? depth * 16 : LANES; /* from one vector of columns to the next */
    for (int64_t row = 0; row < rows; row += height) {
        VECTOR sum[12][4];
#pragma GCC unroll 12
        for (int r = 0; r < height; r++)
#pragma GCC unroll 4
            for (int v = 0; v < width; v++) sum[r][v] = (VECTOR) * (const ints *)(tile->start + column + v * LANES);
        int64_t d = 0;
        do { /* a tile has at least one row; saying so keeps the sums in registers */
            const int32_t *from = (const int32_t *)(pulses + ((d >> 4) * rows + row) * CHUNK) + (d & 15);
            VECTOR cell[4];
#pragma GCC unroll 4
            for (int v = 0; v < width; v++) cell[v] = (VECTOR) * (const ints *)(cells + v * next + d * 16);
#pragma GCC unroll 12
            for (int r = 0; r < height; r++) {
                int32_t word;
                memcpy(&word, from + r * CHUNK / 4, 4);
                const VECTOR pulse = SIMD(set1_epi32)(word);
#pragma GCC unroll 4
                for (int v = 0; v < width; v++)
                    sum[r][v] = wide ? DOT16(sum[r][v], pulse, cell[v]) : DOT8(sum[r][v], pulse, cell[v]);
            }
        } while (++d < depth);
#pragma GCC unroll 12
        for (int r = 0; r < height; r++)
#pragma GCC unroll 4
            for (int v = 0; v < width; v++) sums[(row + r) * WIDEST + v] = (ints)sum[r][v];
    }
}

/* Read noise, the ADC and the shift-add for one vector of columns; then its share of the block's totals. */
TARGET INLINE void NAME(convert)(const Job *job, const Tile *tile, int64_t column, const ints *sums, int64_t first,
                                 const uint32_t *keys, void *totals, const int mode, const int noisy) {
    ints lane;
    for (int i = 0; i < LANES; i++) lane[i] = (int32_t)column + i;
    const ints used = lane < (int32_t)tile->columns;
    const words counter = (words)lane * GOLDEN;
    const uint32_t next_pulse = (uint32_t)tile->columns * GOLDEN;
    const float gain = (float)(tile->adc_level / job->divisor), unit = (float)job->cell_unit;
    const float read_step = (float)job->read_step;
    const FLOATS low = SIMD(set1_ps)((float)job->adc_low), high = SIMD(set1_ps)((float)job->adc_high);
    const int32_t copies = (int32_t)tile->copies;
    const int64_t at = tile->column + column, entry = tile->part * job->columns + at, stride = job->columns + 16;
    const int64_t count = job->pulses, left = job->positions - first;
    const int step = (int)job->dac_bits, cell_shift = (int)tile->cell_shift;
    for (int64_t p = 0; p < BLOCK && p < left; p++) {
        words acc = {0};
        for (int64_t s = count - 1; s >= 0; s--) {
            floats sum = __builtin_convertvector(sums[(p * count + s) * WIDEST] * copies, floats) * unit, noise = {0};
            if (noisy) {
                words hash = counter + (keys[p] + (uint32_t)s * next_pulse);
                MIX(hash);
                const ints halves = (ints)(hash & 0x00FF00FFu) + (ints)(hash >> 8 & 0x00FF00FFu);
                noise = __builtin_convertvector((ints)DOT16(SIMD(set1_epi32)(-510), (VECTOR)halves, SIMD(set1_epi16)(1)),
                                                floats) * read_step;
            }
            if (mode == PROBED) {
                const int64_t plane = job->parts * job->columns;
                float *out = (float *)job->out + ((first + p) * count + s) * plane + entry;
                const size_t size = 4 * (size_t)(tile->columns - column < LANES ? tile->columns - column : LANES);
                memcpy(out, &sum, size);
                memcpy(out + job->positions * count * plane, &noise, size);
                continue;
            }
            if (noisy) sum += noise;
            const FLOATS clamped = SIMD(min_ps)(SIMD(max_ps)((FLOATS)(sum * gain), low), high);
            acc = (acc << step) + (words)SIMD(cvtps_epi32)(clamped);
        }
        const ints value = (ints)(acc << cell_shift) & used;
        if (mode == WEIGHTED) {
            const floats factor = (floats)(*(const ints *)((const float *)job->factors + entry) & used);
            *(floats *)((float *)totals + p * stride + at) += __builtin_convertvector(value, floats) * factor;
        } else if (mode == RESCALED) {
            int64_t *restrict total = (int64_t *)totals + p * stride + at;
            const int32_t *restrict factor = (const int32_t *)job->factors + entry;
            int32_t values[LANES];
            memcpy(values, &value, sizeof values);
#pragma GCC unroll 1
            for (int i = 0; i < LANES; i++) total[i] += (int64_t)values[i] * factor[i];
        }
    }
}

TARGET static void NAME(tile)(const Job *job, const Tile *tile, const uint8_t *pulses, ints *sums, int64_t first,
                              const uint32_t *keys, void *totals) {
    const int64_t rows = BLOCK * job->pulses;
    for (int64_t column = 0; column < tile->columns;) {
        const int64_t vectors = (tile->columns - column + LANES - 1) / LANES;
        const int width = vectors >= WIDEST ? WIDEST : vectors >= 2 ? 2 : 1;
#define MULTIPLY(width) \
    (job->wide ? NAME(multiply)(tile, column, pulses, rows, sums, width, 1) \
               : NAME(multiply)(tile, column, pulses, rows, sums, width, 0))
        width == WIDEST ? MULTIPLY(WIDEST) : width == 2 ? MULTIPLY(2) : MULTIPLY(1);
#undef MULTIPLY
        for (int v = 0; v < width; v++, column += LANES) {
#define CONVERT(mode) \
    (job->read_step > 0 ? NAME(convert)(job, tile, column, sums + v, first, keys, totals, mode, 1) \
                        : NAME(convert)(job, tile, column, sums + v, first, keys, totals, mode, 0))
            job->mode == WEIGHTED ? CONVERT(WEIGHTED) : job->mode == RESCALED ? CONVERT(RESCALED) : CONVERT(PROBED);
#undef CONVERT
        }
    }
}

TARGET static void NAME(write)(const Job *job, int64_t first, const void *totals) {
    const int64_t columns = job->columns, low = job->out_low, high = job->out_high;
    for (int64_t p = 0; p < BLOCK && first + p < job->positions; p++) {
        if (job->mode == WEIGHTED) {
            float *out = (float *)job->out + (first + p) * columns;
            const float *total = (const float *)totals + p * (columns + 16);
            int64_t n = 0;
            for (; n + LANES <= columns; n += LANES) *(floats *)(out + n) = *(const floats *)(total + n);
            if (n < columns) memcpy(out + n, total + n, 4 * (size_t)(columns - n));
            continue;
        }
        const int64_t *restrict total = (const int64_t *)totals + p * (columns + 16);
        const int64_t *restrict offset = job->offset, *restrict shift = job->shift;
        int32_t *restrict out = (int32_t *)job->out + (first + p) * columns;
        for (int64_t n = 0; n < columns; n++) {
            int64_t value = (total[n] + offset[n]) >> shift[n];
            out[n] = (int32_t)(value < low ? low : value > high ? high : value);
        }
    }
}

/* Returns 0, or 1 where memory ran out. */
TARGET int64_t NAME(cimc_product)(const Job *job) {
    const int64_t stride = round_up(job->most_rows, CHUNK) + CHUNK, rows = BLOCK * job->pulses;
    const int64_t window_size = BLOCK * stride, pulses_size = rows * stride * 2, sums_size = rows * WIDEST * CHUNK;
    const int64_t totals_size = round_up(BLOCK * (job->columns + 16) * (job->mode == WEIGHTED ? 4 : 8), CHUNK);
    int64_t failed = 0;
#pragma omp parallel num_threads(job->threads) reduction(| : failed) if (job->positions > 4 * BLOCK)
    {
        uint8_t *window = aligned_alloc(CHUNK, window_size + pulses_size + sums_size + totals_size);
        if (window) memset(window, 0, window_size);
        else failed = 1;
#pragma omp for schedule(guided)
        for (int64_t first = 0; first < job->positions; first += BLOCK) {
            if (failed) continue;
            uint8_t *pulses = window + window_size, *sums = pulses + pulses_size, *totals = sums + sums_size;
            memset(totals, 0, totals_size);
            uint32_t places[16]; /* a whole number of vectors; the first BLOCK are used */
            for (int p = 0; p < 16; p++) places[p] = (uint32_t)first + p;
            for (int p = 0; job->ids && p < BLOCK && first + p < job->positions; p++) places[p] = (uint32_t)job->ids[first + p];
            for (int p = 0; p < 16; p++) {
                places[p] += (uint32_t)job->seed;
                MIX(places[p]);
            }
            for (int64_t t = 0; t < job->tile_count; t++) {
                const Tile *tile = job->tiles + t;
                const int same_rows = t && tile->runs == tile[-1].runs;
                if (!same_rows) NAME(gather)(job, tile, first, window, stride);
                if (!same_rows || tile->dac_level != tile[-1].dac_level) NAME(slice)(job, tile, window, stride, pulses);
                uint32_t keys[16];
                for (int p = 0; p < 16; p++) {
                    uint32_t key = places[p] + (uint32_t)(job->seed >> 32) + (uint32_t)t * GOLDEN;
                    keys[p] = MIX(key);
                }
                NAME(tile)(job, tile, pulses, (ints *)sums, first, keys, totals);
            }
            if (job->mode != PROBED) NAME(write)(job, first, totals);
        }
        free(window);
    }
    return failed;
}

#undef ints
#undef words
#undef floats
#undef bytes
