"""What stands in for the CUDA kernels that have no CPU kernel, or one that gives other results."""

import torch
from torch._decomp import decomposition_table

from tests.simulated_gpu import library, random_state

aten = torch.ops.aten


def for_op(op):
    """A function of ``op``'s arguments, on the CPU. A result of None is left as it is."""
    if op in _STAND_INS:
        return _STAND_INS[op]
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
    return op if has_kernel else decomposition_table.get(op, op)


def check_attention_seed(op, args):
    """torch reads the seed on the host outside a capture, and on the device inside one."""
    if op is aten._scaled_dot_product_efficient_attention_backward.default:
        seed, dropout = args[7], args[9]
        if dropout and seed.is_cuda != torch.cuda.is_current_stream_capturing():
            library.count_violation()
            raise RuntimeError(
                "Illegal memory access: of attention with dropout, either the forward or the "
                "backward was captured, but not both."
            )


class _Attention:
    """Attention in float32, whose dropout depends only on a seed and an offset."""

    def __init__(self, query, key, value, bias, dropout, state, causal, scale):
        self.group = query.shape[1] // key.shape[1]
        self.query, self.scale = query.float(), scale or query.shape[-1] ** -0.5
        self.key, self.value = (x.float().repeat_interleave(self.group, 1) for x in (key, value))
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if causal:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril()
            scores = scores.masked_fill(~visible, -torch.inf)
        self.weights, self.kept = aten._safe_softmax(scores, -1), 1
        if dropout:
            with random_state.drawing_from(*(int(number) for number in state)):
                self.kept = torch.dropout(scores.new_ones(scores.shape), dropout, True)

    def forward(self):
        return (self.weights * self.kept) @ self.value

    def backward(self, grad):
        """The gradients of the query, the key, the value and the bias."""
        grad = grad.float()
        of_weights = grad @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key = of_scores.mT @ self.query * self.scale
        of_value = (self.weights * self.kept).mT @ grad
        of_key, of_value = (x.unflatten(1, (-1, self.group)).sum(2) for x in (of_key, of_value))
        return of_scores @ self.key * self.scale, of_key, of_value, of_scores


def _new_state(dropout):
    """A seed and an offset, which the forward hands to the backward."""
    return torch.randint(2**62, (2,), device="cpu") if dropout else torch.zeros(2, device="cpu")


def _efficient(q, k, v, bias, needs_logsumexp, dropout=0, causal=False, scale=None):
    state = _new_state(dropout)
    return _Attention(q, k, v, bias, dropout, state, causal, scale).forward(), None, *state


def _efficient_backward(
    grad, q, k, v, bias, out, logsumexp, seed, offset, dropout, wanted, causal=False, scale=None
):
    return _Attention(q, k, v, bias, dropout, (seed, offset), causal, scale).backward(grad)


def _flash(q, k, v, dropout=0, causal=False, debug=False, scale=None):
    state = _new_state(dropout)
    return _Attention(q, k, v, None, dropout, state, causal, scale).forward(), *[None] * 5, state


def _flash_backward(grad, q, k, v, *others, scale=None):
    dropout, causal, state, _ = others[-4:]
    return _Attention(q, k, v, None, dropout, state, causal, scale).backward(grad)


def _in_float32(op):
    """On CUDA the statistics of a half-precision input are float32."""

    def widen(x):
        is_half = isinstance(x, torch.Tensor) and x.dtype in (torch.float16, torch.bfloat16)
        return x.float() if is_half else x

    return lambda *args: op(*map(widen, args))


def _softmax(op):
    return lambda x, dim, to_float: op(x.float() if to_float else x, dim, False)


def _softmax_backward(op):
    return lambda grad, output, dim, input_dtype: op(grad, output, dim, grad.dtype)


def _depthwise_convolution(x, weight, kernel_size, bias, stride, padding, dilation):
    return torch.conv2d(x, weight, bias, stride, padding, dilation, groups=x.shape[1])


def _int8_product(x, rows, scales):
    """CUDA's kernel gives float32 for any input, although its fake one says otherwise."""
    assert x.dtype is torch.float32
    return x @ rows.float().T * scales


def _pack_int4(pairs, tiles):
    """The sizes of CUDA's packing. Its order is private to the two kernels."""
    return pairs.contiguous().view(torch.int32).view(len(pairs) // 8, -1, 32, tiles // 2)


def _int4_product(x, packed, group, scales_and_middles):
    assert x.dtype is scales_and_middles.dtype is torch.bfloat16
    pairs = packed.view(torch.uint8).view(len(packed) * 8, -1)
    rounded = torch.stack([pairs >> 4, pairs & 15], 2).view(len(pairs), -1, group)
    scales, middles = scales_and_middles.transpose(0, 1).float().split(1, 2)
    return x.float() @ ((rounded.float() - 8) * scales + middles).flatten(1).T


_STAND_INS = {
    aten._weight_int8pack_mm.default: _int8_product,
    aten._convert_weight_to_int4pack.default: _pack_int4,
    aten._weight_int4pack_mm.default: _int4_product,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._conv_depthwise2d.default: _depthwise_convolution,
    **{op: _softmax(op) for op in (aten._softmax.default, aten._log_softmax.default)},
    **{
        op.default: _softmax_backward(op.default)
        for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
    **{
        op.default: _in_float32(op.default)
        for op in (aten.native_layer_norm, aten.native_layer_norm_backward)
    },
    **{
        op.default: decomposition_table[op.default]
        for op in (aten._fused_rms_norm, aten._fused_rms_norm_backward)
    },
}
