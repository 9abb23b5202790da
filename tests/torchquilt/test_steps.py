"""A whole training step is one replay, and leaves everything as eager does."""

import copy
import io
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests import models, simulated_gpu

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")
OPTIMIZERS = {
    "SGD": lambda weights: optim.SGD(weights, 0.05),
    "momentum": lambda weights: optim.SGD(weights, 0.02, 0.9, dampening=0.3, weight_decay=0.01),
    "nesterov": lambda weights: optim.SGD(weights, 0.02, 0.9, nesterov=True),
    "Adam": lambda weights: optim.Adam(weights, 0.01, weight_decay=0.01, amsgrad=True),
    "AdamW": lambda weights: optim.AdamW(weights, 0.01),
    "fused": lambda weights: optim.AdamW(weights, 0.001, fused=True, maximize=True),
}


class Net(nn.Module):
    """It has a frozen layer, one that is never called, and one whose result the loss ignores."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4, False).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.head, self.idle, self.logged = (nn.Linear(8, 2) for _ in range(3))

    def forward(self, x):
        hidden = self.body(self.frozen(x)).tanh()
        return self.head(hidden), self.logged(hidden).detach()


class Run:
    """A model and its optimizer, whose ``step`` may be compiled."""

    def __init__(self, step, make=OPTIMIZERS["AdamW"], device="cpu", model=Net):
        torch.manual_seed(0)
        self.model, self.device = model().to(device), device
        self.optimizer = make(self.model.parameters())
        self.step = step

    def loss(self, x):
        return F.mse_loss(self.model(x)[0], x[:, :2])

    def __call__(self, seed, *args):
        torch.manual_seed(seed)
        return self.step(self, torch.randn(16, 4, device=self.device), *args)

    def state(self):
        saved = self.optimizer.state_dict()
        gradients = [weight.grad for weight in self.model.parameters()]
        return self.model.state_dict(), gradients, saved["state"], torch.get_rng_state()


def twins(step, *args, transforms=("CUDAGraphRunner",), **options):
    fast = tq.compile(step, transforms and list(transforms))
    return Run(fast, *args, **options), Run(step, *args, **options)


def assert_in_step(runs, steps, *args, tolerance=1e-4):
    for seed in steps:
        got, want = ((run(seed, *args), run.state()) for run in runs)
        assert_close(got, want, rtol=tolerance, atol=tolerance)


def breaks(run):
    return " ".join(trace.reason for trace in run.step._scope.traces if trace.kind == "break")


def clearing_last(run, x):
    loss = run.loss(x)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    run.optimizer.zero_grad()
    return loss, norm


def clearing_first(run, x):
    run.optimizer.zero_grad()
    loss = run.loss(x)
    loss.backward()
    run.optimizer.step()
    return loss


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_replay_under_a_schedule(name, device):
    runs = twins(clearing_last, OPTIMIZERS[name], device)
    schedules = [
        lr_scheduler.OneCycleLR(run.optimizer, 0.01, 201, cycle_momentum=name != "SGD")
        for run in runs
    ]
    count = 200 if device.type == "cpu" and name in ("momentum", "AdamW") else 5
    for seed in range(count):
        assert_in_step(runs, [seed])
        for schedule in schedules:
            schedule.step()
    stats = runs[0].step.stats
    assert (stats.traces, stats.captures, stats.replays) == (1, 1, count - 1)
    assert (
        runs[0].optimizer.state_dict()["param_groups"]
        == runs[1].optimizer.state_dict()["param_groups"]
    )


def clearing_the_model(run, x):
    run.model.zero_grad()
    run.loss(x).backward()
    run.optimizer.step()


def zeroing(run, x):
    run.loss(x).backward()
    run.optimizer.step()
    run.optimizer.zero_grad(set_to_none=False)


def in_two_halves(run, x):
    for half in x.chunk(2):
        run.loss(half).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


def in_half_precision(run, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = run.model.head(x.repeat(1, 2)).float().square().mean()
    loss.backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


@pytest.mark.parametrize(
    "step", [clearing_first, clearing_the_model, zeroing, in_two_halves, in_half_precision]
)
def test_other_ways_to_write_a_step_are_one_replay(step, device):
    runs = twins(step, OPTIMIZERS["momentum"], device)
    assert_in_step(runs, range(5))
    before = dict(runs[0].step.stats)
    assert_in_step(runs, range(5))
    assert dict(runs[0].step.stats) == before | {"replays": before["replays"] + 5}
    assert before["traces"] == 1 + (step is zeroing)


def test_gradients_that_the_caller_keeps_stay_as_they_were(device):
    runs = twins(clearing_first, device=device)
    kept = [[(run(seed), run.model.head.weight.grad) for seed in range(6)] for run in runs]
    assert_close(*kept)
    names = {port.name for port in runs[0].step.regions["g0.inf.r0"].inputs}
    assert "run.model.head.weight" in names


def returning_the_old_gradient(run, x):
    old = run.model.head.weight.grad
    clearing_first(run, x)
    return old


def with_an_average(run, x):
    clearing_last(run, x)
    with torch.no_grad():
        run.model.idle.weight.lerp_(run.model.head.weight, 0.1)


def with_one_gradient_for_two(run, x):
    ((run.model.head.bias + run.model.idle.bias) * x[0, :2]).sum().backward()
    run.model.head.bias.grad.mul_(2)


def with_a_shared_gradient_kept(run, x):
    run.optimizer.zero_grad()
    ((run.model.head.bias + run.model.idle.bias) * x[0, :2]).sum().backward()


def as_an_adversary(run, x):
    run.optimizer.zero_grad()
    fake = run.model.body(x)
    run.model.head(fake.detach()).square().mean().backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    run.model.head(fake).tanh().mean().backward()


def on_its_input(run, x):
    x = x.clone().requires_grad_()
    run.loss(x).backward()
    return x.grad


def into_a_buffer(run, x):
    total = run.model.body[1].running_mean.new_zeros(())
    total += run.loss(x)
    total.backward()


UNUSUAL = [returning_the_old_gradient, with_an_average, with_one_gradient_for_two]
UNUSUAL += [with_a_shared_gradient_kept, as_an_adversary, on_its_input, into_a_buffer]


@pytest.mark.parametrize("step", UNUSUAL)
def test_unusual_steps_equal_eager(step):
    runs = twins(step, OPTIMIZERS["SGD"])
    assert_in_step(runs, range(4))
    gradients = [each.grad for each in runs[0].model.parameters() if each.grad is not None]
    assert len({each.untyped_storage().data_ptr() for each in gradients}) == len(gradients)


def test_a_step_takes_changing_batches_and_passes_that_rewrite():
    passes = [tq.RemoveDuplicates(), tq.FoldConstants(), tq.CUDAGraphRunner()]
    runs = twins(lambda run, x, rows: clearing_last(run, rows), transforms=passes)
    for rows in 4, 6, 8, 8, 8:
        assert_in_step(runs, [rows], torch.randn(rows, 4))
    assert runs[0].step.stats.traces == 2
    assert not breaks(runs[0])


def test_accumulation_over_calls():
    def step(run, x, updates):
        run.loss(x).backward()
        if updates:
            run.optimizer.step()
            run.optimizer.zero_grad()

    runs = twins(step)
    for seed in range(200):
        assert_in_step(runs, [seed], seed % 3 == 2)
    assert runs[0].step.stats.traces == 3
    assert runs[0].step.stats.replays > 180


def test_resuming_and_eager_steps_need_no_new_trace(device):
    runs = twins(clearing_last, device=device)
    assert_in_step(runs, range(3))
    saved = copy.deepcopy(runs[1].optimizer.state_dict())
    assert_in_step(runs, range(3))
    for run in runs:
        run.optimizer.load_state_dict(copy.deepcopy(saved))
    assert_in_step(runs, range(4))
    fast, runs[0].step = runs[0].step, clearing_last
    assert_in_step(runs, range(2))
    runs[0].step = fast
    assert_in_step(runs, range(2))
    for run in runs:
        run.optimizer.state.clear()
    assert_in_step(runs, range(3))
    assert fast.stats.traces == 1


@pytest.mark.parametrize("name", ["momentum", "fused"])
def test_a_run_resumed_from_a_file_goes_on_as_one_never_stopped(name):
    fast, eager = twins(clearing_last, OPTIMIZERS[name])
    stopped, file = Run(fast.step, OPTIMIZERS[name]), io.BytesIO()
    assert_in_step([stopped, eager], range(10))
    torch.save([stopped.model.state_dict(), stopped.optimizer.state_dict()], file)
    saved = torch.load(io.BytesIO(file.getvalue()))
    for part, state in zip([fast.model, fast.optimizer], saved, strict=True):
        part.load_state_dict(state)

    def places():
        kept = [value for each in fast.optimizer.state.values() for value in each.values()]
        return [each.data_ptr() for each in (*fast.model.parameters(), *kept)]

    before, replays = places(), fast.step.stats.replays
    assert_in_step([fast, eager], range(10, 210))
    assert fast.step.stats.replays - replays >= 199
    assert places() == before


def on_the_accumulator(run):
    run.node = torch.autograd.graph.get_gradient_edge(run.model.head.bias).node
    run.node.register_prehook(lambda gradients: (gradients[0] * 2,))


CHANGES = {
    "unfreeze": lambda run: run.model.frozen.requires_grad_(),
    "freeze": lambda run: run.model.head.bias.requires_grad_(False),
    "replace a weight": lambda run: setattr(run.model.head, "bias", nn.Parameter(torch.ones(2))),
    "drop a weight": lambda run: run.optimizer.state.pop(
        run.optimizer.param_groups[0]["params"].pop(2)
    ),
    "another optimizer": lambda run: setattr(run, "optimizer", optim.SGD(run.model.parameters())),
    "maximize": lambda run: run.optimizer.param_groups[0].update(maximize=True),
    "one count": lambda run: run.optimizer.state[run.model.head.bias]["step"].add_(5),
    "tensor hook": lambda run: run.model.head.bias.register_hook(lambda gradient: -gradient),
    "accumulate hook": lambda run: run.model.head.bias.register_post_accumulate_grad_hook(
        lambda weight: weight.grad.neg_() is None or None
    ),
    "step hook": lambda run: run.optimizer.register_step_pre_hook(
        lambda *_: run.model.head.bias.grad.neg_() is None or None
    ),
    "a stray gradient": lambda run: setattr(run.model.idle.bias, "grad", torch.ones(2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_is_noticed(name):
    def step(run, x):
        run.loss(x).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    runs = twins(step)
    assert_in_step(runs, range(3))
    for run in runs:
        CHANGES[name](run)
    assert_in_step(runs, range(3))


def with_its_schedule(run, x):
    loss = clearing_first(run, x)
    run.schedule.step()
    return loss


def setting_its_rate(run, x):
    run.optimizer.param_groups[0]["lr"] = 0.1
    return clearing_first(run, x)


def checkpointed(run, x):
    checkpoint(run.model.head, x.repeat(1, 2), use_reentrant=False).sum().backward()
    run.optimizer.step()


def leaving_a_loss(run, x):
    clearing_first(run, x)
    return run.loss(x)


def with_a_closure(run, x):
    run.optimizer.zero_grad()
    run.optimizer.step(lambda: run.loss(x).backward())


BESIDE = {
    "only numbers": (with_its_schedule, OPTIMIZERS["AdamW"], lambda run: None),
    "not RMSprop": (with_its_schedule, optim.RMSprop, lambda run: None),
    "sets the optimizer's options": (setting_its_rate, OPTIMIZERS["SGD"], lambda run: None),
    "checkpointing": (checkpointed, OPTIMIZERS["SGD"], lambda run: None),
    "awaits its own backward": (leaving_a_loss, OPTIMIZERS["SGD"], lambda run: None),
    "closure": (with_a_closure, OPTIMIZERS["SGD"], lambda run: None),
    "has a hook": (clearing_first, OPTIMIZERS["SGD"], on_the_accumulator),
}


@pytest.mark.parametrize("reason", BESIDE)
def test_what_cannot_join_runs_beside_with_a_reason(reason):
    step, make, prepare = BESIDE[reason]
    runs = twins(step, make)
    for run in runs:
        run.schedule = lr_scheduler.ExponentialLR(run.optimizer, 0.9)
        prepare(run)
    assert_in_step(runs, range(4))
    before = dict(runs[0].step.stats)
    assert_in_step(runs, range(4))
    assert reason in breaks(runs[0])
    assert runs[0].step.stats.traces == before["traces"]
    assert runs[0].step.stats.replays > before["replays"]


def test_a_grad_scaler_skips_the_steps_that_eager_skips(device):
    def step(run, x):
        with torch.autocast(x.device.type, torch.float16):
            loss = run.loss(x)
        run.scaler.scale(loss).backward()
        run.scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.scaler.step(run.optimizer)
        run.scaler.update()
        run.optimizer.zero_grad()
        return loss

    runs = twins(step, OPTIMIZERS["SGD"], device)
    for run in runs:
        run.scaler = torch.amp.GradScaler(device.type, 2.0**20, growth_interval=20)
    assert_in_step(runs, range(200 if device.type == "cpu" else 8), tolerance=2e-3)
    assert runs[0].scaler.get_scale() == runs[1].scaler.get_scale() < 2.0**20
    assert runs[0].step.stats.replays
    assert breaks(runs[0])


def test_a_backward_reaches_leaves_and_histories_outside_the_graph():
    def function(x, hidden):
        (x * hidden).sum().backward()

    def gradients(run):
        w, x = (torch.arange(3.0).requires_grad_() for _ in range(2))
        run(x, w)
        run(x, w.sin())
        return w.grad, x.grad

    assert_close(gradients(tq.compile(function, [])), gradients(function))


def test_a_sparse_gradient_stays_sparse():
    table = nn.Embedding(5, 2, sparse=True)
    optimizer, before = optim.SGD(table.parameters(), 1.0), table.weight.detach().clone()

    def step(ids):
        table(ids).sum().backward()
        optimizer.step()
        return ids

    tq.compile(step, [])(torch.tensor([1, 1]))
    assert_close(table.weight[1], before[1] - 2)
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense()[1].tolist() == [2, 2]


def test_a_transformer_with_shared_blocks_steps_in_one_replay():
    def step(run, _):
        loss = run.model(**given, labels=given["input_ids"]).loss
        loss.backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss

    given = models.llama(3)[1]()
    passes = "ShareRepeats", "CUDAGraphRunner"
    runs = twins(step, OPTIMIZERS["momentum"], transforms=passes, model=lambda: models.llama(3)[0])
    assert_in_step(runs, range(4))
    assert (runs[0].step.stats.traces, runs[0].step.stats.replays) == (1, 3)
    assert any(trace.kind == "block" for trace in runs[0].step._scope.traces)


def test_a_warning_that_is_logged_once_does_not_part_the_step():
    from transformers.utils import logging

    def step(run, x):
        logger.warning_once("said once")
        return clearing_last(run, x)

    logger, said = logging.get_logger("quilt_test"), []
    logger.addFilter(said.append)
    run = Run(tq.compile(step, [], fullgraph=True))
    for seed in range(2):
        run(seed)
    assert [record.msg for record in said] == ["said once"]


def test_a_compiled_step_equals_eager(device):
    runs = twins(clearing_last, transforms=None, device=device)
    assert_in_step(runs, range(200 if device.type == "cpu" else 4), tolerance=1e-3)
    assert {region.compiler for region in runs[0].step.regions.values()} == {"Inductor"}
    assert runs[0].step.stats.captures == 1


def test_a_saved_step_is_traced_again():
    runs, file = twins(clearing_first), io.BytesIO()
    assert_in_step(runs, range(2))
    with pytest.warns(tq.QuiltWarning, match="training step"):
        runs[0].step.save(file)


@pytest.mark.simulated
@pytest.mark.parametrize("step", [clearing_first, clearing_last])
def test_a_step_is_one_launch_with_no_wait(step):
    run, _ = twins(step, device="cuda", transforms=None)
    x = torch.randn(16, 4, device="cuda")
    for _ in range(4):
        run.step(run, x)
    before = simulated_gpu.counts()
    run.step(run, x)
    after = simulated_gpu.counts()
    work = {name: after[name] - before[name] for name in before}
    assert (work["graph_launches"], work["syncs"]) == (1, 0)
    assert work["kernels"] <= 3  # the batch, and the seed and offset of dropout
    assert work["copied_bytes"] <= x.nbytes + 8


@pytest.mark.slow
@pytest.mark.simulated
def test_a_transformers_step_under_a_schedule_copies_only_its_batch_and_loss():
    def step(run, tokens):
        loss = run.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        run.optimizer.step()
        run.optimizer.zero_grad()
        return loss

    passes = "ShareRepeats", "Inductor", (runner := tq.CUDAGraphRunner())
    run, _ = twins(step, device="cuda", model=lambda: models.gpt2(1)[0], transforms=passes)
    schedule = lr_scheduler.CosineAnnealingLR(run.optimizer, 10)
    for _ in range(5):
        tokens = torch.randint(128, (2, 8), device="cuda")
        before = simulated_gpu.counts()
        with simulated_gpu.without_values():
            run.step(run, tokens)
        schedule.step()
    work = {name: count - before[name] for name, count in simulated_gpu.counts().items()}
    assert (work["graph_launches"], work["syncs"]) == (1, 0)
    [capture] = runner.cache.values()
    assert capture.copied_bytes <= tokens.nbytes + 4
    # Within the graph, addmm copies one of the tied embedding's two gradients to add the other.
    assert work["copied_bytes"] <= capture.copied_bytes + run.model.lm_head.weight.nbytes + 16
    assert (run.step.stats.traces, run.step.stats.captures) == (1, 1)


@pytest.mark.parametrize("kind", ["DDP", "FSDP2"])
def test_a_distributed_step_equals_eager(kind, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    def wrapped():
        model = Net()
        del model.idle
        model.logged.requires_grad_(False)
        if kind == "DDP":
            return nn.parallel.DistributedDataParallel(model)
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        runs = twins(clearing_first, model=wrapped)
        assert_close(*([run(seed) for seed in range(6)] for run in runs))
        assert ("optimizer.step() runs beside" in breaks(runs[0])) == (kind == "FSDP2")
        assert runs[0].step.stats.replays
    finally:
        dist.destroy_process_group()
