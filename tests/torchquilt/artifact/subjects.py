"""Small models and passes that another process can import, and ways to save and alter files."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass

import torch
from torch import nn

import torchquilt as tq

SCALE = 2.0
#: No compiler, so that a test which is not about native code stays quick.
QUICK = [tq.CUDAGraphRunner()]


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)
        self.second = nn.Linear(width, width)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.rand(width), persistent=False)
        self.power = 2

    def forward(self, x, bias=None, gain=1.0):
        y = self.second(self.norm(self.first(x)).relu()) ** self.power * SCALE * gain + self.shift
        return y if bias is None else y + bias


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        if x.sum() > 0:
            return y.sin() * SCALE
        return y.cos()


@torch.library.custom_op("artifact_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def uses_triple(x):
    return triple(x) + torch.tensor([1.0, 2.0, 3.0, 4.0])


def doubled(x):
    return x * 2


@dataclass(frozen=True)
class Outside(tq.Transform):
    """Gives each region a callable made by ``make(region)``."""

    stage = tq.Stage.COMPILE
    make: object

    def apply(self, program):
        for region in program.regions.values():
            self.make(region)
        return program


def saved(fast, **options):
    file = io.BytesIO()
    fast.save(file, **options)
    return file.getvalue()


def members(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return file.getvalue()


def altered(data, replaced=None, **fields):
    """The artifact with other members and manifest fields, and with checksums that fit."""
    contents = members(data) | (replaced or {})
    manifest = json.loads(contents["manifest.json"]) | fields
    for name, member in (replaced or {}).items():
        checksum = hashlib.sha256(member).hexdigest()
        manifest["members"][name] = {"bytes": len(member), "sha256": checksum}
    return zipped(contents | {"manifest.json": json.dumps(manifest)})
