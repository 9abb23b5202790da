"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch

import torchquilt as tq

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
#: An example that is meant to warn says so in a comment, with a part of the message.
WARNING = re.compile(r"# warns: (.+)")


def examples_of(page):
    return "\n".join(EXAMPLE.findall(page.read_text()))


@pytest.mark.parametrize("page", [p for p in PAGES if examples_of(p)], ids=lambda p: p.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(examples_of(page))
    # A page may turn gradients off for good.
    with warnings.catch_warnings(record=True, action="always") as caught, torch.enable_grad():
        runpy.run_path(str(script), run_name="page")
    given = [str(each.message) for each in caught if issubclass(each.category, tq.QuiltWarning)]
    shown = WARNING.findall(examples_of(page))
    assert [message for message in given if not any(part in message for part in shown)] == []
    assert [part for part in shown if not any(part in message for message in given)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"docs/{p.name}" not in readme] == []
