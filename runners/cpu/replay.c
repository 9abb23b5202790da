/* The replay loop. This file includes the kernels, so that one compiler run builds everything. */

#include "vectors.c"
#include "dtypes.c"
#include "matmul.c"
#include "layer.c"
#include "streaming.c"
#include "digits.c"
#include "nibbles.c"
#include "broadcast.c"
#include "attention.c"
#include "convolution.c"
#include "dropout.c"
#include "pointwise.c"

typedef const char *(*Entry)(const int64_t *words);

/* Each launch is an entry, a count and that many words. A null entry ends the list. */
const char *tq_replay(const int64_t *list) {
    for (; list[0]; list += 2 + list[1]) {
        const char *error = ((Entry)list[0])(list + 2);
        if (error) return error;
    }
    return 0;
}
