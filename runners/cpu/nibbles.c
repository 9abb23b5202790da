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
    Int in_digits; /* whether the processor has AVX512-VNNI and AVX512-VBMI */
} Grouped;

/* One row of a block, less 8. */
INLINE void unpack(const char *row, Vec line[4]) {
    __builtin_prefetch(row + 4096, 0, 2);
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
INLINE void scales_at(const Grouped *task, Int k, Int j, Vec scale[4], Vec zero[4]) {
    const Layer *t = &task->layer;
    const char *given = ELEMENT(t->scale, (k / task->group * t->n + j) * 2, t->type);
    const Int bytes = 2 * NIBBLES * BYTES(t->type);
    /* The groups lie too far apart for the processor to follow. */
    for (Int at = 0; at < bytes; at += 64) __builtin_prefetch(given + bytes + at, 0, 2);
    float widened[2 * NIBBLES];
    const float *pairs = t->type == FLOAT32 ? (const float *)given : widened;
    if (t->type != FLOAT32) widen_row(widened, given, 2 * NIBBLES, t->type);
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

#if LANES == 16
/* The same for a row that is also given in digits, of which one is worth `unit`. */
OUTLINE void nibble_digits(const Grouped *task, const float *a, const Digits *row, float unit,
                           Int j, float *sums) {
    const char *b = (const char *)task->layer.b + j * task->layer.k / 2;
    const Bits lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    memset(sums, 0, sizeof(float) * NIBBLES);
    for (Int k = 0; k < task->layer.k; k += task->group) {
        Mask sum[4][DIGITS] = {0};
        Vec inputs = {0}, scale[4], zero[4];
        for (Int at = k; at < k + task->group; at += LANES) inputs += load(a + at);
        for (uint64_t at = k; at < k + task->group; at += 4, b += 4 * TWO) {
            fetch(b, 4096, 1), fetch(b + 64, 4096, 1);
            const Word *four = (const Word *)(row + at / 64) + at % 64 / 4;
            UNROLL for (int v = 0; v < 2; v++) {
                /* Each lane takes its column's byte from four rows. */
                Bits bytes = (lanes + v * LANES) * 0x01010101 + 0x60402000;
                __asm__("vpermi2b %2, %1, %0"
                        : "+v"(bytes) : "v"(((const Words *)b)[0]), "v"(((const Words *)b)[1]));
                UNROLL for (int d = 0; d < DIGITS; d++) {
                    Mask digits = (Mask)((Bits){0} + four[d * LANES]);
                    sum[v][d] = add_products(sum[v][d], (Mask)(bytes & 0x0f0f0f0f), digits);
                    sum[v + 2][d] = add_products(sum[v + 2][d], (Mask)(bytes & 0xf0f0f0f0), digits);
                }
            }
        }
        float all = sum_lanes(inputs);
        Vec total[4];
        UNROLL for (int v = 0; v < 4; v++)
            total[v] = from_digits(sum[v]) * (v < 2 ? unit : unit / 16) - 8 * all;
        scales_at(task, k, j, scale, zero);
        UNROLL for (int v = 0; v < 4; v++)
            store(sums + v * LANES, load(sums + v * LANES) + total[v] * scale[v] + all * zero[v]);
    }
}
#endif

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
    /* A row in digits takes less room than one of a does, and one block more. */
    float *sums = new_floats(rows * (NIBBLES + a_row) + FEW * (t.k + 64)), units[FEW] = {0};
    if (!sums) return NO_ROOM;
    float *a = sums + rows * NIBBLES, *digits = a + rows * a_row;
#define DIGITS_OF(r) (Digits *)(digits + (r) * (t.k + 64))
    Product p = {.a = a, .c = sums, .a_row = a_row, .a_col = 1, .c_row = NIBBLES};
    t.scale = 0;
    for (Int i = 0; i < t.m; i += rows) {
        p.m = MIN(rows, t.m - i);
        for (Int r = 0; r < p.m; r++)
            widen_row(a + r * a_row, ELEMENT(t.a, (i + r) * t.a_row, t.type), t.k, t.type);
#if LANES == 16
        for (Int r = 0; task->in_digits && t.k % 64 == 0 && p.m <= FEW && r < p.m; r++)
            units[r] = to_digits(a + r * a_row, t.k / 64, DIGITS_OF(r));
#endif
        for (Int j = first * NIBBLES; j < last * NIBBLES; j += NIBBLES) {
            /* The next block's pages are looked up together. */
            for (Int at = 0; at < t.k * TWO; at += 4096)
                __builtin_prefetch((const char *)t.b + (j + NIBBLES) * t.k / 2 + at, 0, 2);
            if (p.m > FEW) nibble_rows(task, p, j);
            for (Int r = 0; r < p.m; r++) {
                if (p.m <= FEW && !units[r]) nibble_row(task, a + r * a_row, j, sums + r * NIBBLES);
#if LANES == 16
                if (p.m <= FEW && units[r])
                    nibble_digits(task, a + r * a_row, DIGITS_OF(r), units[r], j, sums + r * NIBBLES);
#endif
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
