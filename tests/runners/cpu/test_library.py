"""The native library is built once, travels as bytes, and is never required."""

import ctypes
import shutil
import subprocess

import pytest
import torch

from torchquilt.errors import QuiltWarning
from torchquilt.runners.cpu.driver import CpuDriver
from torchquilt.runners.cpu.kernel import Kernel, empty_strided, reinterpret_tensor
from torchquilt.runners.cpu.library import library
from torchquilt.runners.cpu.operators import Operators

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

SCALE = """
#include <stdint.h>
#include <string.h>
const char *scale(const int64_t *words) {
    const float *from = (const float *)words[0];
    double factor;
    memcpy(&factor, words + 3, 8);
    for (int i = 0; i < words[2]; i++) {
        if (from[i] < 0) return "negative input";
        ((float *)words[1])[i] = from[i] * factor;
    }
    return 0;
}
"""


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel") / "scale.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=SCALE, text=True, check=True)
    code = ctypes.CDLL(str(path))
    address = ctypes.cast(code.scale, ctypes.c_void_p).value
    return Kernel(address, ["const float*", "float*", "const int64_t", "double"], code)


@pytest.fixture
def exported():
    return library.export()


@pytest.fixture
def bare_machine(exported, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHQUILT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setattr(library, "_loaded", None)
    monkeypatch.setattr(library, "_tried", set())
    return tmp_path / "cache"


def replays_a_product_natively():
    def product(a):
        return [Operators().mm(a, a, out=torch.empty(4, 4))]

    product.transparent = True
    a = torch.randn(4, 4)
    recording = CpuDriver().record(product, [a], a.device, None)
    recording.replay()
    torch.testing.assert_close(recording.outputs, [a @ a])
    return isinstance(recording.steps[0].function, Kernel)


@pytest.mark.parametrize("native", [True, False])
def test_kernel_launches_replay_and_report_their_errors(scale, native, request):
    if not native:
        request.getfixturevalue("bare_machine")
    assert (library.load() is not None) == native

    def wrapper(x):
        scale(x, x, 4, 2.0)
        middle = empty_strided((4,), (1,), torch.float32)
        scale(x, middle, 4, 0.25)
        out = empty_strided((2,), (1,), torch.float32)
        scale(reinterpret_tensor(middle, (2,), (1,), 2).sqrt(), out, 2, 10.0)
        return [out]

    wrapper.transparent = True
    x = torch.tensor([1.0, 1, 2, 8])
    recording = CpuDriver().record(wrapper, [x], x.device, None)
    x[0] = -1
    with pytest.raises(RuntimeError, match="negative input"):
        recording.replay()
    x[0] = 1
    recording.replay()
    assert (x.tolist(), recording.outputs[0].tolist()) == ([2, 2, 4, 16], [10, 20])


def test_installed_bytes_need_no_compiler(exported, bare_machine):
    assert not replays_a_product_natively()
    assert library.install(*exported)
    assert replays_a_product_natively()
    assert [path.name for path in (bare_machine / "cpu").iterdir()] == [exported[0]]


def test_foreign_or_damaged_bytes_are_not_installed(exported, bare_machine):
    name, contents = exported
    assert not library.install("../" + name, contents)
    assert not library.install(name, contents[:5000])
    assert library.load() is None


def test_a_cache_that_cannot_be_written_still_gives_a_library(exported, bare_machine):
    bare_machine.write_text("a file, not a folder")
    assert library.install(*exported)
    assert replays_a_product_natively()


def test_a_truncated_cache_file_is_rebuilt(exported, bare_machine, monkeypatch):
    path = bare_machine / "cpu" / exported[0]
    path.parent.mkdir(parents=True)
    path.write_bytes(exported[1][:5000])
    monkeypatch.delenv("CXX")
    assert replays_a_product_natively()
    assert path.stat().st_size > 5000


def test_a_failing_compiler_warns_once_and_python_replays(bare_machine, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(QuiltWarning, match="could not build") as caught:
        assert not replays_a_product_natively()
        assert not replays_a_product_natively()
    assert len(caught) == 1


def test_a_build_in_the_background_is_the_only_one(bare_machine, monkeypatch, tmp_path):
    compiler, log = tmp_path / "compiler", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho run >> "{log}"\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    library.prepare()
    library.prepare()
    assert replays_a_product_natively()
    assert log.read_text() == "run\n"
