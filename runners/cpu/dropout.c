/* Float32 dropout with the very draws that torch makes, from its Mersenne Twister in bulk. */

#define WORDS 624
#define SHIFT 397

/* The start of what torch.Generator.get_state() returns on the CPU. */
typedef struct {
    uint64_t seed;
    int32_t left, seeded;
    uint64_t next, words[WORDS];
} Twister;

typedef struct {
    Twister *twister;
    const float *in;
    float *out;
    uint8_t *mask;
    Int count;
    double keep;
} Dropout;

INLINE Bits load_bits(const uint32_t *p) { return (Bits)load((const float *)p); }

/* The next WORDS words of the recurrence replace the last. `words` has room for twice as many. */
static void twist(uint32_t *words) {
    for (int i = 0; i < WORDS; i += LANES) {
        Bits y = (load_bits(words + i) & 0x80000000) | (load_bits(words + i + 1) & 0x7fffffff);
        Bits next = load_bits(words + i + SHIFT) ^ y >> 1 ^ (-(y & 1) & 0x9908b0df);
        store((float *)words + WORDS + i, (Vec)next);
    }
    memcpy(words, words + WORDS, sizeof *words * WORDS);
}

INLINE Bits temper(Bits y) {
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
}

/* Each element takes two words, high then low, and stays if their last 53 bits are under keep. */
const char *tq_dropout(const Dropout *t) {
    typedef uint8_t Bytes __attribute__((vector_size(LANES)));
    uint32_t words[2 * WORDS], drawn[2 * WORDS] = {0};
    for (int i = 0; i < WORDS; i++) words[i] = t->twister->words[i];
    Int unused = t->twister->left - 1;
    uint64_t limit = ceil(t->keep * 0x1p53);
    uint32_t limit_high = limit >> 32, limit_low = limit;
    float scale = 1 / t->keep;
    for (Int start = 0; start < t->count; start += WORDS) {
        Int count = MIN(WORDS, t->count - start);
        for (Int have = 0, more; have < 2 * count; have += more, unused -= more) {
            if (!unused) twist(words), unused = WORDS;
            more = MIN(unused, 2 * count - have);
            memcpy(drawn + have, words + WORDS - unused, sizeof *words * more);
        }
        for (Int i = 0; i < count; i += LANES) {
            Bits a = load_bits(drawn + 2 * i), b = load_bits(drawn + 2 * i + LANES);
            Bits high = temper(PICK(a, b, EVEN)) & 0x1fffff, low = temper(PICK(a, b, ODD));
            Mask stays = -((high < limit_high) | ((high == limit_high) & (low < limit_low)));
            Int some = MIN(LANES, count - i);
            if (t->in) { /* Without it, only the mask is wanted. */
                Vec kept = load_some(t->in + start + i, some) * __builtin_convertvector(stays, Vec);
                store_some(t->out + start + i, kept * scale, some);
            }
            Bytes mask = __builtin_convertvector(stays, Bytes);
            if (some == LANES) memcpy(t->mask + start + i, &mask, LANES);
            else memcpy(t->mask + start + i, &mask, some);
        }
    }
    for (int i = 0; i < WORDS; i++) t->twister->words[i] = words[i];
    t->twister->left = unused + 1, t->twister->next = WORDS - unused;
    return 0;
}
