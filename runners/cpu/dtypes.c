/* Reading narrower numbers as float32 vectors, and rounding such vectors back. */

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };
#define BYTES(type) ((type) == FLOAT32 ? 4 : (type) == INT8 ? 1 : 2)
#define ELEMENT(start, index, type) ((char *)(start) + (index) * BYTES(type))

typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int8_t Quarters __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint32_t Word __attribute__((aligned(1), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

#if LANES > 4
/* GCC and Clang have no builtins in common for these, and GCC converts a vector in pieces. */
#define CONVERSION(name, To, instruction, From)                                                   \
    INLINE To name(const void *from) {                                                            \
        To v;                                                                                     \
        __asm__(instruction " %1, %0" : "=v"(v) : "m"(*(const From *)from));                      \
        return v;                                                                                 \
    }
CONVERSION(load_halves, Bits, "vpmovzxwd", Halves)
CONVERSION(load_quarters, Mask, "vpmovsxbd", Quarters)
CONVERSION(load_float16, Vec, "vcvtph2ps", Halves)
INLINE Halves to_float16(Vec v) {
    Halves halves;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(halves) : "v"(v));
    return halves;
}
#else
INLINE Bits load_halves(const void *from) {
    return __builtin_convertvector(*(const Halves *)from, Bits);
}
INLINE Mask load_quarters(const void *from) {
    return __builtin_convertvector(*(const Quarters *)from, Mask);
}
/* The difference between the two formats' exponents of 1. */
#define REBIAS (112u << 23)
INLINE Vec load_float16(const void *from) {
    Bits half = load_halves(from), exponent = half & 0x7c00;
    Bits moved = ((half & 0x7fff) << 13) + REBIAS;
    Vec v = choose(exponent == 0x7c00, (Vec)(moved + REBIAS), (Vec)moved);
    v = choose(exponent == 0, (Vec)(moved + (1 << 23)) - 0x1p-14f, v);
    return (Vec)((Bits)v | (half & 0x8000) << 16);
}
INLINE Halves to_float16(Vec v) {
    Bits size = (Bits)v & 0x7fffffff;
    Vec half = (Vec)((size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13);
    /* The last place of a sum with one half is that of a subnormal float16. */
    half = choose((Vec)size < 0x1p-14f, (Vec)((Bits)((Vec)size + .5f) - (Bits)splat(.5f)), half);
    half = choose((Vec)size >= 0x1p16f, (Vec)((Bits){0} + 0x7c00), half);
    half = choose(v == v, half, (Vec)((Bits){0} + 0x7e00));
    return __builtin_convertvector((Bits)half | ((Bits)v >> 16 & 0x8000), Halves);
}
#endif

INLINE Vec widen(const void *from, const int type) {
    if (type == FLOAT32) return load(from);
    if (type == FLOAT16) return load_float16(from);
    if (type == INT8) return __builtin_convertvector(load_quarters(from), Vec);
    return (Vec)(load_halves(from) << 16);
}

/* The first n lanes, and zeros. No memory past them is touched. */
OUTLINE Vec widen_some(const void *from, Int n, int type) {
    Vec padded = {0};
    if (n < LANES) from = memcpy(&padded, from, n * BYTES(type));
    return widen(from, type);
}

/* n numbers, and zeros to the end of their last vector. */
OUTLINE void widen_row(float *to, const void *from, Int n, int type) {
    Int j = 0;
#define WIDEN_ALL(T)                                                                              \
    if (type == T)                                                                                \
        for (; j + LANES <= n; j += LANES) store(to + j, widen(ELEMENT(from, j, T), T));
    WIDEN_ALL(FLOAT32) WIDEN_ALL(BFLOAT16) WIDEN_ALL(FLOAT16) WIDEN_ALL(INT8)
    if (j < n) store(to + j, widen_some(ELEMENT(from, j, type), n - j, type));
}

/* Rounds to the nearest, and to even at a tie. */
INLINE void narrow(void *to, Vec v, const int type) {
    if (type == FLOAT32) return store(to, v);
    Bits bits = (Bits)choose(v == v, v, splat(NAN));
    bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    *(Halves *)to = type == FLOAT16 ? to_float16(v) : __builtin_convertvector(bits, Halves);
}

/* The first n lanes. */
OUTLINE void narrow_some(void *to, Vec v, Int n, int type) {
    Vec rounded;
    narrow(n < LANES ? &rounded : to, v, type);
    if (n < LANES) memcpy(to, &rounded, n * BYTES(type));
}

OUTLINE void narrow_row(void *to, const float *from, Int n, int type) {
    for (Int j = 0; j < n; j += LANES) narrow_some(ELEMENT(to, j, type), load(from + j), n - j, type);
}

/* Room for `count` floats that starts on a cache line, or null. */
static float *new_floats(Int count) { return aligned_alloc(64, CEIL(count, 16) * 64); }
