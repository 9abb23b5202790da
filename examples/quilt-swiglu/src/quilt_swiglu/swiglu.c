/* silu(gate) * up and its gradients, each in one pass over memory. */
#include <math.h>
#include <stdint.h>

void swiglu_forward(int64_t n, const float *gate, const float *up, float *out) {
    for (int64_t i = 0; i < n; i++)
        out[i] = gate[i] / (1.0f + expf(-gate[i])) * up[i];
}

void swiglu_backward(int64_t n, const float *grad, const float *gate, const float *up,
                     float *grad_gate, float *grad_up) {
    for (int64_t i = 0; i < n; i++) {
        float sigmoid = 1.0f / (1.0f + expf(-gate[i]));
        grad_gate[i] = grad[i] * up[i] * sigmoid * (1.0f + gate[i] * (1.0f - sigmoid));
        grad_up[i] = grad[i] * gate[i] * sigmoid;
    }
}
