import os
import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NAMES = ["stacking_transforms", "writing_a_pass", "fixing_a_fallback"]


def read(name):
    return nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_runs_and_shows_a_quilt(name, tmp_path, monkeypatch):
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, paths)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbclient.execute(read(name), cwd=str(tmp_path), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("× " in output.get("data", {}).get("text/html", "") for output in outputs)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_notebook_has_its_outputs_and_no_machines_paths(name):
    notebook = read(name)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not re.search(r"site-packages|/(tmp|home|Users)/", nbformat.writes(notebook))
