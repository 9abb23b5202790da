"""The GPU command and the soak runs keep working without a GPU."""

import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from benchmarks import accuracy, gpu, gpu_tests, soak, workloads
from benchmarks.gpu_by_hand import by_hand


def run_command(out, *options):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--out", str(out), *options]
    done = subprocess.run(command, cwd=gpu_tests.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {each.name for each in out.iterdir()} == {"gpu.md", "gpu.json", "tests.log"}
    return json.loads((out / "gpu.json").read_text())


def test_the_cpu_form_writes_its_report(tmp_path):
    test = "tests/transforms/test_runner.py::test_static_and_copied_override_the_mask"
    results = run_command(tmp_path, "--device", "cpu", "--workloads", "llama32", "--tests", test)
    assert [row["passed"] for row in results["tests"]] == [1]
    rows = results["cases"][0]["contestants"].values()
    assert all(row["matches"] and row["float64_error"] for row in rows)
    assert (tmp_path / "gpu.md").read_text().startswith("# PASSED on cpu")
    assert all((gpu_tests.ROOT / name).exists() for name in gpu_tests.FILES)
    results["cases"][0]["contestants"]["cuda-graph"] = {"error": "it could not capture"}
    assert not gpu.is_sound(results)


@pytest.mark.slow
@pytest.mark.simulated
def test_the_whole_command_passes_on_the_simulator(tmp_path):
    for case in run_command(tmp_path, "--limit", "7200")["cases"]:
        assert case["contestants"]["reduce-overhead"]["reserved_mb"] > 0


@pytest.mark.parametrize("name", ["llama32", "decode", "train-no-dropout"])
def test_the_judge_tells_rounding_from_a_fault(name):
    workload = workloads.build(name, depth=1, dtype=torch.bfloat16)
    model = workload.own_model()
    rounding = accuracy.error_of(workload.step(model), workload)
    assert 0 < rounding < 0.02
    model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.05)
    assert accuracy.error_of(workload.step(model), workload) > accuracy.MARGIN * rounding


@pytest.mark.parametrize("name", ["decode", "train"])
def test_the_hand_written_steps_do_eagers_work(name):
    workload = workloads.build(name, depth=1)
    steps = by_hand(workload), workload.step(workload.own_model())
    for seed in range(2):
        assert_close(*(torch.manual_seed(seed) and step() for step in steps))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("run", [soak.calls, soak.training, soak.shapes, soak.threads])
def test_a_short_soak_is_right_and_replays(run):
    fast, found = run(20, "cpu")
    assert found["wrong"] == 0 and fast.stats.replays >= 19
