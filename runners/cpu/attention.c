/* Scaled dot-product attention without dropout, a block of queries at a time, in float32. */

#define QUERIES 48

typedef struct {
    Int batch, head, row;
} Strides;

/* The last dimension of q, k, v, out and mask is adjacent. mask may be null. log_sum is float32. */
typedef struct {
    void *q, *k, *v, *mask, *out, *log_sum;
    struct {
        Strides q, k, v, mask, out, log_sum;
    } by;
    Int batch, heads, group, queries, keys, width, type, mask_type, causal;
    double scale;
} Attention;

#define ROW_OF(name, b, h, r, type)                                                               \
    (float *)ELEMENT(t->name, (b) * t->by.name.batch + (h) * t->by.name.head + (r) * t->by.name.row, type)

/* e to the x for x <= 0, within about one unit in the last place. NaN stays NaN. */
INLINE Vec exp_of(Vec x) {
    const float rounder = 0x1.8p23f;
    Vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    /* ln 2 in two parts, of which the first multiplies n exactly. */
    Vec r = x - n * 0x1.63p-1f + n * 0x1.bd0106p-13f;
    Vec series = r * (1.f / 5040) + 1.f / 720;
    series = (((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    series = (series * r + 1) * r + 1;
    return choose(x < -87.f, (Vec){0}, series * (Vec)(((Bits)shifted + 127) << 23));
}

/* Turn the first `seen` of a row's `width` scores into weights, and the rest into zeros. Returns
   the log of the sum. As in torch, a row that is wholly masked gets no weights, and returns 0. */
OUTLINE float softmax(float *scores, const float *mask, float scale, Int seen, Int width) {
    Vec lane, top = splat(-INFINITY), total = {0};
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    Int j;
    for (j = 0; j < seen; j += LANES) {
        Int some = MIN(LANES, seen - j);
        Vec x = load_some(scores + j, some) * scale;
        if (mask) x += load_some(mask + j, some);
        x = choose(lane < (float)some, x, splat(-INFINITY));
        store(scores + j, x);
        top = choose(x > top, x, top);
    }
    UNROLL for (int lanes = LANES; lanes > 1; lanes /= 2) {
        Vec even = PICK(top, top, EVEN), odd = PICK(top, top, ODD);
        top = choose(even > odd, even, odd);
    }
    float most = top[0] == -INFINITY ? 0 : top[0];
    for (j = 0; j < seen; j += LANES) {
        Vec x = exp_of(load(scores + j) - most);
        store(scores + j, x);
        total += x;
    }
    float sum = sum_lanes(total);
    if (sum == 0) sum = 1;
    for (j = 0; j < seen; j += LANES) store(scores + j, load(scores + j) * (1 / sum));
    for (; j < width; j += LANES) store(scores + j, (Vec){0});
    return most + logf(sum);
}

static int has_nan(const float *row, Int n) {
    int found = 0;
    for (Int j = 0; j < n; j++) found |= row[j] != row[j];
    return found;
}

/* Copy rows of `width` narrow numbers into rows of `line` floats. */
OUTLINE void widen_rows(const Attention *t, float *to, Int line, float *from, Int row, Int rows) {
    for (Int r = 0; r < rows; r++)
        widen_row(to + r * line, ELEMENT(from, r * row, t->type), t->width, t->type);
}

static const char *attend_items(const void *task, Int first, Int last) {
    const Attention *t = task;
    const Int blocks = CEIL(t->queries, QUERIES), padded = CEIL(t->keys, 16) * 16, type = t->type;
    /* Narrower numbers are copied as float32, into rows of `line`. */
    const Int most = MIN(QUERIES, t->queries), line = type == FLOAT32 ? 0 : CEIL(t->width, 16) * 16;
    const Int floats = (most + 1) * padded + (most + 2 * t->keys) * line;
    float small[4096] __attribute__((aligned(64)));
    float *scores = floats <= 4096 ? small : new_floats(floats);
    if (!scores) return "out of memory for attention scores";
    float *wide_mask = scores + most * padded, *wide = wide_mask + padded;
    float *wide_k = wide + most * line, *wide_v = wide_k + t->keys * line;
    for (Int item = first; item < last; item++) {
        Int i = item % blocks * QUERIES, head = item / blocks % t->heads;
        Int batch = item / blocks / t->heads, rows = MIN(QUERIES, t->queries - i);
        Int keys = t->causal ? MIN(t->keys, i + rows) : t->keys;
        float *q = ROW_OF(q, batch, head, i, type), *out = ROW_OF(out, batch, head, i, type);
        float *k = ROW_OF(k, batch, head / t->group, 0, type);
        float *v = ROW_OF(v, batch, head / t->group, 0, type);
        if (line) widen_rows(t, wide, line, q, t->by.q.row, rows);
        if (line && (item == first || item % (blocks * t->group) == 0)) {
            widen_rows(t, wide_k, line, k, t->by.k.row, t->keys);
            widen_rows(t, wide_v, line, v, t->by.v.row, t->keys);
        }
        Product p = {
            .a = line ? wide : q, .a_row = line ? line : t->by.q.row, .a_col = 1,
            .b = line ? wide_k : k, .b_row = 1, .b_col = line ? line : t->by.k.row,
            .c = scores, .c_row = padded, .m = rows, .n = keys, .k = t->width,
        };
        multiply(&p, 0, p.n);
        for (Int r = 0; r < rows; r++) {
            const float *mask = t->mask ? ROW_OF(mask, batch, head, i + r, t->mask_type) : 0;
            if (mask && t->mask_type != FLOAT32)
                widen_row(wide_mask, mask, keys, t->mask_type), mask = wide_mask;
            Int seen = t->causal ? MIN(keys, i + r + 1) : keys;
            *ROW_OF(log_sum, batch, head, i + r, FLOAT32) =
                softmax(scores + r * padded, mask, t->scale, seen, keys);
        }
        p = (Product){
            .a = scores, .a_row = padded, .a_col = 1,
            .b = line ? wide_v : v, .b_row = line ? line : t->by.v.row, .b_col = 1,
            .c = line ? wide : out, .c_row = line ? line : t->by.out.row,
            .m = rows, .n = t->width, .k = keys,
        };
        multiply(&p, 0, p.n);
        /* A later value that is not finite spoils the first row too, though its weight is zero. */
        if (t->causal && rows > 1 && has_nan(p.c, p.n))
            for (Int r = 0; r < rows; r++, p.a += p.a_row, p.c += p.c_row) {
                p.m = 1, p.k = MIN(keys, i + r + 1);
                multiply(&p, 0, p.n);
            }
        for (Int r = 0; line && r < rows; r++)
            narrow_row(ELEMENT(out, r * t->by.out.row, type), wide + r * line, t->width, type);
    }
    if (scores != small) free(scores);
    return 0;
}

const char *tq_attention(const Attention *t) {
    Int heads = t->batch * t->heads;
    Int cost = heads * (t->queries + 8) * t->keys * (2 * t->width + 32);
    return share(attend_items, t, heads * CEIL(t->queries, QUERIES), cost);
}
