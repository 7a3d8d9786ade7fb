/* The fused array product: gather, slice, multiply, convert and shift-add, one small block of positions at a time.
 *
 * Plain C that native.py loads through ctypes, so one build serves every torch version and the runtime.
 * product.h and elementwise.h are compiled once for each instruction set.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { PORTABLE, AVX2, AVX512 };
enum { WEIGHTED, RESCALED, PROBED };

/* One tile. native.py fills a table of these as rows of int64. */
typedef struct {
    const int32_t *cells; /* [block of 16 columns][depth][16]; each word holds 4 int8 or 2 int16 rows */
    const int32_t *start; /* what each column's sum starts from: it cancels the zero point of signed pulses */
    const int64_t *runs;  /* (offset, length) of each stretch of inputs, from a position's base */
    int64_t run_count, rows, depth, column, columns, part, cell_shift, dac_level, adc_level, copies;
} Tile;

typedef struct {
    const uint8_t *codes; /* followed by CHUNK readable bytes */
    const int64_t *bases; /* where each position's window starts */
    const int64_t *ids;   /* each position's number in the noise stream; null counts from 0 */
    const Tile *tiles;
    const void *factors; /* [part][column], followed by 16 spare entries: float, or int32 when RESCALED */
    const int64_t *offset, *shift;
    void *out;
    int64_t mode, positions, tile_count, parts, columns, most_rows;
    int64_t wide, is_signed, pulses, dac_bits, max_pulse, limited_pulse, zero_point;
    int64_t adc_low, adc_high, out_low, out_high, seed, threads;
    double divisor, cell_unit, read_step;
} Job;

#if defined(__x86_64__)
#include <immintrin.h>

#define BLOCK 12 /* positions at a time; every register tile's height divides it */
#define CHUNK 64 /* bytes of one row of pulses that lie together */
#define GOLDEN 0x9E3779B9u
#define INLINE static inline __attribute__((always_inline))

/* An integer hash with the constants of Chris Wellons's lowbias32; noise.py has its NumPy twin. */
#define MIX(h) (h ^= h >> 16, h *= 0x7FEB352Du, h ^= h >> 15, h *= 0x846CA68Bu, h ^= h >> 16)

static int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

static int64_t pulse_of(const Job *job, const Tile *tile, int64_t digit) {
    int64_t pulse = digit * tile->dac_level;
    return pulse > job->max_pulse ? job->limited_pulse : pulse;
}

/* Slicing for any widths, an element at a time. */
static void slice_any(const Job *job, const Tile *tile, const uint8_t *window, int64_t stride, uint8_t *pulses) {
    int64_t size = job->wide ? 2 : 1, per_chunk = CHUNK / size, plane = BLOCK * job->pulses * CHUNK;
    for (int64_t s = 0; s < job->pulses; s++) {
        int16_t table[256];
        for (int byte = 0; byte < 256; byte++) {
            int code = job->is_signed ? (int8_t)byte : byte;
            int64_t pulse = pulse_of(job, tile, abs(code) >> s * job->dac_bits & ((1 << job->dac_bits) - 1));
            table[byte] = (int16_t)(job->zero_point + (code < 0 ? -pulse : pulse));
        }
        for (int64_t p = 0; p < BLOCK; p++)
            for (int64_t k = 0; k < tile->rows; k += per_chunk) {
                uint8_t *to = pulses + k / per_chunk * plane + (p * job->pulses + s) * CHUNK;
                const uint8_t *from = window + p * stride + k;
                if (job->wide)
                    for (int i = 0; i < CHUNK / 2; i++) ((int16_t *)to)[i] = table[from[i]];
                else
                    for (int i = 0; i < CHUNK; i++) to[i] = (uint8_t)table[from[i]];
            }
    }
}

#define TARGET __attribute__((target("avx2")))
#define NAME(name) name##_avx2
#define LANES 8
#define VECTOR __m256i
#define FLOATS __m256
#define SIMD(name) _mm256_##name
#define SPREAD16(bytes) _mm256_broadcastsi128_si256(bytes)
/* maddubs saturates above pulses of 128, so native.py sends those down the int16 path. */
#define DOT8(sum, a, b) DOT16(sum, _mm256_maddubs_epi16(a, b), _mm256_set1_epi16(1))
#define DOT16(sum, a, b) _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
#define WIDEST 2
#define HEIGHT(width) ((width) == 2 ? 4 : 6)
#include "elementwise.h"
#include "product.h"
#undef TARGET
#undef NAME
#undef LANES
#undef VECTOR
#undef FLOATS
#undef SIMD
#undef SPREAD16
#undef DOT8
#undef DOT16
#undef WIDEST
#undef HEIGHT

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define NAME(name) name##_avx512
#define LANES 16
#define VECTOR __m512i
#define FLOATS __m512
#define SIMD(name) _mm512_##name
#define SPREAD16(bytes) _mm512_broadcast_i32x4(bytes)
/* Given the intrinsics, GCC 12 copies and spills every sum on every turn of the loop, at a third of the speed. */
#define IN_PLACE(op, sum, a, b) \
    ({ VECTOR held = (sum); __asm__(op " %2, %1, %0" : "+v"(held) : "v"(a), "v"(b)); held; })
#define DOT8(sum, a, b) IN_PLACE("vpdpbusd", sum, a, b)
#define DOT16(sum, a, b) IN_PLACE("vpdpwssd", sum, a, b)
#define WIDEST 4
#define HEIGHT(width) ((width) == 4 ? 6 : 12)
#include "elementwise.h"
#include "product.h"

int64_t cimc_best_path(void) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return AVX512;
    return __builtin_cpu_supports("avx2") ? AVX2 : PORTABLE;
}

#else
int64_t cimc_best_path(void) { return PORTABLE; }
#endif
