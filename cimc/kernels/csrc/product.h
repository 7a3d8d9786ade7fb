/* The array product for one instruction set; fused.c defines the macros. */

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

/* Codes to pulses, laid out as [chunk][position][pulse][CHUNK], through the tile's table. */
TARGET static void NAME(slice_any)(const Job *job, const int16_t *tables, const Tile *tile, const uint8_t *window,
                                   int64_t stride, uint8_t *pulses) {
    const int64_t per_chunk = job->wide ? CHUNK / 2 : CHUNK, plane = BLOCK * job->pulses * CHUNK, zero = job->zero_point;
    for (int64_t s = 0; s < job->pulses; s++) {
        const int16_t *table = tables + s * 256;
        /* With the whole input in one pulse, the table is often a plain multiplication. */
        const int16_t level = table[1];
        int64_t scales = job->wide;
        if (job->is_signed)
            for (int code = -127; code < 128; code++) scales &= table[code & 255] == level * code;
        else
            for (int code = 0; code < 256; code++) scales &= table[code] == level * code;
        for (int64_t p = 0; p < BLOCK; p++)
            for (int64_t k = 0; k < tile->rows; k += per_chunk) {
                uint8_t *restrict to = pulses + k / per_chunk * plane + (p * job->pulses + s) * CHUNK;
                const uint8_t *restrict from = window + p * stride + k;
                if (scales && job->is_signed)
                    for (int i = 0; i < CHUNK / 2; i++) ((int16_t *)to)[i] = (int16_t)((int8_t)from[i] * level);
                else if (scales)
                    for (int i = 0; i < CHUNK / 2; i++) ((int16_t *)to)[i] = (int16_t)(from[i] * level);
                else if (job->wide)
                    for (int i = 0; i < CHUNK / 2; i++) ((int16_t *)to)[i] = table[from[i]];
                else
                    for (int i = 0; i < CHUNK; i++) to[i] = (uint8_t)(table[from[i]] + zero);
            }
    }
}

/* The same for digits of up to 4 bits by sign and magnitude, through a byte shuffle. */
TARGET static void NAME(slice)(const Job *job, const Tile *tile, const uint8_t *window, int64_t stride, uint8_t *pulses) {
    const int16_t *tables = job->tables + tile->table * job->pulses * 256;
    if (!job->digit_bits) {
        NAME(slice_any)(job, tables, tile, window, stride, pulses);
        return;
    }
    uint8_t levels[16];
    for (int digit = 0; digit < 16; digit++) levels[digit] = (uint8_t)tables[digit];
    const VECTOR table = SPREAD16(levels);
    const int64_t count = job->pulses, plane = BLOCK * count * CHUNK, rows = tile->rows, is_signed = job->is_signed;
    const int step = (int)job->digit_bits;
    const uint8_t digit_mask = (uint8_t)((1 << step) - 1), kept = (uint8_t)(0xFF >> step), zero = (uint8_t)job->zero_point;
    for (int64_t p = 0; p < BLOCK; p++)
        for (int64_t k = 0; k < rows; k += sizeof(bytes)) {
            const bytes code = *(const bytes *)(window + p * stride + k), negative = (bytes)(code > 127);
            uint8_t *to = pulses + k / CHUNK * plane + p * count * CHUNK + k % CHUNK;
            bytes rest = code;
            if (is_signed) rest = (code ^ negative) - negative;
            for (int64_t s = 0; s < count; s++) {
                bytes pulse = (bytes)SHUFFLE(table, (VECTOR)(rest & digit_mask));
                if (is_signed) pulse = (pulse ^ negative) + (zero - negative);
                *(bytes *)(to + s * CHUNK) = pulse;
                rest = (bytes)((words)rest >> step) & kept;
            }
        }
}

/* The partial sums of `width` vectors of columns, for the `used` rows of pulses. `width` and `wide` are constants. */
TARGET INLINE void NAME(multiply)(const Tile *tile, const int32_t *matrix, int64_t column, const uint8_t *pulses,
                                  int64_t rows, int64_t used, ints *sums, const int width, const int wide) {
    const int64_t depth = tile->depth;
    const int height = HEIGHT(width);
    const int32_t *cells = matrix + column / 16 * depth * 16 + column % 16;
    const int64_t next = LANES == 16 ? depth * 16 : LANES; /* from one vector of columns to the next */
    for (int64_t row = 0; row < used; row += height) {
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
                const VECTOR pulse = (VECTOR)((ints){0} + word);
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

TARGET static void NAME(sums)(const Job *job, const Tile *tile, const int32_t *matrix, int64_t column,
                              const uint8_t *pulses, ints *sums, int width) {
    const int64_t rows = BLOCK * job->pulses, used = job->positions < BLOCK ? job->positions * job->pulses : rows;
#define MULTIPLY(width) \
    (job->wide ? NAME(multiply)(tile, matrix, column, pulses, rows, used, sums, width, 1) \
               : NAME(multiply)(tile, matrix, column, pulses, rows, used, sums, width, 0))
    width == WIDEST ? MULTIPLY(WIDEST) : width == 2 ? MULTIPLY(2) : MULTIPLY(1);
#undef MULTIPLY
}

/* Take the IR drop off the sums. `sums` has room for two more sets, and `sizes` holds the pulses without signs. */
TARGET static void NAME(drop)(const Job *job, const Tile *tile, int64_t column, const uint8_t *pulses,
                              const uint8_t *sizes, ints *sums, int width) {
    const int64_t count = BLOCK * job->pulses * WIDEST;
    ints *shaded = sums + count, *loads = shaded + count;
    NAME(sums)(job, tile, tile->shaded, column, pulses, shaded, width);
    NAME(sums)(job, tile, tile->magnitudes, column, sizes, loads, width);
    for (int64_t row = 0; row < count; row += WIDEST)
        for (int64_t i = row; i < row + width; i++) {
            const floats load = (floats)LESSER(AS_FLOATS(loads[i]) * (float)tile->load, (floats){0} + 1);
            sums[i] -= (ints)ROUNDED(load * (0.5f + load * (load * 0.05f - 0.2f)) * AS_FLOATS(shaded[i]));
        }
}

/* Read noise, the ADC and the shift-add, for one vector of columns. The last three are constants. */
TARGET INLINE void NAME(convert)(const Job *job, const Tile *tile, int64_t column, const ints *sums, int64_t first,
                                 const uint32_t *keys, words *accs, const int probing, const int noisy, const int plain) {
    ints lane;
    for (int i = 0; i < LANES; i++) lane[i] = (int32_t)column + i;
    const uint32_t next_pulse = (uint32_t)tile->columns * GOLDEN;
    const floats gain = *(const floats *)(tile->gains + column), offset = *(const floats *)(tile->offsets + column);
    const float unit = (float)job->cell_unit, read_step = (float)job->read_step;
    const floats low = (floats){0} + (float)job->adc_low, high = (floats){0} + (float)job->adc_high;
    const int32_t copies = (int32_t)tile->copies;
    const int64_t count = job->pulses, left = job->positions - first;
    const int step = count > 1 && plain ? __builtin_ctz((unsigned)job->places[1]) : 0;
    /* A conversion is one long chain of dependent steps, so several positions go side by side. */
#define EACH _Pragma("GCC unroll 12") for (int i = 0; i < ABREAST; i++)
    for (int64_t p = 0; p < BLOCK && p < left; p += ABREAST) {
        words acc[ABREAST] = {0}, hash[ABREAST];
        floats sum[ABREAST], noise[ABREAST] = {0};
        for (int64_t s = count - 1; s >= 0; s--) {
            if (noisy) {
                const words counter = (words)lane * GOLDEN + (uint32_t)s * next_pulse;
                EACH hash[i] = counter + keys[p + i], hash[i] = (hash[i] ^ hash[i] >> 16) * MIX_FIRST;
                EACH hash[i] = (hash[i] ^ hash[i] >> 15) * MIX_SECOND;
                EACH noise[i] = AS_FLOATS((ints)CENTRED_BYTE_SUM(hash[i] ^ hash[i] >> 16)) * read_step;
            }
            EACH sum[i] = AS_FLOATS(sums[((p + i) * count + s) * WIDEST] * copies) * unit;
            if (probing) {
                const int64_t plane = job->parts * job->columns, entry = tile->part * job->columns + tile->column + column;
                for (int i = 0; i < ABREAST && p + i < left; i++) {
                    float *out = (float *)job->out + ((first + p + i) * count + s) * plane + entry;
                    NAME(store)(out, (ints)sum[i], tile->columns - column);
                    NAME(store)(out + job->positions * count * plane, (ints)noise[i], tile->columns - column);
                }
                continue;
            }
            if (noisy) EACH sum[i] += noise[i];
            EACH sum[i] *= gain;
            if (!plain) EACH sum[i] += offset;
            EACH {
                const words code = (words)ROUNDED(LESSER(GREATER(sum[i], low), high));
                acc[i] = plain ? (acc[i] << step) + code : acc[i] + code * (uint32_t)job->places[s];
            }
        }
        EACH accs[p + i] = acc[i];
    }
#undef EACH
}

/* Make up for drift, and take off the share of offset-coded cells. */
TARGET static void NAME(correct)(const Tile *tile, const int32_t *driven, int64_t count, words *accs) {
    for (int64_t p = 0; p < count; p++) {
        if (tile->compensation != 1) accs[p] = (words)ROUNDED(AS_FLOATS((ints)accs[p]) * (float)tile->compensation);
        if (tile->zero_gain) accs[p] -= (words)ROUNDED((floats){0} + (float)driven[p] * (float)tile->zero_gain);
    }
}

/* Add one vector of columns to the block's totals. A layer with one tile a column needs none, and writes at once. */
TARGET static void NAME(weigh)(const Job *job, const Tile *tile, int64_t column, const words *accs, int64_t first,
                               int64_t count, void *totals) {
    const int64_t columns = job->columns, at = tile->column + column, left = tile->columns - column;
    const int cell_shift = (int)tile->cell_shift;
    ints lane;
    for (int i = 0; i < LANES; i++) lane[i] = i;
    const ints factor = *(const ints *)((const int32_t *)job->factors + tile->part * columns + at) & (lane < (int32_t)left);
    void *const out = job->out;
    const Rescale rescale = job->rescale;
    if (job->mode == WEIGHTED) {
        for (int64_t p = 0; p < count; p++) {
            const floats value = AS_FLOATS((ints)(accs[p] << cell_shift)) * (floats)factor;
            if (job->parts == 1) NAME(store)((float *)out + (first + p) * columns + at, (ints)(value + 0.0f), left);
            else *(floats *)((float *)totals + p * (columns + 16) + at) += value;
        }
    } else if (job->parts == 1) {
        const NAME(Columns) by = NAME(columns_at)(&rescale, at);
        for (int64_t p = 0; p < count; p++)
            NAME(rescale_products)(&rescale, &by, (ints)accs[p], factor, out, (first + p) * columns + at, left);
    } else
        for (int64_t p = 0; p < count; p++) {
            int64_t *restrict total = (int64_t *)totals + p * (columns + 16) + at;
            const ints value = (ints)(accs[p] << cell_shift);
#pragma GCC unroll 1
            for (int i = 0; i < LANES; i++) total[i] += (int64_t)value[i] * factor[i];
        }
}

TARGET static void NAME(tile)(const Job *job, const Tile *tile, const uint8_t *window, int64_t stride, uint8_t *pulses,
                              ints *sums, int64_t first, const uint32_t *keys, void *totals) {
    const int64_t positions = job->positions - first < BLOCK ? job->positions - first : BLOCK;
    int32_t driven[BLOCK] = {0};
    for (int64_t p = 0; tile->zero_gain && p < BLOCK; p++)
        for (int64_t k = 0; k < tile->rows; k++)
            driven[p] += job->is_signed ? (int8_t)window[p * stride + k] : window[p * stride + k];
    uint8_t *sizes = pulses;
    if (tile->load && job->is_signed) {
        const int64_t count = BLOCK * job->pulses * ROUND_UP(tile->rows, CHUNK / 2);
        sizes += 2 * count;
        for (int64_t i = 0; i < count; i++) ((int16_t *)sizes)[i] = (int16_t)abs(((int16_t *)pulses)[i]);
    }
    for (int64_t column = 0; column < tile->columns;) {
        const int64_t vectors = (tile->columns - column + LANES - 1) / LANES;
        const int width = vectors >= WIDEST ? WIDEST : vectors >= 2 ? 2 : 1;
        NAME(sums)(job, tile, tile->cells, column, pulses, sums, width);
        if (tile->load) NAME(drop)(job, tile, column, pulses, sizes, sums, width);
        for (int v = 0; v < width; v++, column += LANES) {
            words accs[BLOCK];
#define CONVERT(probing, noisy, plain) NAME(convert)(job, tile, column, sums + v, first, keys, accs, probing, noisy, plain)
            if (job->mode == PROBED) {
                job->read_step > 0 ? CONVERT(1, 1, 0) : CONVERT(1, 0, 0);
                continue;
            }
            !job->plain ? CONVERT(0, 1, 0) : job->read_step > 0 ? CONVERT(0, 1, 1) : CONVERT(0, 0, 1);
#undef CONVERT
            if (!job->plain) NAME(correct)(tile, driven, positions, accs);
            NAME(weigh)(job, tile, column, accs, first, positions, totals);
        }
    }
}

/* The block's totals, into the output. */
TARGET static void NAME(write)(const Job *job, int64_t first, const void *totals) {
    const int64_t columns = job->columns, count = job->positions - first < BLOCK ? job->positions - first : BLOCK;
    for (int64_t n = 0; n < columns; n += LANES) {
        if (job->mode == WEIGHTED) {
            for (int64_t p = 0; p < count; p++) {
                const ints total = *(const ints *)((const float *)totals + p * (columns + 16) + n);
                NAME(store)((float *)job->out + (first + p) * columns + n, total, columns - n);
            }
            continue;
        }
        const NAME(Columns) by = NAME(columns_at)(&job->rescale, n);
        for (int64_t p = 0; p < count; p++) {
            const int64_t *total = (const int64_t *)totals + p * (columns + 16) + n;
            longs halves[2];
            for (int i = 0; i < LANES; i++) halves[i % 2][i / 2] = total[i];
            NAME(rescale_totals)(&job->rescale, &by, halves[0], halves[1], job->out, (first + p) * columns + n, columns - n);
        }
    }
}

/* Returns 0, or 1 where memory ran out. */
TARGET int64_t NAME(cimc_product)(const Job *job) {
    const int64_t stride = ROUND_UP(job->most_rows, CHUNK) + CHUNK, rows = BLOCK * job->pulses;
    const int64_t window_size = BLOCK * stride, pulses_size = rows * stride * 4, sums_size = 3 * rows * WIDEST * CHUNK;
    const int64_t totals_size = ROUND_UP(BLOCK * (job->columns + 16) * (job->mode == WEIGHTED ? 4 : 8), CHUNK);
    int64_t failed = 0;
#pragma omp parallel num_threads(job->threads) reduction(| : failed) if (job->positions > 4 * BLOCK)
    {
        uint8_t *window = aligned_alloc(CHUNK, window_size + pulses_size + sums_size + totals_size);
        if (window) memset(window, 0, window_size + pulses_size + sums_size);
        else failed = 1;
#pragma omp for schedule(guided)
        for (int64_t first = 0; first < job->positions; first += BLOCK) {
            if (failed) continue;
            uint8_t *pulses = window + window_size, *sums = pulses + pulses_size, *totals = sums + sums_size;
            if (job->parts > 1) memset(totals, 0, totals_size);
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
                if (!same_rows || tile->table != tile[-1].table) NAME(slice)(job, tile, window, stride, pulses);
                uint32_t keys[16];
                for (int p = 0; p < 16; p++) {
                    uint32_t key = places[p] + (uint32_t)(job->seed >> 32) + (uint32_t)t * GOLDEN;
                    keys[p] = MIX(key);
                }
                NAME(tile)(job, tile, window, stride, pulses, (ints *)sums, first, keys, totals);
            }
            if (job->mode != PROBED && job->parts > 1) NAME(write)(job, first, totals);
        }
        free(window);
    }
    return failed;
}

/* int16 cells [column][row] into zeroed words as a tile holds them, and each column's total. */
TARGET void NAME(cimc_pack)(const int16_t *cells, int32_t *out, int32_t *totals, int64_t columns, int64_t rows, int64_t wide) {
    const int64_t per_word = wide ? 2 : 4, depth = (rows + per_word - 1) / per_word;
    for (int64_t column = 0; column < columns; column++) {
        const int16_t *restrict from = cells + column * rows;
        int32_t *restrict to = out + column / 16 * depth * 16 + column % 16, total = 0;
        for (int64_t k = 0; k < rows; k++) total += from[k];
        totals[column] = total;
        for (int64_t first = 0; first < rows; first += 256) {
            const int64_t count = rows - first < 256 ? rows - first : 256;
            union { int8_t narrow[256]; int16_t wide[256]; int32_t word[128]; } line;
            line.word[(count - 1) / per_word] = 0;
            if (wide) memcpy(line.wide, from + first, 2 * (size_t)count);
            else for (int64_t k = 0; k < count; k++) line.narrow[k] = (int8_t)from[first + k];
            for (int64_t d = 0; d * per_word < count; d++) to[(first / per_word + d) * 16] = line.word[d];
        }
    }
}
