import errno
import json
import os
import pathlib
import pickle
import struct
import tracemalloc
import warnings
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchquilt as tq
from tests.torchquilt.artifact.subjects import Net, altered, members, saved, zipped
from torchquilt import cli
from torchquilt.artifact import json_text, read_report, writer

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


def with_layout(data, **layout):
    layouts = json.dumps({"shift": layout})
    return with_header(data, lambda header: header["__metadata__"].update(layouts=layouts))


BAD = {
    "empty": lambda _: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "not a zip": lambda _: b"some text",
    "no manifest.json": lambda data: without(data, "manifest.json"),
    "another format": lambda _: zipped({"manifest.json": "{}"}),
    "not JSON": lambda _: zipped({"manifest.json": "[" * 100_000}),
    "format version 3.*Upgrade": lambda data: altered(data, format_version=3),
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
    "sizes of shift": lambda data: with_header(
        data, lambda header: header["shift"].update(shape=["a", 1 << 40])
    ),
    "not those of a tensor": lambda data: with_header(
        data, lambda header: header["shift"].update(shape=[1] * 100_000)
    ),
    "past the end of its storage": lambda data: with_layout(data, storage=[0, 64], offset=1 << 40),
    "layouts need": lambda data: with_layout(data, storage=[0, 1 << 50], offset=0),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(tq.ArtifactError, match=cause):
        tq.load(BAD[cause](data))


@pytest.mark.parametrize("name", ["manifest.json", "report.json"])
def test_a_member_that_understates_its_size_is_not_unpacked(data, name):
    contents = members(data)
    stated = struct.pack("<I", len(contents[name]))
    contents[name] = contents.pop(name) + b" " * (64 << 20)
    file = bytearray(zipped(contents, zipfile.ZIP_DEFLATED))
    entry = file.rfind(b"PK\x01\x02")
    file[entry + 24 : entry + 28] = stated
    tracemalloc.start()
    try:
        with pytest.raises(tq.ArtifactError, match=f"{name} cannot be read"):
            read_report(file)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize("flags", [[], ["--json"], ["--html"]])
def test_inspect_shows_nesting_up_to_the_limit_and_refuses_more(data, flags, tmp_path, capsys):
    path = tmp_path / "deep.quilt"
    for depth, status in (json_text.MAX_DEPTH - 1, 0), (json_text.MAX_DEPTH, 1), (600, 1):
        report = json.dumps(read_report(data) | {"later": nested(depth)}).encode()
        for deep in altered(data, later=nested(depth)), altered(data, {"report.json": report}):
            path.write_bytes(deep)
            assert cli.main(["inspect", str(path), *flags]) == status
            assert ("the limit is 200" in capsys.readouterr().err) == status


def depth_of(value):
    items = [*value.values()] if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(items, list) else 0


TEXT = st.text('[]{}"\\é', max_size=6)


@settings(max_examples=200)
@given(
    st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=8)
)
def test_no_string_hides_nesting_or_counts_as_it(value):
    for _ in range(json_text.MAX_DEPTH - depth_of(value)):
        value = [value]
    assert json_text.parse(json.dumps(value).encode()) == value
    with pytest.raises(ValueError, match="nested 201 deep"):
        json_text.parse(json.dumps([value]).encode())


def test_what_is_too_deep_to_read_is_not_written():
    fast = tq.aot_compile(torch.sin, [(X,)], [])
    fast.regions["g0.inf.r0"].data["deep"] = nested(json_text.MAX_DEPTH)
    with pytest.raises(tq.ArtifactError, match="the limit is 200"):
        saved(fast)


def test_reading_weights_takes_memory_in_proportion_to_the_file():
    model = torch.nn.Module()
    model.register_buffer("column", torch.empty(4, 1 << 24)[:, 0].copy_(torch.arange(4.0)))
    data = saved(tq.compile(model))
    column = tq.read_weights(data)["column"]
    assert column.tolist() == [0, 1, 2, 3] and column.untyped_storage().nbytes() == 16
    assert tq.load(data).column.stride() == model.column.stride()


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_saving_says_that_gradient_hooks_stay_behind(register):
    fast = tq.compile(Net(), [])
    handle = getattr(fast.first.weight, register)(lambda _: None)
    with pytest.warns(tq.QuiltWarning, match="hooks on first.weight.* are not saved"):
        assert "first.weight" in tq.read_manifest(saved(fast))["unstored_hooks"]
    with warnings.catch_warnings(action="error"):
        saved(fast, weights=False)
        handle.remove()
        getattr(fast.first.weight, register)(torch.utils.hooks.unserializable_hook(lambda _: None))
        saved(fast)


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

    monkeypatch.setattr(writer.Writer, "add_manifest", fail)
    with pytest.raises(raised):
        fast.save(path)
    assert os.listdir(tmp_path) == ["model.quilt"]
    assert_close(tq.load(path.rename(tmp_path / "moved"))(X), fast.original(X))
