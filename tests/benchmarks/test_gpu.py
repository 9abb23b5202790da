"""The GPU command and the soak runs keep working without a GPU."""

import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from benchmarks import gpu, soak, workloads
from benchmarks.gpu_by_hand import by_hand


def test_the_cpu_form_writes_its_report(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--out", str(tmp_path)]
    done = subprocess.run(command, cwd=gpu.ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert [row["passed"] for row in results["tests"]] == [1]
    assert all(row["matches"] for row in results["cases"][0]["contestants"].values())
    assert (tmp_path / "gpu.md").read_text().startswith("# PASSED on cpu")
    assert all((gpu.ROOT / name).exists() for name in gpu.TESTS)


@pytest.mark.parametrize("name", ["decode", "train"])
def test_the_hand_written_steps_do_eagers_work(name):
    workload = workloads.build(name, depth=1)
    steps = by_hand(workload).step, workload.step(workload.own_model())
    for seed in range(2):
        assert_close(*(torch.manual_seed(seed) and step() for step in steps))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("run", [soak.calls, soak.training, soak.shapes, soak.threads])
def test_a_short_soak_is_right_and_replays(run):
    fast, found = run(20, "cpu")
    assert found["wrong"] == 0 and fast.stats.replays >= 19
