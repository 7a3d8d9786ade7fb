/* A quantizer's forward and backward pass, each in one sweep over memory. The compiler vectorises these loops. */

#define SPAN 8192 /* elements a task; sums are per span, so they do not depend on the number of threads */
#define EACH_SPAN for (int64_t first = 0; first < size; first += SPAN)
#define SPAN_END (first + SPAN < size ? first + SPAN : size)
#define CLAMP(value) ((value) < low ? low : (value) > high ? high : (value))

TARGET void NAME(cimc_quantize)(const float *restrict x, float *restrict y, int64_t size, float step, float low,
                                float high, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (size > 4 * SPAN)
    EACH_SPAN for (int64_t i = first, end = SPAN_END; i < end; i++) {
        const float code = __builtin_rintf(x[i] / step);
        y[i] = CLAMP(code) * step;
    }
}

/* `step_sums` takes one sum a span: LSQ's gradient for the step. */
TARGET void NAME(cimc_quantize_backward)(const float *restrict x, const float *restrict g, float *restrict x_grad,
                                         float *restrict step_sums, int64_t size, float step, float low, float high,
                                         float redirection, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (size > 4 * SPAN)
    EACH_SPAN {
        float sum = 0;
        const int64_t end = SPAN_END;
#pragma omp simd reduction(+ : sum)
        for (int64_t i = first; i < end; i++) {
            const float steps = x[i] / step, held = CLAMP(steps), code = __builtin_rintf(held), residual = held - code;
            const float inside = held == steps, gradient = g[i];
            x_grad[i] = inside * gradient * (1 + redirection * residual);
            sum += gradient * (code - inside * held);
        }
        step_sums[first / SPAN] = sum;
    }
}

/* Quantized values back to their codes, a byte each. Returns whether any was NaN. */
TARGET int64_t NAME(cimc_encode)(const float *restrict x, uint8_t *restrict codes, int64_t size, float step, float low,
                                 float high, int64_t threads) {
    int nan = 0;
#pragma omp parallel for num_threads(threads) reduction(| : nan) if (size > 4 * SPAN)
    EACH_SPAN for (int64_t i = first, end = SPAN_END; i < end; i++) {
        const float code = __builtin_rintf(x[i] / step);
        nan |= code != code;
        codes[i] = (uint8_t)(int32_t)(code >= low ? (code > high ? high : code) : low);
    }
    return nan;
}

#undef SPAN
#undef EACH_SPAN
#undef SPAN_END
#undef CLAMP
