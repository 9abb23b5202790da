"""Compile an unedited Hugging Face model, show what was built, and compare it with eager."""

import argparse
import statistics
import time

import torch
import transformers

import torchquilt as tq

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def load(offline):
    if not offline:
        try:
            return transformers.AutoModel.from_pretrained(MINILM, use_kernels=False)
        except OSError:
            print(f"{MINILM} cannot be downloaded, so this is its shape with random weights.")
    config = transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    return transformers.BertModel(config)


def seconds(model, tokens):
    start = time.perf_counter()
    model(input_ids=tokens).last_hidden_state.cpu()
    return time.perf_counter() - start


def print_regions(fast, runner, profile):
    print("region     time  fingerprint  static mask (S: used in place, c: copied in)")
    for row in profile:
        name = row["region"]
        code = fast.regions[name].fingerprint[:8] if name in fast.regions else ""
        mask = "".join("S" if static else "c" for static in runner.static_masks.get(name, ()))
        print(f"{name:<10} {row['share']:>4.0%}  {code:<11}  {mask}".rstrip())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", action="store_true", help="download nothing")
    parser.add_argument("--report", action="store_true", help="print all that explain() says")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load(args.offline).to(device).eval()
    batches = torch.randint(1000, 20000, (50, 1, 16), device=device)

    runner = tq.CUDAGraphRunner()
    fast = tq.compile(model, transforms=[tq.ShareRepeats(), tq.Inductor(), runner])
    start = sum(seconds(fast, tokens) for tokens in batches[:2])
    print(f"Traced, compiled and captured in {start:.1f} s on the {device}.\n")

    print_regions(fast, runner, tq.profile(fast, input_ids=batches[0]))

    difference = max(
        float((fast(input_ids=tokens)[0] - model(input_ids=tokens)[0]).abs().max())
        for tokens in batches[:5]
    )
    times = [(seconds(model, tokens), seconds(fast, tokens)) for tokens in batches]
    eager, ours = map(statistics.median, zip(*times, strict=True))
    print(f"\nLargest difference from eager: {difference:.1e}")
    print(f"Speed-up over eager: {eager / ours:.2f}x ({eager * 1e3:.2f} ms to {ours * 1e3:.2f} ms)")
    print(fast.stats)
    more = "Regions with one fingerprint share their code. Add --report to see all of explain()."
    print(f"\n{fast.explain() if args.report else more}")


if __name__ == "__main__":
    main()
