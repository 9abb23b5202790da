"""The public names are pinned, documented and quick to import, and the torch seam holds."""

import ast
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

import torchquilt as tq
from torchquilt import _compat
from torchquilt.regions.source import ModuleCall

ROOT = Path(__file__).parents[1]
script = runpy.run_path(str(ROOT / "scripts/reference.py"))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert script["pins"]() == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_reference_is_what_the_docstrings_say():
    assert script["reference"]() == (ROOT / "docs/api.md").read_text()
    assert [entry.name for entry in script["entries"]() if not entry.text] == []


def types_in(value, seen):
    """Our types among ``value`` and all that its public attributes and items lead to."""
    if id(value) in seen or isinstance(value, type):
        return
    seen[id(value)] = value
    inside = [*value.keys(), *value.values()] if isinstance(value, Mapping) else []
    inside += value if isinstance(value, list | tuple) else ()
    if type(value).__module__.startswith("torchquilt") and not callable(value):
        yield type(value).__name__
        names = [name for name in dir(value) if not name.startswith("_")]
        names = [name for name in names if f"{type(value).__name__}.{name}" not in RUNNERS_OWN]
        inside += [getattr(value, name) for name in names if type(value).__name__ != "Scope"]
    for each in inside:
        yield from types_in(each, seen)


RUNNERS_OWN = {"Capture.inputs", "Capture.outputs", "Capture.pool", "Capture.recording"}


def test_the_reference_has_every_type_that_a_user_is_handed():
    programs, runner, x = [], tq.CUDAGraphRunner(), torch.ones(2)
    keep = tq.transform(stage=tq.Stage.PARTITION)(lambda each: programs.append(each) or each)
    linear = torch.nn.Linear(2, 2)
    fast = tq.compile(lambda x: linear(x).sin(), [keep, runner])
    with torch.no_grad():
        fast(x), fast(x)
    handed = [fast.stats, fast.regions, fast.explain(), fast.source_info(), runner.cache, programs]
    with torch.no_grad():
        handed += [tq.installed_plugins(), tq.profile(fast, x), tq.verify(fast, x)]
        handed += [tq.compare(linear, tq.Example(x), {"none": []})]
    found = {*types_in(handed, {}), type(tq.backend()).__name__}
    assert {"Stats", "SourceLine", "ModuleCall", "CaptureKey", "PassRecord", "Origin"} <= found
    headings = re.findall(r"^### (?:[\w.]+\.)?(\w+)$", script["reference"](), re.MULTILINE)
    assert sorted(found - set(headings)) == []


def test_the_passes_on_weights_need_only_public_names_and_their_own_files():
    passes = ["freeze", "quantize_weights", "merge_linears", "recompute"]
    passes += ["toolkit.layers", "toolkit.packing", "toolkit.rounding"]
    own = [f"torchquilt.transforms.{name}" for name in passes]
    kernels = ("torchquilt.runners.cpu.packed", "torchquilt.runners.cpu.packed_trials")
    # ModuleCall is what modules_of gives.
    public = [*(getattr(tq, name) for name in tq.__all__), ModuleCall]
    for module in map(importlib.import_module, own):
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torchquilt"):
                for value in (getattr(module, each.asname or each.name) for each in node.names):
                    home = getattr(value, "__name__", None), node.module
                    assert value in public or not {*own, *kernels}.isdisjoint(home), (module, value)


def test_importing_loads_nothing_heavy():
    heavy = ("torch._dynamo", "torch._inductor", "networkx", "sympy", "hypothesis", "transformers")
    code = f"""
import sys, torch
before = set(sys.modules)
import torchquilt
torchquilt.compile
assert not (loaded := [name for name in {heavy} if name in set(sys.modules) - before]), loaded
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_private_name_that_has_moved_is_an_error_that_says_so():
    find = _compat.lazy_names({}, {"gone": "torch._dynamo.utils:no_such_name"})
    with pytest.raises(tq.QuiltError, match=r"torch._dynamo.utils.no_such_name, which has moved"):
        find("gone")


TABLES = [each.name for each in pkgutil.iter_modules(_compat.__path__) if each.name != "fields"]


@pytest.mark.parametrize("table", TABLES)
def test_every_private_name_resolves_on_this_torch(table):
    module = importlib.import_module(f"torchquilt._compat.{table}")
    absent = () if torch.version.cuda else getattr(module, "CUDA_ONLY", ())
    assert all(getattr(module, name) is not None for name in module.NAMES if name not in absent)


@pytest.mark.parametrize("table", TABLES)
def test_the_private_names_that_are_listed_are_those_that_are_used(table):
    module, used = importlib.import_module(f"torchquilt._compat.{table}"), set()
    folders = ("torchquilt", "regions", "runners", "transforms", "plugins")
    for file in (file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        text = file.read_text()
        imported = rf"^from torchquilt\._compat import .*\b{table}\b(?: as (\w+))?"
        if found := re.search(imported, text, re.MULTILINE):
            reads = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute))
            alias = found[1] or table
            used.update(node.attr for node in reads if getattr(node.value, "id", None) == alias)
    used.update(re.findall(r'(?:_find\("| module\.)(\w+)', Path(module.__file__).read_text()))
    assert used - {*module.NAMES, *vars(module)} == set()
    assert set(module.NAMES) - used == set()


def test_an_untested_torch_gets_one_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    _compat.warn_if_untested.cache_clear()
    with pytest.warns(tq.QuiltWarning, match="not 2.99.0") as caught:
        tq.compile(torch.sin), tq.compile(torch.cos)
    assert len(caught) == 1
