import errno
import json
import os
import pathlib
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchquilt as tq
from tests.torchquilt.artifact.subjects import Net, altered, members, saved, zipped
from torchquilt.artifact import archive, read_report

X = torch.ones(3, 4)


@pytest.fixture(scope="module")
def fast():
    return tq.aot_compile(Net().eval().requires_grad_(False), [(X,)], [])


@pytest.fixture(scope="module")
def data(fast):
    return saved(fast)


def test_the_manifest_and_report_say_what_is_inside(fast, data):
    manifest = tq.read_manifest(data)
    assert manifest["torch_version"] == torch.__version__ and manifest["devices"] == ["cpu"]
    assert manifest["signatures"][0]["inputs"]["x"].startswith("float32[3, 4]")
    assert {*manifest["members"], "manifest.json"} == set(members(data))
    assert read_report(data)["regions"] == fast.explain().to_dict()["regions"]


def without(data, name):
    return zipped({key: value for key, value in members(data).items() if key != name})


def with_header(data, change):
    weights = members(data)["weights.safetensors"]
    end = 8 + int.from_bytes(weights[:8], "little")
    header = json.loads(weights[8:end])
    change(header)
    text = json.dumps(header).encode()
    return altered(
        data, {"weights.safetensors": len(text).to_bytes(8, "little") + text + weights[end:]}
    )


BAD = {
    "empty": lambda _: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "not a zip": lambda _: b"some text",
    "no manifest.json": lambda data: without(data, "manifest.json"),
    "another format": lambda _: zipped({"manifest.json": "{}"}),
    "not JSON": lambda _: zipped({"manifest.json": "[" * 100_000}),
    "format version 2.*Upgrade": lambda data: altered(data, format_version=2),
    "no list called 'transforms'": lambda data: altered(data, transforms=None),
    "'graphs.json' is missing": lambda data: without(data, "graphs.json"),
    "no checksum of 'extra'": lambda data: zipped(members(data) | {"extra": ""}),
    r"'\.\./evil' leaves": lambda data: altered(data, {"../evil": b""}),
    "'/evil' leaves": lambda data: altered(data, {"/evil": b""}),
    "the limit is 64": lambda data: altered(data, {str(i): b"" for i in range(64)}),
    "over the limit": lambda data: zipped(
        members(data) | {"graphs.json": bytes(20 << 20)}, zipfile.ZIP_DEFLATED
    ),
    "size or place of shift": lambda data: with_header(
        data, lambda header: header["shift"].update(shape=[1 << 40])
    ),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(tq.ArtifactError, match=cause):
        tq.load(BAD[cause](data))


def test_what_is_no_file_is_refused(fast, tmp_path):
    for path, cause in (
        (tmp_path, "folder"),
        (tmp_path / "a" / "b", "No such"),
        (None, "NoneType"),
    ):
        for use in (tq.load, fast.save):
            with pytest.raises(tq.ArtifactError, match=cause):
                use(path)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["weights.safetensors", "frames.json", "report.json"])
def test_every_checksum_is_checked_before_anything_is_unpickled(data, tmp_path, name):
    contents = members(altered(data, {"model.pickle": pickle.dumps(Trap(tmp_path / "ran"))}))
    contents[name] = contents[name][:-1] + bytes([contents[name][-1] ^ 1])
    with pytest.raises(tq.ArtifactError, match=f"{name} does not match its checksum"):
        tq.load(zipped(contents))
    assert not (tmp_path / "ran").exists()


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_refused_or_gives_the_right_result(fast, data, draw):
    # Half of the damage goes to the zip's directory, which has no checksum.
    at = draw.draw(st.integers(0, len(data) - 1) | st.integers(len(data) - 700, len(data) - 1))
    patch = draw.draw(st.binary(min_size=1, max_size=4))
    rest = draw.draw(st.sampled_from([data[at + len(patch) :], data[at:], data[at + 9 :], b""]))
    try:
        loaded = tq.load(data[:at] + patch + rest)
    except tq.ArtifactError:
        return
    assert_close(loaded(X), fast.original(X))


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), tq.ArtifactError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_leaves_the_earlier_file_whole(fast, tmp_path, monkeypatch, fault, raised):
    path = tmp_path / "model.quilt"
    fast.save(path)
    before = path.read_bytes()

    def fail(*_):
        # This is what a process that is killed here leaves behind.
        assert path.read_bytes() == before and len(os.listdir(tmp_path)) == 2
        raise fault

    monkeypatch.setattr(archive.Writer, "add_manifest", fail)
    with pytest.raises(raised):
        fast.save(path)
    assert os.listdir(tmp_path) == ["model.quilt"]
    assert_close(tq.load(path.rename(tmp_path / "moved"))(X), fast.original(X))
