/* A linear layer in any dtype, as the kernels that follow take it. They sum in float32. */

#define NO_ROOM "out of memory for a matrix product"

/* c = a b scale + bias, with strides in elements. The columns of all but b are adjacent. bias and
   scale may be null. b has `b_type`, and the others have `type`. */
typedef struct {
    const void *a, *b, *bias, *scale;
    void *c;
    Int m, n, k, a_row, b_row, b_col, bias_row, c_row, type, b_type;
} Layer;

/* If `paired`, each lane of x and y is two bfloat16, and both their products are added. */
INLINE Vec multiply_add(Vec sum, Vec x, Vec y, const int paired) {
#if LANES == 16
    if (paired) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
        return sum;
    }
#endif
    return sum + x * y;
}

INLINE void finish_as(const Layer *t, const float *sums, Int i, Int j, Int n, const int type) {
    const char *scale = t->scale ? ELEMENT(t->scale, j, type) : 0;
    const char *bias = t->bias ? ELEMENT(t->bias, i * t->bias_row + j, type) : 0;
    char *c = ELEMENT(t->c, i * t->c_row + j, type);
    for (Int at = 0; at < n; at += LANES) {
        const Int left = n - at, whole = __builtin_expect(left >= LANES, 1);
#define PART_OF(row)                                                                              \
    (whole ? widen(ELEMENT(row, at, type), type) : widen_some(ELEMENT(row, at, type), left, type))
        Vec v = load(sums + at) * (scale ? PART_OF(scale) : splat(1));
        v += bias ? PART_OF(bias) : splat(-0.f);
        whole ? narrow(ELEMENT(c, at, type), v, type)
              : narrow_some(ELEMENT(c, at, type), v, left, type);
    }
}

/* Scale, shift, round and store row i's sums, padded to whole vectors, for n columns from j. */
OUTLINE void finish_row(const Layer *t, const float *sums, Int i, Int j, Int n) {
    if (t->type == FLOAT32) finish_as(t, sums, i, j, n, FLOAT32);
    if (t->type == BFLOAT16) finish_as(t, sums, i, j, n, BFLOAT16);
    if (t->type == FLOAT16) finish_as(t, sums, i, j, n, FLOAT16);
}
