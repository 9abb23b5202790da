"""What a release saved or pickled opens whole today: nothing is traced, and it is replayed."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchquilt as tq
from tests.released.subjects import CASES
from torchquilt import cli

HERE = Path(__file__).parent
pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


@pytest.fixture(scope="session")
def files(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(release), str(HERE.parents[1])]),
        "TORCHQUILT_CACHE_DIR": str(folder / "cache"),
    }
    command = [sys.executable, HERE / "write.py", release, folder]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder


def unpickled(file):
    return pickle.loads(file.read_bytes())


OPEN = {
    ".quilt": lambda file, case: tq.load(file),
    ".code": lambda file, case: tq.load(file, model=case.model()),
    ".pickle": lambda file, case: unpickled(file),
    ".pt": lambda file, case: torch.load(file, weights_only=False),
}


@pytest.mark.parametrize("suffix", OPEN)
@pytest.mark.parametrize("name", CASES)
def test_a_model_gives_eagers_results_by_replay_with_no_trace(files, name, suffix):
    case = CASES[name]
    loaded = OPEN[suffix](files / f"{name}{suffix}", case)
    wanted = case.run(case.model()) if case.is_exact else unpickled(files / f"{name}.results")
    assert_close(case.run(loaded), wanted)
    assert (loaded.stats.traces, loaded.stats.fallbacks) == (0, 0)
    assert loaded.stats.replays > 0


@pytest.mark.parametrize("name", ["backward", "graph_break", "kernel", "Buckets"])
def test_an_old_file_can_be_saved_again(files, name, tmp_path):
    case = CASES[name]
    tq.load(files / f"{name}.quilt").save(tmp_path / "again.quilt")
    loaded = tq.load(tmp_path / "again.quilt")
    assert_close(case.run(loaded), case.run(case.model()))
    assert loaded.stats.traces == 0 and loaded.stats.replays > 0


def test_the_cases_cover_every_pass_of_the_release(release):
    names = (release / "tests/public_api.txt").read_text().splitlines()
    public = (getattr(tq, name[3:].partition("(")[0], None) for name in names)
    passes = {each for each in public if isinstance(each, type) and issubclass(each, tq.Transform)}
    assert {each.__name__ for each in passes} - set(CASES) == {"Transform", "PatternTransform"}


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].transforms])
def test_pickled_passes_keep_their_options(files, name):
    today = tq.Pipeline(CASES[name].transforms)
    assert repr(unpickled(files / f"{name}.passes")) == repr(today)


def test_what_a_pass_attached_is_kept(files):
    regions = tq.load(files / "transform_function.quilt").regions
    assert {region.data["owner"] for region in regions.values()} == {"me"}


def test_a_kernel_is_usable_in_a_new_model(files):
    case, swap = CASES["kernel"], tq.ReplacePattern("gelu", unpickled(files / "kernel"))
    fast = tq.compile(case.model(), [swap, tq.CUDAGraphRunner()])
    assert_close(case.run(fast), case.run(case.model()))
    assert fast.stats.replays > 0


@pytest.mark.parametrize("name", ["Inductor", "CUDAGraphRunner"])
@torch.no_grad()
def test_a_regions_callables_run(files, name):
    callables, inputs, results = unpickled(files / f"{name}.callables")
    for function in callables * 3:
        assert_close(list(function(*inputs)), results)


def test_a_model_from_the_saving_script_runs_and_keeps_its_guards(files):
    loaded, weights = tq.load(files / "script.quilt"), tq.read_weights(files / "script.quilt")
    for x in torch.randn(4, 4, 8):
        assert_close(loaded(x), torch.nn.functional.linear(x, **weights).relu() + 1)
    assert loaded.stats.traces == 0 and loaded.stats.replays > 0
    with pytest.raises(tq.GuardError):
        loaded(torch.randn(5, 8))


@pytest.mark.parametrize("name", CASES)
def test_inspect_shows_it(files, name, capsys):
    for flags in [], ["--json"], ["--html"]:
        assert cli.main(["inspect", str(files / f"{name}.quilt"), *flags]) == 0
        assert "CUDAGraphRunner" in capsys.readouterr().out
