import collections
import inspect
import json
import re
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchquilt as tq
from tests import models


def called(function, *inputs, transforms=None, **options):
    fast = tq.compile(function, transforms or [tq.CUDAGraphRunner()], **options)
    with torch.no_grad():
        for x in inputs or [torch.randn(3, 3) for _ in range(3)]:
            fast(x)
    return fast


def only(report, kind):
    [finding] = [each for each in report.findings if each["kind"] == kind]
    return finding


def line_of(function, text):
    lines, start = inspect.getsourcelines(function)
    return start + next(i for i, line in enumerate(lines) if text in line)


def flat(report):
    return " ".join(str(report).split())


def test_a_model_that_replays_whole_needs_no_attention(trained):
    report = trained.explain()
    assert report.findings == []
    assert "Nothing needs attention" in str(report)
    assert {region["state"] for region in report.to_dict()["regions"]} == {"captured"}


def test_a_model_that_has_not_run_says_to_call_it():
    assert "Call the model" in only(tq.compile(torch.sin).explain(), "empty")["advice"]


def test_a_warm_up_is_told_from_a_capture():
    fast = called(lambda x: x.sin(), torch.ones(2))
    assert "no capture yet" in only(fast.explain(), "pending")["what"]
    with torch.no_grad():
        fast(torch.ones(2))
    assert fast.explain().findings == []


def test_it_opens_with_the_op_that_cannot_be_captured_and_its_line():
    def function(x):
        y = x.sin()
        y = torch.histc(y, 3)
        return y.cos()

    report = called(function).explain()
    first = report.findings[0]
    assert first["kind"] == "not captured" and "waits for the device" in first["what"]
    assert first["source"]["line"] == line_of(function, "histc")
    assert "start or end" in first["advice"]
    assert "torch.histc(y, 3)" in "".join(str(report).splitlines()[:4])
    assert [r["state"] for r in report.to_dict()["regions"]] == ["captured", "plain", "captured"]


def test_a_region_of_views_alone_is_no_finding():
    report = called(lambda x: x.t()).explain()
    assert report.findings == [] and "launches nothing" in flat(report)


def test_a_graph_break_gives_its_line_and_a_way_out():
    def function(x):
        x = x.sin()
        if x.sum() > -100:
            x = x.cos()
        return x

    finding = only(called(function).explain(), "break")
    assert finding["source"]["line"] == line_of(function, "if x.sum()")
    assert "torch.where" in finding["advice"]


def test_a_retrace_names_the_input_that_changed():
    fast = called(lambda tokens: tokens.sin(), torch.ones(2), torch.ones(2, dtype=torch.float64))
    what = only(fast.explain(), "retrace")["what"]
    assert "tokens" in what and "float64" in what and "g1" in what


def test_only_a_change_of_shape_is_met_with_advice_on_dynamic_sizes():
    for second, advised in ((torch.ones(5), True), (torch.ones(4).double(), False)):
        fast = called(lambda x: x.sin(), torch.ones(4), second)
        assert ("dynamic=True" in only(fast.explain(), "retrace")["advice"]) == advised


def test_a_second_capture_names_the_input_that_changed():
    inputs = [torch.ones(size) for size in (4, 4, 6, 6)]
    fast = called(lambda tokens: tokens.sin(), *inputs, dynamic=True)
    finding = only(fast.explain(), "recapture")
    assert "tokens changed from float32[4] to float32[6]" in finding["what"]
    assert "Buckets" in finding["advice"]


def test_a_fallback_comes_first_with_its_count():
    class Declining(tq.CUDAGraphRunner):
        def capture(self, region, args, static_mask):
            return None

    with pytest.warns(tq.QuiltWarning):
        fast = called(lambda x: x.sin(), transforms=[Declining()])
    [first] = fast.explain().findings
    assert fast.regions.to_records()[0]["state"] == "plain"
    assert first["kind"] == "fallback" and "declined" in first["what"]
    assert f"{fast.stats.fallbacks} times" in first["what"]


class Block(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(3, 3), scale

    def forward(self, x):
        return (x + self.linear(x).relu()).tanh() * self.scale


def test_blocks_that_nearly_match_show_their_first_difference():
    model = torch.nn.Sequential(*map(Block, [2.5, 2.5, 7.5, 2.5, 2.5]))
    report = called(model, transforms=[tq.ShareRepeats(Block)]).explain()
    [shared] = report.to_dict()["sharing"]
    assert shared["sites"] == ["0", "1", "3", "4"]
    what = only(report, "near match")["what"]
    assert what.startswith("2 cannot share the code of 0") and "7.5" in what and "2.5" in what
    assert f"test_report.py:{line_of(Block.forward, 'return')}" in what


def test_every_cut_has_its_reason(trained):
    assert "model.layers.{0..3} is a repeat of LlamaDecoderLayer" in flat(trained.explain())


@pytest.mark.parametrize("calls", [1, 3])
def test_bytes_copied_per_call_are_the_arguments_and_the_results(calls):
    fast = called(torch.nn.Linear(1024, 2), *[torch.ones(512, 1024)] * calls)
    [step] = fast.explain().to_dict()["steps"]
    assert (step["copied_in"], step["copied_out"]) == (512 * 1024 * 4, 512 * 2 * 4)
    assert "2.0 MiB in, most for input" in only(fast.explain(), "copy")["what"]


def test_each_pass_shows_its_diff_matches_and_time():
    swap = tq.ReplacePattern(lambda x: torch.sin(x), lambda x: torch.cos(x))
    report = called(lambda x: torch.sin(torch.sin(x) + 1), transforms=[swap]).explain()
    [record] = report.to_dict()["passes"]
    assert record["matches"] == 2 and record["seconds"] > 0
    added = [line for line in record["diff"].splitlines() if line.startswith("+")]
    assert sum("= cos(" in line for line in added) == 2
    assert "<ins>" in report._repr_html_() and "= cos(" in str(report)


def test_a_pass_that_never_matched_is_a_finding():
    with pytest.warns(tq.QuiltWarning):
        fast = called(lambda x: x.sin(), transforms=[tq.SplitAt(torch.tanh)])
    assert "SplitAt" in only(fast.explain(), "no match")["what"]


def test_the_data_alone_gives_the_same_report(trained):
    report = trained.explain()
    again = tq.Report.from_dict(json.loads(json.dumps(report.to_dict(), allow_nan=False)))
    assert (str(again), again.to_html()) == (str(report), report.to_html())


def test_changing_the_data_does_not_change_the_report(trained):
    report = trained.explain()
    report.to_dict()["regions"].clear()
    assert report.to_dict()["regions"]


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(tq.ArtifactError, match="Upgrade"):
        tq.Report.from_dict({"format": 99})


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value[:2])
    for key, item in items:
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD = [
    None,
    True,
    -1,
    2**70,
    float("nan"),
    "",
    "<script>\x1b",
    "g0.fwd.r0",
    "²",
    [],
    {},
    [[]],
    "\ud800",
]


@settings(max_examples=150)
@given(st.data())
def test_damaged_data_is_refused_or_shown_as_text(trained, data):
    damaged = trained.explain().to_dict()
    holder, key = data.draw(st.sampled_from(list(places(damaged))))
    holder[key] = data.draw(st.sampled_from(ODD))
    try:
        report = tq.Report.from_dict(damaged)
    except tq.ArtifactError as error:
        assert "report" in str(error)
        return
    shown = (str(report) + report.to_html()).encode()
    assert b"\x1b" not in shown and "<script" not in report.to_html()


def test_the_history_has_every_event_with_its_call():
    sizes = [2, 2, 3, 3, 4, 4, 2, 2]
    runner = tq.CUDAGraphRunner(max_captures=2)
    with pytest.warns(tq.QuiltWarning):
        fast = called(lambda x: x.sin(), *map(torch.ones, sizes), transforms=[runner], dynamic=True)
        torch.func.vmap(fast)(torch.ones(2, 2))
    history = fast.explain().history
    assert [(row["call"], row["kind"]) for row in history][:5] == [
        *((1, "trace"), (2, "capture"), (4, "capture"), (6, "eviction"), (6, "capture")),
    ]
    kinds = collections.Counter(row["kind"] for row in history)
    assert (kinds["capture"], kinds["fallback"]) == (fast.stats.captures, fast.stats.fallbacks)
    assert kinds["capture"] - kinds["eviction"] == len(runner.cache)
    assert history.to_records()[-1]["call"] == 9 and "max_captures" in repr(history)


def test_endless_fallbacks_push_nothing_else_out_of_the_history(monkeypatch):
    monkeypatch.setattr("torchquilt.regions.history.KEPT", 3)
    fast = called(lambda x: x.sin())
    with pytest.warns(tq.QuiltWarning):
        for _ in range(9):
            torch.func.vmap(fast)(torch.ones(2, 2))
    assert [row["call"] for row in fast.explain().history] == [1, 2, 10, 11, 12]
    assert "10 to 12 (3 times)" in repr(fast.explain().history)


def test_graphs_are_labelled_by_what_they_take(trained):
    fast = called(lambda tokens: tokens.sin(), torch.ones(2), torch.ones(2, dtype=torch.float64))
    for takes in ("tokens: float32[2]", "tokens: float64[2]"):
        assert takes in str(fast.explain()) and f"takes {takes}" in fast.explain().to_svg()
    assert "takes the gradient of float32[2, 8, 128]" in trained.explain().to_svg()


def test_diffs_and_listings_use_the_models_names(tmp_path):
    model, inputs = models.llama(3)
    fast = tq.compile(model, [tq.MergeLinears(), tq.ShareRepeats()], dump_dir=tmp_path)
    with torch.no_grad():
        fast(**inputs())
    diffs = "".join(each["diff"] for each in fast.explain().to_dict()["passes"])
    listed = "".join(path.read_text() for path in tmp_path.rglob("graph.py"))
    assert "self_attn.q_proj.weight" in diffs and "model_layers_2_mlp_down_proj_weight" in listed
    assert not re.search(r"_modules_|_parameters_|\barg\d+_1", diffs + listed)


def test_no_edit_is_advised_to_a_library(tmp_path):
    (folder := tmp_path / "site-packages/theirs").mkdir(parents=True)
    source = "def forward(x):\n    x = x.sin()\n    return x.cos() if x.sum() > 0 else x.tan()\n"
    (folder / "model.py").write_text(source)
    theirs = runpy.run_path(str(folder / "model.py"))
    advice = only(called(theirs["forward"]).explain(), "break")["advice"]
    assert "in theirs" in advice and "torch.where" not in advice


def test_a_report_of_the_first_release_has_an_empty_history(trained):
    old = {k: v for k, v in trained.explain().to_dict().items() if k not in ("graphs", "history")}
    assert tq.Report.from_dict(old).history.to_records() == []
