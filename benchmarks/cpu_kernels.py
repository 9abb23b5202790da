"""The native library's kernels against torch's, and against oneDNN with and without packed weights.

Run ``python -m benchmarks.cpu_kernels``. Each product cycles through as many weights as a model of
its kind has, so that they come from the same level of memory. Ours is whichever kernel is chosen.
"""

import argparse
from collections.abc import Callable

import torch

from benchmarks.timing import interleave, speedup
from torchquilt.runners.cpu.driver import CpuDriver
from torchquilt.runners.cpu.operators import Operators

Steps = dict[str, Callable[[], object]]

#: Rows, inputs, outputs and the number of weights.
PRODUCTS = [
    (1, 128, 344, 40),
    (8, 128, 344, 140),
    (16, 384, 1536, 18),
    (160, 384, 1536, 18),
    (1024, 1024, 1024, 1),
]
#: The same, with a dtype: a layer of GPT-2, whose weights come from memory.
STREAMED = [
    (rows, 768, 3072, 36 if rows < 128 else 12, dtype)
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    for rows in (1, 20, 128)
]
#: Heads, queries, keys and width.
ATTENTION = [(4, 8, 8, 32), (12, 128, 128, 64), (8, 1, 2048, 128), (4, 2048, 2048, 64)]
#: Channels and the image's side, for a 3 × 3 window.
CONVOLUTIONS = [(64, 56), (512, 7)]


def replay(region: Callable[[], list[torch.Tensor]], expected: torch.Tensor) -> Callable[[], None]:
    """``region`` recorded, once its first result has been checked."""
    region.transparent = True
    recording = CpuDriver().record(region, [], expected.device, None)
    recording.replay()
    step = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    torch.testing.assert_close(recording.outputs[0], expected, rtol=step, atol=10 * step)
    return recording.replay


def product(
    rows: int, inputs: int, outputs: int, count: int, dtype: torch.dtype = torch.float32
) -> Steps:
    """Each way to apply ``count`` linear layers."""
    x, ours = torch.randn(rows, inputs, dtype=dtype), Operators()
    out, weight = x.new_empty(rows, outputs), torch.randn(outputs, inputs, dtype=dtype)
    weights = [weight.clone() for _ in range(count)]
    turned = [weight.T for weight in weights]
    steps = {
        "ours": replay(lambda: [ours.mm(x, w, out=out) for w in turned][-1:], x @ turned[-1]),
        "torch": lambda: [torch.mm(x, w, out=out) for w in turned],
    }
    mkldnn = torch.ops.mkldnn
    halves = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    if torch.backends.mkldnn.is_available() and (
        dtype not in halves or getattr(mkldnn, halves[dtype])()
    ):
        linear = mkldnn._linear_pointwise.default
        packed = [mkldnn._reorder_linear_weight(weight, rows) for weight in weights]
        steps["oneDNN"] = lambda: [linear(x, w, None, "none", [], "").shape for w in weights]
        steps["packed"] = lambda: [linear(x, w, None, "none", [], "").shape for w in packed]
    return steps


def attention(heads: int, queries: int, keys: int, width: int) -> Steps:
    """Both ways to attend."""
    q, k, v = torch.randn(1, heads, queries, width), *torch.randn(2, 1, heads, keys, width)
    plain = torch.nn.functional.scaled_dot_product_attention
    ours = replay(lambda: Operators().attention(q, k, v), plain(q, k, v))
    return {"ours": ours, "torch": lambda: plain(q, k, v)}


def convolution(channels: int, side: int) -> Steps:
    """Both ways to convolve."""
    image = torch.randn(1, side, side, channels).permute(0, 3, 1, 2)
    weight = torch.randn(channels, 3, 3, channels).permute(0, 3, 1, 2)
    args = (image, weight, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1)
    ours = replay(lambda: [Operators().convolution(*args)], torch.convolution(*args))
    return {"ours": ours, "torch": lambda: torch.convolution(*args)}


def main() -> None:
    """Print how many times faster our kernel is than each other one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contestant and case")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    kinds = {product: PRODUCTS + STREAMED, attention: ATTENTION, convolution: CONVOLUTIONS}
    for make, cases in kinds.items():
        for case in cases:
            timings = interleave(make(*case), seconds=options.seconds)
            ours = timings.pop("ours")
            ratios = (f"{name} {speedup(ours, other)}" for name, other in timings.items())
            print(f"{make.__name__}{case}: {ours.median * 1e3:.3f} ms; against", ", ".join(ratios))


if __name__ == "__main__":
    main()
