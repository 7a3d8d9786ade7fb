/* Sweeps over memory: a quantizer's forward and backward pass, and programming errors. The compiler vectorises them.
 *
 * A tensor comes as spans, each with a step of its own: a weight's rows, or pieces of an activation. Sums are per
 * span, so they do not depend on the number of threads.
 */

#define IN_PARALLEL _Pragma("omp parallel for num_threads(threads) if (size > 32768)")
#define EACH_SPAN for (int64_t index = 0; index < (size + span - 1) / span; index++)
#define SPAN_SETTINGS \
    const int64_t first = index * span, end = first + span < size ? first + span : size; \
    const float step = steps[index]
#define CLAMP(value) ((value) < low ? low : (value) > high ? high : (value))

TARGET void NAME(cimc_quantize)(const float *restrict x, float *restrict y, const float *steps, int64_t size,
                                int64_t span, float low, float high, int64_t threads) {
    IN_PARALLEL EACH_SPAN {
        SPAN_SETTINGS;
        for (int64_t i = first; i < end; i++) {
            const float code = __builtin_rintf(x[i] / step);
            y[i] = CLAMP(code) * step;
        }
    }
}

/* `sums` takes LSQ's gradient for each span's step. */
TARGET void NAME(cimc_quantize_backward)(const float *restrict x, const float *restrict g, float *restrict x_grad,
                                         float *restrict sums, float redirection, const float *steps, int64_t size,
                                         int64_t span, float low, float high, int64_t threads) {
    IN_PARALLEL EACH_SPAN {
        SPAN_SETTINGS;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = first; i < end; i++) {
            const float ratio = x[i] / step, held = CLAMP(ratio), code = __builtin_rintf(held), residual = held - code;
            const float inside = held == ratio, gradient = g[i];
            x_grad[i] = inside * gradient * (1 + redirection * residual);
            sum += gradient * (code - inside * held);
        }
        sums[index] = sum;
    }
}

/* Values to their codes, of one byte or two. `nans` takes whether each span held a NaN. */
TARGET void NAME(cimc_encode)(const float *restrict x, void *restrict codes, int64_t width, int32_t *restrict nans,
                              const float *steps, int64_t size, int64_t span, float low, float high, int64_t threads) {
    IN_PARALLEL EACH_SPAN {
        SPAN_SETTINGS;
        int32_t nan = 0;
#define ENCODE(type) \
    for (int64_t i = first; i < end; i++) { \
        const float code = __builtin_rintf(x[i] / step); \
        nan |= code != code; \
        ((type *)codes)[i] = (type)(int32_t)(code >= low ? (code > high ? high : code) : low); \
    }
        if (width == 1) ENCODE(uint8_t) else ENCODE(uint16_t)
#undef ENCODE
        nans[index] = nan;
    }
}

/* Cells in fixed point, each with an error: the centred sum of eight bytes of two hashes. noise.py has the twin. */
TARGET void NAME(cimc_program)(const int16_t *restrict cells, int16_t *restrict out, int64_t size, uint32_t key,
                               uint32_t other_key, float steps, float spread, float high) {
    const float low = -high;
    for (int64_t i = 0; i < size; i++) {
        uint32_t one = (uint32_t)i * GOLDEN + key;
        MIX(one);
        uint32_t other = one + other_key;
        MIX(other);
        const uint32_t mask = 0x00FF00FFu, halves = (one & mask) + (one >> 8 & mask) + (other & mask) + (other >> 8 & mask);
        const float error = (float)((int32_t)((halves & 0xFFFF) + (halves >> 16)) - 1020) * spread;
        const float held = __builtin_rintf(cells[i] * steps + error);
        out[i] = (int16_t)(int32_t)CLAMP(held);
    }
}

#undef IN_PARALLEL
#undef EACH_SPAN
#undef SPAN_SETTINGS
#undef CLAMP
