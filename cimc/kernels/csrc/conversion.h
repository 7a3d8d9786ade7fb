/* From partial sums to the output. */

/* The results of an ADC with uneven thresholds. */
TARGET static ints NAME(uneven)(const Job *job, floats analog) {
    ints result = (ints){0} + job->results[0];
    for (int64_t n = 0; n < job->threshold_count; n++)
        result += (analog >= job->thresholds[n]) & (job->results[n + 1] - job->results[n]);
    return result;
}

/* Read noise, the ADC and the shift-add, for one vector of columns. The last five are constants. */
TARGET INLINE void NAME(convert)(const Job *job, const Tile *tile, const Block *block, int64_t column, const ints *sums,
                                 words *accs, const int probing, const int noisy, const int plain, const int counting,
                                 const int abreast) {
    ints lane;
    for (int i = 0; i < LANES; i++) lane[i] = (int32_t)column + i;
    const uint32_t next_pulse = (uint32_t)tile->columns * GOLDEN;
    const floats offset = *(const floats *)(tile->offsets + column);
    floats gain = *(const floats *)(tile->gains + column);
    const ints *const powers = sums + MOST_VECTORS * block->room * job->pulses; /* of short-term noise */
    const int short_term = !plain && job->squared_step > 0, uneven = !plain && job->threshold_count;
    const float unit = (float)job->cell_unit, read_step = (float)job->read_step;
    if (!noisy) gain *= unit; /* a power of two */
    const floats low = (floats){0} + (float)job->adc_low, high = (floats){0} + (float)job->adc_high;
    const int32_t copies = (int32_t)tile->copies;
    const int64_t count = job->pulses, first = block->first, left = block->count;
    const uint32_t *const keys = block->keys;
    const int step = count > 1 && plain ? __builtin_ctz((unsigned)tile->weights[1]) : 0;
    /* A conversion is one long chain of dependent steps, so several positions go side by side. */
#define EACH _Pragma("GCC unroll 12") for (int i = 0; i < abreast; i++)
    for (int64_t p = 0; p < left; p += abreast) {
        words acc[ABREAST] = {0}, hash[ABREAST];
        ints outside[ABREAST] = {0};
        floats sum[ABREAST], noise[ABREAST] = {0};
        for (int64_t s = count - 1; s >= 0; s--) {
            if (noisy) {
                const words counter = (words)lane * GOLDEN + (uint32_t)s * next_pulse;
                EACH hash[i] = counter + keys[p + i], hash[i] = (hash[i] ^ hash[i] >> 16) * MIX_FIRST;
                EACH hash[i] = (hash[i] ^ hash[i] >> 15) * MIX_SECOND;
                EACH noise[i] = AS_FLOATS((ints)CENTRED_BYTE_SUM(hash[i] ^ hash[i] >> 16));
                if (short_term) EACH {
                    const floats power = AS_FLOATS(powers[(p + i) * count + s] * copies);
                    noise[i] *= (floats)ROOT(read_step * read_step + power * (float)job->squared_step);
                }
                else EACH noise[i] *= read_step;
            }
            EACH sum[i] = AS_FLOATS(sums[(p + i) * count + s] * copies);
            if (noisy || probing) EACH sum[i] *= unit;
            if (probing) {
                const int64_t plane = job->parts * job->columns, entry = tile->part * job->columns + tile->column + column;
                for (int i = 0; i < abreast && p + i < left; i++) {
                    float *out = (float *)job->out + ((first + p + i) * count + s) * plane + entry;
                    NAME(store)(out, (ints)sum[i], tile->columns - column);
                    NAME(store)(out + job->positions * count * plane, (ints)noise[i], tile->columns - column);
                }
                continue;
            }
            if (noisy) EACH sum[i] += noise[i];
            if (!plain) gain = *(const floats *)(tile->gains + s * tile->next_gains + column);
            EACH sum[i] *= gain;
            if (!plain) EACH sum[i] += offset;
            if (counting) EACH outside[i] -= (sum[i] < low) | (sum[i] > high);
            EACH {
                const words code = uneven ? (words)NAME(uneven)(job, sum[i]) : (words)ROUNDED(LESSER(GREATER(sum[i], low), high));
                acc[i] = plain ? (acc[i] << step) + code : acc[i] + code * (uint32_t)tile->weights[s];
            }
        }
        EACH accs[p + i] = acc[i];
        if (counting) EACH if (p + i < left) {
            float *count = job->clamped + (first + p + i) * job->columns + tile->column + column;
            if (tile->columns - column >= LANES) *(floats *)count += AS_FLOATS(outside[i]);
            else for (int n = 0; n < tile->columns - column; n++) count[n] += (float)outside[i][n];
        }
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

/* Add one vector of columns, times their factors, to the block's totals. A column's last tile writes the output. */
TARGET static void NAME(weigh)(const Job *job, const Tile *tile, const Block *block, int64_t column, const words *accs) {
    const int64_t columns = job->columns, at = tile->column + column, left = tile->columns - column, count = block->count;
    const int cell_shift = (int)tile->cell_shift, opens = (int)tile->opens, closes = (int)tile->closes;
    const floats factor = *(const floats *)((const float *)job->factors + tile->part * columns + at);
    floats *const totals = (floats *)block->totals + (tile->slot + column) / LANES * block->count;
    float *const out = (float *)job->out + block->first * columns + at;
    for (int64_t p = 0; p < count; p++) {
        const floats total = AS_FLOATS((ints)(accs[p] << cell_shift)) * factor + (opens ? (floats){0} : totals[p]);
        if (closes) NAME(store)(out + p * columns, (ints)total, left);
        else totals[p] = total;
    }
}

/* The same in integers, with the rescale at the end. Totals take two vectors: of the even columns, and of the odd. */
TARGET static void NAME(total)(const Job *job, const Tile *tile, const Block *block, int64_t column, const words *accs) {
    const int64_t columns = job->columns, at = tile->column + column, left = tile->columns - column, count = block->count;
    const int cell_shift = (int)tile->cell_shift, opens = (int)tile->opens;
    const ints factor = *(const ints *)((const int32_t *)job->factors + tile->part * columns + at);
    longs *const totals = (longs *)block->totals + 2 * ((tile->slot + column) / LANES * block->count);
#define TOTALS \
    const ints value = (ints)(accs[p] << cell_shift); \
    longs even = EVEN_PRODUCTS(value, factor), odd = ODD_PRODUCTS(value, factor); \
    if (!opens) even += totals[2 * p], odd += totals[2 * p + 1]
    if (!tile->closes) {
        for (int64_t p = 0; p < count; p++) {
            TOTALS;
            totals[2 * p] = even, totals[2 * p + 1] = odd;
        }
        return;
    }
    void *const out = job->out;
    const int64_t start = block->first * columns + at;
    const Rescale rescale = job->rescale;
    const NAME(Columns) by = NAME(columns_at)(&rescale, at);
    for (int64_t p = 0; p < count; p++) {
        TOTALS;
        NAME(rescale_totals)(&rescale, &by, even, odd, out, start + p * columns, left);
    }
#undef TOTALS
}
