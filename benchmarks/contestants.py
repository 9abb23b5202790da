"""The ways to run a workload: eager, torch's compilers, other runtimes, ours, and the floors."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import torchquilt as tq
from benchmarks import floors, gpu_by_hand, llama_cpp
from benchmarks.workloads import Step, Workload, decode_with

OURS, THEIRS, BY_HAND = "torchquilt", "reduce-overhead", "cuda-graph"
_USUAL = (tq.ShareRepeats, tq.Inductor, tq.CUDAGraphRunner)


class Unsupported(Exception):
    """This contestant cannot run this kind of workload."""


@dataclass
class Entry:
    """A contestant that is ready for its first call."""

    step: Step
    #: What must be in force while it compiles.
    compiling: Any = field(default_factory=contextlib.nullcontext)
    #: Our compiled model, whose counters are reported.
    compiled: Any = None
    #: Why its results cannot be compared with eager's, if they cannot.
    unchecked: str = ""
    #: Whether it rounds the weights, so that its distance from eager is reported and not judged.
    rounds: bool = False


def _ours(*passes: Callable[[], Any]) -> Callable[[Workload], Entry]:
    def prepare(workload: Workload) -> Entry:
        compiled = tq.compile(workload.own_model(), [make() for make in passes] or None)
        return Entry(workload.step(compiled), compiled=compiled)

    return prepare


def _quantized(bits: int) -> Callable[[Workload], Entry]:
    prepare = _ours(lambda: tq.QuantizeWeights(bits=bits), *_USUAL)

    def quantized(workload: Workload) -> Entry:
        if workload.kind == "train":
            raise Unsupported("it is for inference")
        return replace(prepare(workload), rounds=True)

    return quantized


def _torch_entry(workload: Workload, model: torch.nn.Module, **settings: Any) -> Entry:
    import torch._inductor.config

    # The contestants share code objects, and none may be left eager for that reason.
    torch._dynamo.config.recompile_limit = 256
    unchecked = "Inductor draws its own dropout masks" if workload.has_dropout else ""
    return Entry(workload.step(model), torch._inductor.config.patch(settings), unchecked=unchecked)


def _torch_compile(workload: Workload, mode: str | None = None, **options: Any) -> Entry:
    model = workload.own_model()
    # generate() calls forward, and would bypass a compiled wrapper around the model.
    model.forward = torch.compile(model.forward, mode=mode, options=options or None)
    return _torch_entry(workload, model, **options)


def _reduce_overhead(workload: Workload) -> Entry:
    if workload.kind != "generate":
        return _torch_compile(workload, THEIRS)
    # As transformers applies it. A compiled prefill would make the cache in a graph's own memory.
    model = workload.own_model()
    return _torch_entry(workload, decode_with(model, torch.compile(model.forward, mode=THEIRS)))


def _best(workload: Workload) -> Entry:
    return _torch_compile(workload, cpp_wrapper=True, freezing=workload.kind != "train")


def _torchao(workload: Workload) -> Entry:
    if workload.kind == "train" or not importlib.util.find_spec("torchao"):
        raise Unsupported("it is for inference, and needs torchao")
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = workload.own_model()
    # It rounds only nn.Linear, and GPT-2 has a class of its own.
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            linear = torch.nn.Linear(*layer.weight.shape, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, linear)
    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))
    # Its products become torch's 8-bit kernel only under freezing.
    model.forward = torch.compile(model.forward, options={"freezing": True})
    return replace(_torch_entry(workload, model, freezing=True), rounds=True)


def _llama_cpp(workload: Workload) -> Entry:
    is_gpt2 = workload.kind == "generate" and workload.model.config.model_type == "gpt2"
    if not is_gpt2 or len(tokens := workload.inputs["input_ids"]) > 1 or not tokens.is_cpu:
        raise Unsupported("it is measured on gpt2, with one prompt, on the CPU")
    if not (installed := llama_cpp.installation()) or not importlib.util.find_spec("gguf"):
        raise Unsupported("it needs llama.cpp and the gguf package")
    return Entry(llama_cpp.generating_step(workload, installed), rounds=True)


def _by_hand(workload: Workload) -> Entry:
    model = workload.own_model()
    for module in model.modules():
        if type(module).__name__ in workload.blocks:
            module.compile()
    return _torch_entry(workload, model)


class _Positional(torch.nn.Module):
    """A workload's forward as a function of its tensors alone, as exporters want it."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        if workload.kind != "forward":
            raise Unsupported("it runs one forward without gradients")
        self.model, self.given = workload.own_model(), workload.inputs
        self.names = [name for name, value in self.given.items() if torch.is_tensor(value)]
        self.eval()

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.given[name] for name in self.names)

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**{**self.given, **dict(zip(self.names, tensors, strict=True))})[0]


@torch.no_grad()
def _aot_inductor(workload: Workload) -> Entry:
    import torch._inductor

    model = _Positional(workload)
    tensors = model.tensors()
    with tempfile.TemporaryDirectory() as folder:
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(model, tensors),
            package_path=str(Path(folder, "model.pt2")),
            inductor_configs={"freezing": True},
        )
        loaded = torch._inductor.aoti_load_package(package)
    return Entry(lambda: loaded(*tensors))


@torch.no_grad()
def _onnx_runtime(workload: Workload) -> Entry:
    model = _Positional(workload)
    if model.tensors()[0].device.type != "cpu":
        raise Unsupported("it is measured on the CPU only")
    if next(model.parameters()).dtype is torch.bfloat16:
        raise Unsupported("it has no bfloat16 products on the CPU")
    try:
        import onnxruntime
    except ImportError:
        raise Unsupported("onnxruntime is not installed") from None
    exported = torch.onnx.export(model, model.tensors(), input_names=model.names, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would spin through the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {given.name: workload.inputs[given.name].numpy() for given in runtime.get_inputs()}
    return Entry(lambda: torch.from_numpy(runtime.run(None, feed)[0]))


def _floor(make: Callable[[Workload], Callable[[], object]]) -> Callable[[Workload], Entry]:
    def prepare(workload: Workload) -> Entry:
        work = make(workload)

        def step() -> torch.Tensor:
            work()
            return torch.empty(0)

        return Entry(step, unchecked="it computes no result")

    return prepare


FLOORS = {
    "floor": floors.products,
    "bandwidth-floor": floors.bandwidth,
    "arithmetic-floor": floors.arithmetic,
}
CONTESTANTS: dict[str, Callable[[Workload], Entry]] = {
    "eager": lambda workload: Entry(workload.step(workload.own_model())),
    "compile": _torch_compile,
    "compile-best": _best,
    THEIRS: _reduce_overhead,
    "by-hand": _by_hand,
    BY_HAND: lambda workload: Entry(gpu_by_hand.by_hand(workload)),
    "aoti": _aot_inductor,
    "onnxruntime": _onnx_runtime,
    "llama.cpp": _llama_cpp,
    "torchao": _torchao,
    OURS: _ours(),
    "frozen": _ours(tq.Freeze, *_USUAL),
    "int8": _quantized(8),
    "int4": _quantized(4),
    "unshared": _ours(tq.Inductor, tq.CUDAGraphRunner),
    "runner-alone": _ours(tq.CUDAGraphRunner),
    **{name: _floor(make) for name, make in FLOORS.items()},
}


def default_contestants(device: str) -> list[str]:
    """The columns of the main table."""
    peers = ["onnxruntime"] if device == "cpu" else [THEIRS, BY_HAND]
    limits = list(FLOORS) if device == "cpu" else ["floor"]
    return ["eager", "compile", "compile-best", "aoti", *peers, OURS, *limits]
