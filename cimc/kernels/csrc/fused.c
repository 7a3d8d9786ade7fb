/* The fused array product: gather, slice, multiply, convert and shift-add, one small block of positions at a time.
 *
 * Plain C that native.py loads through ctypes, so one build serves every torch version and the runtime.
 * The headers are compiled once for each instruction set.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHTED, RESCALED, PROBED };

/* One tile. packing.py fills a table of these. */
typedef struct {
    const int32_t *cells;               /* [block of 16 columns][depth][16]; a word holds 4 int8 or 2 int16 rows */
    const int32_t *shaded, *magnitudes; /* the same for IR drop: cells weighted by their row, and without signs */
    const int32_t *whole_magnitudes;    /* and for short-term noise: without signs, in whole cell units */
    const int32_t *start;               /* what each column's sum starts from: it cancels the pulses' zero point */
    const int64_t *runs;                /* (offset, length) of each stretch of inputs, from a position's base */
    const float *gains, *offsets;       /* of each column's ADC, followed by 16 spare entries */
    const int32_t *weights;             /* of each pulse, in the shift-add */
    int64_t run_count, rows, depth, column, columns, part, cell_shift, table, copies;
    int64_t is_diagonal;                  /* then `runs` has the offsets of its first column's taps, two a word of depth */
    int64_t slot, opens, closes;          /* of its columns' totals: where they lie, and if it is their first or last tile */
    int64_t next_gains;                   /* from one pulse's gains to the next one's; 0 where they are the same */
    int64_t stretch;                      /* how many words of bytes can be summed in 16 bits */
    double load, compensation, zero_gain; /* for IR drop, drift and offset-coded cells */
} Tile;

typedef struct {
    const int64_t *offset, *shift; /* [column] */
    int64_t low, high, as_bytes;
    double step; /* where not 0, a result is written as a float of this many units, and else as its code */
} Rescale;

typedef struct {
    const uint8_t *codes; /* followed by CHUNK readable bytes */
    const int64_t *bases; /* where each position's window starts */
    const int64_t *ids;   /* each position's number in the noise stream; null counts from 0 */
    const Tile *tiles;
    const int16_t *tables; /* [tile's table][pulse][a code's byte] */
    const float *thresholds; /* of an uneven ADC */
    const int32_t *results;  /* of its codes */
    const void *factors;   /* [part][column], followed by 16 spare entries: float, or int32 when RESCALED */
    void *out;
    float *clamped; /* [position][column], or null: each conversion outside the ADC's range adds 1 */
    int64_t mode, positions, tile_count, cell_count, parts, columns, slots, most_rows;
    int64_t wide, is_signed, pulses, dac_bits, zero_point;
    int64_t shuffles; /* whether pulses are bytes, and digits of up to 4 bits by sign and magnitude */
    int64_t plain; /* whether the weights are rising powers of two, and the conversions even and without errors */
    int64_t adc_low, adc_high, threshold_count, square_shift, seed, threads;
    double cell_unit, read_step, squared_step; /* the last is short-term noise's, for one unit of its sums */
    Rescale rescale;
} Job;

#define LEAST_POSITIONS 12      /* a block has room for a multiple; every register tile's height divides it */
#define MOST_POSITIONS 48
#define MOST_VECTORS 4          /* of columns that are summed at a time */
#define LEAST_SHARED (1 << 18)  /* multiplications for one pulse that are worth waking other threads */
#define LEAST_LOOKED_UP 48      /* pulses in a block that are worth the tables of lookup.h */
#define TABLE_VECTORS (16 * 56) /* of those: they fit the first cache, and a sum of 4 x 56 bytes stays in 16 bits */

/* The positions that one thread works on at a time, and its buffers. */
typedef struct {
    int64_t first, count, room, looks_up;
    int64_t stride;  /* from one position's inputs to the next */
    uint8_t *window; /* [position][row]: the codes of one tile's rows */
    uint8_t *pulses, *table;
    void *sums;   /* vectors as [set][vector of columns][position][pulse]; sets beyond the first are for device physics */
    void *totals; /* [slot][position]: of the tiles so far, a vector of columns at a time */
    uint32_t keys[MOST_POSITIONS]; /* of each position's read noise in the current tile */
} Block;

/* Where a column's cells start, in one of a tile's matrices. */
static inline const int32_t *cells_at(const Tile *tile, const int32_t *matrix, int64_t column) {
    return matrix + column / 16 * tile->depth * 16 + column % 16;
}

/* What drives a row for a digit of 1. */
static inline int16_t pulse_of_one(const Job *job, const Tile *tile) { return job->tables[tile->table * job->pulses * 256 + 1]; }

#define CHUNK 64 /* bytes of one row of pulses that lie together */
#define GOLDEN 0x9E3779B9u
#define INLINE static inline __attribute__((always_inline))
#define ints NAME(ints)
#define longs NAME(longs)
#define unsigned_longs NAME(unsigned_longs)
#define words NAME(words)
#define shorts NAME(shorts)
#define floats NAME(floats)
#define bytes NAME(bytes)
#define AS_FLOATS(x) __builtin_convertvector(x, floats)
#define ODD_PRODUCTS(a, b) EVEN_PRODUCTS((unsigned_longs)(a) >> 32, (unsigned_longs)(b) >> 32)

/* An integer hash with the constants of Chris Wellons's lowbias32; noise.py has its NumPy twin. */
#define MIX_FIRST 0x7FEB352Du
#define MIX_SECOND 0x846CA68Bu
#define MIX(h) (h ^= h >> 16, h *= MIX_FIRST, h ^= h >> 15, h *= MIX_SECOND, h ^= h >> 16)
#define SELECT(mask, a, b) (((mask) & (a)) | (~(mask) & (b)))
#define HELD_BY_MASKS(x, low, high) ({ const longs given = (x); SELECT(given < low, low, SELECT(given > high, high, given)); })
#define ROUND_UP(size, step) (((size) + (step) - 1) / (step) * (step))

/* How many int16 a block's pulses for one tile take. */
static inline int64_t wide_pulse_count(const Job *job, const Tile *tile, const Block *block) {
    return block->room * job->pulses * ROUND_UP(tile->rows, CHUNK / 2);
}

#if defined(__x86_64__)
#include <immintrin.h>

#define SHUFFLE(table, index) SIMD(shuffle_epi8)(table, index)
#define ROUNDED(x) SIMD(cvtps_epi32)((FLOATS)(x))
#define ROOT(x) SIMD(sqrt_ps)((FLOATS)(x))
#define LESSER(a, b) SIMD(min_ps)((FLOATS)(a), (FLOATS)(b))
#define GREATER(a, b) SIMD(max_ps)((FLOATS)(a), (FLOATS)(b))
#define EVEN_PRODUCTS(a, b) (longs) SIMD(mul_epi32)((VECTOR)(a), (VECTOR)(b))

#define TARGET __attribute__((target("avx2")))
#define NAME(name) name##_avx2
#define LANES 8
#define VECTOR __m256i
#define FLOATS __m256
#define SIMD(name) _mm256_##name
#define SPREAD16(bytes) _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)(bytes)))
/* maddubs saturates above pulses of 128, so packing.py sends those down the int16 path. Its sums stay in 16 bits. */
#define DOT8(sum, a, b) IN_PLACE("vpaddw", sum, _mm256_maddubs_epi16(a, b))
#define DOT16(sum, a, b) IN_PLACE("vpaddd", sum, _mm256_madd_epi16(a, b))
#define WIDENED(sum) _mm256_madd_epi16(sum, _mm256_set1_epi16(1))
#define STRETCH(tile) (tile)->stretch
#define IN_PLACE(op, sum, term) ({ VECTOR held = (sum); __asm__(op " %1, %0, %0" : "+x"(held) : "x"(term)); held; })
#define WIDEST 2
#define HEIGHT(width) ((width) == 2 ? 6 : 12)
#define CENTRED_BYTE_SUM(x) ((ints)WIDENED(_mm256_maddubs_epi16((VECTOR)(x), _mm256_set1_epi8(1))) - 510)
#define ABREAST 6
#define LOOKS_UP 1 /* elsewhere, one instruction multiplies and adds four rows */
#define LOAD_WIDENED(from) (words) _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(from)))
#define STORE_BYTES(to, x) ({ \
    const VECTOR low = _mm256_shuffle_epi8((VECTOR)(x), _mm256_set1_epi32(0x0C080400)); \
    _mm_storel_epi64((__m128i *)(to), _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1))); })
#define HELD HELD_BY_MASKS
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
#undef WIDENED
#undef STRETCH
#undef IN_PLACE
#undef WIDEST
#undef HEIGHT
#undef CENTRED_BYTE_SUM
#undef ABREAST
#undef LOOKS_UP
#undef LOAD_WIDENED
#undef STORE_BYTES
#undef HELD

#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,prefer-vector-width=512")))
#ifdef __clang__
#undef TARGET
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#endif
#define NAME(name) name##_avx512
#define LANES 16
#define VECTOR __m512i
#define FLOATS __m512
#define SIMD(name) _mm512_##name
#define SPREAD16(bytes) _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(bytes)))
/* Given the intrinsics, GCC 12 copies and spills every sum on every turn of the loop, at a third of the speed. */
#define IN_PLACE(op, sum, a, b) \
    ({ VECTOR held = (sum); __asm__(op " %2, %1, %0" : "+v"(held) : "v"(a), "v"(b)); held; })
#define DOT8(sum, a, b) IN_PLACE("vpdpbusd", sum, a, b)
#define DOT16(sum, a, b) IN_PLACE("vpdpwssd", sum, a, b)
#define WIDENED(sum) (sum)
#define STRETCH(tile) (tile)->depth
#define WIDEST 4
#define HEIGHT(width) ((width) == 4 ? 6 : 12)
#define CENTRED_BYTE_SUM(x) ((ints)DOT8((VECTOR)(ints){0}, (VECTOR)(x), _mm512_set1_epi8(1)) - 510)
#define ABREAST 6
#define LOOKS_UP 0
#define LOAD_WIDENED(from) (words) _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(from)))
#define STORE_BYTES(to, x) _mm_storeu_si128((__m128i *)(to), _mm512_cvtepi32_epi8((VECTOR)(x)))
#define HELD(x, low, high) (longs) _mm512_min_epi64(_mm512_max_epi64((VECTOR)(x), (VECTOR)(low)), (VECTOR)(high))
#include "elementwise.h"
#include "product.h"

/* The paths that this processor can run, the fastest last. */
const char *cimc_paths(void) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return "avx2 avx512";
    return __builtin_cpu_supports("avx2") ? "avx2" : "";
}

#elif defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__)))
#include <arm_neon.h>

#ifdef __ARM_FEATURE_DOTPROD
#define TARGET
const char *cimc_paths(void) { return "dotprod"; }
#else
#include <sys/auxv.h>
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
const char *cimc_paths(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? "dotprod" : ""; }
#endif
#define NAME(name) name##_dotprod
#define LANES 4
#define VECTOR int32x4_t
#define SPREAD16(bytes) ((VECTOR)vld1q_u8(bytes))
#define SHUFFLE(table, index) vqtbl1q_u8((uint8x16_t)(table), (uint8x16_t)(index))
#define ROUNDED(x) vcvtnq_s32_f32((float32x4_t)(x))
#define ROOT(x) vsqrtq_f32((float32x4_t)(x))
#define LESSER(a, b) vminq_f32((float32x4_t)(a), (float32x4_t)(b))
#define GREATER(a, b) vmaxq_f32((float32x4_t)(a), (float32x4_t)(b))
#define DOT8(sum, a, b) vdotq_s32(sum, (int8x16_t)(a), (int8x16_t)(b))
#define DOT16(sum, a, b)                                                                               \
    vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16((int16x8_t)(a)), vget_low_s16((int16x8_t)(b))), \
                              vmull_high_s16((int16x8_t)(a), (int16x8_t)(b))))
#define WIDENED(sum) (sum)
#define STRETCH(tile) (tile)->depth
#define WIDEST 4
#define HEIGHT(width) ((width) == 4 ? 4 : 12)
#define ABREAST 4
#define LOOKS_UP 0
#define LOAD_WIDENED(from) (words) vmovl_u16(vget_low_u16(vmovl_u8(vld1_u8(from))))
#define STORE_BYTES(to, x) for (int i = 0; i < LANES; i++) (to)[i] = (uint8_t)(x)[i]
#define HELD HELD_BY_MASKS
#define EVEN_PRODUCTS(a, b) (longs) vmull_s32(vmovn_s64((int64x2_t)(a)), vmovn_s64((int64x2_t)(b)))
#define CENTRED_BYTE_SUM(x) vdotq_u32(vdupq_n_u32(-510u), (uint8x16_t)(x), vdupq_n_u8(1))
#include "elementwise.h"
#include "product.h"

#else
const char *cimc_paths(void) { return ""; }
#endif
