/* From a block's input codes to its pulses. */

/* Copy the inputs of a tile's rows, for each position of a block. Copies overshoot, and later ones repair that. */
TARGET static void NAME(gather)(const Job *job, const Tile *tile, const Block *block) {
    const int64_t *const bases = job->bases + block->first, count = block->count, stride = block->stride;
    uint8_t *to = block->window;
    for (int64_t run = 0; run < tile->run_count; run++) {
        const uint8_t *const from = job->codes + tile->runs[2 * run];
        const int64_t length = tile->runs[2 * run + 1];
        for (int64_t k = 0; k < length; k += sizeof(bytes))
            for (int64_t p = 0; p < count; p++) *(bytes *)(to + p * stride + k) = *(const bytes *)(from + bases[p] + k);
        to += length;
    }
}

/* Codes to pulses, laid out as [chunk][position][pulse][CHUNK], through the tile's table. */
TARGET static void NAME(slice_any)(const Job *job, const int16_t *tables, const Tile *tile, const Block *block) {
    const int64_t per_chunk = job->wide ? CHUNK / 2 : CHUNK, plane = block->room * job->pulses * CHUNK, zero = job->zero_point;
    for (int64_t s = 0; s < job->pulses; s++) {
        const int16_t *table = tables + s * 256;
        /* With the whole input in one pulse, the table is often a plain multiplication. */
        const int16_t level = table[1];
        int64_t scales = job->wide;
        if (job->is_signed)
            for (int code = -127; code < 128; code++) scales &= table[code & 255] == level * code;
        else
            for (int code = 0; code < 256; code++) scales &= table[code] == level * code;
        for (int64_t p = 0; p < block->count; p++)
            for (int64_t k = 0; k < tile->rows; k += per_chunk) {
                uint8_t *restrict to = block->pulses + k / per_chunk * plane + (p * job->pulses + s) * CHUNK;
                const uint8_t *restrict from = block->window + p * block->stride + k;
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

/* Wide pulses without their signs, for IR drop, and squared, for short-term noise. Each set follows the last. */
TARGET static void NAME(derive_pulses)(const Job *job, const Tile *tile, const Block *block) {
    const int64_t count = wide_pulse_count(job, tile, block);
    int16_t *const pulses = (int16_t *)block->pulses;
    const int shift = (int)job->square_shift;
    for (int64_t i = 0; tile->load && i < count; i++) pulses[count + i] = (int16_t)abs(pulses[i]);
    for (int64_t i = 0; job->squared_step > 0 && i < count; i++)
        pulses[2 * count + i] = (int16_t)((pulses[i] * pulses[i] + (1 << shift >> 1)) >> shift);
}

/* As `slice_any` for digits of up to 4 bits by sign and magnitude, through a byte shuffle. */
TARGET static void NAME(slice)(const Job *job, const Tile *tile, const Block *block) {
    const int16_t *tables = job->tables + tile->table * job->pulses * 256;
    if (!job->shuffles) {
        NAME(slice_any)(job, tables, tile, block);
        return;
    }
    uint8_t levels[16];
    for (int digit = 0; digit < 16; digit++) levels[digit] = (uint8_t)tables[digit];
    const VECTOR table = SPREAD16(levels);
    const int64_t count = job->pulses, plane = block->room * count * CHUNK, rows = tile->rows, is_signed = job->is_signed;
    const int64_t positions = block->count, stride = block->stride;
    const uint8_t *const window = block->window;
    uint8_t *const pulses = block->pulses;
    const int step = (int)job->dac_bits;
    const uint8_t digit_mask = (uint8_t)((1 << step) - 1), kept = (uint8_t)(0xFF >> step), zero = (uint8_t)job->zero_point;
    for (int64_t p = 0; p < positions; p++)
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
