/* Float32 convolution by weights that were packed beforehand, with what follows it fused in.

   Images have their channels last. A weight is [filters / 16][window.y][window.x][channels][16],
   so a tile of sums reads it in order, from first to last. */

#include "vectors.c"

#define ROWS 6
#define VECS (LANES == 16 ? 4 : 2)
#define PANEL (VECS * LANES)
#define PACKED 16
/* A block of pixels holds about this many floats, which stay in the second cache. */
#define BLOCK (48 * 1024)
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    Int y, x;
} Pair;

/* out = relu(image * weight + bias + residual). The bias and the residual may be null.
   With `winograd`, the weight is that of a 3 by 3 window, transformed to 4 by 4. */
typedef struct {
    const float *image, *weight, *bias, *residual;
    float *out;
    Int batch;
    Pair size;
    Int channels;
    Pair out_size;
    Int filters;
    Pair window, stride, padding, dilation;
    Int relu, winograd;
} Convolution;

/* Rows times at most PANEL filters. A row is `runs` runs of `length` floats, each anywhere. */
typedef struct {
    const float **rows;
    Int count, runs, length;
    /* `next` is read after `weight`. In both, the weights of 16 filters take a `block`. */
    const float *weight, *next;
    Int block, filters;
    const float *bias, *residual;
    float *out;
    Int out_row, relu;
} Panel;

INLINE Vec finish(Vec sum, const float *residual, Int at, Int relu) {
    if (residual) sum += load(residual + at);
    return relu ? choose(sum < 0, (Vec){0}, sum) : sum; /* NaN stays */
}

/* `some` rows from i on, in a tile of `rows`. Each step fetches `pace` of the next weights. */
INLINE void tile(const Panel *p, const int rows, const int vecs, Int i, Int some, const float *next,
                 Int pace) {
    const float *b = p->weight, *residual = p->residual;
    const Int block = p->block, out_row = p->out_row, relu = p->relu;
    float *out = p->out;
    Vec sum[ROWS][VECS];
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) {
        sum[r][v] = (Vec){0};
        if (v * LANES % 16) continue;
        __builtin_prefetch(out + (i + r) * out_row + v * LANES, 1, 2);
        if (residual) __builtin_prefetch(residual + (i + r) * out_row + v * LANES, 0, 2);
    }
    /* The sums of the chains that have ended. They must not take registers from the others. */
    volatile Vec earlier[ROWS][VECS];
    Int ended = 0;
    for (Int run = 0, k = 0, terms = 0; run < p->runs;) {
        if (terms >= CHAIN) {
            UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++) {
                earlier[r][v] = ended ? earlier[r][v] + sum[r][v] : sum[r][v];
                sum[r][v] = (Vec){0};
            }
            ended = 1, terms = 0;
        }
        const float *a[ROWS];
        UNROLL for (int r = 0; r < rows; r++)
            a[r] = p->rows[(i + MIN(r, some - 1)) * p->runs + run];
        const Int end = MIN(p->length, k + CHAIN);
        for (terms += end - k; k < end; k++, b += PACKED, next += pace) {
            Vec line[VECS];
            UNROLL for (int v = 0; v < vecs; v++) {
                line[v] = load(b + v * LANES / PACKED * block + v * LANES % PACKED);
                if (v * LANES % PACKED == 0) __builtin_prefetch(next + v * block, 0, 2);
            }
            UNROLL for (int r = 0; r < rows; r++) {
                Vec x = splat(a[r][k]);
                UNROLL for (int v = 0; v < vecs; v++) sum[r][v] += x * line[v];
            }
        }
        if (k == p->length) run++, k = 0;
    }
    if (ended) UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vecs; v++)
        sum[r][v] += earlier[r][v];
    UNROLL for (int v = 0; v < vecs; v++) {
        Vec bias = p->bias ? load(p->bias + v * LANES) : (Vec){0};
        UNROLL for (int r = 0; r < rows; r++) {
            Int at = (i + r) * out_row + v * LANES;
            if (r < some) store(out + at, finish(sum[r][v] + bias, residual, at, relu));
        }
    }
}

OUTLINE void multiply(Panel p) {
    Int tiles = CEIL(p.count, ROWS), pace = CEIL(PACKED, tiles), depth = p.runs * p.length;
    while (p.filters > 0) {
        Int vecs = p.filters >= PANEL ? VECS : p.filters >= 2 * LANES ? 2 : 1;
        for (Int t = 0, i = 0, some; t < tiles; t++, i += some) {
            some = CEIL(p.count - i, tiles - t);
            Int step = t * pace < PACKED ? pace : 0;
            const float *next = step ? p.next + t * pace * depth : p.weight;
            if (vecs == VECS && some == ROWS) tile(&p, ROWS, VECS, i, ROWS, next, step);
            else if (vecs == VECS) tile(&p, ROWS - 1, VECS, i, some, next, step);
            else if (VECS > 2 && vecs == 2) tile(&p, ROWS, 2, i, some, next, step);
            else if (VECS > 2) tile(&p, ROWS, 1, i, some, next, step);
        }
        Int done = vecs * LANES;
        p.filters -= done, p.weight += done / PACKED * p.block, p.out += done;
        if (p.bias) p.bias += done;
        if (p.residual) p.residual += done;
    }
}

/* An item is one panel of filters on one of `blocks` equal blocks of the `count` rows. */
typedef struct {
    const Convolution *of;
    Int count, blocks, panels;
} Task;

/* Point at each row of a pixel's window. One that is not in the image as it is goes to `spare`. */
static float *find_window(const Convolution *t, Int pixel, const float **runs, float *spare) {
    Int area = t->out_size.y * t->out_size.x, channels = t->channels;
    const float *image = t->image + pixel / area * t->size.y * t->size.x * channels;
    Int top = pixel % area / t->out_size.x * t->stride.y - t->padding.y;
    Int left = pixel % t->out_size.x * t->stride.x - t->padding.x;
    int whole = t->dilation.x == 1 && left >= 0 && left + t->window.x <= t->size.x;
    for (Int dy = 0, y = top; dy < t->window.y; dy++, y += t->dilation.y) {
        int inside = y >= 0 && y < t->size.y;
        runs[dy] = whole && inside ? image + (y * t->size.x + left) * channels : spare;
        if (whole && inside) continue;
        for (Int dx = 0, x = left; dx < t->window.x; dx++, x += t->dilation.x, spare += channels)
            if (inside && x >= 0 && x < t->size.x)
                memcpy(spare, image + (y * t->size.x + x) * channels, sizeof(float) * channels);
            else
                memset(spare, 0, sizeof(float) * channels);
    }
    return spare;
}

static const char *direct_items(const void *given, Int first, Int last) {
    const Task *task = given;
    const Convolution *t = task->of;
    Int most = CEIL(task->count, task->blocks), runs = t->window.y;
    Int length = t->window.x * t->channels, depth = runs * length;
    const float **rows = malloc(most * (sizeof(float *) * runs + sizeof(float) * depth));
    if (!rows) return "out of memory for a convolution";
    for (Int item = first; item < last; item++) {
        Int block = item / task->panels, j = item % task->panels * PANEL;
        Int i = task->count * block / task->blocks, end = task->count * (block + 1) / task->blocks;
        float *spare = (float *)(rows + most * runs);
        if (item == first || !j)
            for (Int r = i; r < end; r++) spare = find_window(t, r, rows + (r - i) * runs, spare);
        multiply((Panel){
            .rows = rows, .count = end - i, .runs = runs, .length = length,
            .weight = t->weight + j * depth,
            .next = t->weight + (j + PANEL < t->filters ? j + PANEL : 0) * depth,
            .block = PACKED * depth, .filters = MIN(PANEL, t->filters - j),
            .bias = t->bias ? t->bias + j : 0,
            .residual = t->residual ? t->residual + i * t->filters + j : 0,
            .out = t->out + i * t->filters + j, .out_row = t->filters, .relu = t->relu,
        });
    }
    free(rows);
    return 0;
}

/* Winograd's F(2, 3) finds a square of 2 by 2 pixels with 16 products in place of 36. Each pixel
   still depends on its own window alone, and the transforms only add and subtract. */

typedef struct {
    Int image, y, x;
} Corner;

INLINE Corner corner_of(const Convolution *t, Int square) {
    Int across = CEIL(t->out_size.x, 2), area = across * CEIL(t->out_size.y, 2);
    return (Corner){square / area, square % area / across * 2, square % across * 2};
}

/* The 4 by 4 inputs of a square, transformed, as 16 rows that are `apart`. */
OUTLINE void transform_inputs(const Convolution *t, Corner at, const float *zeros, float *to,
                              Int apart) {
    const float *from[4][4];
    for (int r = 0; r < 4; r++)
        for (int c = 0; c < 4; c++) {
            Int y = at.y + r - t->padding.y, x = at.x + c - t->padding.x;
            int inside = y >= 0 && y < t->size.y && x >= 0 && x < t->size.x;
            Int pixel = (at.image * t->size.y + y) * t->size.x + x;
            from[r][c] = inside ? t->image + pixel * t->channels : zeros;
        }
    for (Int k = 0, channels = t->channels; k < channels; k += LANES) {
        Vec d[4][4];
        UNROLL for (int c = 0; c < 4; c++) {
            Vec d0 = load(from[0][c] + k), d1 = load(from[1][c] + k);
            Vec d2 = load(from[2][c] + k), d3 = load(from[3][c] + k);
            d[0][c] = d0 - d2, d[1][c] = d1 + d2, d[2][c] = d2 - d1, d[3][c] = d1 - d3;
        }
        UNROLL for (int r = 0; r < 4; r++) {
            float *row = to + 4 * r * apart + k;
            store(row, d[r][0] - d[r][2]), store(row + apart, d[r][1] + d[r][2]);
            store(row + 2 * apart, d[r][2] - d[r][1]), store(row + 3 * apart, d[r][1] - d[r][3]);
        }
    }
}

/* A square's pixels, for the panel of filters from j on, from 16 rows of sums that are `apart`. */
OUTLINE void transform_sums(const Convolution *t, Corner at, Int j, const float *sums, Int apart) {
    Int corner = ((at.image * t->out_size.y + at.y) * t->out_size.x + at.x) * t->filters;
    for (Int end = MIN(j + PANEL, t->filters); j < end; j += LANES, sums += LANES) {
        Vec m[2][4], bias = t->bias ? load(t->bias + j) : (Vec){0};
        UNROLL for (int c = 0; c < 4; c++) {
            Vec m1 = load(sums + (4 + c) * apart), m2 = load(sums + (8 + c) * apart);
            m[0][c] = load(sums + c * apart) + m1 + m2;
            m[1][c] = m1 - m2 - load(sums + (12 + c) * apart);
        }
        UNROLL for (int r = 0; r < 2; r++) UNROLL for (int c = 0; c < 2; c++) {
            if (at.y + r >= t->out_size.y || at.x + c >= t->out_size.x) continue;
            Vec sum = c ? m[r][1] - m[r][2] - m[r][3] : m[r][0] + m[r][1] + m[r][2];
            Int to = corner + (r * t->out_size.x + c) * t->filters + j;
            store(t->out + to, finish(sum + bias, t->residual, to, t->relu));
        }
    }
}

static const char *winograd_items(const void *given, Int first, Int last) {
    const Task *task = given;
    const Convolution *t = task->of;
    /* The extra lines keep rows that are read together out of each other's cache sets. */
    Int most = CEIL(task->count, task->blocks), channels = t->channels, depth = 16 * channels;
    Int inputs_apart = most * channels + 16, sums_apart = most * PANEL + 16;
    Int floats = 16 * (inputs_apart + sums_apart) + channels;
    float *inputs = aligned_alloc(64, sizeof(float) * floats + CEIL(most, 8) * 8 * sizeof(float *));
    if (!inputs) return "out of memory for a convolution";
    float *sums = inputs + 16 * inputs_apart, *zeros = sums + 16 * sums_apart;
    const float **rows = (const float **)(inputs + floats);
    memset(zeros, 0, sizeof(float) * channels);
    for (Int item = first; item < last; item++) {
        Int block = item / task->panels, j = item % task->panels * PANEL;
        Int i = task->count * block / task->blocks;
        Int count = task->count * (block + 1) / task->blocks - i;
        if (item == first || !j)
            for (Int r = 0; r < count; r++)
                transform_inputs(t, corner_of(t, i + r), zeros, inputs + r * channels,
                                 inputs_apart);
        for (Int at = 0; at < 16; at++) {
            const float *weight = t->weight + j * depth + at * channels * PACKED;
            const float *after = t->weight + (j + PANEL < t->filters ? j + PANEL : 0) * depth;
            for (Int r = 0; r < count; r++) rows[r] = inputs + at * inputs_apart + r * channels;
            multiply((Panel){
                .rows = rows, .count = count, .runs = 1, .length = channels,
                .weight = weight, .next = at < 15 ? weight + channels * PACKED : after,
                .block = PACKED * depth, .filters = MIN(PANEL, t->filters - j),
                .out = sums + at * sums_apart, .out_row = PANEL,
            });
        }
        for (Int r = 0; r < count; r++)
            transform_sums(t, corner_of(t, i + r), j, sums + r * PANEL, sums_apart);
    }
    free(inputs);
    return 0;
}

const char *tq_packed_convolution(const Convolution *t) {
    Int side = t->winograd ? 2 : 1, depth = t->window.y * t->window.x * t->channels;
    Int count = t->batch * CEIL(t->out_size.y, side) * CEIL(t->out_size.x, side);
    /* Each block reads all the weights, so it has enough rows to hide that. */
    Int most = t->winograd ? MAX(BLOCK / depth, depth < 4096 ? 30 : 54)
                           : MIN(MAX(BLOCK / depth, 100), 200);
    Task task = {t, count, CEIL(count, most), CEIL(t->filters, PANEL)};
    return share(t->winograd ? winograd_items : direct_items, &task, task.blocks * task.panels,
                 (count + 8) * t->filters * depth);
}
