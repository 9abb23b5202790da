/* Float vectors as wide as the instruction set allows, and the thread pool. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30
#define ODD 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#define LANES 8
#define EVEN 0, 2, 4, 6, 8, 10, 12, 14
#define ODD 1, 3, 5, 7, 9, 11, 13, 15
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

/* A long sum is made of partial sums of this many terms. In one chain, the small terms that come
   after a large one would be rounded away, as those of a softmax over a vocabulary are. */
#define CHAIN 256

typedef int64_t Int;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __clang__
#define PICK(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define PICK(a, b, lanes) __builtin_shuffle(a, b, (Mask){lanes})
#endif

/* Keeps a value from being loaded again for each use. */
#if LANES == 8
#define IN_REGISTER(v) __asm__("" : "+x"(v))
#else
#define IN_REGISTER(v)
#endif

INLINE Vec load(const float *p) { return *(const Unaligned *)p; }
INLINE void store(float *p, Vec v) { *(Unaligned *)p = v; }
INLINE Vec splat(float x) { return x - (Vec){0}; }
INLINE Vec choose(Mask m, Vec a, Vec b) { return (Vec)((m & (Mask)a) | (~m & (Mask)b)); }

/* The first n lanes, n <= LANES. No memory past them is touched, and the other lanes load as 0.
   The builtins stand in for immintrin.h, which alone takes longer to compile than this library. */
#if LANES == 16
INLINE Vec load_some(const float *p, Int n) {
    return __builtin_ia32_loadups512_mask(p, (Vec){0}, (1u << n) - 1);
}
INLINE void store_some(float *p, Vec v, Int n) {
    __builtin_ia32_storeups512_mask(p, v, (1u << n) - 1);
}
#elif LANES == 8
INLINE Mask first(Int n) { return (Mask){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n; }
INLINE Vec load_some(const float *p, Int n) {
    return __builtin_ia32_maskloadps256((const Vec *)p, first(n));
}
INLINE void store_some(float *p, Vec v, Int n) {
    /* A masked store takes dozens of cycles on AMD processors that lack AVX-512. */
    if (__builtin_expect(n == LANES, 1)) store(p, v);
    else __builtin_ia32_maskstoreps256((Vec *)p, first(n), v);
}
#else
INLINE Vec load_some(const float *p, Int n) {
    Vec v = {0};
    memcpy(&v, p, 4 * n);
    return v;
}
INLINE void store_some(float *p, Vec v, Int n) { memcpy(p, &v, 4 * n); }
#endif

/* The sums of neighbouring lanes: a's in the lower half and b's in the upper. */
INLINE Vec fold(Vec a, Vec b) { return PICK(a, b, EVEN) + PICK(a, b, ODD); }

INLINE float sum_lanes(Vec v) {
    UNROLL for (int width = LANES; width > 1; width /= 2) v = fold(v, v);
    return v[0];
}

INLINE void transpose(Vec rows[LANES]) {
    UNROLL for (int width = LANES; width > 1; width /= 2) {
        Vec next[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            next[i] = PICK(rows[2 * i], rows[2 * i + 1], EVEN);
            next[LANES / 2 + i] = PICK(rows[2 * i], rows[2 * i + 1], ODD);
        }
        UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
}

/* OpenMP is the runtime that torch has loaded, so its thread count applies. */
#ifdef _OPENMP
int omp_get_max_threads(void), omp_get_num_threads(void), omp_get_thread_num(void);
#else
#define omp_get_max_threads() 1
#define omp_get_num_threads() 1
#define omp_get_thread_num() 0
#endif

/* About the multiply-adds that repay waking one more thread. */
#define GRAIN 200000

/* Does the items from first up to last. Returns an error message, or null. */
typedef const char *(*Work)(const void *task, Int first, Int last);

/* Items write separate outputs, so results do not depend on the number of threads. */
OUTLINE const char *share(Work work, const void *task, Int items, Int cost) {
    int threads = MIN(MIN(items, cost / GRAIN), omp_get_max_threads());
    if (threads < 2) return work(task, 0, items);
    const char *error = 0;
    /* A team of another size would make OpenMP end its threads and start new ones. */
#pragma omp parallel
    {
        Int team = MIN(threads, omp_get_num_threads()), me = omp_get_thread_num();
        const char *mine = me < team ? work(task, items * me / team, items * (me + 1) / team) : 0;
        if (mine) __atomic_store_n(&error, mine, __ATOMIC_RELAXED);
    }
    return error;
}
