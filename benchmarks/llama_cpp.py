"""GPT-2 on llama.cpp with Q8_0 weights, in a process of its own.

It needs the ``gguf`` package, and llama.cpp installed with its headers and ``llama-cli`` on the
path, as conda-forge and ``cmake --install`` leave it.
"""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch

from benchmarks.workloads import Step, Workload

_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def installation() -> Path | None:
    """The folder with llama.cpp's ``bin``, ``include`` and ``lib``."""
    program = shutil.which("llama-cli")
    folder = program and Path(program).resolve().parent.parent
    return folder if folder and (folder / "include" / "llama.h").exists() else None


def generating_step(workload: Workload, installed: Path) -> Step:
    """What ``workload.step`` does. The build's instruction sets go in the workload's notes."""
    with tempfile.TemporaryDirectory() as folder:
        program, model = Path(folder, "decode"), Path(folder, "model.gguf")
        # With the older tags, the path holds for the libraries that these two load as well.
        path = f"-Wl,--disable-new-dtags,-rpath,{installed}/lib"
        libraries = [f"-L{installed}/lib", path, "-lllama", "-lggml"]
        source = [Path(__file__).with_suffix(".c"), f"-I{installed}/include"]
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O2", *source, "-o", program, *libraries], check=True)
        _write(workload.model, model)
        threads, pipe = str(torch.get_num_threads()), subprocess.PIPE
        child = subprocess.Popen([program, model, threads], stdin=pipe, stdout=pipe, text=True)
        sets = re.findall(r"(\w+) = 1", child.stdout.readline())
    workload.notes.append(f"llama.cpp was built with {', '.join(sets)}")
    turns = itertools.cycle(workload.turns)

    def generate() -> torch.Tensor:
        given = workload.inputs | next(turns)
        [tokens], wanted = given["input_ids"].tolist(), given["max_new_tokens"]
        print(wanted, len(tokens), *tokens, file=child.stdin, flush=True)
        for _ in range(wanted):
            tokens.append(int(child.stdout.readline()))
            if streamer := given.get("streamer"):
                streamer.put(tokens[-1])
        return torch.tensor([tokens])

    weakref.finalize(generate, child.communicate)
    return generate


def _write(model: Any, path: Path) -> None:
    import gguf

    config, writer, eight = (
        model.config,
        gguf.GGUFWriter(path, "gpt2"),
        gguf.GGMLQuantizationType.Q8_0,
    )
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for path_in_model, weight in model.transformer.named_parameters():
        layer, module, kind = re.fullmatch(r"(?:h\.(\d+)\.)?(.*)\.(\w+)", path_in_model).groups()
        name, values = f"{_NAMES[module]}.{kind}", weight.detach().float()
        if layer:
            name, values = f"blk.{layer}.{name}", values.t().contiguous()
        if values.ndim == 2 and module != "wpe":
            writer.add_tensor(name, gguf.quants.quantize(values.numpy(), eight), raw_dtype=eight)
        else:
            writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
