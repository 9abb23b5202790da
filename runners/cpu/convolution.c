/* Float32 two-dimensional convolution, channels last and ungrouped, as products over patches. */

typedef struct {
    Int y, x;
} Pair;

typedef struct {
    const float *image, *weight, *bias;
    float *out;
    Int batch, channels;
    Pair size;
    Int filters;
    Pair out_size, window, stride, padding, dilation;
} Convolution;

/* Copy what the window sees at one output pixel, with zeros for the padding. */
static void gather_patch(const Convolution *t, Int pixel, float *patch) {
    Int area = t->out_size.y * t->out_size.x, channels = t->channels;
    const float *image = t->image + pixel / area * t->size.y * t->size.x * channels;
    Int top = pixel % area / t->out_size.x * t->stride.y - t->padding.y;
    Int left = pixel % t->out_size.x * t->stride.x - t->padding.x;
    int whole = t->dilation.x == 1 && left >= 0 && left + t->window.x <= t->size.x;
    Int taps = whole ? t->window.x : 1, bytes = sizeof(float) * taps * channels;
    for (Int dy = 0; dy < t->window.y; dy++)
        for (Int dx = 0; dx < t->window.x; dx += taps, patch += taps * channels) {
            Int y = top + dy * t->dilation.y, x = left + dx * t->dilation.x;
            if (y < 0 || y >= t->size.y || x < 0 || x >= t->size.x)
                memset(patch, 0, bytes);
            else
                memcpy(patch, image + (y * t->size.x + x) * channels, bytes);
        }
}

/* An item is one panel of filters on one block of pixels. */
#define PIXELS 204

static const char *convolve_items(const void *task, Int first, Int last) {
    const Convolution *t = task;
    Int pixels = t->batch * t->out_size.y * t->out_size.x, panels = CEIL(t->filters, PANEL);
    Int depth = t->window.y * t->window.x * t->channels, padded = CEIL(depth, 32) * 32 + 16;
    int patches_are_pixels =
        depth == t->channels && t->stride.y * t->stride.x == 1 && !t->padding.y && !t->padding.x;
    float *patches = aligned_alloc(64, sizeof(float) * MIN(PIXELS, pixels) * padded);
    if (!patches) return "out of memory for convolution patches";
    for (Int item = first, end; item < last; item = end) {
        Int start = item / panels * panels, i = item / panels * PIXELS;
        end = MIN(last, start + panels);
        Product p = {
            .a = patches, .a_row = padded, .a_col = 1,
            .b = t->weight, .b_row = 1, .b_col = depth, .bias = t->bias,
            .c = t->out + i * t->filters, .c_row = t->filters,
            .m = MIN(PIXELS, pixels - i), .n = t->filters, .k = depth,
        };
        if (patches_are_pixels)
            p.a = t->image + i * depth, p.a_row = depth;
        else
            for (Int r = 0; r < p.m; r++) gather_patch(t, i + r, patches + r * padded);
        multiply(&p, (item - start) * PANEL, MIN(p.n, (end - start) * PANEL));
    }
    free(patches);
    return 0;
}

const char *tq_convolution(const Convolution *t) {
    Int pixels = t->batch * t->out_size.y * t->out_size.x;
    Int cost = (pixels + 8) * t->filters * t->window.y * t->window.x * t->channels;
    return share(convolve_items, t, CEIL(pixels, PIXELS) * CEIL(t->filters, PANEL), cost);
}
