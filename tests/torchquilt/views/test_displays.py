import io
import json
import logging
import pydoc
import re
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchquilt as tq
from benchmarks.display import chain
from torchquilt.regions.layout import layered
from torchquilt.views.progress import Progress
from torchquilt.views.wording import numbered

SVG = "{http://www.w3.org/2000/svg}"


def everything(fast):
    runner = fast.pipeline[-1]
    tables = [fast.regions, runner.regions, runner.callables, runner.static_masks, runner.cache]
    parts = [*fast.regions.values(), *runner.cache.values(), *fast._scope.programs.values()]
    return [fast, fast.explain(), fast.pipeline, *fast.pipeline, *tables, *parts]


def words_in(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_everything_displays_with_no_script_and_no_network(trained):
    for value in everything(trained):
        page = value._repr_html_()
        assert page.startswith('<div class="tq') and " object at 0x" not in repr(value) + page
        assert not re.search(r"<script|<link|<img|url\(|href=|src=", page)


def test_looking_compiles_runs_and_changes_nothing(trained):
    def state():
        replays = [capture.replays for capture in trained.pipeline[-1].cache.values()]
        callables = [region.callable for region in trained.regions.values()]
        graphs = [str(each.graph_module.graph) for each in trained._scope.programs.values()]
        return trained.stats, replays, callables, graphs, torch.get_rng_state().tolist()

    before = state()
    with torch.profiler.profile() as profile:
        for value in everything(trained):
            repr(value), value._repr_html_()
    assert state() == before
    assert [event.name for event in profile.events() if event.name.startswith("aten::")] == []


def test_looking_at_a_model_that_has_not_run_traces_nothing():
    fast = tq.compile(torch.nn.Linear(2, 2))
    for value in everything(fast):
        assert repr(value) and value._repr_html_()
    assert fast.stats.traces == 0


def test_a_regions_page_gives_the_users_names_and_the_reasons(trained):
    region = trained.regions["g0.fwd.r4"]
    row = next(line for line in repr(region).splitlines() if "up_proj.weight" in line)
    assert re.split(r"\s\s+", row.strip()) == [
        *("model.layers.3.mlp.up_proj.weight", "parameter", "[48, 32]", "float32", "cpu"),
        *("6.0 KiB", "static", "a parameter"),
    ]
    page = region._repr_html_()
    for part in ("LlamaMLP", "modeling_llama.py:", "aten.mm.default", "<svg", "g0.fwd.r0-r5"):
        assert part in page
    assert re.search(r"input_ids .* copied +an argument", repr(trained.regions["g0.fwd.r0"]))


def test_a_regions_page_shows_the_code_that_a_compiler_made():
    fast = tq.compile(lambda x: x.sin(), [])
    fast(torch.ones(2))
    [region] = fast.regions.values()
    region.code = "for (i = 0; i < n; i++)"
    assert "for (i = 0; i &lt; n; i++)" in region._repr_html_()


def test_a_capture_shows_its_key_replays_and_memory(trained):
    capture = next(iter(trained.pipeline[-1].cache.values()))
    text = repr(capture)
    assert "input_ids: int64[2, 8]" in text and re.search(rf"replays +{capture.replays}\n", text)
    assert f"{capture.bytes / 1024:.1f} KiB" in text


def test_tables_come_out_as_records(trained):
    pandas = pytest.importorskip("pandas")
    for value in everything(trained)[2:]:
        records = value.to_records()
        assert records and json.loads(json.dumps(records)) == records
    assert list(pandas.DataFrame(trained.regions.to_records()).name) == list(trained.regions)
    ports = pandas.DataFrame(trained.regions["g0.fwd.r0"].to_records())
    assert list(ports.query("side == 'input' and static == False").name) == ["input_ids"]


def test_names_complete_with_tab_and_help_leads_to_the_tables(trained):
    shell = pytest.importorskip("IPython.core.completer")
    completer = shell.IPCompleter(namespace={"fast": trained, "regions": trained.regions})
    completer.use_jedi = False
    with shell.provisionalcompleter():
        keys = [each.text for each in completer.completions('regions["g0.b', 13)]
    assert sorted(keys) == [name for name in trained.regions if ".bwd." in name]
    assert {"explain", "regions", "stats", "pipeline"} <= set(dir(trained))
    manual = pydoc.render_doc(trained.pipeline[-1], renderer=pydoc.plaintext)
    assert all(
        name in manual for name in ("callables", "static_masks", "regions", "cache", "clear")
    )


def test_repeats_fold_and_each_backward_stands_beside_its_forward(trained):
    svg = ElementTree.fromstring(trained.explain().to_svg())
    heights = {
        box.findtext(f"{SVG}title").partition(":")[0]: box.get("transform").split()[1]
        for box in svg.iter(f"{SVG}g")
    }
    assert words_in(trained.explain().to_svg()).count("× 4") == 2
    assert len(heights) == 6
    for forward, backward in (("r0", "r5"), ("r{1..4}", "r{1..4}"), ("r5", "r0")):
        assert heights[f"g0.fwd.{forward}"] == heights[f"g0.bwd.{backward}"]


def test_a_pattern_of_captured_and_plain_regions_folds_as_one():
    def function(x):
        for _ in range(5):
            x = torch.histc(x.sin() + 1, 3)
        return x

    fast = tq.compile(function, [tq.CUDAGraphRunner()])
    for _ in range(2):
        fast(torch.rand(3))
    svg = fast.explain().to_svg()
    assert {"× 5", "A", "B", "captured", "plain"} <= set(words_in(svg))
    boxes = [box.find(f"{SVG}rect") for box in ElementTree.fromstring(svg).iter(f"{SVG}g")]
    assert len(boxes) == len({box.get("fill") for box in boxes}) == 2


def test_a_thousand_regions_that_all_differ_display_in_under_a_megabyte():
    fast = chain(1000, distinct=True)
    runner = fast.pipeline[-1]
    assert len(fast.regions) == 1000
    for value in (fast, fast.explain(), fast.regions, runner, *runner.cache.values()):
        assert len(value._repr_html_().encode()) < 1_000_000
        assert len(repr(value).splitlines()) < 200
    assert "400 more regions" in fast._repr_html_()
    assert len(fast.regions.to_records()) == len(fast.explain().to_dict()["regions"]) == 1000


def test_a_modules_name_stays_text(hostile):
    fast = hostile()
    for value in everything(fast):
        assert not re.search("<script|<img|\x1b", value._repr_html_())
        assert "\x1b" not in repr(value)
    assert "parts.<script>alert(1)</script>" in "".join(
        ElementTree.fromstring(fast.explain().to_svg()).itertext()
    )


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["a.1.x", "a.2.x", "a.3.x"], "a.{1..3}.x"),
        (["r9", "r7", "r5", "r3"], "r{9,7..3}"),
        (["r1", "r2", "r4"], "r1, r2, r4"),
        (["a1b1", "a2b2"], "a1b1, a2b2"),
        (["a#", "a1"], "a#, a1"),
        (["x", "x"], "x"),
        (["1.q", "1.k", "2.q", "2.k"], "{1..2}.q, {1..2}.k"),
    ],
)
def test_a_range_stands_only_for_names_that_it_holds(names, short):
    assert numbered(names) == short


@given(st.sets(st.tuples(st.integers(0, 11), st.integers(0, 11))), st.integers(1, 4))
def test_a_layout_keeps_every_dependency_and_overlaps_nothing(pairs, width):
    import networkx as nx

    edges = {(a, b) for a, b in pairs if a < b}
    layout = layered(12, edges, width)
    depth = {node: i for i, row in enumerate(layout.rows) for node in row}
    assert sorted(depth) == list(range(12)) and all(depth[a] < depth[b] for a, b in edges)
    assert set(layout.edges) == set(nx.transitive_reduction(nx.DiGraph(edges)).edges)
    for row in layout.rows:
        lanes = [layout.lanes[node] for node in row]
        assert lanes == pytest.approx([i - (len(row) - 1) / 2 for i in range(len(row))], abs=1e-6)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("name", "stream", "shown"),
    [("stderr", Terminal, True), ("stdout", Cell, True), ("stderr", io.StringIO, False)],
)
def test_a_progress_bar_shows_to_people_and_not_in_logs(monkeypatch, trained, name, stream, shown):
    monkeypatch.setattr(f"sys.{name}", written := stream())
    [progress] = [each for each in trained._scope.observers if isinstance(each, Progress)]
    for done in range(4):
        progress.on_progress(trained._scope.programs["g0.fwd"], done, 3)
    text = written.getvalue()
    assert ("compiling g0.fwd" in text and "0/3" in text) if shown else text == ""
    assert not text.split("\r")[-1].strip()


def test_logging_is_quiet_until_asked_for(capfd):
    tq.compile(lambda x: x.sin(), [tq.CUDAGraphRunner()])(torch.ones(2))
    assert capfd.readouterr() == ("", "")
    log, handler = logging.getLogger("torchquilt"), logging.StreamHandler(heard := io.StringIO())
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    try:
        tq.compile(lambda x: x.sin(), [tq.CUDAGraphRunner()])(torch.ones(2))
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
    assert (
        "CUDAGraphRunner ran on g0.inf" in heard.getvalue() and "built g0.inf" in heard.getvalue()
    )


def test_the_picture_of_ops_shows_what_goes_in_and_out(trained):
    region = trained.regions["g0.fwd.r0"]
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", region._repr_html_())[0])

    def boxes(*kinds):
        found = (box for box in svg.iter(f"{SVG}g") if box.get("class")[3:] in kinds)
        return [box.findtext(f"{SVG}title") for box in found]

    assert boxes("in") == ["input_ids"]
    assert "model.embed_tokens.weight" in boxes("weight")
    assert boxes("out") == [port.name for port in region.outputs]
