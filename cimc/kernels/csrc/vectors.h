/* The vector types of one instruction set. fused.c gives each a name of its own. */

typedef int32_t ints __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef float floats __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int16_t shorts __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint8_t bytes __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef int64_t longs __attribute__((vector_size(LANES * 4), aligned(1), may_alias));
typedef uint64_t unsigned_longs __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

/* The first `count` lanes, or all of them. */
TARGET INLINE void NAME(store)(void *to, ints values, int64_t count) {
    if (count >= LANES) *(ints *)to = values;
    else for (int i = 0; i < count; i++) memcpy((int32_t *)to + i, &(int32_t){values[i]}, 4);
}
