"""Each example plugin installs into a new environment, is found there, and passes its tests."""

import re
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

import torchquilt as tq

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "quilt-swiglu"


def test_the_example_plugin_installs_and_passes_its_tests(tmp_path):
    install_and_test(EXAMPLE, tmp_path)


def test_the_onnx_plugin_installs_and_passes_its_tests(tmp_path):
    install_and_test(ROOT / "examples" / "quilt-onnx", tmp_path, 4, "OnnxRuntime")


def install_and_test(example, tmp_path, tests=6, transform="FuseSwiGLU"):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    source, home = shutil.copytree(example, tmp_path / "source"), tmp_path / "venv"
    venv.create(home, symlinks=True)
    # The new environment borrows this one's packages, so that nothing is downloaded.
    borrowed = [f"import site; site.addsitedir({each!r})" for each in site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(home)}))
    (packages / "borrowed.pth").write_text(
        "\n".join([str(Path(tq.__file__).parents[1]), *borrowed])
    )

    def run(*args):
        done = subprocess.run(
            [home / "bin" / "python", *args], cwd=source, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", ".")
    assert f"{tests} passed" in run("-m", "pytest", "-q", "-p", "no:logging", "tests")
    listed = run("-c", "from torchquilt.cli import main; main(['plugins'])")
    assert example.name in listed and transform in listed


def test_the_tutorial_shows_the_examples_own_code():
    files = [path for path in EXAMPLE.rglob("*") if path.suffix in (".py", ".c", ".toml")]
    code = "".join(path.read_text() for path in files)
    blocks = re.findall(
        r"```(?:py|c|toml)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S
    )
    assert len(blocks) >= 4
    assert [block for block in blocks if block not in code] == []
