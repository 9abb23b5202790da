import io
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "13b5f02"}


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with the files of a released commit, apart from its tests."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    command = ["git", "archive", RELEASES[request.param], "--", ".", ":!tests/*.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    assert not done.returncode, f"{done.stderr.decode()}In a shallow clone: git fetch --unshallow"
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
