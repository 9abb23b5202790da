/* Products that take the time of their weights' bytes: float32, bfloat16, float16 or int8. Each
   weight is read in place and widened in a register. Sums are float32.

   One thread draws most from memory if it follows several streams, and fetches them into the second
   cache, which can wait for more lines at once than the first. */

#if LANES > 4

enum { FLOAT32, BFLOAT16, FLOAT16, INT8 };
#define BYTES(type) ((type) == FLOAT32 ? 4 : (type) == INT8 ? 1 : 2)
#define AT(start, index, type) ((char *)(start) + (index) * BYTES(type))
/* Rows of a that are widened at a time, and that then stay in the second cache. */
#define BAND 48
/* How far ahead of use weights are fetched, in bytes. */
#define AHEAD 2048
#define FETCH(address) __builtin_prefetch(address, 0, 2)

/* c = a b scale + bias, with strides in elements. The columns of all but b are adjacent. bias and
   scale may be null. b has `b_type`, and the others have `type`. */
typedef struct {
    const void *a, *b, *bias, *scale;
    void *c;
    Int m, n, k, a_row, b_row, b_col, bias_row, c_row, type, b_type;
} Streamed;

typedef struct { char bytes[2 * LANES]; } __attribute__((may_alias)) Halves;
typedef struct { char bytes[LANES]; } __attribute__((may_alias)) Quarters;

/* GCC and Clang have no builtins in common for these. */
INLINE Vec widen(const void *from, const int type) {
    Vec v;
    if (type == FLOAT32) return load(from);
    if (type == FLOAT16) __asm__("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(const Halves *)from));
    if (type == BFLOAT16) __asm__("vpmovzxwd %1, %0" : "=v"(v) : "m"(*(const Halves *)from));
    if (type == INT8) __asm__("vpmovsxbd %1, %0" : "=v"(v) : "m"(*(const Quarters *)from));
    if (type == INT8) return __builtin_convertvector((Mask)v, Vec);
    return type == BFLOAT16 ? (Vec)((Bits)v << 16) : v;
}

/* The first n lanes, and zeros. No memory past them is touched. */
OUTLINE Vec widen_some(const void *from, Int n, int type) {
    Vec padded = {0};
    if (n < LANES) from = memcpy(&padded, from, n * BYTES(type));
    return widen(from, type);
}

/* Store the first n lanes, rounded to the nearest, and to even at a tie. */
OUTLINE void narrow_some(void *to, Vec v, Int n, int type) {
    uint16_t halves[LANES];
    if (type == FLOAT32) return store_some(to, v, MIN(n, LANES));
    if (type == FLOAT16) __asm__("vcvtps2ph $0, %1, %0" : "=m"(halves) : "v"(v));
    if (type == BFLOAT16) {
        Bits bits = (Bits)choose(v == v, v, splat(NAN));
        bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        UNROLL for (int i = 0; i < LANES; i++) halves[i] = bits[i];
    }
    memcpy(to, halves, 2 * MIN(n, LANES));
}

/* Some rows and columns of a product. The rows of a and sums are padded to whole vectors. */
typedef struct {
    const float *a;
    const char *b;
    float *sums;
    Int m, n, k, a_row, sums_row;
    Int stride; /* of b, in bytes, along the dimension that is not adjacent */
} Band;

/* rows by 4 dot products, with column j of each quarter of b. Any past its end repeat the last. */
INLINE void stream_dot_tile(const Band *p, const int rows, Int i, Int j, const int type) {
    const Int quarter = CEIL(p->n, 4);
    const char *b[4];
    UNROLL for (int c = 0; c < 4; c++) b[c] = p->b + MIN(c * quarter + j, p->n - 1) * p->stride;
    Vec sum[DOT_ROWS * 4];
    UNROLL for (int t = 0; t < rows * 4; t++) sum[t] = (Vec){0};
    const float *a = p->a + i * p->a_row;
    Int k = 0, depth = p->k, a_row = p->a_row;
#define STREAM_STEP(WIDEN)                                                                        \
    UNROLL for (int c = 0; c < 4; c++) {                                                          \
        Vec column = WIDEN;                                                                       \
        UNROLL for (int r = 0; r < rows; r++) sum[r * 4 + c] += load(a + r * a_row + k) * column; \
    }
    for (; k + LANES <= depth; k += LANES) {
        if (k * BYTES(type) % 64 == 0)
            UNROLL for (int c = 0; c < 4; c++) FETCH(AT(b[c], k, type) + AHEAD);
        STREAM_STEP(widen(AT(b[c], k, type), type))
    }
    if (k < depth) {
        Vec rest[4] = {0};
        for (int c = 0; c < 4; c++)
            for (Int at = 0; at < (depth - k) * BYTES(type); at++)
                ((char *)&rest[c])[at] = AT(b[c], k, type)[at];
        STREAM_STEP(widen(&rest[c], type))
    }
    float sums[DOT_ROWS * 4 + LANES];
    sum_rows(sum, rows, sums);
    UNROLL for (int t = 0; t < rows * 4; t++)
        p->sums[(i + t / 4) * p->sums_row + t % 4 * quarter + j] = sums[t];
}

/* For a b that runs along k, as a linear layer's weight does. */
INLINE void stream_dots(const Band *p, const int type) {
    for (Int j = 0; j < CEIL(p->n, 4); j++) {
        Int i = 0;
        for (; i + DOT_ROWS <= p->m; i += DOT_ROWS) stream_dot_tile(p, DOT_ROWS, i, j, type);
        for (; i < p->m; i++) stream_dot_tile(p, 1, i, j, type);
    }
}

/* For a b that runs along n. Half the registers hold STREAMS by 2 vectors of it. */
#define STREAMS (LANES / 2)
INLINE void stream_outers(const Band *p, const int type) {
    const Int m = p->m, n = p->n, a_row = p->a_row, sums_row = p->sums_row, stride = p->stride;
    const Int ahead = STREAMS * stride * CEIL(AHEAD, STREAMS * n * BYTES(type));
    memset(p->sums, 0, sizeof(float) * m * sums_row);
    for (Int k = 0; k < p->k; k += STREAMS)
        for (Int j = 0, whole = k + STREAMS <= p->k ? n : 0; j < n; j += 2 * LANES) {
            const char *b = AT(p->b + k * stride, j, type);
            Vec tile[2 * STREAMS];
            if (j + 2 * LANES <= whole) {
                UNROLL for (int t = 0; t < 2 * STREAMS; t++) {
                    if (t % 2 * LANES * BYTES(type) % 64 == 0)
                        FETCH(AT(b + t / 2 * stride, t % 2 * LANES, type) + ahead);
                    tile[t] = widen(AT(b + t / 2 * stride, t % 2 * LANES, type), type);
                }
            } else {
                Vec edge[2 * STREAMS] = {0};
                for (int t = 0; t < 2 * MIN(STREAMS, p->k - k); t++)
                    if (j + t % 2 * LANES < n)
                        edge[t] = widen_some(AT(b + t / 2 * stride, t % 2 * LANES, type),
                                             n - j - t % 2 * LANES, type);
                UNROLL for (int t = 0; t < 2 * STREAMS; t++) tile[t] = edge[t];
            }
            const float *a = p->a + k;
            float *sums = p->sums + j;
            for (Int i = 0; i < m; i++, a += a_row, sums += sums_row) {
                Vec sum[2] = {load(sums), load(sums + LANES)};
                UNROLL for (int t = 0; t < 2 * STREAMS; t++) sum[t % 2] += a[t / 2] * tile[t];
                store(sums, sum[0]), store(sums + LANES, sum[1]);
            }
        }
}

/* An item is PANEL columns. */
static const char *stream_items(const void *task, Int first, Int last) {
    const Streamed *t = task;
    const Int type = t->type, rows = MIN(BAND, t->m), end = MIN(t->n, last * PANEL);
    /* Many rows go over few columns at a time, to keep their sums in the cache. */
    const Int width = MIN(last - first, CEIL(128, rows)) * PANEL;
    /* An odd number of vectors keeps the rows out of each other's sets in the cache. */
    Band p = {.k = t->k, .a_row = (CEIL(t->k, LANES) | 1) * LANES, .sums_row = width + LANES};
    float *a = aligned_alloc(64, CEIL(rows * (p.a_row + p.sums_row), 16) * 64);
    if (!a) return "out of memory for a matrix product";
    p.a = a, p.sums = a + rows * p.a_row;
    p.stride = (t->b_row == 1 ? t->b_col : t->b_row) * BYTES(t->b_type);
    for (Int i = 0; i < t->m; i += rows) {
        p.m = MIN(rows, t->m - i);
        for (Int r = 0; r < p.m; r++)
            for (Int k = 0; k < p.k; k += LANES)
                store(a + r * p.a_row + k,
                      widen_some(AT(t->a, (i + r) * t->a_row + k, type), p.k - k, type));
        for (Int j = first * PANEL; j < end; j += width) {
            p.n = MIN(width, end - j), p.b = AT(t->b, j * t->b_col, t->b_type);
            if (t->b_type == INT8) stream_dots(&p, INT8);
            else if (t->b_row == 1 && t->b_type == FLOAT32) stream_dots(&p, FLOAT32);
            else if (t->b_type == FLOAT32) stream_outers(&p, FLOAT32);
            else if (t->b_row == 1 && t->b_type == FLOAT16) stream_dots(&p, FLOAT16);
            else if (t->b_row == 1) stream_dots(&p, BFLOAT16);
            else if (t->b_type == FLOAT16) stream_outers(&p, FLOAT16);
            else stream_outers(&p, BFLOAT16);
            for (Int r = 0; r < p.m; r++)
                for (Int c = 0; c < p.n; c += LANES) {
                    Int left = p.n - c, at = j + c;
                    Vec v = load_some(p.sums + r * p.sums_row + c, MIN(LANES, left));
                    if (t->scale) v *= widen_some(AT(t->scale, at, type), left, type);
                    if (t->bias)
                        v += widen_some(AT(t->bias, (i + r) * t->bias_row + at, type), left, type);
                    narrow_some(AT(t->c, (i + r) * t->c_row + at, type), v, left, type);
                }
        }
    }
    free(a);
    return 0;
}

/* One of b's strides is 1: for int8, b_row. */
const char *tq_stream(const Streamed *t) {
    return share(stream_items, t, CEIL(t->n, PANEL), (t->m + 4) * t->n * t->k);
}

#endif
