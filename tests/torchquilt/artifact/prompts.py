"""Seeded requests for ``generate``. As a script, it puts them to a saved model.

python -m tests.torchquilt.artifact.prompts FILE COUNT
"""

import random
import sys

import torch
from torch.testing import assert_close

import torchquilt as tq


def drawn(bounds, count, vocabulary, seed=0):
    """The corners of ``bounds``, and then ``count`` requests from inside them."""
    draw, longest = random.Random(seed), bounds.length - 1
    for rows in (1, bounds.batch):
        for prompt, new in (1, 3), (2, 2), (longest, 1), (longest - 2, 3):
            yield _request(draw, rows, 1, prompt, new, vocabulary)
    for _ in range(count):
        rows, prompt = draw.randint(1, bounds.batch), draw.randint(1, longest)
        copies = draw.choice([1, draw.randint(1, bounds.batch // rows)])
        new = draw.randint(1, min(6, bounds.length - prompt))
        yield _request(draw, rows, copies, prompt, new, vocabulary)


def _request(draw, rows, copies, prompt, new, vocabulary):
    tokens = torch.tensor([draw.choices(range(3, vocabulary), k=2 * prompt) for _ in range(rows)])
    tokens = draw.choice([tokens[:, ::2], tokens[:, prompt:].clone(), tokens[:, prompt:].int()])
    request = {"input_ids": tokens, "max_new_tokens": new, "pad_token_id": 0}
    if draw.random() < 0.8:
        mask = torch.ones(rows, prompt, dtype=draw.choice([torch.long, torch.int, torch.bool]))
        for row in range(rows if draw.random() < 0.7 else 0):
            mask[row, : draw.randrange(prompt)] = 0
        request["attention_mask"] = mask
    if draw.random() < 0.5:
        request |= {"do_sample": True, "num_return_sequences": copies}
    else:
        request |= {"do_sample": False, "num_beams": copies}
    return request, draw.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])


def check(fast, model, bounds, count, seed=0):
    """``fast`` gives ``model``'s tokens and logits for each request."""
    asked = {"return_dict_in_generate": True, "output_logits": True}
    for request, mode in drawn(bounds, count, model.config.vocab_size, seed):
        results = []
        for each in fast, model:
            torch.manual_seed(seed)
            with mode():
                moved = {k: v.to(model.device) for k, v in request.items() if torch.is_tensor(v)}
                results.append(each.generate(**request | moved, **asked))
        ours, eager = results
        assert ours.sequences.tolist() == eager.sequences.tolist(), request
        assert_close(ours.logits, eager.logits)


if __name__ == "__main__":
    torch.set_num_threads(1)
    loaded = tq.load(sys.argv[1])
    for declared in tq.read_manifest(sys.argv[1])["generate"]:
        check(loaded, loaded.original, tq.Generate(**declared), int(sys.argv[2]))
    print(loaded.stats)
