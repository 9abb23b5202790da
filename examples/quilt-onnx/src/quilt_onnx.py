"""A torchquilt plugin that runs chosen regions on ONNX Runtime."""

from dataclasses import dataclass

import onnxruntime
import torch

import torchquilt as tq


@dataclass(frozen=True, init=False)
class OnnxRuntime(tq.PatternTransform):
    """Runs each call of ``modules`` on ONNX Runtime. Equal calls are exported once."""

    stage = tq.Stage.COMPILE
    runs_before = ("Inductor",)
    modules: tuple

    def __init__(self, *modules):
        object.__setattr__(self, "modules", modules or ("*",))

    def cut(self, program):
        def outermost(node):
            return next((c for c in tq.modules_of(node) if c.is_one_of(self.modules)), None)

        tq.partition(program, outermost, "it runs on ONNX Runtime")

    def apply(self, program):
        inside = set(tq.find_nodes(program, module=self.modules))
        sessions, count, cause = program.scope.state.setdefault(self, {}), 0, ""
        for region in program.regions.values():
            if region.compiler or inside.isdisjoint(region.nodes):
                continue
            if reason := _obstacle(program, region):
                region.notes[self.name] = cause = f"{region.name} is left to torch: {reason}."
                continue
            if region.fingerprint not in sessions:
                sessions[region.fingerprint] = _exported(region)
            tq.replace_callable(region, sessions[region.fingerprint], self.name)
            region.data["no_capture"] = "it runs on ONNX Runtime"
            count += 1
        self.report(program, count, cause)
        return program


def _obstacle(program, region):
    if program.direction != "inf":
        return "ONNX does not compute all that a backward needs; use torch.no_grad()"
    ports = (*region.inputs, *region.outputs)
    if region.is_dynamic or not all(port.is_tensor and port.device.type == "cpu" for port in ports):
        return "it needs tensors of fixed sizes on the CPU"
    if any(port.dtype is torch.bfloat16 for port in ports):
        return "NumPy has no bfloat16"
    return None if region.is_pure else "it writes to an input, draws, or calls a custom op"


def _exported(region):
    names = [f"input{i}" for i in range(len(region.inputs))]
    module, inputs = region.graph_module.eval(), tuple(region.example_inputs())
    model = torch.onnx.export(module, inputs, input_names=names, verbose=False).model_proto
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    taken = {each.name: names.index(each.name) for each in session.get_inputs()}

    def run(*tensors):
        feed = {name: tensors[i].detach().contiguous().numpy() for name, i in taken.items()}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    return run


@tq.hookimpl
def register_transforms():
    return {"OnnxRuntime": OnnxRuntime}
