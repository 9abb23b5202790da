"""Large members, which are read on threads or mapped. A stripe is made small here."""

import gc
import io
import json
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import torchquilt as tq
from tests.torchquilt.artifact.subjects import altered, members, saved, zipped
from torchquilt.artifact import stripes

WEIGHTS = "weights.safetensors"


@pytest.fixture(autouse=True)
def _small_stripes(monkeypatch):
    monkeypatch.setattr(stripes, "STRIPE", 1000)
    monkeypatch.setattr(stripes, "_STEP", 96)


def varied():
    model, whole = torch.nn.Linear(40, 30), torch.randn(700)
    buffers = {
        "turned": torch.randn(20, 30).t(),
        "head": whole[:400],
        "tail": whole[300:],
        "odd": torch.arange(7, dtype=torch.int8),
        "wide": torch.randn(5, 1, 31, dtype=torch.float64),
        "scalar": torch.tensor(3),
        "empty": torch.ones(0, 3),
    }
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


def load(data, how, folder):
    (path := folder / "model.quilt").unlink(missing_ok=True)
    path.write_bytes(data)
    source = {"bytes": data, "file": io.BytesIO(data)}.get(how, path)
    return tq.load(source, mmap=how == "mapped")


@pytest.mark.parametrize("how", ["bytes", "file", "path", "mapped"])
def test_every_way_to_read_gives_the_same_tensors(how, tmp_path):
    model = varied()
    data = saved(tq.compile(model))
    assert len(tq.read_manifest(data)["members"][WEIGHTS]["xxh3"]) > 10
    # Packed by another tool, the member is unaligned or compressed.
    for each in data, zipped(members(data)), zipped(members(data), zipfile.ZIP_DEFLATED):
        loaded = load(each, how, tmp_path)
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0, check_stride=True)
        assert loaded.head.untyped_storage().data_ptr() == loaded.tail.untyped_storage().data_ptr()
        assert not any(t.data_ptr() % t.itemsize for t in loaded.state_dict().values())


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["bytes", "path", "mapped"]))
def test_a_flipped_bit_or_two_swapped_stripes_are_refused(tmp_path_factory, draw, how):
    data = bytearray(saved(tq.compile(varied())))
    weights = members(bytes(data))[WEIGHTS]
    start = data.index(weights)
    if draw.draw(st.booleans()):
        data[start + draw.draw(st.integers(0, len(weights) - 1))] ^= 1
    else:
        a = start + 1000 * draw.draw(st.integers(0, len(weights) // 1000 - 2))
        data[a : a + 2000] = data[a + 1000 : a + 2000] + data[a : a + 1000]
    with pytest.raises(tq.ArtifactError, match="damaged"):
        load(bytes(data), how, tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("hashes", [None, "text", [], ["0"]])
def test_without_a_hash_for_each_stripe_the_whole_checksum_counts(hashes):
    data = saved(tq.compile(varied()))
    listed = json.loads(members(data)["manifest.json"])["members"]
    listed[WEIGHTS]["xxh3"] = hashes
    assert "weight" in tq.read_weights(altered(data, members=listed))
    listed[WEIGHTS]["sha256"] = "0"
    with pytest.raises(tq.ArtifactError, match="does not match its checksum"):
        tq.read_weights(altered(data, members=listed))


def test_mapped_weights_train_and_outlive_their_file(tmp_path):
    model, x, path = varied(), torch.randn(3, 40), tmp_path / "model.quilt"
    tq.aot_compile(model, [x], []).save(path)
    data, loaded = path.read_bytes(), tq.load(path, mmap=True)
    assert not loaded.weight.untyped_storage().resizable()  # so it is the file's
    assert min(t.data_ptr() for t in (loaded.wide, loaded.scalar)) % 64 == 0
    for each in model, loaded:
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert path.read_bytes() == data
    loaded.save(path)
    path.unlink()
    gc.collect()
    assert_close(loaded(x), model(x))
    assert loaded.stats.traces == 0
    with pytest.raises(tq.ArtifactError, match="mmap=True takes a path"):
        tq.load(data, mmap=True)
