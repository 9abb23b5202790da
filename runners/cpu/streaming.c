/* Products that take the time of their weights' bytes: float32, bfloat16, float16 or int8. Each
   weight is read in place and widened in a register. Sums are float32.

   One thread draws most from memory if it follows several streams that lie far apart, and fetches
   them into the second cache, which can wait for more lines at once than the first. */

#define STREAMS 8
/* How far ahead of use weights are fetched into the second cache and into the first, in bytes. */
#define FAR 2048
#define NEAR 384
/* Rows of a that are widened at a time, and that then stay in the second cache. */
#define BAND 48

/* Some rows and columns of a product. The rows of a and sums are padded to whole vectors.
   `earlier` is laid out as sums is, and holds those of the chains that have ended. */
typedef struct {
    float *a, *sums, *earlier;
    const char *b;
    Int m, n, k, a_row, sums_row, type;
    Int stride; /* of b, in bytes, along the dimension that is not adjacent */
    Int apart;  /* the columns of each stream in dot products, and its rows in outer ones */
} Band;

/* End a chain. The sums start anew; after the last chain, they are those of all. */
OUTLINE void end_chain(const Band *p, int is_first, int is_last) {
    if (is_first && is_last) return;
    for (Int at = 0; at < p->m * p->sums_row; at += LANES) {
        Vec sum = load(p->sums + at) + (is_first ? (Vec){0} : load(p->earlier + at));
        store(p->earlier + at, sum), store(p->sums + at, is_last ? sum : (Vec){0});
    }
}

/* The second fetch pays where many instructions wait on each line, and they wait but once. */
INLINE void fetch(const char *now, Int far, const int twice) {
    __builtin_prefetch(now + far, 0, 2);
    if (twice) __builtin_prefetch(now + NEAR, 0, 3);
}

/* Vector v of a run of weights. Two of bfloat16 are read at once, and parted into the even and the
   odd ones, which takes half the instructions. */
INLINE Vec weights_at(const char *run, const int v, const int type) {
    if (type != BFLOAT16) return widen(ELEMENT(run, v * LANES, type), type);
    Bits pairs = ((const Words *)run)[v / 2];
    return (Vec)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
}

/* Put n floats in that order, or take them back out of it. */
OUTLINE void part_pairs(float *row, Int n, int back) {
    for (; n > 0; n -= 2 * LANES, row += 2 * LANES) {
        Vec x = load(row), y = load(row + LANES);
        store(row, back ? PICK(x, y, ZIP_LOW) : PICK(x, y, EVEN));
        store(row + LANES, back ? PICK(x, y, ZIP_HIGH) : PICK(x, y, ODD));
    }
}

/* The weights that a dot product takes at a time: a cache line, but at most four vectors. */
#define RUN(type) MIN(64 / BYTES(type), 4 * LANES)

/* The columns of each stream, with up to an eighth to spare. Streams that lie whole pages apart come
   to new pages together, so the processor looks those up at once, and not one after another. */
static Int columns_apart(Int n, Int stride) {
    const Int least = CEIL(n, STREAMS), unit = 4096 >> __builtin_ctzll(stride | 4096);
    const Int whole = CEIL(least, unit) * unit;
    return 8 * whole <= 9 * least ? whole : least;
}

/* rows by `columns` dot products over the whole runs, with column j of each of b's STREAMS parts
   from `part` on. Any column past b's end repeats the last. */
INLINE void stream_dot_tile(const Band *p, const int rows, const int columns, Int i, Int j,
                            int part, const int type) {
    const Int apart = p->apart, a_row = p->a_row;
    const int run = RUN(type), vectors = run / LANES;
    const char *b[STREAMS];
    UNROLL for (int c = 0; c < columns; c++)
        b[c] = p->b + MIN((part + c) * apart + j, p->n - 1) * p->stride;
    Vec sum[DOT_ROWS * 4];
    UNROLL for (int t = 0; t < rows * columns; t++) sum[t] = (Vec){0};
    const float *a = p->a + i * a_row;
    for (Int k = 0, depth = p->k; k + run <= depth; k += run) {
        UNROLL for (int c = 0; c < columns; c++)
            fetch(ELEMENT(b[c], k, type), FAR, rows == 1 && type != FLOAT32);
        UNROLL for (int v = 0; v < vectors; v++) UNROLL for (int c = 0; c < columns; c++) {
            Vec column = weights_at(ELEMENT(b[c], k, type), v, type);
            UNROLL for (int r = 0; r < rows; r++)
                sum[r * columns + c] += load(a + r * a_row + k + v * LANES) * column;
        }
    }
    float sums[DOT_ROWS * 4 + LANES];
    sum_rows(sum, rows * columns / 4, sums);
    UNROLL for (int t = 0; t < rows * columns; t++)
        p->sums[(i + t / columns) * p->sums_row + (part + t % columns) * apart + j] = sums[t];
}

INLINE void stream_dots(const Band *p, const int type) {
    for (Int j = 0; j < p->apart; j++) {
        Int tiled = p->m - p->m % DOT_ROWS;
        for (int part = 0; part < STREAMS; part += 4)
            for (Int i = 0; i < tiled; i += DOT_ROWS)
                stream_dot_tile(p, DOT_ROWS, 4, i, j, part, type);
        for (Int i = tiled; i < p->m; i++) stream_dot_tile(p, 1, STREAMS, i, j, 0, type);
    }
}

/* Add what the dot products have past their whole runs. */
OUTLINE void dot_edge(const Band *p) {
    for (Int k = p->k - p->k % RUN(p->type); k < p->k; k += LANES)
        for (Int j = 0; j < p->n; j++) {
            Vec column = widen_some(ELEMENT(p->b + j * p->stride, k, p->type), p->k - k, p->type);
            for (Int i = 0; i < p->m; i++)
                p->sums[i * p->sums_row + j] += sum_lanes(load(p->a + i * p->a_row + k) * column);
        }
}

/* For a b that runs along n. Half the registers hold two vectors of each of HELD rows of it. */
#define HELD (LANES == 16 ? 8 : 4)
#define TWO (2 * LANES)
INLINE void add_outers(float *sums, Int sums_row, uint32_t factors[][HELD], const Vec *tile,
                       const int rows, const int paired) {
    Vec sum[6];
    UNROLL for (int t = 0; t < 2 * rows; t++) sum[t] = load(sums + t / 2 * sums_row + t % 2 * LANES);
    UNROLL for (int s = 0; s < HELD; s++) UNROLL for (int t = 0; t < 2 * rows; t++) {
        Vec factor = (Vec)((Bits){0} + factors[t / 2][s]);
        sum[t] = multiply_add(sum[t], factor, tile[2 * s + t % 2], paired);
    }
    UNROLL for (int t = 0; t < 2 * rows; t++) store(sums + t / 2 * sums_row + t % 2 * LANES, sum[t]);
}

/* One chain: the rows of each stream from k up to end. */
INLINE void stream_outers(const Band *p, const Int m, Int k, Int end, const int type,
                          const int paired) {
    const Int n = p->n - p->n % TWO, apart = p->apart;
    const Int stride = p->stride, between = apart * stride, sums_row = p->sums_row;
    /* Where b's rows are not adjacent, what comes next lies some whole rows on. */
    const Int row = p->n * BYTES(type) << paired;
    const Int far = !paired && stride == row ? FAR : (stride << paired) * CEIL(FAR, row);
    float *const all = p->sums;
    for (; k < end; k += 1 + paired) {
        uint32_t factors[BAND][HELD];
        for (Int i = 0; i < m; i++) UNROLL for (int s = 0; s < HELD; s++) {
            const Word *a = (const Word *)p->a + i * p->a_row + s * apart + k;
            factors[i][s] = paired ? a[0] >> 16 | a[1] : a[0];
        }
        const char *b = p->b + k * stride;
        for (Int j = 0; j < n; j += TWO, b += TWO * BYTES(type)) {
            Vec tile[2 * HELD];
            /* Told nothing of these two, a compiler keeps one set of offsets for both. */
            const char *ahead = b + far;
            if (type == FLOAT32) __asm__("" : "+r"(ahead), "+r"(b));
            UNROLL for (int t = 0; t < 2 * HELD; t++) {
                const char *run = b + t / 2 * between;
                if (paired) fetch(run + t % 2 * stride, far, 1);
                else if (type != FLOAT32 && t % 2 == 0) fetch(run, far, 1);
                else if (type == FLOAT32 && t % 2 * LANES % 16 == 0)
                    __builtin_prefetch(ahead + t / 2 * between + t % 2 * 64, 0, 2);
                tile[t] = weights_at(run, t % 2, type);
                if (paired)
                    tile[t] = (Vec)((Bits)tile[t] >> 16 | (Bits)weights_at(run + stride, t % 2, type));
            }
            Int i = 0;
            /* Products of pairs take so long that two sums alone leave the multipliers waiting. */
            for (; paired && i + 3 <= m; i += 3)
                add_outers(all + i * sums_row + j, sums_row, factors + i, tile, 3, paired);
            for (; i < m; i++)
                add_outers(all + i * sums_row + j, sums_row, factors + i, tile, 1, paired);
        }
    }
}

/* Put the sums in order, and add the rows and columns of b that make no whole tile. */
OUTLINE void outer_edge(const Band *p, Int held) {
    Int rows = p->k - p->k % held, columns = p->n - p->n % TWO;
    for (Int i = 0; p->type == BFLOAT16 && i < p->m; i++)
        part_pairs(p->sums + i * p->sums_row, columns, 1);
    for (Int j = rows < p->k ? 0 : columns; j < p->n; j += LANES)
        for (Int k = j < columns ? rows : 0; k < p->k;) {
            Vec chain[BAND];
            for (Int i = 0; i < p->m; i++) chain[i] = (Vec){0};
            for (Int end = MIN(p->k, k + CHAIN); k < end; k++) {
                Vec line = widen_some(ELEMENT(p->b + k * p->stride, j, p->type), p->n - j, p->type);
                for (Int i = 0; i < p->m; i++) chain[i] += p->a[i * p->a_row + k] * line;
            }
            float *sums = p->sums + j;
            for (Int i = 0; i < p->m; i++, sums += p->sums_row) store(sums, load(sums) + chain[i]);
        }
}

/* For a b that runs along k, as a linear layer's weight does. Each lane holds a chain, and that
   may be longer than others, since each new one breaks the streams. */
OUTLINE void dot_band(const Band *whole) {
    const Int deep = 4 * CHAIN * LANES;
    for (Int k = 0; k < whole->k; k += deep) {
        Band p = *whole;
        p.a += k, p.b = ELEMENT(p.b, k, p.type), p.k = MIN(deep, p.k - k);
        if (p.type == FLOAT32) stream_dots(&p, FLOAT32);
        if (p.type == BFLOAT16) stream_dots(&p, BFLOAT16);
        if (p.type == FLOAT16) stream_dots(&p, FLOAT16);
        if (p.type == INT8) stream_dots(&p, INT8);
        dot_edge(&p);
        end_chain(&p, k == 0, k + deep >= whole->k);
    }
}

OUTLINE void outer_chain(const Band *p, Int k, Int end, int paired) {
#if LANES == 16
    if (paired) return stream_outers(p, p->m, k, end, BFLOAT16, 1);
#endif
#define OUTERS(T)                                                                                 \
    if (p->type == T)                                                                             \
        p->m == 1 ? stream_outers(p, 1, k, end, T, 0) : stream_outers(p, p->m, k, end, T, 0);
    OUTERS(FLOAT32) OUTERS(BFLOAT16) OUTERS(FLOAT16)
}

static void outer_band(Band p, int paired) {
    const Int chain = CHAIN / HELD << paired;
    p.apart = p.k / (HELD << paired) << paired;
    memset(p.sums, 0, sizeof(float) * p.m * p.sums_row);
    for (Int k = 0; k < p.apart; k += chain) {
        outer_chain(&p, k, MIN(p.apart, k + chain), paired);
        end_chain(&p, k == 0, k + chain >= p.apart);
    }
    outer_edge(&p, HELD << paired);
}

OUTLINE void stream_band(const Band *p, int along_k) { along_k ? dot_band(p) : outer_band(*p, 0); }

typedef void (*Multiply)(const Band *p, int along_k);
typedef struct {
    const Layer *layer;
    Multiply multiply;
} Streamed;

/* An item is PANEL columns. */
static const char *stream_items(const void *given, Int first, Int last) {
    const Streamed *task = given;
    const Layer *t = task->layer;
    const Int rows = MIN(BAND, t->m), end = MIN(t->n, last * PANEL), along_k = t->b_row == 1;
    /* Outer products of many rows go over few columns at a time, to keep their sums in the cache. */
    const Int width = MIN(last - first, along_k ? 8192 / PANEL : CEIL(6144 / PANEL, rows)) * PANEL;
    /* An odd number of vectors keeps the rows out of each other's sets in the cache. */
    Band p = {.k = t->k, .a_row = (CEIL(t->k, LANES) | 1) * LANES};
    p.sums_row = (CEIL(width + (along_k ? width / 8 + 2 * STREAMS : 0), 16) | 1) * 16;
    if (!(p.a = new_floats(rows * (p.a_row + 2 * p.sums_row)))) return NO_ROOM;
    p.sums = p.a + rows * p.a_row, p.earlier = p.sums + rows * p.sums_row, p.type = t->b_type;
    p.stride = (along_k ? t->b_col : t->b_row) * BYTES(p.type);
    for (Int i = 0; i < t->m; i += rows) {
        p.m = MIN(rows, t->m - i);
        for (Int r = 0; r < p.m; r++) {
            float *row = p.a + r * p.a_row;
            widen_row(row, ELEMENT(t->a, (i + r) * t->a_row, t->type), p.k, t->type);
            if (along_k && p.type == BFLOAT16) part_pairs(row, p.k - p.k % RUN(BFLOAT16), 0);
        }
        for (Int j = first * PANEL; j < end; j += width) {
            p.n = MIN(width, end - j), p.b = ELEMENT(t->b, j * t->b_col, p.type);
            p.apart = columns_apart(p.n, p.stride);
            task->multiply(&p, along_k);
            for (Int r = 0; r < p.m; r++) finish_row(t, p.sums + r * p.sums_row, i + r, j, p.n);
        }
    }
    free(p.a);
    return 0;
}

static const char *stream(const Layer *t, Multiply multiply) {
    Int cost = (t->m + 4) * t->n * t->k;
    return share(stream_items, &(Streamed){t, multiply}, CEIL(t->n, PANEL), cost);
}

/* One of b's strides is 1: for int8, b_row. */
const char *tq_stream(const Layer *t) { return stream(t, stream_band); }

#if LANES == 16
static void stream_pairs(const Band *p, int along_k) { outer_band(*p, 1); }

/* The same for bfloat16, two rows of b at a time, with AVX512-BF16. b_col is 1, and b_row is not. */
const char *tq_stream_pairs(const Layer *t) { return stream(t, stream_pairs); }
#endif
