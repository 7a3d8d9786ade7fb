/* The AVX-512 instructions that the kernel uses, as plain loops, so that its 16-lane path runs on AVX2. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>

typedef union {
    __m512i whole;
    __m512 real;
    __m128i quarters[4];
    uint8_t u8[64];
    int8_t i8[64];
    int16_t i16[32];
    int32_t i32[16];
    uint32_t u32[16];
    int64_t i64[8];
    float f32[16];
} Lanes;

/* Set each of the lanes named `lanes` to `value`, an expression of the operands `a` and `b` and the index `i`. */
#define EMULATE(result, lanes, first, second, value) ({ \
    const Lanes operands[] = {{.whole = (__m512i)(first)}, {.whole = (__m512i)(second)}}; \
    const Lanes a = operands[0], b = operands[1]; \
    Lanes found; \
    for (int i = 0; i < (int)(sizeof found.lanes / sizeof *found.lanes); i++) found.lanes[i] = (value); \
    found.result; })
#define NOTHING ((__m512i){0})
#define FROM_QUARTER(x) ((Lanes){.quarters = {(x)}}).whole
#define BYTE_PRODUCT(n) a.u8[4 * i + n] * b.i8[4 * i + n]
#define SHORT_PRODUCT(n) (uint32_t)(a.i16[2 * i + n] * b.i16[2 * i + n])

#define _mm512_shuffle_epi8(x, y) EMULATE(whole, u8, x, y, b.i8[i] < 0 ? 0 : a.u8[i / 16 * 16 + b.u8[i] % 16])
#define _mm512_cvtps_epi32(x) EMULATE(whole, i32, x, NOTHING, _mm_cvtss_si32(_mm_set_ss(a.f32[i])))
#define _mm512_sqrt_ps(x) EMULATE(real, f32, x, NOTHING, sqrtf(a.f32[i]))
#define _mm512_min_ps(x, y) EMULATE(real, f32, x, y, a.f32[i] < b.f32[i] ? a.f32[i] : b.f32[i])
#define _mm512_max_ps(x, y) EMULATE(real, f32, x, y, a.f32[i] > b.f32[i] ? a.f32[i] : b.f32[i])
#define _mm512_min_epi64(x, y) EMULATE(whole, i64, x, y, a.i64[i] < b.i64[i] ? a.i64[i] : b.i64[i])
#define _mm512_max_epi64(x, y) EMULATE(whole, i64, x, y, a.i64[i] > b.i64[i] ? a.i64[i] : b.i64[i])
#define _mm512_mul_epi32(x, y) EMULATE(whole, i64, x, y, (int64_t)a.i32[2 * i] * b.i32[2 * i])
#define _mm512_set1_epi8(x) EMULATE(whole, u8, NOTHING, NOTHING, x)
#define _mm512_broadcast_i32x4(x) EMULATE(whole, i32, FROM_QUARTER(x), NOTHING, a.i32[i % 4])
#define _mm512_cvtepu8_epi32(x) EMULATE(whole, i32, FROM_QUARTER(x), NOTHING, a.u8[i])
#define _mm512_cvtepi32_epi8(x) EMULATE(quarters[0], u8, x, NOTHING, a.u8[i % 16 * 4])
#define vpdpbusd(x, y) EMULATE(whole, i32, x, y, BYTE_PRODUCT(0) + BYTE_PRODUCT(1) + BYTE_PRODUCT(2) + BYTE_PRODUCT(3))
#define vpdpwssd(x, y) EMULATE(whole, u32, x, y, SHORT_PRODUCT(0) + SHORT_PRODUCT(1))
