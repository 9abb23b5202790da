import json
import subprocess
import sys

import pytest

import torchquilt as tq
from torchquilt.cli import main
from torchquilt.runners.capture import Capture


def run(capsys, *argv):
    status = main([str(each) for each in argv])
    return status, *capsys.readouterr()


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
    replay = Capture.replay
    monkeypatch.setattr(Capture, "replay", lambda *args: [each + 1 for each in replay(*args)])
    status, text, _ = run(capsys, "doctor")
    assert status == 1 and "failed   replay on cpu" in text


def test_no_command_prints_the_commands(capsys):
    status, text, _ = run(capsys)
    assert status == 2 and all(name in text for name in ("inspect", "plugins", "doctor"))


def test_json_and_html_exclude_each_other(capsys):
    with pytest.raises(SystemExit):
        main(["inspect", "model.quilt", "--json", "--html"])
    assert "not allowed with" in capsys.readouterr().err
