/* Float32 scaled dot-product attention without dropout, a block of queries at a time. */

#define QUERIES 48

typedef struct {
    Int batch, head, row;
} Strides;

/* The last dimension of q, k, v, out and mask is adjacent. mask may be null. */
typedef struct {
    float *q, *k, *v, *mask, *out, *log_sum;
    struct {
        Strides q, k, v, mask, out, log_sum;
    } by;
    Int batch, heads, group, queries, keys, width, causal;
    double scale;
} Attention;

#define ROW_OF(name, b, h, r) \
    (t->name + (b) * t->by.name.batch + (h) * t->by.name.head + (r) * t->by.name.row)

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

static const char *attend_items(const void *task, Int first, Int last) {
    const Attention *t = task;
    Int blocks = CEIL(t->queries, QUERIES), padded = CEIL(t->keys, 16) * 16;
    float small[4096] __attribute__((aligned(64)));
    size_t bytes = sizeof(float) * MIN(QUERIES, t->queries) * padded;
    float *scores = bytes <= sizeof small ? small : aligned_alloc(64, bytes);
    if (!scores) return "out of memory for attention scores";
    for (Int item = first; item < last; item++) {
        Int i = item % blocks * QUERIES, head = item / blocks % t->heads;
        Int batch = item / blocks / t->heads, rows = MIN(QUERIES, t->queries - i);
        Int keys = t->causal ? MIN(t->keys, i + rows) : t->keys;
        Product p = {
            .a = ROW_OF(q, batch, head, i), .a_row = t->by.q.row, .a_col = 1,
            .b = ROW_OF(k, batch, head / t->group, 0), .b_row = 1, .b_col = t->by.k.row,
            .c = scores, .c_row = padded, .m = rows, .n = keys, .k = t->width,
        };
        multiply(&p, 0, p.n);
        for (Int r = 0; r < rows; r++) {
            const float *mask = t->mask ? ROW_OF(mask, batch, head, i + r) : 0;
            Int seen = t->causal ? MIN(keys, i + r + 1) : keys;
            *ROW_OF(log_sum, batch, head, i + r) =
                softmax(scores + r * padded, mask, t->scale, seen, keys);
        }
        p = (Product){
            .a = scores, .a_row = padded, .a_col = 1,
            .b = ROW_OF(v, batch, head / t->group, 0), .b_row = t->by.v.row, .b_col = 1,
            .c = ROW_OF(out, batch, head, i), .c_row = t->by.out.row,
            .m = rows, .n = t->width, .k = keys,
        };
        multiply(&p, 0, p.n);
        /* A later value that is not finite spoils the first row too, though its weight is zero. */
        if (t->causal && rows > 1 && has_nan(p.c, p.n))
            for (p.m = 1; rows--; i++, p.a += p.a_row, p.c += p.c_row) {
                p.k = MIN(keys, i + 1);
                multiply(&p, 0, p.n);
            }
    }
    if (scores != small) free(scores);
    return 0;
}

const char *tq_attention(const Attention *t) {
    Int heads = t->batch * t->heads;
    Int cost = heads * (t->queries + 8) * t->keys * (2 * t->width + 32);
    return share(attend_items, t, heads * CEIL(t->queries, QUERIES), cost);
}
