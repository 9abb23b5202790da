/* Products with int8 weights on AVX512-VNNI, where widening each weight would take longer than
   reading it. A row of activations is scaled to whole numbers of up to 22 bits and a sign, and those
   are multiplied exactly, as three digits of base 256. A row that this would not hold well is left
   to the float kernel. */

#if LANES == 16

#define DIGITS 3
/* A block of a row: 64 activations. The one after the last holds what its sums start from. */
typedef struct {
    Mask digit[DIGITS];
} Digits;

/* Adds four products of an unsigned and a signed byte to each lane. */
INLINE Mask add_products(Mask sum, Mask unsigned_bytes, Mask signed_bytes) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
    return sum;
}

/* Join the sums that each digit gave. */
INLINE Vec from_digits(const Mask sums[DIGITS]) {
    Vec total = __builtin_convertvector(sums[DIGITS - 1], Vec);
    UNROLL for (int d = DIGITS - 2; d >= 0; d--)
        total = total * 256 + __builtin_convertvector(sums[d], Vec);
    return total;
}

/* Weights are made unsigned by adding 128, which flips their top bits. */
#define TOP_BITS ((Mask){0} + (int32_t)0x80808080)

/* Write `blocks` blocks of a row in digits, and return what a unit is worth. Returns 0 if the row is
   not finite, or so uneven that over a quarter of what is not zero would keep under 6 bits. */
OUTLINE float to_digits(const float *row, Int blocks, Digits *to) {
    Mask tops = {0}, faint = {0}, counted = {0};
    for (Int k = 0; k < 64 * blocks; k += LANES) {
        Mask size = (Mask)load(row + k) & 0x7fffffff;
        tops = (Mask)choose(size > tops, (Vec)size, (Vec)tops);
    }
    int exponent = 0;
    for (int lane = 0; lane < LANES; lane++)
        if (tops[lane] >> 23 > exponent) exponent = tops[lane] >> 23;
    if (exponent < 32 || exponent > 220) return 0;
    const float unit = ldexpf(1, exponent - 126 - 22), per_unit = 1 / unit, rounder = 0x1.8p23f;
    Mask offsets[DIGITS] = {0};
    for (Int block = 0; block < blocks; block++, to++) {
        UNROLL for (int v = 0; v < 4; v++, row += LANES) {
            Vec x = load(row);
            Mask whole = (Mask)(x * per_unit + rounder) - (Mask)splat(rounder);
            counted -= x != 0, faint -= (x != 0) & (whole > -64) & (whole < 64);
            /* Each digit is from -128 to 127. */
            Mask digits = (whole + 0x8080) ^ 0x8080;
            UNROLL for (int d = 0; d < DIGITS; d++)
                ((Quarters *)&to->digit[d])[v] = __builtin_convertvector(digits >> 8 * d, Quarters);
        }
        UNROLL for (int d = 0; d < DIGITS; d++)
            offsets[d] = add_products(offsets[d], TOP_BITS, to->digit[d]);
    }
    UNROLL for (int d = 0; d < DIGITS; d++) to->digit[d] = -offsets[d];
    return sum_lanes(__builtin_convertvector(4 * faint - counted, Vec)) > 0 ? 0 : unit;
}

/* One row's dot products with column j of each of b's STREAMS parts. */
INLINE void digit_tile(const Band *p, const Digits *row, float unit, float *to, Int j,
                       const int alone) {
    const Int apart = p->apart, blocks = p->k / 64;
    const char *b[STREAMS];
    Mask sum[STREAMS][DIGITS];
    UNROLL for (int c = 0; c < STREAMS; c++) {
        b[c] = p->b + MIN(c * apart + j, p->n - 1) * p->stride;
        UNROLL for (int d = 0; d < DIGITS; d++) sum[c][d] = row[blocks].digit[d];
    }
    for (Int k = 0; k < 64 * blocks; k += 64, row++)
        UNROLL for (int c = 0; c < STREAMS; c++) {
            fetch(b[c] + k, FAR, alone);
            Mask weights = (Mask)(*(const Words *)(b[c] + k)) ^ TOP_BITS;
            UNROLL for (int d = 0; d < DIGITS; d++)
                sum[c][d] = add_products(sum[c][d], weights, row->digit[d]);
        }
    Vec total[STREAMS];
    UNROLL for (int c = 0; c < STREAMS; c++) total[c] = from_digits(sum[c]);
    float sums[STREAMS + LANES];
    sum_rows(total, STREAMS / 4, sums);
    UNROLL for (int c = 0; c < STREAMS; c++) to[c * apart + j] = sums[c] * unit;
}

/* Fills in the band's sums, unless some row cannot be put in digits. */
static int digit_dots(const Band *p) {
    const Int blocks = p->k / 64;
    Digits *rows = (Digits *)new_floats(p->m * (blocks + 1) * DIGITS * LANES);
    float units[BAND];
    int held = rows != 0;
    for (Int i = 0; held && i < p->m; i++)
        held = 0 != (units[i] = to_digits(p->a + i * p->a_row, blocks, rows + i * (blocks + 1)));
    for (Int j = 0; held && j < p->apart; j++)
        if (p->m == 1)
            digit_tile(p, rows, units[0], p->sums, j, 1);
        else
            for (Int i = 0; i < p->m; i++)
                digit_tile(p, rows + i * (blocks + 1), units[i], p->sums + i * p->sums_row, j, 0);
    free(rows);
    if (held) dot_edge(p);
    return held;
}

static void stream_digits(const Band *p, int along_k) {
    if (!digit_dots(p)) stream_band(p, along_k);
}

/* As tq_stream, for int8 weights. */
const char *tq_digits(const Layer *t) { return stream(t, stream_digits); }

#endif
