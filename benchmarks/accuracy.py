"""Judge a result in low precision by its error against float64, beside eager's own error.

Two right programs round differently in bfloat16, and soon pick different tokens. So neither is
compared with the other.
"""

import dataclasses
from unittest import mock

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.workloads import Step, Workload

#: A result is right if its error is at most this many times eager's.
MARGIN = 2.0


def error_of(step: Step, workload: Workload) -> float:
    """The distance of one more ``step`` from a float64 run, as a share of that run's norm."""
    inputs = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in workload.inputs.items()
    }
    exact = dataclasses.replace(workload, model=workload.own_model().double(), inputs=inputs)
    judge = {"forward": _outputs, "generate": _logits, "train": _gradients}[workload.kind]
    got, wanted = judge(step, workload, exact)
    return ((got.double() - wanted).norm() / wanted.norm()).item()


def _outputs(step: Step, workload: Workload, exact: Workload) -> tuple[Tensor, Tensor]:
    return step(), exact.step(exact.model)()


@torch.no_grad()
def _logits(step: Step, workload: Workload, exact: Workload) -> tuple[Tensor, Tensor]:
    """Each new token's logits, and the exact ones after the same tokens."""
    with mock.patch.dict(workload.inputs, output_logits=True, return_dict_in_generate=True):
        result = step()
    got, tokens = torch.stack(result["logits"], 1), result["sequences"][:, :-1]
    given = {"input_ids": tokens}
    if exact.model.config.is_encoder_decoder:
        heard = exact.model.main_input_name
        given = {heard: exact.inputs[heard], "decoder_input_ids": tokens}
    return got, exact.model(**given, use_cache=False).logits[:, -got.shape[1] :]


def _gradients(step: Step, workload: Workload, exact: Workload) -> tuple[Tensor, Tensor]:
    """What the optimizer is given, and the exact gradients at the same weights."""
    got = []

    @torch.no_grad()
    def look(optimizer: torch.optim.Optimizer, *_: object) -> None:
        weights = optimizer.param_groups[0]["params"]
        for twin, weight in zip(exact.model.parameters(), weights, strict=True):
            twin.copy_(weight)
        got.append(torch.cat([weight.grad.flatten() for weight in weights]))

    with register_optimizer_step_pre_hook(look):
        step()
    exact.model(**exact.inputs).loss.backward()
    return got[0], torch.cat([weight.grad.flatten() for weight in exact.model.parameters()])
