"""Compile a language model for every request within bounds, and write it to standard output.

python examples/ship_server.py [MODEL] | python examples/ship_client.py [MODEL]
"""

import sys

import transformers

import torchquilt as tq


def main(name: str = "openai-community/gpt2") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    fast = tq.aot_compile(model, [tq.Generate(batch=4, length=512)])
    fast.save(sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
