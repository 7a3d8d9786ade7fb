/* The integer rescale: `clamp((total + offset) >> shift)`. Tables come with 16 spare entries. */

/* For one vector of columns. 64-bit numbers take two vectors: one for the even columns, and one for the odd. */
typedef struct {
    longs offset[2], shift[2], low, high;
} NAME(Columns);

TARGET INLINE NAME(Columns) NAME(columns_at)(const Rescale *rescale, int64_t at) {
    NAME(Columns) found = {.low = (longs){0} + rescale->low, .high = (longs){0} + rescale->high};
    for (int i = 0; i < LANES; i++)
        found.offset[i % 2][i / 2] = rescale->offset[at + i], found.shift[i % 2][i / 2] = rescale->shift[at + i];
    return found;
}

/* Rescale one vector of totals, and write the first `count` results from element `at` of the output on. */
TARGET INLINE void NAME(rescale_totals)(const Rescale *rescale, const NAME(Columns) *by, longs even, longs odd, void *out,
                                        int64_t at, int64_t count) {
    even = HELD((even + by->offset[0]) >> by->shift[0], by->low, by->high);
    odd = HELD((odd + by->offset[1]) >> by->shift[1], by->low, by->high);
    const ints codes = (ints)((even & 0xFFFFFFFF) | odd << 32);
    if (rescale->step) NAME(store)((float *)out + at, (ints)(AS_FLOATS(codes) * (float)rescale->step), count);
    else if (!rescale->as_bytes) NAME(store)((int32_t *)out + at, codes, count);
    else if (count >= LANES) STORE_BYTES((uint8_t *)out + at, codes);
    else for (int i = 0; i < count; i++) ((uint8_t *)out)[at + i] = (uint8_t)codes[i];
}

/* Of fixed-point values in real units. The tables repeat every `period` values, which is a multiple of 16. */
TARGET void NAME(cimc_rescale)(const Rescale *given, const int32_t *multipliers, int64_t period, const float *x, void *out,
                               int64_t size, float per_unit, int64_t threads) {
    const int64_t span = period * (period > 64 ? 16 : 256);
    const floats limit = (floats){0} + (1 << 30);
#pragma omp parallel for num_threads(threads) if (size > 32768)
    for (int64_t first = 0; first < size; first += span) {
        const Rescale rescale = *given;
        for (int64_t column = 0; column < period; column += LANES) {
            const NAME(Columns) by = NAME(columns_at)(&rescale, column);
            const ints multiplier = *(const ints *)(multipliers + column);
            for (int64_t at = first + column; at < first + span && at < size; at += period) {
                floats values = {0};
                if (size - at >= LANES) values = *(const floats *)(x + at);
                else for (int i = 0; i < size - at; i++) values[i] = x[at + i];
                const ints whole = (ints)ROUNDED(LESSER(GREATER(values * per_unit, -limit), limit));
                const longs even = EVEN_PRODUCTS(whole, multiplier), odd = ODD_PRODUCTS(whole, multiplier);
                NAME(rescale_totals)(&rescale, &by, even, odd, out, at, size - at);
            }
        }
    }
}
