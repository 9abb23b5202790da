"""A pass that chooses by module means the same in every stack, and says if it finds nothing."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchquilt as tq
from tests.torchquilt.blocks.stacks import Stack, check
from torchquilt.front.blocks.op import Site

pytestmark = pytest.mark.filterwarnings("error::torchquilt.QuiltWarning")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    def __init__(self, block=Block, layers=5):
        super().__init__()
        self.layers = nn.ModuleList(block() for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@tq.transform
def to_relu(program, module):
    for node in tq.find_nodes(program, F.gelu, module=module):
        node.target, node.args, node.kwargs = torch.relu, node.args[:1], {}
    return program


@pytest.mark.parametrize("sharing", [[], ["ShareRepeats"]])
@pytest.mark.parametrize(
    ("module", "nearest"),
    [("layers.*.mpl", "layers.0.mlp"), ("layer.3.mlp", "layers.3.mlp"), ("Blok", "Block")],
)
def test_a_selection_that_finds_nothing_warns_once_with_the_nearest(module, nearest, sharing):
    fast = tq.compile(Model(), [to_relu(module=module), *sharing])
    with pytest.warns(tq.QuiltWarning) as caught, torch.no_grad():
        fast(torch.randn(4, 8)), fast(torch.randn(5, 8))
    assert [str(each.message) for each in caught] == [
        f"to_relu found no gelu in {module!r} in the graphs traced so far. "
        f"The nearest module with gelu is {nearest!r}."
    ]


def test_a_selection_that_one_graph_of_several_has_does_not_warn():
    class Breaking(Model):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return super().forward(x)

    fast = tq.compile(Breaking(layers=1), [to_relu(module="layers.0.mlp")])
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        fast(torch.randn(4, 8))
    assert fast.stats.traces == 2 and not [w for w in caught if w.category is tq.QuiltWarning]


def test_a_call_that_runs_as_python_says_which_passes_it_went_without():
    fast = tq.compile(Model(layers=1).eval(), [to_relu(module="mlp"), "CUDAGraphRunner"])
    with pytest.warns(tq.QuiltWarning, match="the model's own, without to_relu, and slower"):
        torch.vmap(fast)(torch.randn(2, 4, 8))


def shared_by_autograd(fast):
    """For each call that stayed one op until autograd was done, the number of its block."""
    (lowering,) = fast._quilt_dispatcher.tracer.backend.lowerings.values()
    nodes = lowering._lifted.graph_module.graph.nodes
    blocks = [node.target.block for node in nodes if isinstance(node.target, Site)]
    return [list(dict.fromkeys(blocks)).index(block) for block in blocks]


def outcome(model, passes, x):
    model = copy.deepcopy(model)
    fast = tq.compile(model, passes)
    torch.manual_seed(0)
    out = fast(x := x.clone().requires_grad_())
    out.square().sum().backward()
    return fast, (out, [p.grad for p in (x, *model.parameters())], torch.get_rng_state())


def test_a_layer_that_is_treated_differently_splits_off_and_the_rest_share():
    model, x = Model(), torch.randn(4, 8)
    twin = copy.deepcopy(model)
    twin.layers[1].mlp[1] = nn.ReLU()
    fast, got = outcome(model, [to_relu(module="layers.1.mlp"), "ShareRepeats"], x)
    assert_close(got, outcome(twin, [], x)[1])
    assert [trace.kind for trace in fast._scope.traces] == ["block"]
    assert shared_by_autograd(fast) == [0, 0, 0, 0]
    with torch.no_grad():
        fast = tq.compile(model, [to_relu(module="layers.1.mlp"), "ShareRepeats"])
        fast(x)
    prints = [region.fingerprint for region in fast.regions.values()]
    assert [prints.index(each) for each in prints] == [0, 1, 0, 0, 0]


@tq.transform
def scaled(program, module):
    """Each call gets a factor of its own, by its place in the model."""
    graph = program.graph_module.graph
    for number, node in enumerate(tq.find_nodes(program, F.layer_norm, module=module)):
        with graph.inserting_before(node):
            node.update_arg(0, graph.call_function(torch.pow, (node.args[0], 1 + number % 2)))
    return program


@tq.transform
def rounded(program, module):
    for node in tq.find_nodes(program, F.linear, module=module):
        node.update_arg(1, tq.derive(program, torch.sin, node.args[1]))
    return program


@tq.transform
def in_bfloat16(program, module):
    """From the first chosen op to the last, which may be in other layers."""
    graph, nodes = program.graph_module.graph, tq.find_nodes(program, F.linear, module=module)
    if nodes:
        with graph.inserting_before(nodes[0]):
            mode = graph.call_function(torch.amp._enter_autocast, ("cpu", torch.bfloat16))
        with graph.inserting_before(nodes[-1].next):
            graph.call_function(torch.amp._exit_autocast, (mode,))
            wide = graph.call_method("float", (nodes[-1],))
        nodes[-1].replace_all_uses_with(wide, lambda user: user is not wide)
    return program


def add_norm(x, y, shape, weight, bias, eps):
    total = x + y
    return F.layer_norm(total, shape, weight, bias, eps), total


def other_add_norm(x, y, shape, weight, bias, eps):
    total = x + 0.5 * y
    return F.rms_norm(total, shape, weight, eps) + bias, total


class Checkpointed(Block):
    def forward(self, x):
        inner = checkpoint(lambda x: F.gelu(x) * 2, self.norm(x), use_reentrant=False)
        return x + self.mlp(inner)


class InPlace(Block):
    def forward(self, x):
        with torch.no_grad():
            scale = x.abs().mean()
        return self.mlp(self.norm(x)).add_(x * scale)


PATHS = ["layers.*", "layers.*.mlp", "layers.1", "layers.[24]", "layers.[0-2].mlp.0", "Sequential"]
BY_PATH = [to_relu, scaled, rounded, in_bfloat16, lambda module: tq.Recompute(module)]
PATTERNS = [tq.ReplacePattern(add_norm, other_add_norm), tq.ReplacePattern(F.gelu, F.silu)]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.slow) for s in range(6, 90))]
)
def test_random_passes_give_the_same_with_and_without_sharing(seed):
    rng = random.Random(seed)
    model, x = Model([Block, Checkpointed, InPlace][seed % 3]), torch.randn(4, 8)
    passes = [each(module=rng.choice(PATHS)) for each in rng.sample(BY_PATH, rng.randint(1, 3))]
    passes.insert(rng.randint(0, len(passes)), rng.choice(PATTERNS))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(found no|never matched|Mismatch dtype)")
        alone, wanted = outcome(model, passes, x)
        shared, got = outcome(model, [*passes, "ShareRepeats"], x)
    assert_close(got, wanted)
    assert [trace.kind for trace in shared._scope.traces] == ["block"], shared._scope.traces
    records = (fast._scope.traced["g0"].history for fast in (alone, shared))
    assert len({tuple(record.matches for record in each) for each in records}) == 1


@pytest.mark.filterwarnings("ignore::torchquilt.QuiltWarning")
@pytest.mark.parametrize(
    "stack",
    [
        *(Stack(result=name, training=True) for name in ("added in place", "steep and unused")),
        *(pytest.param(Stack.drawn(seed), marks=pytest.mark.slow) for seed in range(200)),
    ],
)
def test_opening_and_closing_blocks_keeps_what_eager_does(stack):
    check(stack, [tq.transform(lambda program: program), tq.ShareRepeats()])


def test_a_block_whose_input_is_overwritten_is_not_closed_again():
    class Wave(Block):
        def forward(self, x):
            return self.mlp((x * 2).sin())

    class Adding(Model):
        def forward(self, x):
            x = x.clone()
            for layer in self.layers:
                x += layer(x)
            return x

    model, x, passes = Adding(Wave), torch.randn(4, 8), [to_relu(module="mlp")]
    fast, got = outcome(model, [*passes, "ShareRepeats"], x)
    assert_close(got, outcome(model, passes, x)[1])
    assert [trace.kind for trace in fast._scope.traces] == ["block"]


def test_a_pass_that_autograd_refuses_is_named_with_sharing_too():
    zeta = tq.ReplacePattern(F.gelu, lambda x: torch.special.zeta(x, x))
    with pytest.raises(tq.TransformError, match=r"as ReplacePattern .* left it"):
        tq.compile(Model(), [zeta, "ShareRepeats"])(torch.randn(4, 8))
