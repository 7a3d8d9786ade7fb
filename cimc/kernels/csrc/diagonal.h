/* Partial sums of a depthwise tile, in which each column has a few rows of its own, and zeros elsewhere.
 *
 * A lane is one column, and reads its own channel straight from the codes, two taps at a time. Digits are not cut out:
 * the sum over `code >> shift`, less the next pulse's such sum times the digits' base, is the sum over one digit.
 */

#define SLICED 4 /* pulses side by side */

/* For one vector of columns. `is_signed` is a constant. */
TARGET INLINE void NAME(sum_taps)(const Job *job, const Tile *tile, const Block *block, int64_t column, const int is_signed) {
    const int32_t *const cells = cells_at(tile, tile->cells, column);
    const int64_t *const taps = tile->runs, *const bases = job->bases + block->first;
    const uint8_t *const codes = job->codes + column;
    const int64_t pulses = job->pulses, depth = tile->depth, count = block->count;
    const int32_t level = pulse_of_one(job, tile);
    const int step = (int)job->dac_bits;
    ints *const sums = block->sums;
#define EACH_PULSE _Pragma("GCC unroll 4") for (int i = 0; i < SLICED; i++)
    for (int64_t p = 0; p < count; p++) {
        const uint8_t *const base = codes + bases[p];
        words above = {0};
        for (int64_t lowest = (pulses - 1) / SLICED * SLICED; lowest >= 0; lowest -= SLICED) {
            VECTOR sum[SLICED] = {0};
            for (int64_t d = 0; d < depth; d++) {
                shorts code = (shorts)(LOAD_WIDENED(base + taps[2 * d]) | LOAD_WIDENED(base + taps[2 * d + 1]) << 16);
                shorts cell = *(const shorts *)(cells + d * 16);
                if (is_signed) {
                    const shorts negative = code > 127;
                    code = ((code ^ negative) - negative) & 0xFF, cell = (cell ^ negative) - negative;
                }
                if (lowest) code >>= (int)lowest * step;
                EACH_PULSE {
                    sum[i] = DOT16(sum[i], (VECTOR)code, (VECTOR)cell);
                    code >>= step;
                }
            }
            EACH_PULSE {
                const int pulse = SLICED - 1 - i;
                if (lowest + pulse >= pulses) continue;
                sums[p * pulses + lowest + pulse] = (ints)((words)sum[pulse] - (above << step)) * level;
                above = (words)sum[pulse];
            }
        }
    }
#undef EACH_PULSE
}

/* Returns how many vectors of columns it has summed. */
TARGET __attribute__((noinline)) static int NAME(diagonal)(const Job *job, const Tile *tile, const Block *block, int64_t column) {
    job->is_signed ? NAME(sum_taps)(job, tile, block, column, 1) : NAME(sum_taps)(job, tile, block, column, 0);
    return 1;
}
