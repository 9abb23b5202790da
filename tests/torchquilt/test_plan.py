import pytest
import torch
import transformers as hf

import torchquilt as tq
from tests import models


def inputs_of(report):
    return {port["name"]: port for step in report.to_dict()["steps"] for port in step["inputs"]}


def kinds(report):
    return [finding["kind"] for finding in report.findings]


def test_a_model_far_larger_than_memory_is_planned_for_cuda():
    config = hf.LlamaConfig(num_hidden_layers=4, hidden_size=2**17, intermediate_size=2**19)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
    with torch.no_grad():
        report = tq.plan(model, torch.zeros(1, 8, dtype=torch.long), {"use_cache": False})
    ports = inputs_of(report)
    assert {port["device"] for port in ports.values()} == {"cuda:0"}
    assert [name for name, port in ports.items() if not port["static"]] == ["input_ids"]
    assert ports["model.layers.3.mlp.up_proj.weight"]["bytes"] == 2**38
    assert str(report).startswith("Plan for cuda: 9 regions (4 distinct) in 1 graph; 9 capturable")
    assert not any(report.to_dict()["stats"][key] for key in ("compiled_regions", "captures"))


def test_a_plan_for_training_has_the_regions_and_masks_of_a_real_run():
    """Named blocks are cut at their edges on either device, so the CPU's run can stand for it."""
    model, inputs = models.llama(4)
    passes = [tq.ShareRepeats("LlamaDecoderLayer"), tq.CUDAGraphRunner()]
    trained = tq.compile(model, passes)
    for _ in range(4):
        trained(**inputs()).logits.sum().backward()
    assert trained.stats.replays
    plan = tq.plan(model, kwargs=inputs(), transforms=passes).to_dict()
    real = trained.explain().to_dict()
    for key, field in (("regions", "name"), ("steps", "name"), ("sharing", "regions")):
        assert [each[field] for each in plan[key]] == [each[field] for each in real[key]]
    for planned, ran in zip(plan["steps"], real["steps"], strict=True):
        assert (planned["copied_in"], planned["copied_out"]) == (
            ran["copied_in"],
            ran["copied_out"],
        )


def test_planning_changes_neither_the_model_nor_its_runner():
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout()
    model, runner, x = torch.nn.Sequential(*layers), tq.CUDAGraphRunner(), torch.ones(2, 3)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    fast, random = tq.compile(model, [runner]), torch.get_rng_state()
    assert inputs_of(tq.plan(fast, x))["1.running_mean"]["mutated"]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert not runner.regions and fast.stats.traces == 0 and random.equal(torch.get_rng_state())


def test_work_on_the_host_shows_in_the_plan_though_a_cpu_run_hides_it():
    def function(x):
        scale = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        offsets = torch.arange(3).to(x.device)
        return x.sin() * scale + offsets

    report = tq.plan(function, torch.ones(3))
    assert set(kinds(report)) == {"not captured"}
    assert {finding["source"]["code"] for finding in report.findings} == {
        "offsets = torch.arange(3).to(x.device)"
    }
    assert "between cpu and cuda:0" in str(report) and "device=x.device" in str(report)


def test_a_plan_goes_on_after_a_value_is_read_and_says_that_it_guessed():
    def function(x):
        x = x.sin()
        if x.sum() > 0:
            return x.cos()
        return x

    report = tq.plan(function, torch.ones(3))
    assert kinds(report) == ["break", "guess"]
    assert report.findings[1]["source"]["code"] == "if x.sum() > 0:"
    assert report.to_dict()["regions"][-1]["label"] == "cos"


def test_a_loop_that_waits_for_a_value_ends_the_plan():
    @torch.compiler.disable
    def wait(x):
        while x.sum() > 0:
            x = x - 1
        return x

    assert kinds(tq.plan(lambda x: wait(x.sin()), torch.ones(3)))[0] == "stopped"


def test_code_that_refuses_the_meta_device_is_planned_with_a_caveat():
    def function(x):
        with torch.autocast(x.device.type, enabled=False):
            return x.sin()

    report = tq.plan(function, torch.ones(3))
    assert kinds(report) == ["cpu stand-in"] and inputs_of(report)["x"]["device"] == "cuda:0"


def test_the_runners_options_shape_the_plan():
    runner = tq.CUDAGraphRunner(static=["a"])
    ports = inputs_of(tq.plan(lambda a, b: a + b, (torch.ones(2), torch.ones(2)), None, [runner]))
    assert (ports["a"]["static"], ports["b"]["static"]) == (True, False)


def test_the_models_own_error_arrives_as_itself():
    with pytest.raises(RuntimeError, match="same reduction dim"):
        tq.plan(torch.nn.Linear(3, 3), torch.ones(2, 5))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((3,), "takes a module or a function"),
        ((torch.add, torch.ones(1), torch.ones(1)), "in one tuple"),
        ((torch.sin, (each for each in ())), "cannot make one"),
        ((lambda x: x + torch.ones(2, device="cuda"), torch.ones(2)), "device=x.device"),
    ],
)
def test_what_cannot_be_planned_is_refused_with_a_way_out(call, message):
    with pytest.raises(tq.QuiltError, match=message):
        tq.plan(*call)
