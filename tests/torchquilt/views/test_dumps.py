import ast
import errno
import re
import runpy
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

import torchquilt as tq
from torchquilt.regions.canonical import digest
from torchquilt.views import dump_folder


@dataclass(frozen=True)
class SinToCos(tq.Transform):
    stage = tq.Stage.REWRITE

    def apply(self, program):
        for node in program.graph_module.graph.find_nodes(op="call_function", target=torch.sin):
            node.target = torch.cos
        return program


@dataclass(frozen=True)
class Generate(tq.Transform):
    stage = tq.Stage.COMPILE

    def apply(self, program):
        for region in program.regions.values():
            region.code = f"# code of {region.name}\n"
        return program


def dump(folder, graphs=1):
    for _ in range(graphs):
        tq.compile(lambda x: x.sin(), [tq.CUDAGraphRunner()], dump_dir=folder)(torch.ones(2))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def new_run(monkeypatch):
    return lambda: monkeypatch.setattr(dump_folder, "_IMPORT", dump_folder._IMPORT + "x")


def test_a_dump_holds_each_graph_around_each_pass_and_each_regions_code(tmp_path):
    passes = [SinToCos(), tq.SplitAt(torch.tanh), Generate()]
    fast = tq.compile(lambda x: torch.tanh(torch.sin(x)) * x, passes, dump_dir=tmp_path)
    fast(torch.ones(2, requires_grad=True)).sum().backward()
    graph = tmp_path / "graph_0"
    assert names(tmp_path) == ["graph_0"]
    assert "torch.sin(" in (graph / "traced/00-before-SinToCos.py").read_text()
    assert "torch.cos(" in (graph / "traced/00-after-SinToCos.py").read_text()
    assert "g0.fwd.r1" not in (graph / "fwd/00-before-SplitAt.py").read_text()
    assert "g0.fwd.r1" in (graph / "fwd/00-after-SplitAt.py").read_text()
    assert "tanh_backward" in (graph / "bwd/01-after-Generate.py").read_text()
    for name in fast.regions:
        home = graph.joinpath(*name.split(".")[1:])
        assert names(home) == ["generated.py", "graph.py", "run.py"]
        assert (home / "generated.py").read_text() == f"# code of {name}\n"


def test_a_block_that_is_traced_once_is_dumped_once(tmp_path):
    blocks = [torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()) for _ in range(3)]
    model = torch.nn.Sequential(*blocks).requires_grad_(False)
    tq.compile(model, [tq.ShareRepeats()], dump_dir=tmp_path)(torch.ones(2))
    assert names(tmp_path / "graph_0") == [".written", "block0", "inf", "traced"]
    assert (tmp_path / "graph_0/block0/graph.py").read_text().count("torch.tanh(") == 1


def with_constant(x):
    return (x * torch.tensor([1.0, 2.0, float("inf")])).clamp(max=float("inf")).to("cpu").split(1)


def with_branch(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,))


def with_sizes(x):
    return x.reshape(x.shape[0] * x.shape[1]).cumsum(0) / x.shape[0]


def with_write(x):
    return x.t().add_(torch.ones(3, 2, device=x.device)).topk(1)


@torch.library.custom_op("quilt_views::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize("function", [with_constant, with_branch, with_sizes, with_write, twice])
def test_a_regions_script_computes_what_the_region_does(tmp_path, function):
    fast = tq.compile(lambda x: function(x), [], dump_dir=tmp_path, dynamic=function is with_sizes)
    fast(torch.ones(2, 3))
    [region] = fast.regions.values()
    script = runpy.run_path(str(tmp_path / "graph_0/inf/r0/run.py"))
    expected = region.callable(*script["inputs"]())
    torch.testing.assert_close(script["region"](*script["inputs"]()), expected, rtol=0, atol=0)
    assert len(script["inputs"]()) == len(region.inputs) and not fast.stats.fallbacks


def test_another_process_runs_a_script_and_then_replaces_the_dump(tmp_path):
    dump(tmp_path, graphs=3)
    code = (
        "import runpy, sys\n"
        "runpy.run_path(sys.argv[1] + '/graph_2/inf/r0/run.py', run_name='__main__')\n"
        "assert 'torchquilt' not in sys.modules\n"
        "import torch, torchquilt as tq\n"
        "tq.compile(lambda x: x.tanh(), [], dump_dir=sys.argv[1])(torch.ones(2))"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "g0.inf.r0 ran in" in done.stdout and "torch.float32 [2]" in done.stdout
    assert names(tmp_path) == ["graph_0"]
    assert names(tmp_path / "graph_0/inf") == ["graph.py", "r0"]
    assert "tanh" in (tmp_path / "graph_0/inf/graph.py").read_text()


def test_two_models_that_share_a_folder_keep_their_graphs_apart(tmp_path):
    first = tq.compile(lambda x: x.sin(), [], dump_dir=tmp_path)
    x = torch.ones(2, requires_grad=True)
    waiting = first(x)
    tq.compile(lambda x: x.tanh(), [], dump_dir=tmp_path)(x).sum().backward()
    waiting.sum().backward()
    assert names(tmp_path) == ["graph_0", "graph_1"]
    assert "aten.cos" in (tmp_path / "graph_0/bwd/graph.py").read_text()
    assert "tanh_backward" in (tmp_path / "graph_1/bwd/graph.py").read_text()


def test_a_new_run_keeps_every_file_that_it_did_not_write(tmp_path, new_run):
    dump(tmp_path, graphs=3)
    mine = ["notes.txt", "graph_1/inf/notes.txt", "graph_0/inf/r0/run.py", "graph_7/inf/graph.py"]
    for name in mine:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    new_run()
    dump(tmp_path)
    assert [(tmp_path / name).read_text() for name in mine] == ["mine"] * 4
    assert names(tmp_path) == ["graph_0", "graph_1", "graph_7", "notes.txt"]
    assert names(tmp_path / "graph_1/inf") == ["notes.txt"]
    assert names(tmp_path / "graph_0/inf/r0") == ["graph.py", "run.1.py", "run.py"]


def test_a_ledger_or_a_link_cannot_lead_out_of_the_dump(tmp_path, new_run):
    folder, outside = tmp_path / "dump", tmp_path / "outside"
    dump(folder)
    outside.mkdir()
    (outside / "file").write_text("mine")
    (folder / "graph_0/link").symlink_to(outside)
    (folder / "graph_1").symlink_to(outside)
    with (folder / "graph_0/.written").open("a") as ledger:
        for name in ("../../outside/file", outside / "file", "link/file", "bad\0name"):
            ledger.write(f"{digest('mine')} {name}\n")
    new_run()
    dump(folder, graphs=2)
    assert names(outside) == ["file"] and names(folder) == ["graph_0", "graph_1", "graph_2"]


def test_the_environment_variable_turns_dumps_on_for_backends_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHQUILT_DUMP_DIR", str(tmp_path / "a"))
    torch.compile(lambda x: x.sin(), backend=tq.backend([]))(torch.ones(2))
    dump(tmp_path / "b")
    dump("")
    assert names(tmp_path / "a") == names(tmp_path / "b") == ["graph_0"]


def test_each_rank_has_a_folder_and_a_smaller_run_removes_the_others(
    tmp_path, monkeypatch, new_run
):
    for ranks in (3, 2):
        for rank in reversed(range(ranks)):
            new_run()
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            dump(tmp_path)
    graphs = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*"))
    assert graphs == ["rank_0/graph_0", "rank_1/graph_0"] and len(names(tmp_path)) == 2


@pytest.mark.parametrize("name", ["file", "file/below", "nul\0", 3])
def test_a_folder_that_cannot_be_written_is_an_error_before_any_call(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tq.QuiltError, match=r"Cannot write dumps to .* Set dump_dir"):
        tq.compile(torch.sin, dump_dir=tmp_path / name if isinstance(name, str) else name)
    assert (tmp_path / "file").read_text() == "mine"


def test_a_disk_that_fills_up_warns_once_and_the_call_goes_on(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fast = tq.compile(lambda x: x.sin(), [tq.CUDAGraphRunner()], dump_dir=tmp_path)
    monkeypatch.setattr(dump_folder.GraphFolder, "write", full)
    with pytest.warns(tq.QuiltWarning, match="incomplete.*No space") as warned:
        assert fast(torch.zeros(2)).tolist() == [0, 0]
    assert len(warned) == 1 and list(fast.regions) == ["g0.inf.r0"]


def test_a_modules_name_stays_text_in_code_and_out_of_file_names(tmp_path, hostile):
    hostile(dump_dir=tmp_path / "dump")
    assert names(tmp_path) == ["dump"]
    files = list(tmp_path.rglob("*.py"))
    assert any("<script>" in path.read_text() for path in files)
    for path in files:
        assert "alert(" not in ast.unparse(ast.parse(path.read_text()))
        assert re.fullmatch(r"[\w/-]+\.py", path.relative_to(tmp_path).as_posix())
        assert "\x1b" not in path.read_text()


def test_a_passes_name_stays_out_of_the_path(tmp_path):
    named = type("../../<up>", (SinToCos,), {})
    tq.compile(lambda x: x.sin(), [named()], dump_dir=tmp_path)(torch.ones(2))
    assert names(tmp_path / "graph_0/traced") == [
        "00-after-_up_.py",
        "00-before-_up_.py",
        "graph.py",
    ]
