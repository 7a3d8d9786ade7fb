/* The array product for one instruction set; fused.c defines the macros. */

#include "vectors.h"
#include "rescale.h"
#include "pulses.h"
#include "sums.h"
#include "conversion.h"

TARGET static void NAME(tile)(const Job *job, const Tile *tile, const uint8_t *window, int64_t stride, uint8_t *pulses,
                              ints *sums, int64_t first, const uint32_t *keys, void *totals) {
    const int64_t positions = job->positions - first < BLOCK ? job->positions - first : BLOCK;
    int32_t driven[BLOCK] = {0};
    for (int64_t p = 0; tile->zero_gain && p < BLOCK; p++)
        for (int64_t k = 0; k < tile->rows; k++)
            driven[p] += job->is_signed ? (int8_t)window[p * stride + k] : window[p * stride + k];
    const int64_t count = BLOCK * job->pulses * ROUND_UP(tile->rows, CHUNK / 2); /* of pulses, where they are wide */
    const int16_t *const wide = (const int16_t *)pulses;
    uint8_t *sizes = pulses, *const squares = pulses + 4 * count;
    if (tile->load && job->is_signed) {
        sizes += 2 * count;
        for (int64_t i = 0; i < count; i++) ((int16_t *)sizes)[i] = (int16_t)abs(wide[i]);
    }
    const int shift = (int)job->square_shift;
    for (int64_t i = 0; job->squared_step > 0 && i < count; i++)
        ((int16_t *)squares)[i] = (int16_t)((wide[i] * wide[i] + (1 << shift >> 1)) >> shift);
    for (int64_t column = 0; column < tile->columns;) {
        const int64_t vectors = (tile->columns - column + LANES - 1) / LANES;
        const int width = vectors >= WIDEST ? WIDEST : vectors >= 2 ? 2 : 1;
        NAME(sums)(job, tile, tile->cells, column, pulses, sums, width);
        if (tile->load) NAME(drop)(job, tile, column, pulses, sizes, sums, width);
        if (job->squared_step > 0)
            NAME(sums)(job, tile, tile->whole_magnitudes, column, squares, sums + BLOCK * job->pulses * WIDEST, width);
        for (int v = 0; v < width; v++, column += LANES) {
            words accs[BLOCK];
#define CONVERT(probing, noisy, plain) NAME(convert)(job, tile, column, sums + v, first, keys, accs, probing, noisy, plain)
            if (job->mode == PROBED) {
                job->read_step > 0 || job->squared_step > 0 ? CONVERT(1, 1, 0) : CONVERT(1, 0, 0);
                continue;
            }
            !job->plain ? CONVERT(0, 1, 0) : job->read_step > 0 ? CONVERT(0, 1, 1) : CONVERT(0, 0, 1);
#undef CONVERT
            if (!job->plain) NAME(correct)(tile, driven, positions, accs);
            NAME(weigh)(job, tile, column, accs, first, positions, totals);
        }
    }
}

/* Returns 0, or 1 where memory ran out. */
TARGET int64_t NAME(cimc_product)(const Job *job) {
    const int64_t stride = ROUND_UP(job->most_rows, CHUNK) + CHUNK, rows = BLOCK * job->pulses;
    const int64_t window_size = BLOCK * stride, pulses_size = rows * stride * 6, sums_size = 3 * rows * WIDEST * CHUNK;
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
