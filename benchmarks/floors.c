/* The least that a step can take: reading its weights, and doing its arithmetic in registers. */

#include <omp.h>
#include <stdint.h>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#ifdef __AVX512F__
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define UNROLL _Pragma("GCC unroll 16")
/* The best of 1 to 16 streams, fetched into the first or the second cache. */
#define STREAMS 8
#define SUMS 12

typedef float Vec __attribute__((vector_size(BYTES)));

/* Read a word of each cache line. */
int read_all(const char *start, int64_t bytes) {
    uint32_t seen = 0;
    int64_t part = bytes / STREAMS / 64 * 64;
#pragma omp parallel for reduction(^ : seen)
    for (int64_t at = 0; at < part; at += 64)
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            __builtin_prefetch(start + stream * part + at + 2048, 0, 2);
            seen ^= *(const uint32_t *)(start + stream * part + at);
        }
    return seen;
}

/* A multiply-add is two operations. AMX is not used, so with it this is no floor for bfloat16. */
int compute(int64_t operations, int in_bfloat16) {
    float total = 0;
#pragma omp parallel reduction(+ : total)
    {
        int64_t steps = operations / omp_get_num_threads() / (SUMS * BYTES / 2);
        Vec sum[SUMS], x = (Vec){0} + 1.f / operations;
        UNROLL for (int i = 0; i < SUMS; i++) sum[i] = x + (float)i;
#ifdef __AVX512BF16__
        for (; in_bfloat16 && steps > 0; steps -= 2)
            UNROLL for (int i = 0; i < SUMS; i++)
                sum[i] = _mm512_dpbf16_ps(sum[i], (__m512bh)x, (__m512bh)x);
#endif
        for (; steps > 0; steps--)
            UNROLL for (int i = 0; i < SUMS; i++) sum[i] = sum[i] * x + 1;
        UNROLL for (int i = 0; i < SUMS; i++) total += sum[i][0] + sum[i][BYTES / 4 - 1];
    }
    return total;
}
