"""Receive a compiled language model's bytes, and answer prompts with no tracing and no compiler.

python examples/ship_server.py [MODEL] | python examples/ship_client.py [MODEL]

MODEL only names the tokenizer. The weights and the compiled code are in the bytes.
"""

import sys

import torch
import transformers

import torchquilt as tq

REQUESTS = (
    ["The"],
    ["A quilt is made of"],
    ["Once upon a time", "The capital of France is", "One, two, three, four, five, six,"],
)


def main(name: str = "openai-community/gpt2") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    fast = tq.load(sys.stdin.buffer)  # this runs the server's code, so the server must be trusted

    for prompts in REQUESTS:
        request = tokenizer(prompts, padding=True, return_tensors="pt")
        request.update(max_new_tokens=12, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        tokens = fast.generate(**request)
        assert torch.equal(tokens, fast.original.generate(**request))
        print(*map(repr, tokenizer.batch_decode(tokens, skip_special_tokens=True)), sep="\n")
    print("equal to eager:", fast.stats)

    try:
        fast.generate(**{**request, "max_new_tokens": 1000})
    except tq.GuardError as error:
        print(error)


if __name__ == "__main__":
    main(*sys.argv[1:])
