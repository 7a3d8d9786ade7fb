/* The array product for one instruction set; fused.c defines the macros. */

#include "vectors.h"
#include "rescale.h"
#include "pulses.h"
#include "sums.h"
#if LOOKS_UP
#include "lookup.h"
#endif
#include "diagonal.h"
#include "conversion.h"

/* Get the block's pulses ready for a tile. They are those of the tile `before`, unless that is null. */
TARGET static void NAME(drive)(const Job *job, const Tile *tile, const Tile *before, const Block *block) {
    const int same_rows = before && tile->runs == before->runs;
    if (!same_rows) NAME(gather)(job, tile, block);
#if LOOKS_UP
    if (block->looks_up) {
        if (!same_rows) NAME(patterns)(job, tile, block);
        return;
    }
#endif
    if (!same_rows || tile->table != before->table) NAME(slice)(job, tile, block);
    if (job->wide) NAME(derive_pulses)(job, tile, block);
}

/* The partial sums from `column` on, in the way that suits the tile. Returns how many vectors of columns they cover. */
TARGET static int NAME(partial_sums)(const Job *job, const Tile *tile, const Block *block, int64_t column) {
    if (tile->is_diagonal) return NAME(diagonal)(job, tile, block, column);
#if LOOKS_UP
    if (block->looks_up) return NAME(look_up)(job, tile, block, column);
#endif
    return NAME(products)(job, tile, block, column);
}

/* The block's results of one tile, whose pulses are ready. */
TARGET static void NAME(tile)(const Job *job, const Tile *tile, const Block *block) {
    int32_t driven[MOST_POSITIONS] = {0};
    for (int64_t p = 0; tile->zero_gain && p < block->count; p++)
        for (int64_t k = 0; k < tile->rows; k++) {
            const uint8_t code = block->window[p * block->stride + k];
            driven[p] += job->is_signed ? (int8_t)code : code;
        }
    for (int64_t column = 0; column < tile->columns;) {
        const int width = NAME(partial_sums)(job, tile, block, column);
        for (int v = 0; v < width && column < tile->columns; v++, column += LANES) {
            const ints *sums = (const ints *)block->sums + v * block->room * job->pulses;
            words accs[MOST_POSITIONS];
#define CONVERT(...) NAME(convert)(job, tile, block, column, sums, accs, __VA_ARGS__)
            if (job->mode == PROBED) {
                job->read_step > 0 || job->squared_step > 0 ? CONVERT(1, 1, 0, 0, ABREAST) : CONVERT(1, 0, 0, 0, ABREAST);
                continue;
            }
            if (!job->plain) CONVERT(0, 1, 0, job->clamped != 0, ABREAST);
            else if (job->clamped) CONVERT(0, 1, 1, 1, ABREAST);
            else if (block->count == 1) CONVERT(0, 1, 1, 0, 1);
            else job->read_step > 0 ? CONVERT(0, 1, 1, 0, ABREAST) : CONVERT(0, 0, 1, 0, ABREAST);
#undef CONVERT
            if (!job->plain) NAME(correct)(tile, driven, block->count, accs);
            job->mode == WEIGHTED ? NAME(weigh)(job, tile, block, column, accs) : NAME(total)(job, tile, block, column, accs);
        }
    }
}

/* All the tiles of one of `shares` shares of the columns. */
TARGET static void NAME(block)(const Job *job, Block *block, int64_t share, int64_t shares) {
    uint32_t places[MOST_POSITIONS];
    for (int p = 0; p < MOST_POSITIONS; p++) places[p] = (uint32_t)block->first + p;
    for (int p = 0; job->ids && p < block->count; p++) places[p] = (uint32_t)job->ids[block->first + p];
    for (int p = 0; p < MOST_POSITIONS; p++) {
        places[p] += (uint32_t)job->seed;
        MIX(places[p]);
    }
    const Tile *driven = 0; /* the tile whose pulses the block holds */
    for (int64_t t = 0; t < job->tile_count; t++) {
        const Tile *tile = job->tiles + t;
        if (shares > 1 && tile->column * shares / job->columns != share) continue;
        if (!tile->is_diagonal) {
            NAME(drive)(job, tile, driven, block);
            driven = tile;
        }
        for (int p = 0; p < MOST_POSITIONS; p++) {
            uint32_t key = places[p] + (uint32_t)(job->seed >> 32) + (uint32_t)t * GOLDEN;
            block->keys[p] = MIX(key);
        }
        NAME(tile)(job, tile, block);
    }
}

/* Returns 0, or 1 where memory ran out. Threads take blocks of positions and, where those are too few, shares of columns. */
TARGET int64_t NAME(cimc_product)(const Job *job) {
    const int64_t threads = job->positions * job->cell_count > LEAST_SHARED ? job->threads : 1;
    const int64_t each = ROUND_UP((job->positions + threads - 1) / threads, LEAST_POSITIONS);
    const int64_t room = each < LEAST_POSITIONS ? LEAST_POSITIONS : each > MOST_POSITIONS ? MOST_POSITIONS : each;
    const int64_t blocks = (job->positions + room - 1) / room, shares = blocks && blocks < threads ? threads / blocks : 1;
    const int64_t stride = ROUND_UP(job->most_rows, CHUNK) + CHUNK, rows = room * job->pulses;
    const int64_t driven = (job->positions < room ? job->positions : room) * job->pulses;
    const int looks_up = LOOKS_UP && job->dac_bits == 1 && job->shuffles && !job->is_signed && driven >= LEAST_LOOKED_UP;
    const int64_t window_size = room * stride, sums_size = (job->wide ? 3 : 1) * rows * MOST_VECTORS * sizeof(ints);
    const int64_t pulses_size = stride * (looks_up ? 2 * room : job->wide ? 6 * rows : rows);
    const int64_t table_size = looks_up ? TABLE_VECTORS * sizeof(shorts) : 0;
    const int64_t totals_size = room * job->slots * (job->mode == WEIGHTED ? 4 : 8);
    int64_t failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed) if (threads > 1)
    {
        const int64_t cleared = window_size + pulses_size + sums_size;
        uint8_t *memory = aligned_alloc(CHUNK, ROUND_UP(cleared + table_size + totals_size, CHUNK));
        if (memory) memset(memory, 0, cleared);
        else failed = 1;
#pragma omp for schedule(guided)
        for (int64_t task = 0; task < blocks * shares; task++) {
            if (failed) continue;
            const int64_t first = task / shares * room, left = job->positions - first;
            Block block = {.first = first, .count = left < room ? left : room, .room = room, .stride = stride,
                           .looks_up = looks_up, .window = memory, .pulses = memory + window_size,
                           .sums = memory + window_size + pulses_size, .table = memory + cleared,
                           .totals = memory + cleared + table_size};
            NAME(block)(job, &block, task % shares, shares);
        }
        free(memory);
    }
    return failed;
}
