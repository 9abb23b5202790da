"""Run the example notebooks, or those that are named, and store their outputs in place."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[1]


def execute(path):
    """The notebook at ``path``, run on this checkout in an empty folder."""
    notebook = nbformat.read(path, as_version=4)
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        client = nbclient.NotebookClient(notebook, timeout=600, record_timing=False)
        client.execute(cwd=folder, env=environment)
    # What libraries log there names this machine's folders.
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [each for each in cell.outputs if each.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(ROOT.glob("examples/*.ipynb")):
        nbformat.write(execute(path), path)
        print(f"wrote {path}")
