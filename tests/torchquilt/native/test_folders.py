"""A folder that is full, missing or oddly named costs no more than the cache."""

import ctypes
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from torchquilt._native.cache import cache_folder, store
from torchquilt._native.library import Native

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
ODD = 'it\'s "odd" é ü'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHQUILT_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    return tmp_path


def native(folder, failures=None):
    def failed(compiler, message):
        assert failures is not None, message
        failures.append(message)

    attempts = [["-x", "c", "{}"]]
    return Native(folder / "answer.c", str, lambda: attempts, ctypes.CDLL, failed)


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        ({"TORCHQUILT_CACHE_DIR": "~/a", "TORCHINDUCTOR_CACHE_DIR": "/b"}, "~/a"),
        ({"TORCHINDUCTOR_CACHE_DIR": "/b", "XDG_CACHE_HOME": "/c"}, "/b/torchquilt"),
        ({"XDG_CACHE_HOME": "/c"}, "/c/torchquilt"),
        ({}, "~/.cache/torchquilt"),
    ],
)
def test_one_rule_places_the_cache(variables, wanted, monkeypatch):
    for name in ("TORCHQUILT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert cache_folder() == Path(wanted).expanduser()


def test_a_write_that_fails_midway_leaves_nothing(tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        stored = store(tmp_path / "file", bytes(1 << 16))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not stored and not list(tmp_path.iterdir())


def test_a_full_cache_still_gives_the_library(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    built, shipped = native(folder), native(folder)
    assert built.load().answer() == 42
    assert shipped.install(*built.export()) and shipped.load().answer() == 42
    assert not list((folder / "cache/cpu").iterdir())


def test_without_a_temporary_folder_shipped_code_loads_and_a_build_says_why(folder, monkeypatch):
    exported, failures = native(folder).export(), []
    shutil.rmtree(folder / "cache")
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "gone"))
    unbuilt, shipped = native(folder, failures), native(folder)
    assert unbuilt.load() is unbuilt.load() is None
    assert len(failures) == 1 and str(folder / "gone") in failures[0]
    assert shipped.install(*exported) and shipped.load().answer() == 42


PROGRAM = """
import io, warnings, torch, torchquilt as tq
from torchquilt.runners.cpu.library import library

warnings.simplefilter("error", tq.QuiltWarning)
torch.set_grad_enabled(False)
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.randn(2, 8)
fast, file = tq.compile(model), io.BytesIO()
fast(x), fast.save(file)
loaded = tq.load(file.getvalue())
for _ in range(3):
    torch.testing.assert_close(loaded(x), model(x))
assert loaded.stats.replays and loaded.regions["g0.inf.r0"].compiler and library.load()
"""


def test_folders_may_have_spaces_quotes_and_any_letters(tmp_path):
    (odd := tmp_path / ODD).mkdir()
    environment = {**os.environ, "TMPDIR": str(odd), "TORCHQUILT_CACHE_DIR": str(odd / ODD)}
    environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert {each.suffix for each in (odd / ODD).glob("*/*")} == {".so", ".region"}
