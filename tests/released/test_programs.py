"""Programs that were written for a release run unchanged.

An example that is the same today is skipped, because today's own tests run it.
"""

import ast
import pkgutil
import re
import runpy
import subprocess

import pytest

from tests.plugins.test_example_plugin import install_and_test
from tests.test_docs import ROOT, examples_of

PAGES = ["README.md"] + [
    f"docs/{name}.md"
    for name in (
        *("capture", "compiling", "cpu-driver", "inductor", "inspecting"),
        *("passes", "plugins", "saving", "sharing", "tutorial"),
    )
]


def test_no_page_with_an_example_is_left_out(release):
    pages = [*release.glob("*.md"), *release.glob("docs/*.md")]
    assert {str(page.relative_to(release)) for page in pages if examples_of(page)} == set(PAGES)


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(release, page, tmp_path, monkeypatch):
    code = examples_of(release / page)
    if (ROOT / page).exists() and code == examples_of(ROOT / page):
        pytest.skip("the same as today's")
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(code)
    runpy.run_path(str(script), run_name="page")


def test_the_example_plugin_passes_its_tests(release, tmp_path):
    old, new = (root / "examples/quilt-swiglu" for root in (release, ROOT))
    if subprocess.run(["diff", "-rq", "-x", "__pycache__", old, new]).returncode == 0:
        pytest.skip("the same as today's")
    install_and_test(old, tmp_path)


def test_every_path_that_the_docs_name_is_there(release):
    text = "".join(page.read_text() for page in release.rglob("*.md"))
    paths = set(re.findall(r"\btorchquilt(?:\.\w+)+", text))
    assert "torchquilt.runners.cpu.kernel" in paths
    for path in paths:
        pkgutil.resolve_name(path)


def signatures(pins):
    """For each public name, its parameters: a kind, a name and a default for each."""
    found = {}
    for line in pins.read_text().splitlines():
        name, _, inside = line.partition("(")
        given = ast.parse(f"def f({inside or ')'}: pass").body[0].args
        ordered = [*given.posonlyargs, *given.args]
        defaults = [None] * (len(ordered) - len(given.defaults)) + given.defaults
        parameters = [
            *zip(range(len(ordered)), ordered, defaults, strict=True),
            *(("keyword", *pair) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
            *(
                (kind, each, ast.Tuple([]))
                for kind, each in [("*", given.vararg), ("**", given.kwarg)]
            ),
        ]
        found[name] = {
            (kind, each.arg, default and ast.unparse(default))
            for kind, each, default in parameters
            if each
        }
    return found


def test_the_api_has_only_gained_names_and_optional_parameters(release):
    old, new = (signatures(root / "tests/public_api.txt") for root in (release, ROOT))
    assert old.keys() - new.keys() == set()
    for name, parameters in old.items():
        assert parameters <= new[name], name
        assert all(default for _, _, default in new[name] - parameters), name
