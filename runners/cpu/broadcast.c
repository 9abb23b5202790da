/* Linear layers of many rows, which take the time of their arithmetic.

   The activations are transposed, so that a vector holds one input of LANES rows. Each weight is
   then broadcast from where it lies, and a row of weights is read from its start to its end: no
   weight is ever rearranged. A word is one float32, or two bfloat16 where the processor multiplies
   those in pairs. Other weights are widened first, ROWS rows of them at a time. */

/* TALL rows by DEEP words of activations stay in the second cache, and the sums of WIDE columns. */
#define TALL 128
#define DEEP (LANES == 16 ? 768 : 256)
#define STRIP 48
#define WIDE (4 * STRIP)
#define SUMS_ROW (TALL + LANES)

typedef struct {
    const Layer *layer;
    int paired;
} Broadcast;

typedef struct {
    const float *a;    /* `words` lines of as many vectors as the tile has */
    const char *b;     /* ROWS rows of words, `stride` bytes apart */
    const char *ahead; /* the next tile's weights as they lie: `pace` bytes for 16 words */
    float *sums;
    Int words, stride, ahead_stride, pace, adds;
} Tile;

/* Add one chain of words, from `first` on, to the sums. */
INLINE void broadcast_tile(const Tile *t, Int first, const int vecs, const int paired) {
    Vec sum[ROWS][VECS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vecs; v++) sum[r][v] = (Vec){0};
    const float *a = t->a + first * vecs * LANES;
    const char *b = t->b + 4 * first, *ahead = t->ahead + first / 16 * t->pace;
    const Int stride = t->stride;
    for (Int left = MIN(CHAIN, t->words - first); left > 0; left -= 16, ahead += t->pace) {
        UNROLL for (int r = 0; r < ROWS; r++) __builtin_prefetch(ahead + r * t->ahead_stride, 0, 2);
        for (const char *end = b + 4 * MIN(16, left); b < end; b += 4, a += vecs * LANES) {
            Vec line[VECS];
            UNROLL for (int v = 0; v < vecs; v++) line[v] = load(a + v * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) {
                Vec weight = (Vec)((Bits){0} + *(const Word *)(b + r * stride));
                UNROLL for (int v = 0; v < vecs; v++)
                    sum[r][v] = multiply_add(sum[r][v], line[v], weight, paired);
            }
        }
    }
    float *const sums = t->sums;
    if (t->adds || first) UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vecs; v++)
        sum[r][v] += load(sums + r * SUMS_ROW + v * LANES);
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < vecs; v++)
        store(sums + r * SUMS_ROW + v * LANES, sum[r][v]);
}

/* ROWS columns of all the rows, which fill `vectors` vectors. */
OUTLINE void broadcast_rows(Tile t, Int vectors, int paired) {
    for (; vectors > 0; vectors -= VECS, t.a += t.words * PANEL, t.sums += PANEL) {
#define TILE_OF(vecs)                                                                             \
    for (Int k = 0; MIN(VECS, vectors) == vecs && k < t.words; k += CHAIN)                        \
        LANES == 16 && paired ? broadcast_tile(&t, k, vecs, 1) : broadcast_tile(&t, k, vecs, 0);
        TILE_OF(1) TILE_OF(2)
#if VECS == 4
        TILE_OF(3) TILE_OF(4)
#endif
    }
}

/* Transpose `words` words from word k on, of `rows` rows from row i on, into panels of lines. */
OUTLINE void turn_rows(const Broadcast *task, Int i, Int rows, Int k, Int words, float *to) {
    const Layer *t = task->layer;
    const Int type = task->paired ? FLOAT32 : t->type, stride = t->a_row * BYTES(t->type);
    for (Int r = 0; r < rows; r += LANES) {
        Int panel = r - r % PANEL, line = MIN(PANEL, CEIL(rows - panel, LANES) * LANES);
        for (Int w = 0; w < words; w += LANES) {
            const char *from = ELEMENT(t->a, k + w, type) + (i + r) * stride;
            Vec block[LANES], edge[LANES];
            if (type != FLOAT32 || r + LANES > rows || w + LANES > words) {
                for (int c = 0; c < LANES; c++)
                    edge[c] = r + c < rows ? widen_some(from + c * stride, words - w, type) : (Vec){0};
                UNROLL for (int c = 0; c < LANES; c++) block[c] = edge[c];
            } else {
                UNROLL for (int c = 0; c < LANES; c++) {
                    __builtin_prefetch(from + (LANES + c) * stride, 0, 2);
                    block[c] = (Vec)(*(const Words *)(from + c * stride));
                }
            }
            transpose(block);
            float *lines = to + panel * words + w * line + r - panel;
            UNROLL for (int c = 0; c < LANES; c++)
                if (w + c < words) store(lines + c * line, block[c]);
        }
    }
}

/* Transpose the sums of `columns` columns back, and finish them. */
OUTLINE void turn_back(const Layer *t, const float *sums, Int i, Int rows, Int j, Int columns) {
    float lines[LANES][WIDE] __attribute__((aligned(64)));
    for (Int r = 0; r < rows; r += LANES) {
        for (Int c = 0; c < columns; c += LANES) {
            Vec block[LANES];
            UNROLL for (int v = 0; v < LANES; v++) block[v] = load(sums + (c + v) * SUMS_ROW + r);
            transpose(block);
            UNROLL for (int v = 0; v < LANES; v++) store(lines[v] + c, block[v]);
        }
        for (Int v = 0; v < MIN(LANES, rows - r); v++) finish_row(t, lines[v], i + r + v, j, columns);
    }
}

/* The sums of `columns` columns from j on, over `words` words from k on. `next` is where the
   weights that are wanted after these start. */
static void broadcast_columns(const Broadcast *task, Tile tile, Int i, Int rows, Int j,
                              Int columns, Int k, const char *next) {
    const Layer *t = task->layer;
    const Int type = task->paired ? FLOAT32 : t->b_type, stride = t->b_col * BYTES(t->b_type);
    float widened[ROWS][DEEP + LANES] __attribute__((aligned(64)));
    tile.ahead_stride = stride, tile.pace = 16 * BYTES(type), tile.adds = k > 0;
    for (Int c = 0; c < columns; c += ROWS, tile.sums += ROWS * SUMS_ROW) {
        const char *b = ELEMENT(t->b, k, type) + (j + c) * stride;
        tile.b = b, tile.stride = stride, tile.ahead = c + ROWS < columns ? b + ROWS * stride : next;
        if (type != FLOAT32 || c + ROWS > columns) {
            for (Int r = 0; r < ROWS; r++)
                widen_row(widened[r], b + MIN(r, columns - c - 1) * stride, tile.words, type);
            tile.b = (char *)widened, tile.stride = sizeof widened[0];
        }
        /* Each tile fetches the places of its share of the results. */
        for (Int r = c * rows / columns; !k && r < MIN(rows, (c + ROWS) * rows / columns); r++)
            for (Int at = 0; at < columns * BYTES(t->type); at += 64)
                __builtin_prefetch(ELEMENT(t->c, (i + r) * t->c_row + j, t->type) + at, 0, 2);
        broadcast_rows(tile, CEIL(rows, LANES), task->paired);
    }
}

/* An item is STRIP columns of TALL rows. */
static const char *broadcast_items(const void *given, Int first, Int last) {
    const Broadcast *task = given;
    const Layer *t = task->layer;
    const Int words = t->k >> task->paired, type = task->paired ? FLOAT32 : t->b_type;
    const Int deep = CEIL(CEIL(words, CEIL(words, DEEP)), 16) * 16, strips = CEIL(t->n, STRIP);
    const Int tall = CEIL(MIN(TALL, t->m), LANES) * LANES;
    float *sums = new_floats(WIDE * SUMS_ROW + tall * words), *turned = sums + WIDE * SUMS_ROW;
    if (!sums) return NO_ROOM;
    for (Int item = first; item < last; item += strips - item % strips) {
        Int i = item / strips * TALL, rows = MIN(TALL, t->m - i);
        Int end = MIN(t->n, (item % strips + last - item) * STRIP);
        for (Int k = 0; k < words; k += deep)
            turn_rows(task, i, rows, k, MIN(deep, words - k), turned + k * tall);
        for (Int j = item % strips * STRIP; j < end; j += WIDE) {
            Int columns = MIN(WIDE, end - j);
            for (Int k = 0; k < words; k += deep) {
                Tile tile = {.a = turned + k * tall, .sums = sums, .words = MIN(deep, words - k)};
                int more = k + deep < words;
                const char *next = ELEMENT(t->b, (more ? j : j + WIDE) * t->b_col, t->b_type);
                next = ELEMENT(next, more ? k + deep : 0, type);
                broadcast_columns(task, tile, i, rows, j, columns, k, next);
            }
            turn_back(t, sums, i, rows, j, columns);
        }
    }
    free(sums);
    return 0;
}

static const char *broadcast(const Layer *t, int paired) {
    Int items = CEIL(t->m, TALL) * CEIL(t->n, STRIP);
    return share(broadcast_items, &(Broadcast){t, paired}, items, (t->m + 8) * t->n * t->k);
}

/* b_row is 1. */
const char *tq_broadcast(const Layer *t) { return broadcast(t, 0); }

#if LANES == 16
/* The same for bfloat16 and an even k, on a processor with AVX512-BF16. */
const char *tq_broadcast_pairs(const Layer *t) { return broadcast(t, 1); }
#endif
