import json
import subprocess
import sys
import zipfile

import pytest
import torch

import torchquilt as tq
from torchquilt.cli import main
from torchquilt.runners.buffers.outputs import Outputs


def run(capsys, *argv):
    status = main([str(each) for each in argv])
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = torch.nn.Sequential()
    model.add_module("<script>", torch.nn.Linear(4, 4))
    fast = tq.compile(model, [tq.CUDAGraphRunner()])
    with torch.no_grad():
        for _ in range(3):
            fast(torch.ones(2, 4))
    path = tmp_path_factory.mktemp("saved") / "model.quilt"
    fast.save(path)
    return path, fast.explain().to_dict()


def test_inspect_shows_the_manifest_and_the_report_in_three_forms(capsys, saved):
    path, report = saved
    status, text, _ = run(capsys, "inspect", path)
    assert status == 0 and text.startswith("model.quilt: 1 region in 1 graph; 1 captured")
    assert torch.__version__ in text and "g0.inf.r0" in text and "float32[2, 4]" in text
    data = json.loads(run(capsys, "inspect", path, "--json")[1])
    assert data["report"] == report and data["manifest"]["format_version"] == 2
    page = run(capsys, "inspect", "--html", path)[1]
    assert page.startswith("<!doctype html>") and page.isascii() and "<svg" in page
    assert "&lt;script&gt;" in page and "<script" not in page


def test_inspect_reads_nothing_but_the_two_json_members(capsys, saved, monkeypatch):
    opened, open_member = set(), zipfile.ZipFile.open

    def watched(self, name, *args, **kwargs):
        opened.add(getattr(name, "filename", name))
        return open_member(self, name, *args, **kwargs)

    monkeypatch.setattr(zipfile.ZipFile, "open", watched)
    assert run(capsys, "inspect", saved[0])[0] == 0
    assert opened == {"manifest.json", "report.json"}


@pytest.mark.parametrize("kind", ["missing", "empty", "cut", "folder"])
def test_inspect_refuses_what_is_no_artifact_in_one_line(capsys, saved, tmp_path, kind):
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(saved[0].read_bytes()[:-40])
    (tmp_path / "folder").mkdir()
    status, text, error = run(capsys, "inspect", tmp_path / kind)
    assert (status, text, error.count("\n")) == (1, "", 1) and kind in error


def test_a_loaded_model_displays_as_the_saved_one_did(saved):
    path, report = saved
    loaded = tq.load(path)
    with torch.no_grad():
        for _ in range(2):
            loaded(torch.ones(2, 4))
    assert loaded.explain().to_dict()["regions"] == report["regions"]
    assert "&lt;script&gt;.weight" in loaded.regions["g0.inf.r0"]._repr_html_()


def test_plugins_lists_each_plugin_with_its_passes(capsys):
    class Extra:
        @tq.hookimpl
        def register_transforms(self):
            return {"my\x1bpass": tq.ShareRepeats}

    tq.register_plugin(Extra)
    try:
        status, text, _ = run(capsys, "plugins")
        listed = json.loads(run(capsys, "plugins", "--json")[1])
    finally:
        tq.unregister_plugin(Extra)
    assert status == 0 and f"torchquilt {tq.__version__}" in text and r"my\x1bpass" in text
    assert {each["name"]: each["passes"] for each in listed}["Extra"] == ["my\x1bpass"]


def test_doctor_replays_a_model_and_a_missing_compiler_is_only_a_note(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [sys.executable, "-m", "torchquilt", "doctor", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    checks = {each["name"]: each for each in json.loads(done.stdout)}
    assert done.returncode == 0 and {"torchquilt", "Python", "torch", "GPU"} <= set(checks)
    assert checks["replay on cpu"]["detail"] == "5 calls equal eager's, with 4 replays"
    assert checks["C++ compiler"]["status"] == "note" and "g++" in checks["C++ compiler"]["detail"]


def test_doctor_fails_when_a_replay_gives_wrong_numbers(capsys, monkeypatch):
    hand_out = Outputs.hand_out
    monkeypatch.setattr(Outputs, "hand_out", lambda *args: [each + 1 for each in hand_out(*args)])
    status, text, _ = run(capsys, "doctor")
    assert status == 1 and "failed   replay on cpu" in text


def test_no_command_prints_the_commands(capsys):
    status, text, _ = run(capsys)
    assert status == 2 and all(name in text for name in ("inspect", "plugins", "doctor"))


def test_json_and_html_exclude_each_other(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "model.quilt", "--json", "--html"])
    assert "not allowed with" in capsys.readouterr().err
