import re
import runpy
from pathlib import Path

import pytest
import transformers as hf

pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NAMES = ["stacking_transforms", "writing_a_pass", "fixing_a_fallback"]


def read(name):
    return nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)


@pytest.fixture(scope="module")
def _model_at_hand():
    try:
        hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", use_kernels=False)
    except OSError:
        pytest.skip("needs MiniLM, from the Hugging Face hub or its cache")


@pytest.mark.usefixtures("_model_at_hand")
@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[1:])]
)
def test_a_notebook_runs_and_shows_a_quilt(name, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    execute = runpy.run_path(str(ROOT / "scripts/notebooks.py"))["execute"]
    notebook = execute(ROOT / "examples" / f"{name}.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("× " in output.get("data", {}).get("text/html", "") for output in outputs)


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_notebook_has_its_outputs_and_no_machines_paths(name):
    notebook = read(name)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert not re.search(r"site-packages|/(tmp|home|Users)/", nbformat.writes(notebook))
