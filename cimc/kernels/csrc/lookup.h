/* Partial sums for unsigned pulses of one bit, by lookup. Only AVX2 gains by it.
 *
 * Four rows can be driven in only 16 ways. A table holds the sum of their cells for each, so one addition of 16-bit
 * lanes does the work of four byte instructions. Tables take eight bytes a cell, so they are made anew for each block.
 */

/* Codes to patterns: for each word of four rows, one byte a pulse that says which of them it drives.
 * They are laid out as [low or high four pulses][position][word]. */
TARGET static void NAME(patterns)(const Job *job, const Tile *tile, const Block *block) {
    const int64_t rows = tile->rows, pulses = job->pulses, count = block->count, stride = block->stride;
    const uint8_t *const window = block->window;
    uint8_t *const low = block->pulses, *const high = low + block->room * stride;
    for (int64_t p = 0; p < count; p++)
        for (int64_t at = p * stride; at < p * stride + rows; at += sizeof(words)) {
            words bits = *(const words *)(window + at);
            words moved = (bits ^ bits >> 7) & 0x00AA00AA; /* two exchanges transpose each square of 4 x 4 bits */
            bits ^= moved ^ moved << 7;
            moved = (bits ^ bits >> 14) & 0x0000CCCC;
            bits ^= moved ^ moved << 14;
            *(words *)(low + at) = bits << 3 & 0x78787878; /* times 8, which an address can scale to an entry's size */
            if (pulses > 4) *(words *)(high + at) = bits >> 1 & 0x78787878;
        }
}

/* The 16 entries for a word of rows, `apart` vectors apart. An entry's lanes take turns between two vectors of columns. */
TARGET INLINE void NAME(tabulate)(const int32_t *cells, shorts *table, const int apart) {
    const words one = *(const words *)cells, other = *(const words *)(cells + LANES);
    const shorts low = (shorts)((one & 0xFFFF) | other << 16), high = (shorts)(one >> 16 | (other & 0xFFFF0000));
    const shorts rows[4] = {low << 8 >> 8, low >> 8, high << 8 >> 8, high >> 8};
    const shorts lower[4] = {{0}, rows[0], rows[1], rows[0] + rows[1]}, upper[4] = {{0}, rows[2], rows[3], rows[2] + rows[3]};
#pragma GCC unroll 16
    for (int pattern = 0; pattern < 16; pattern++) table[pattern * apart] = lower[pattern % 4] + upper[pattern / 4];
}

/* What the table gives for `depth` words of rows, and for up to four pulses from `lowest` on, into the block's sums.
 * The last two are constants. */
TARGET INLINE void NAME(add_entries)(const Job *job, const Tile *tile, const Block *block, int64_t first_word, int64_t depth,
                                     int64_t lowest, const int pulses, const int pairs) {
    const int64_t stride = block->stride, count = block->count, all_pulses = job->pulses, rows = block->room * all_pulses;
    const uint8_t *const patterns = block->pulses + lowest / 4 * block->room * stride + 4 * first_word;
    const uint8_t *const table = block->table;
    ints *const sums = (ints *)block->sums + lowest;
    const words of_even = (words){0} + (uint16_t)pulse_of_one(job, tile), of_odd = of_even << 16;
#define EACH_SUM _Pragma("GCC unroll 4") for (int s = 0; s < pulses; s++) _Pragma("GCC unroll 2") for (int v = 0; v < pairs; v++)
    for (int64_t p = 0; p < count; p++) {
        const uint8_t *entries = table;
        shorts sum[4][2] = {0};
#pragma GCC unroll 2
        for (int64_t d = 0; d < depth; d++, entries += 16 * pairs * sizeof(shorts)) {
            uint32_t word;
            memcpy(&word, patterns + p * stride + 4 * d, 4);
            __asm__("" : "+r"(word)); /* loads are the bottleneck, so the bytes must not be loaded one by one */
            EACH_SUM sum[s][v] += ((const shorts *)(entries + (uint8_t)(word >> 8 * s) * (pairs * sizeof(shorts) / 8)))[v];
        }
        EACH_SUM {
            ints *to = sums + 2 * v * rows + p * all_pulses + s;
            const ints even = (ints)_mm256_madd_epi16((VECTOR)sum[s][v], (VECTOR)of_even);
            const ints odd = (ints)_mm256_madd_epi16((VECTOR)sum[s][v], (VECTOR)of_odd);
            if (first_word) to[0] += even, to[rows] += odd;
            else to[0] = even, to[rows] = odd;
        }
    }
#undef EACH_SUM
}

/* The partial sums of `pairs` pairs of vectors of columns. `pairs` is a constant. */
TARGET INLINE void NAME(look_up_pairs)(const Job *job, const Tile *tile, const Block *block, int64_t column, const int pairs) {
    const int64_t most = TABLE_VECTORS / 16 / pairs, turns = (tile->depth + most - 1) / most;
    for (int64_t turn = 0; turn < turns; turn++) {
        const int64_t first = tile->depth * turn / turns, depth = tile->depth * (turn + 1) / turns - first;
        for (int v = 0; v < pairs; v++) {
            const int32_t *cells = cells_at(tile, tile->cells, column + 2 * LANES * v) + first * 16;
            shorts *table = (shorts *)block->table + v;
            for (int64_t d = 0; d < depth; d++) NAME(tabulate)(cells + d * 16, table + d * 16 * pairs, pairs);
        }
#define ADD(pulses) NAME(add_entries)(job, tile, block, first, depth, lowest, pulses, pairs)
        for (int64_t lowest = 0, left = job->pulses; left > 0; lowest += 4, left -= 4)
            left >= 4 ? ADD(4) : left == 3 ? ADD(3) : left == 2 ? ADD(2) : ADD(1);
#undef ADD
    }
}

/* Returns how many vectors of columns it has summed. */
TARGET __attribute__((noinline)) static int NAME(look_up)(const Job *job, const Tile *tile, const Block *block, int64_t column) {
    const int pairs = tile->columns - column > 2 * LANES ? 2 : 1;
    pairs == 2 ? NAME(look_up_pairs)(job, tile, block, column, 2) : NAME(look_up_pairs)(job, tile, block, column, 1);
    return 2 * pairs;
}
