"""The HTML in Chromium. Set TORCHQUILT_SCREENSHOTS to a folder to keep pictures of each page."""

import io
import os
import shutil
from pathlib import Path

import pytest
import torch

import torchquilt as tq
from benchmarks.display import chain
from tests import models
from tests.torchquilt.measuring.subjects import Net

playwright = pytest.importorskip("playwright.sync_api")
Image = pytest.importorskip("PIL.Image")

# As in a notebook, the theme is the page's colours, whatever the system prefers.
THEMES = {"light": "background:#fff;color:#111", "dark": "background:#111;color:#eee"}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

FAULTS = """() => {
    const faults = [], box = element => element.getBoundingClientRect();
    const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
        && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    const holds = (a, b) => a.left <= b.left + 1 && b.right <= a.right + 1
        && a.top <= b.top + 1 && b.bottom <= a.bottom + 1;
    if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
    for (const svg of document.querySelectorAll("svg")) {
        const groups = [...svg.querySelectorAll("g")];
        const rects = groups.map(group => box(group.querySelector("rect")));
        groups.forEach((group, i) => {
            const texts = [...group.querySelectorAll("text")].map(box), name = group.textContent;
            if (!texts.every(text => holds(rects[i], text))) faults.push("text leaves " + name);
            if (texts.length > 2 && meet(...texts.slice(-2))) faults.push("texts meet in " + name);
            if (rects.slice(0, i).some(other => meet(other, rects[i]))) faults.push("over " + name);
        });
        for (const part of svg.querySelectorAll("text, rect, path"))
            if (!holds(box(svg), box(part))) faults.push("cut off: " + part.outerHTML);
    }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("TORCHQUILT_BROWSER"), "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, (name and shutil.which(name) for name in names)), None)
    if path is None:
        pytest.skip("needs chromium on PATH, or its path in TORCHQUILT_BROWSER")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def show(browser):
    context = browser.new_context(viewport={"width": 1000, "height": 700}, offline=True)
    requests = []
    context.on("request", lambda request: requests.append(request.url))

    def open_page(value, theme="light"):
        page = context.new_page()
        page.set_content(f'<!doctype html><body style="{THEMES[theme]}">{value._repr_html_()}')
        return page

    yield open_page
    context.close()
    assert requests == []


@pytest.fixture(scope="module")
def built():
    def function(x):
        return torch.histc(x.sin(), 3).cos()

    three = tq.compile(function, [tq.CUDAGraphRunner()])
    model, inputs = models.llama(20)
    passes = [tq.ShareRepeats(), tq.SplitByModule(torch.nn.Linear), tq.CUDAGraphRunner()]
    many = tq.compile(model, passes)
    with torch.no_grad():
        for _ in range(3):
            three(torch.ones(4)), many(**inputs())
    assert len(three.regions) == 3 and len(many.regions) >= 300
    return {"three": three, "many": many, "unlike": chain(300, distinct=True)}


def contrast(page, selector):
    """The WCAG ratio between the lightest and the darkest pixel of an element."""
    pixels = Image.open(io.BytesIO(page.locator(selector).first.screenshot())).convert("L")
    dark, light = ((level / 255) ** 2.2 + 0.05 for level in pixels.getextrema())
    return light / dark


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("name", ["three", "many", "unlike"])
def test_a_report_is_legible_and_nothing_in_its_picture_overlaps(show, built, name, theme):
    page = show(built[name].explain(), theme)
    if folder := os.environ.get("TORCHQUILT_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}-{theme}.png"), full_page=True)
    assert page.evaluate(FAULTS) == []
    assert page.locator("svg g").count() >= 3
    for selector in (".tq-title", "svg g text >> nth=-1", "td:visible", "dt"):
        assert contrast(page, selector) > 4.5, selector


def test_forward_and_backward_and_a_regions_ops_are_drawn_without_overlap(show, trained):
    for value in (trained, trained.regions["g0.fwd.r1"], trained.regions["g0.bwd.r1"]):
        assert show(value).evaluate(FAULTS) == []


@pytest.fixture(scope="module")
def measured():
    model, x = Net(), torch.randn(2, 8)
    wrong = [tq.ReplacePattern(torch.nn.functional.silu, torch.relu)]
    fast = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()])
    with torch.no_grad():
        comparison = tq.compare(model, tq.Example(x), {"none": [], "a long name " * 3: wrong})
        verification = tq.verify(tq.compile(model, wrong), x)
    return {"profile": tq.profile(fast, x), "compare": comparison, "verify": verification}


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("name", ["profile", "compare", "verify"])
def test_a_measurement_is_legible_and_nothing_in_it_overlaps(show, measured, name, theme):
    page = show(measured[name], theme)
    assert page.evaluate(FAULTS) == []
    for selector in (".tq-title", ":is(.tq-bar, td, dd)", ":is(svg text, b) >> nth=-1"):
        assert contrast(page, selector) > 4.5, selector


def test_a_click_unfolds_a_section(show, trained):
    page = show(trained.regions["g0.fwd.r1"])
    assert not page.locator("pre").is_visible()
    page.get_by_text("Graph", exact=True).click()
    assert page.locator("pre").is_visible() and "aten.mm" in page.locator("pre").inner_text()


def test_a_module_named_as_markup_is_shown_and_not_run(show, hostile):
    fast = hostile()
    for value in (fast.explain(), fast.regions["g0.inf.r0"]):
        page = show(value)
        assert page.locator("script, img").count() == 0
        assert "parts.<script>alert(1)</script>" in page.inner_text("body")
