"""The package installs from a wheel, an sdist and a git URL, and the demo then runs."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    "form", ["wheel", *(pytest.param(form, marks=pytest.mark.slow) for form in ("sdist", "git"))]
)
def test_the_demo_runs_from_a_clean_install(form, tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    if form == "git":
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run(
            "git",
            "-c",
            "user.name=t",
            "-c",
            "user.email=t@example.com",
            "commit",
            "-qm.",
            cwd=source,
        )
        package = f"git+{source.as_uri()}"
    else:
        run(sys.executable, "-m", "build", f"--{form}", "--outdir", tmp_path / "dist", cwd=source)
        [package] = (tmp_path / "dist").iterdir()
    # The new environment borrows torch and the other dependencies, but not the checkout.
    venv.create(tmp_path / "env", with_pip=False)
    python = tmp_path / "env/bin/python"
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        package,
        cwd=tmp_path,
    )
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    shutil.rmtree(source)

    assert not {"regions", "runners", "transforms", "plugins"} & {
        p.name for p in packages.iterdir()
    }
    where = run(python, "-c", "import torchquilt.regions as r; print(r.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    printed = run(
        python, shutil.copy(ROOT / "examples/demo.py", tmp_path), "--offline", cwd=tmp_path
    )
    assert re.search(r"g0\.inf\.r1 .* S+c*", printed)
    assert float(re.search(r"difference from eager: (\S+)", printed)[1]) < 1e-4
    assert len(printed.splitlines()) <= 24 and "--report" in printed
    assert "fallbacks=0" in printed
    assert "replays=0" not in printed
