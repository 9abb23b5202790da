import json
import subprocess
import sys

import pytest
import torch

from benchmarks import measure, report, timing


def test_a_speedup_is_a_ratio_of_medians_with_its_spread():
    ours = timing.Timing([[1.0, 1.0], [1.0], [1.0]])
    theirs = timing.Timing([[2.0, 2.0], [3.0], [4.0]])
    assert timing.speedup(ours, theirs) == timing.Ratio(2.5, 2.5, 3.5)


def test_a_wrong_result_is_reported_beside_its_time():
    row = {"median": 0.001, **measure._check([torch.ones(3)], [torch.full((3,), 1.01)])}
    case = {"case": {"workload": "flux"}, "contestants": {"torchquilt": row}}
    assert "torchquilt DIFFERS from eager" in report.tables({"machine": "", "cases": [case]})


@pytest.mark.slow
def test_the_suite_checks_times_and_reports_a_small_case(tmp_path):
    options = "--workloads llama32 --depth 2 --batch 1 --threads 1 --seconds 0.1 --cold torchquilt"
    command = [sys.executable, "-m", "benchmarks.run", *options.split(), "--out", tmp_path]
    subprocess.run([*command, "--contestants", "eager", "torchquilt", "floor"], check=True)
    (case,) = json.loads((tmp_path / "suite.json").read_text())["cases"]
    ours = case["contestants"]["torchquilt"]
    assert ours["matches"] and ours["stats"]["replays"] and ours["first_call"]
    assert (tmp_path / "suite.png").exists()
