/* Float32 matrix products that read both operands in place, so no packed copy can go stale. */

/* A tile of sums fills most of the registers: ROWS by VECS vectors, or DOT_ROWS by 4 columns. */
#if LANES == 16
#define VECS 4
#define DOT_ROWS 4
#else
#define VECS 2
#define DOT_ROWS (LANES == 8 ? 3 : 2)
#endif
#define ROWS 6
#define PANEL (VECS * LANES)
/* Outer products use a panel of b, DEPTH by PANEL, on BLOCK rows of a. With under ROWS rows there
   is nothing to reuse, and b is read as SHALLOW streams. */
#define DEPTH 192
#define BLOCK 384
#define SHALLOW 8
/* Up to THIN rows, dot products cost less than transposing b. They take STRETCH of k over GROUP
   columns at a time, and fetch weights LEAD floats down each column ahead of use. */
#define THIN 96
#define STRETCH 512
#define GROUP 16
#define LEAD 512

/* c = a b + bias, with each operand's strides in elements. c's columns are adjacent. The bias may
   be null, or c itself; its columns are adjacent too. */
typedef struct {
    const float *a, *b, *bias;
    float *c;
    Int m, n, k, a_row, a_col, b_row, b_col, bias_row, c_row;
} Product;

typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));

/* The sum of each vector's lanes, for rows of four vectors. */
#if LANES == 8
/* Shuffles that cross the two halves of a vector are slow, so only the last step does. */
#define EVEN_BY_HALF 0, 2, 8, 10, 4, 6, 12, 14
#define ODD_BY_HALF 1, 3, 9, 11, 5, 7, 13, 15
INLINE Vec fold_halves(Vec a, Vec b) { return PICK(a, b, EVEN_BY_HALF) + PICK(a, b, ODD_BY_HALF); }
INLINE void sum_rows(Vec *sum, const int rows, float *sums) {
    UNROLL for (int t = 0; t < rows * 4; t += 4) {
        Vec v = fold_halves(fold_halves(sum[t], sum[t + 1]), fold_halves(sum[t + 2], sum[t + 3]));
        *(Four *)(sums + t) = (Four){v[0], v[1], v[2], v[3]} + (Four){v[4], v[5], v[6], v[7]};
    }
}
#else
INLINE void sum_rows(Vec *sum, const int rows, float *sums) {
    /* Written out, since compilers keep the sums in memory if these levels are a loop. */
#define FOLD(count)                                                                               \
    UNROLL for (int t = 0; t < count; t += 2) sum[t / 2] = fold(sum[t], sum[MIN(t + 1, count - 1)]);
    FOLD(rows * 4)
    FOLD(rows * 2)
    if (LANES > 4) FOLD(rows)
    if (LANES > 8) FOLD(CEIL(rows, 2))
    UNROLL for (int t = 0; t < rows * 4; t += LANES) store(sums + t, sum[t / LANES]);
}
#endif

/* rows by 4 dot products, for operands that both run along k. Each step also fetches weights from
   `ahead` and moves that on by 4 paces, so memory is busy for as long as the multipliers are. */
INLINE void dot_tile(const Product *p, const int rows, Int i, Int j, const float **ahead, Int pace,
                     const int fetches) {
    const float *b[4], *next = *ahead;
    UNROLL for (int c = 0; c < 4; c++) b[c] = p->b + (j + c) * p->b_col;
    Vec sum[DOT_ROWS * 4];
    UNROLL for (int t = 0; t < rows * 4; t++) sum[t] = (Vec){0};
    const float *a = p->a + i * p->a_row;
    Int k = 0, depth = p->k, a_row = p->a_row;
#define DOT_STEP(LOAD)                                                                            \
    Vec row[DOT_ROWS];                                                                            \
    UNROLL for (int r = 0; r < rows; r++) row[r] = LOAD(a + r * a_row + k);                       \
    UNROLL for (int c = 0; c < 4; c++) {                                                          \
        Vec column = LOAD(b[c] + k);                                                              \
        IN_REGISTER(column);                                                                      \
        UNROLL for (int r = 0; r < rows; r++) sum[r * 4 + c] += row[r] * column;                  \
    }
#define LOAD_REST(address) load_some(address, depth - k)
    for (; k + LANES <= depth; k += LANES) {
        UNROLL for (int c = 0; c < fetches; c++) __builtin_prefetch(next + c * pace);
        next += 4 * pace;
        DOT_STEP(load)
    }
    if (k < depth) { DOT_STEP(LOAD_REST) }
    *ahead = next;
    float sums[DOT_ROWS * 4 + LANES];
    sum_rows(sum, rows, sums);
    const float *bias = p->bias ? p->bias + i * p->bias_row + j : 0;
    float *c = p->c + i * p->c_row + j;
    UNROLL for (int r = 0; r < rows; r++) {
        Four four = *(Four *)(sums + r * 4);
        if (bias) four += *(const Four *)(bias + r * p->bias_row);
        *(Four *)(c + r * p->c_row) = four;
    }
}

/* Every row, for 4 columns. */
INLINE void dot_rows(const Product *p, Int j, const float **ahead, Int pace, const int fetches) {
    Int i = 0;
    /* A tile of one row leaves the multipliers waiting, so four rows go as two and two. */
    for (; i + DOT_ROWS <= p->m && (DOT_ROWS != 3 || p->m - i != 4); i += DOT_ROWS)
        dot_tile(p, DOT_ROWS, i, j, ahead, pace, fetches);
    if (DOT_ROWS > 2)
        for (; i + 2 <= p->m; i += 2) dot_tile(p, 2, i, j, ahead, pace, fetches);
    if (i < p->m) dot_tile(p, 1, i, j, ahead, pace, fetches);
}

/* Columns from first up to last, a multiple of 4 of them. Each row of weights is read once. */
OUTLINE void dot_columns(const Product *given, Int first, Int last) {
    /* Long rows go a stretch at a time over a group of columns, to keep a in the first cache. */
    Int stretches = CEIL(given->k, given->m > DOT_ROWS ? STRETCH : CHAIN * LANES);
    Int stretch = CEIL(CEIL(given->k, stretches), 16) * 16, group = stretches > 1 ? GROUP : 4;
    Int steps = CEIL(given->m, DOT_ROWS) * (given->k / LANES);
    Int pace = steps ? CEIL(given->k, steps) : 0, lead = group * CEIL(LEAD, given->k);
    for (; first < last; first += group) {
        Product p = *given;
        const float *ahead = p.b + (first + lead) * p.b_col;
        for (Int left = p.k; left > 0; left -= stretch, p.a += stretch, p.b += stretch) {
            p.k = MIN(stretch, left);
            for (Int j = first; j < MIN(last, first + group); j += 4)
                /* Four paces within a cache line need one fetch. */
                pace <= 4 ? dot_rows(&p, j, &ahead, pace, 1) : dot_rows(&p, j, &ahead, pace, 4);
            p.bias = p.c, p.bias_row = p.c_row;
        }
    }
}

/* rows by vecs vectors of outer products. The last vector has `tail` columns; b has them all. */
INLINE void outer_tile(const Product *p, const int rows, const int vecs, Int i, Int tail) {
    Vec sum[ROWS][VECS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vecs; v++) sum[r][v] = (Vec){0};
    const float *a = p->a + i * p->a_row, *b = p->b;
    Int a_row = p->a_row, a_col = p->a_col, b_row = p->b_row;
    for (Int k = p->k; k; k--, a += a_col, b += b_row) {
        Vec line[VECS];
        UNROLL for (int v = 0; v < vecs; v++) line[v] = load(b + v * LANES);
        if (rows < ROWS)
            UNROLL for (int v = 0; v < PANEL; v += 16) __builtin_prefetch(b + 2 * PANEL + v);
        UNROLL for (int r = 0; r < rows; r++) {
            Vec x = splat(a[r * a_row]);
            UNROLL for (int v = 0; v < vecs; v++) sum[r][v] += x * line[v];
        }
    }
    const float *bias = p->bias;
    Int bias_row = p->bias_row, c_row = p->c_row;
    float *c = p->c + i * c_row;
    if (bias) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) {
        const float *from = bias + (i + r) * bias_row + v * LANES;
        sum[r][v] += v < vecs - 1 ? load(from) : load_some(from, tail);
    }
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int v = 0; v < vecs - 1; v++) store(c + r * c_row + v * LANES, sum[r][v]);
        store_some(c + r * c_row + (vecs - 1) * LANES, sum[r][vecs - 1], tail);
    }
}

/* The part of b that is needed next: `count` runs of `length` floats, `stride` apart. */
typedef struct {
    const float *start;
    Int count, length, stride;
} Next;

INLINE void outer_rows(const Product *p, const int vecs, Next *next) {
    Int i = 0, tail = p->n - (vecs - 1) * LANES, quota = CEIL(next->count * ROWS, p->m);
    for (; i + ROWS <= p->m; i += ROWS) {
        for (Int run = MIN(quota, next->count); run; run--, next->count--) {
            for (Int at = 0; at < next->length; at += 16)
                __builtin_prefetch(next->start + at, 0, 2);
            next->start += next->stride;
        }
        outer_tile(p, ROWS, vecs, i, tail);
    }
    for (; i + 2 <= p->m; i += 2) outer_tile(p, 2, vecs, i, tail);
    if (i < p->m) outer_tile(p, 1, vecs, i, tail);
}

/* A product of at most PANEL columns, in which b's rows are adjacent and in whole vectors. */
OUTLINE void outer_panel(Product p, Next next) {
    while (p.n > 0) {
        Product part = p;
        if (p.n > PANEL - LANES) {
            outer_rows(&part, VECS, &next);
        } else if (VECS > 2 && p.n > LANES) {
            part.n = MIN(p.n, 2 * LANES);
            outer_rows(&part, 2, &next);
        } else {
            outer_rows(&part, 1, &next);
        }
        p.n -= part.n, p.b += part.n, p.c += part.n, p.bias += p.bias ? part.n : 0;
    }
}

/* Copy b, of at most PANEL columns, into rows of PANEL floats, padded to whole vectors by zeros. */
OUTLINE void pack_panel(const Product *p, float *panel) {
    const Int depth = p->k, b_row = p->b_row, b_col = p->b_col;
    if (b_col == 1) {
        for (Int k = 0, n = p->n; k < depth; k++)
            for (Int j = 0; j < n; j += LANES)
                store(panel + k * PANEL + j, load_some(p->b + k * b_row + j, MIN(LANES, n - j)));
        return;
    }
    for (Int j = 0; j < p->n; j += LANES) {
        const float *b = p->b + j * b_col;
        Int columns = MIN(LANES, p->n - j);
        for (Int k = 0; k < depth; k += LANES) {
            Vec block[LANES];
            Int some = MIN(LANES, depth - k);
            if (b_row == 1) {
                UNROLL for (int c = 0; c < LANES; c++)
                    block[c] = c < columns ? load_some(b + c * b_col + k, some) : (Vec){0};
                transpose(block);
                UNROLL for (int r = 0; r < LANES; r++) store(panel + (k + r) * PANEL + j, block[r]);
            } else {
                for (Int r = k; r < k + some; r++)
                    for (Int c = 0; c < LANES; c++)
                        panel[r * PANEL + j + c] = c < columns ? b[r * b_row + c * b_col] : 0;
            }
        }
    }
}

/* Columns from first up to last of a product with k > 0. first is a multiple of PANEL. */
OUTLINE void multiply(const Product *p, Int first, Int last) {
    if (p->m <= THIN && p->a_col == 1 && p->b_row == 1 && p->k >= 4 * p->m) {
        Int end = last - (last - first) % 4;
        dot_columns(p, first, end);
        first = end;
    }
    float panel[DEPTH * PANEL] __attribute__((aligned(64)));
    /* Walk b in the order that it lies in memory, unless a would then fall out of the cache. */
    int down = p->b_row == 1 && p->m * p->k <= 128 * 1024;
    int shallow = p->m < ROWS && !down && p->k <= CHAIN * SHALLOW;
    Int depth = shallow ? SHALLOW : CEIL(CEIL(p->k, CEIL(p->k, DEPTH)), 16) * 16;
    for (Int j = first, k = 0; j < last && k < p->k;) {
        Product part = *p;
        part.n = MIN(PANEL, last - j), part.k = MIN(depth, p->k - k);
        part.a += k * p->a_col, part.b += k * p->b_row + j * p->b_col, part.c += j;
        if (k) part.bias = part.c, part.bias_row = part.c_row;
        else if (part.bias) part.bias += j;
        if (p->b_col != 1 || part.n % LANES || (p->m > 2 * ROWS && p->b_row > PANEL)) {
            pack_panel(&part, panel);
            part.b = panel, part.b_row = PANEL;
        }
        if (down && (k += depth) >= p->k) k = 0, j += PANEL;
        if (!down && (j += PANEL) >= last) j = first, k += depth;
        Int columns = MIN(PANEL, last - j), rows = MIN(depth, p->k - k);
        Next next = {p->b + k * p->b_row + j * p->b_col, rows, columns, p->b_row};
        if (p->b_col != 1) next = (Next){next.start, columns, rows, p->b_col};
        if (rows <= 0 || columns <= 0) next.count = 0;
        outer_panel(part, next);
    }
}

typedef struct {
    Product product;
    Int batch, a_batch, b_batch, bias_batch, c_batch;
} Products;

/* An item is one panel of one block of rows of one product. */
static const char *multiply_items(const void *task, Int first, Int last) {
    const Products *all = task;
    Int panels = CEIL(all->product.n, PANEL), blocks = CEIL(all->product.m, BLOCK);
    Int rows = CEIL(CEIL(all->product.m, blocks), ROWS) * ROWS;
    for (Int item = first, end; item < last; item = end) {
        Int start = item / panels * panels, i = item / panels % blocks * rows;
        Int which = item / panels / blocks;
        end = MIN(last, start + panels);
        Product p = all->product;
        p.m = MIN(rows, p.m - i);
        p.a += which * all->a_batch + i * p.a_row, p.b += which * all->b_batch;
        p.c += which * all->c_batch + i * p.c_row;
        if (p.bias) p.bias += which * all->bias_batch + i * p.bias_row;
        multiply(&p, (item - start) * PANEL, MIN(p.n, (end - start) * PANEL));
    }
    return 0;
}

const char *tq_matmul(const Products *all) {
    const Product *p = &all->product;
    Int items = all->batch * CEIL(p->m, BLOCK) * CEIL(p->n, PANEL);
    /* Reading a weight from memory costs about as much as using it eight times. */
    return share(multiply_items, all, items, all->batch * (p->m + 8) * p->n * p->k);
}
