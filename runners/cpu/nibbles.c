/* Products with 4-bit weights, as torch packs them for AVX2 and AVX-512: by blocks of four vectors
   of columns, in which a row's byte holds one weight of each half. A weight is
   (its 4 bits - 8) scale + zero, with a scale and a zero for each column of each group of rows. */

#if LANES > 4

#define NIBBLES (4 * LANES)
/* Up to this many rows use the weights straight from registers. More share a float32 copy. */
#define FEW 3

/* layer.scale holds the scales and zeros, by group and column. n is a multiple of NIBBLES. */
typedef struct {
    Layer layer;
    Int group;
} Grouped;

/* One row of a block, less 8. */
INLINE void unpack(const char *row, Vec line[4]) {
    __builtin_prefetch(row + FAR, 0, 2);
    UNROLL for (int v = 0; v < 2; v++) {
        Bits bytes;
        __asm__("vpmovzxbd %1, %0" : "=v"(bytes) : "m"(((const Quarters *)row)[v]));
#if LANES == 16
        const Vec values = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
        __asm__("vpermps %2, %1, %0" : "=v"(line[v]) : "v"(bytes), "v"(values));
        __asm__("vpermps %2, %1, %0" : "=v"(line[v + 2]) : "v"(bytes >> 4), "v"(values));
#else
        line[v] = __builtin_convertvector((Mask)(bytes & 15) - 8, Vec);
        line[v + 2] = __builtin_convertvector((Mask)(bytes >> 4) - 8, Vec);
#endif
    }
}

/* The scales and zeros of a block, for the group of row k. */
OUTLINE void scales_at(const Grouped *task, Int k, Int j, Vec scale[4], Vec zero[4]) {
    const Layer *t = &task->layer;
    const char *given = ELEMENT(t->scale, (k / task->group * t->n + j) * 2, t->type);
    const Int bytes = 2 * NIBBLES * BYTES(t->type);
    /* The groups lie too far apart for the processor to follow. */
    for (Int at = 0; at < bytes; at += 64) __builtin_prefetch(given + bytes + at, 0, 2);
    float pairs[2 * NIBBLES];
    widen_row(pairs, given, 2 * NIBBLES, t->type);
    UNROLL for (int v = 0; v < 4; v++) {
        Vec x = load(pairs + v * TWO), y = load(pairs + v * TWO + LANES);
        scale[v] = PICK(x, y, EVEN), zero[v] = PICK(x, y, ODD);
    }
}

/* One row of a, with the block of columns from j. */
OUTLINE void nibble_row(const Grouped *task, const float *a, Int j, float *sums) {
    const char *b = (const char *)task->layer.b + j * task->layer.k / 2;
    Vec total[4] = {0}, scale[4], zero[4], line[4];
    for (Int k = 0; k < task->layer.k; k += task->group) {
        Vec sum[4] = {0}, inputs = {0};
        for (Int at = k; at < k + task->group; at += LANES) inputs += load(a + at);
        for (Int at = k; at < k + task->group; at++, b += TWO) {
            unpack(b, line);
            UNROLL for (int v = 0; v < 4; v++) sum[v] += a[at] * line[v];
        }
        scales_at(task, k, j, scale, zero);
        float all = sum_lanes(inputs);
        UNROLL for (int v = 0; v < 4; v++) total[v] += sum[v] * scale[v] + all * zero[v];
    }
    UNROLL for (int v = 0; v < 4; v++) store(sums + v * LANES, total[v]);
}

/* The rows of p.a, with the block of columns from j. */
OUTLINE void nibble_rows(const Grouped *task, Product p, Int j) {
    const char *b = (const char *)task->layer.b + j * task->layer.k / 2;
    float copy[96 * NIBBLES] __attribute__((aligned(64)));
    Vec scale[4], zero[4], line[4];
    p.n = PANEL, p.b_row = NIBBLES;
    for (Int k = 0; k < task->layer.k; k += p.k, p.a += p.k) {
        p.k = MIN(96, task->layer.k - k);
        for (Int at = 0; at < p.k; at++, b += TWO) {
            if (at % 32 == 0) scales_at(task, k + at, j, scale, zero);
            unpack(b, line);
            UNROLL for (int v = 0; v < 4; v++)
                store(copy + at * NIBBLES + v * LANES, line[v] * scale[v] + zero[v]);
        }
        for (Int at = 0; at < NIBBLES; at += PANEL) {
            Product part = p;
            part.b = copy + at, part.c += at, part.bias = k ? part.c : 0, part.bias_row = p.c_row;
            outer_panel(part, (Next){0});
        }
    }
}

/* An item is a block of columns. */
static const char *nibble_items(const void *given, Int first, Int last) {
    const Grouped *task = given;
    Layer t = task->layer;
    const Int rows = MIN(2 * BAND, t.m), a_row = t.k + LANES;
    float *sums = new_floats(rows * (NIBBLES + a_row)), *a = sums + rows * NIBBLES;
    if (!sums) return NO_ROOM;
    Product p = {.a = a, .c = sums, .a_row = a_row, .a_col = 1, .c_row = NIBBLES};
    t.scale = 0;
    for (Int i = 0; i < t.m; i += rows) {
        p.m = MIN(rows, t.m - i);
        for (Int r = 0; r < p.m; r++)
            widen_row(a + r * a_row, ELEMENT(t.a, (i + r) * t.a_row, t.type), t.k, t.type);
        for (Int j = first * NIBBLES; j < last * NIBBLES; j += NIBBLES) {
            if (p.m > FEW) nibble_rows(task, p, j);
            for (Int r = 0; r < p.m; r++) {
                if (p.m <= FEW) nibble_row(task, a + r * a_row, j, sums + r * NIBBLES);
                finish_row(&t, sums + r * NIBBLES, i + r, j, NIBBLES);
            }
        }
    }
    free(sums);
    return 0;
}

/* The group is a multiple of 32 that divides k. */
const char *tq_nibbles(const Grouped *task) {
    const Layer *t = &task->layer;
    return share(nibble_items, task, t->n / NIBBLES, (t->m + 2) * t->n * t->k);
}

#endif
