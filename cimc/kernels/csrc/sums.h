/* From pulses and cells to partial sums. */

/* The partial sums of `width` vectors of columns, for the `used` rows of pulses. The last three are constants.
 * Registers collect a stretch of the depth at a time, since some instruction sets do that in 16 bits. */
TARGET INLINE void NAME(multiply)(const Tile *tile, const int32_t *matrix, int64_t column, const uint8_t *pulses,
                                  int64_t rows, int64_t used, ints *sums, const int width, const int height, const int wide) {
    const int64_t depth = tile->depth, stretch = wide ? depth : STRETCH(tile);
    const int32_t *cells = cells_at(tile, matrix, column);
    const int64_t next = LANES == 16 ? depth * 16 : LANES; /* from one vector of columns to the next */
#define EACH_SUM _Pragma("GCC unroll 12") for (int r = 0; r < height; r++) _Pragma("GCC unroll 4") for (int v = 0; v < width; v++)
    for (int64_t row = 0; row < used; row += height) {
        EACH_SUM sums[v * rows + row + r] = *(const ints *)(tile->start + column + v * LANES);
        for (int64_t d = 0; d < depth;) {
            const int64_t end = d + stretch < depth ? d + stretch : depth;
            VECTOR sum[12][4];
            EACH_SUM sum[r][v] = (VECTOR)(ints){0};
            do { /* a stretch has at least one step; saying so keeps the sums in registers */
                const int32_t *from = (const int32_t *)(pulses + ((d >> 4) * rows + row) * CHUNK) + (d & 15);
                const int32_t *cell_words = cells + d * 16;
                const int64_t chunk_end = (d | 15) + 1 < end ? (d | 15) + 1 : end;
                const int32_t *const last = from + (chunk_end - d);
                do {
                    VECTOR cell[4];
#pragma GCC unroll 4
                    for (int v = 0; v < width; v++) cell[v] = (VECTOR) * (const ints *)(cell_words + v * next);
                    EACH_SUM {
                        int32_t word;
                        memcpy(&word, from + r * CHUNK / 4, 4);
                        const VECTOR pulse = (VECTOR)((ints){0} + word);
                        sum[r][v] = wide ? DOT16(sum[r][v], pulse, cell[v]) : DOT8(sum[r][v], pulse, cell[v]);
                    }
                    cell_words += 16;
                } while (++from < last);
                d = chunk_end;
            } while (d < end);
            EACH_SUM sums[v * rows + row + r] += (ints)(wide ? sum[r][v] : WIDENED(sum[r][v]));
        }
    }
#undef EACH_SUM
}

/* Of one of the tile's matrices, into one of the block's sets of sums. `pulse_set` counts as `derive_pulses` does. */
TARGET static void NAME(sums)(const Job *job, const Tile *tile, const Block *block, const int32_t *matrix, int64_t column,
                              int width, int pulse_set, int sum_set) {
    const int64_t rows = block->room * job->pulses, used = block->count * job->pulses;
    const uint8_t *pulses = block->pulses + pulse_set * 2 * wide_pulse_count(job, tile, block);
    ints *sums = (ints *)block->sums + sum_set * MOST_VECTORS * rows;
#define MULTIPLY(width, height) \
    (job->wide ? NAME(multiply)(tile, matrix, column, pulses, rows, used, sums, width, height, 1) \
               : NAME(multiply)(tile, matrix, column, pulses, rows, used, sums, width, height, 0))
    const int is_token = used <= 8 && ROUND_UP(used, 4) < ROUND_UP(used, HEIGHT(WIDEST)); /* it would leave rows idle */
    if (width == WIDEST && is_token) MULTIPLY(WIDEST, 4);
    else width == WIDEST ? MULTIPLY(WIDEST, HEIGHT(WIDEST)) : width == 2 ? MULTIPLY(2, HEIGHT(2)) : MULTIPLY(1, HEIGHT(1));
#undef MULTIPLY
}

/* Take the IR drop off the sums. */
TARGET static void NAME(drop)(const Job *job, const Tile *tile, const Block *block, int64_t column, int width) {
    const int64_t rows = block->room * job->pulses;
    ints *sums = block->sums, *shaded = sums + MOST_VECTORS * rows, *loads = shaded + MOST_VECTORS * rows;
    NAME(sums)(job, tile, block, tile->shaded, column, width, 0, 1);
    NAME(sums)(job, tile, block, tile->magnitudes, column, width, 1, 2);
    for (int64_t i = 0; i < width * rows; i++) {
        const floats load = (floats)LESSER(AS_FLOATS(loads[i]) * (float)tile->load, (floats){0} + 1);
        sums[i] -= (ints)ROUNDED(load * (0.5f + load * (load * 0.05f - 0.2f)) * AS_FLOATS(shaded[i]));
    }
}

/* The partial sums by multiplication, with the powers of short-term noise as a second set. Returns how many vectors. */
TARGET static int NAME(products)(const Job *job, const Tile *tile, const Block *block, int64_t column) {
    const int64_t vectors = (tile->columns - column + LANES - 1) / LANES;
    const int width = vectors >= WIDEST ? WIDEST : vectors >= 2 ? 2 : 1;
    NAME(sums)(job, tile, block, tile->cells, column, width, 0, 0);
    if (tile->load) NAME(drop)(job, tile, block, column, width);
    if (job->squared_step > 0) NAME(sums)(job, tile, block, tile->whole_magnitudes, column, width, 2, 1);
    return width;
}

/* int16 cells [column][row] into zeroed words as a tile holds them, and what cancels `zero_point` in each column's sum. */
TARGET void NAME(cimc_pack)(const int16_t *cells, int32_t *out, int32_t *start, int64_t columns, int64_t rows, int64_t wide,
                            int64_t zero_point) {
    const int64_t per_word = wide ? 2 : 4, depth = (rows + per_word - 1) / per_word;
    for (int64_t column = 0; column < columns; column++) {
        const int16_t *restrict from = cells + column * rows;
        int32_t *restrict to = out + column / 16 * depth * 16 + column % 16, total = 0;
        for (int64_t k = 0; k < rows; k++) total += from[k];
        start[column] = total * (int32_t)-zero_point;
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
