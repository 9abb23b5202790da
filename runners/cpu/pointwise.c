/* Small copies and float32 arithmetic. Each result is rounded once, so it has torch's bits. */

#define DIMS 4

enum { COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, NEGATE };

/* Strides count bytes, outermost first. A null b stands for `number`. */
typedef struct {
    char *out;
    const char *a, *b;
    Int op, item, size[DIMS], out_by[DIMS], a_by[DIMS], b_by[DIMS];
    double number;
} Pointwise;

INLINE Vec apply(Int op, Vec a, Vec b) {
    switch (op) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    default: return -a;
    }
}

INLINE Vec operand(const char *p, Int by, Int i, Int some) {
    return by ? load_some((const float *)(p + i * by), some) : splat(*(const float *)p);
}

OUTLINE void pointwise_row(const Pointwise *t, char *out, const char *a, const char *b) {
    Int n = t->size[DIMS - 1], item = t->item, op = t->op;
    Int out_by = t->out_by[DIMS - 1], a_by = t->a_by[DIMS - 1], b_by = t->b_by[DIMS - 1];
    if (op != COPY) {
        Int step = out_by == 4 && (a_by | b_by | 4) == 4 ? LANES : 1;
        for (Int i = 0; i < n; i += step) {
            Int some = MIN(step, n - i);
            Vec result = apply(op, operand(a, a_by, i, some), operand(b, b_by, i, some));
            store_some((float *)(out + i * out_by), result, some);
        }
    } else if (out_by == item && a_by == item) {
        memcpy(out, a, n * item);
    } else if (item == 4) {
        for (Int i = 0; i < n; i++) memcpy(out + i * out_by, a + i * a_by, 4);
    } else {
        for (Int i = 0; i < n; i++) memcpy(out + i * out_by, a + i * a_by, item);
    }
}

#define AT(by) (i * t->by[0] + j * t->by[1] + k * t->by[2])

const char *tq_pointwise(const Pointwise *t) {
    float number = t->number;
    const char *b = t->b ? t->b : (const char *)&number;
    for (Int i = 0; i < t->size[0]; i++)
        for (Int j = 0; j < t->size[1]; j++)
            for (Int k = 0; k < t->size[2]; k++)
                pointwise_row(t, t->out + AT(out_by), t->a + AT(a_by), b + AT(b_by));
    return 0;
}
