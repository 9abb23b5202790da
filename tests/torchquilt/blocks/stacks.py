"""A grammar of stacks of blocks, of which one differs, and a check of each against eager.

A stack is Python source, so that a failure can be read and run by itself.
"""

import linecache
import random
import sys
import types
import warnings
from dataclasses import dataclass, replace

import torch
from torch.testing import assert_close

import torchquilt as tq

#: What most blocks hold, what the odd one holds, and an expression of that value `v` and of `h`.
VALUES = {
    "method": ("torch.Tensor.relu", "torch.Tensor.tanh", "v(h)"),
    "slot": ("torch.Tensor.__getitem__", "torch.Tensor.add", "h + v(h, 1)"),
    "tensor's method": ("ones(4).add", "(ones(4) * 2).add", "v(h)"),
    "number's method": ("(1.0).__add__", "(2.0).__add__", "h * v(1.0)"),
    "table's method": ("{1: 1.0}.get", "{1: 2.0}.get", "h * v(1)"),
    "getter": ("operator.itemgetter(0)", "operator.itemgetter(1)", "h + v(h)"),
    "array": ("ones(4).numpy()", "ones(4).numpy() * 2", "h * float(v[0])"),
    "pattern": ("re.compile('a')", "re.compile('b')", "h * 2 if v.match('a') else h"),
    "function": ("torch.sin", "torch.cos", "v(h)"),
    "op": ("torch.ops.aten.sin", "torch.ops.aten.cos", "v(h)"),
    "operator": ("operator.add", "operator.mul", "v(h, 3)"),
    "dispatcher": ("F.max_pool1d", "F.adaptive_max_pool1d", "h + v(h, 4).mean()"),
    "closure": ("times(1.0)", "times(2.0)", "v(h)"),
    "opaque closure": ("allow_in_graph(times(1.0))", "allow_in_graph(times(2.0))", "v(h)"),
    "partial": ("partial(F.elu, alpha=1.0)", "partial(F.elu, alpha=3.0)", "v(h)"),
    "checkpoint": ("checkpoint", "lambda f, x, **_: f(x) * 2", "v(F.elu, h, use_reentrant=False)"),
    "bound method": ("Gain(1.0).apply", "Gain(2.0).apply", "v(h)"),
    "object": ("Gain(1.0)", "Gain(2.0)", "v.apply(h)"),
    "object with a method": ("Gain(torch.Tensor.sin)", "Gain(torch.Tensor.cos)", "v.k(h)"),
    "class": ("Gain", "Loss", "v(2.0).apply(h)"),
    "module": ("nn.ReLU()", "nn.Tanh()", "v(h)"),
    "hook order": ("hooked(False)", "hooked(True)", "v(h)"),
    "float": ("1.0", "2.0", "h * v"),
    "signed zero": ("0.0", "-0.0", "h * math.copysign(1, v)"),
    "type": ("1", "True", "h * 2 if isinstance(v, bool) else h"),
    "None": ("None", "2.0", "h if v is None else h * 2"),
    "text": ("'none'", "'tanh'", "F.gelu(h * 3, approximate=v) * len(v.strip('n'))"),
    "enum": ("Mode.A", "Mode.B", "h if v is Mode.A else h * 2"),
    "dtype": ("torch.float32", "torch.int32", "h + (h * 3).to(v)"),
    "slice": ("slice(0, 1)", "slice(1, 2)", "h + h[:, v]"),
    "set": ("{1, 2}", "{1, 3}", "h if 2 in v else h * 2"),
    "key order": ("dict(a=1, b=2)", "dict(b=2, a=1)", "h * next(iter(v.values()))"),
    "sentinel": ("FIRST", "SECOND", "h if v is FIRST else h * 2"),
    "sentinel in": ("FIRST", "SECOND", "h if v in (FIRST, None) else h * 2"),
    "sentinel as key": ("FIRST", "SECOND", "h * TABLE[v]"),
    "global object": ("GAIN", "Gain(1.0)", "h if v is GAIN else h * 2"),
    "two modules": ("[nn.ReLU(), nn.ReLU()]", "[nn.ReLU()] * 2", "h * 2 if v[0] is v[1] else h"),
    "two tensors": ("[ones(4), ones(4)]", "[ones(4)] * 2", "h * 2 if v[0] is v[1] else h"),
    "tensor": ("ones(4)", "ones(4) * 2", "h * v"),
    "global tensor": ("ONES", "ones(4) * 2", "h * v * ONES"),
    "global's tensor": ("HOLDER", "Gain(ones(4) * 2)", "h * v.k * HOLDER.k"),
    "tensor's attribute": ("ones(4)", "tagged(ones(4))", "h * v * getattr(v, 'tag', 1.0)"),
    "parameter": (
        "ones(4)",
        "nn.Parameter(ones(4), False)",
        "h * v * (1 + isinstance(v, nn.Parameter))",
    ),
    "absent": ("ABSENT", "2.0", "h * v"),
    "present": ("2.0", "ABSENT", "h * v"),
}
#: Where a block keeps `value`, how it takes it away again, and the ways to read it.
HOLDERS = {
    "attribute": (
        "self.f = value",
        "del self.f",
        [
            *("self.f", "getattr(self, 'f')", "getattr(self, 'fg'[:1])", "self.by_property"),
            *("operator.attrgetter('f')(self)", "self.__dict__['f']", "vars(self).get('f', 1.0)"),
            *("getattr(self, 'f', 1.0)", "self.f if hasattr(self, 'f') else 1.0"),
            "self.f if 'f' in self.__dict__ else 1.0",
        ],
    ),
    "child": ("self.fc.f = value", "del self.fc.f", ["self.fc.f", "next(self.children()).f"]),
    "object": (
        "self.o = Gain(value)",
        "del self.o.k",
        ["self.o.k", "self.o.get()", "vars(self.o)['k']", "copy.copy(self.o).k"],
    ),
    "slots": ("self.o = Slots(value)", "del self.o.k", ["self.o.k"]),
    "namespace": ("self.o = SimpleNamespace(k=value)", "del self.o.k", ["self.o.k"]),
    "dict": (
        "self.d = {'j': 1.0, 'k': value}",
        "del self.d['k']",
        ["self.d['k']", "self.d.get('k', 1.0)", "[*self.d.values()][-1]", "dict(**self.d)['k']"],
    ),
    "list": (
        "self.l = [1.0, value]",
        "del self.l[1]",
        ["self.l[1]", "self.l[-1]", "[each for each in self.l][-1]", "next(reversed(self.l))"],
    ),
    "named tuple": ("self.t = Pair(1.0, value)", "self.t = ()", ["self.t.k", "self.t[1]"]),
    "closure": ("self.c = lambda: value", "self.c = lambda: 1.0", ["self.c()"]),
    "default": ("self.c = lambda k=value: k", "self.c = lambda k=1.0: k", ["self.c()"]),
    "shared table": ("SHARED[index] = value", "del SHARED[index]", ["SHARED[self.index]"]),
}
#: What a block does besides computing. `x` is its input and `h` its result so far.
EFFECTS = {
    "hook on the input": "x.requires_grad and x.register_hook(reverse)",
    "hook on a weight": "h.requires_grad and self.fc.weight.register_hook(reverse)",
    "hook on a result": "h.requires_grad and h.register_hook(reverse)",
    "own list": "self.log.append(h.detach().sum())",
    "global list": "LOG.append(self.index)",
    "attribute": "self.last = h.detach()",
    "child's attribute": "self.fc.last = h.detach()",
    "attribute of a result": "h.tag = 2.0",
    "buffer": "self.count.add_(1)",
    "buffer's row": "self.count[0] = h.detach().sum()",
    "argument": "extra.detach().mul_(0.5) if not extra.requires_grad else None",
    "argument's list": "notes.append(2.0)",
    "draw": "h = F.dropout(h, 0.5)",
    "unused draw": "torch.rand(2)",
    "no_grad": "with torch.no_grad(): h = h + self.fc(h)\n        h = h + x",
}
#: What each call is given as `extra`, and what the block asks of it.
ARGUMENTS = {
    "attribute": ("self.tagged if odd else self.plain", "getattr(extra, 'tag', 1.0)"),
    "parameter": ("self.frozen if odd else self.plain", "1 + isinstance(extra, nn.Parameter)"),
    "leaf": ("self.weight if odd else self.weight * 1", "1 + extra.is_leaf"),
    "gradient": ("self.with_grad if odd else self.weight", "1 + (extra.grad is None)"),
    "own buffer": ("block.count if odd else self.plain", "1 + (extra is self.count)"),
    "first's buffer": ("self.blocks[0].count", "1 + (extra is self.count)"),
    "global": ("ONES if odd else self.plain", "1 + (extra is ONES)"),
    "the input": ("x if odd else x * 1", "1 + (extra is x)"),
    "offset": ("self.long[4:] if odd else self.long[:4]", "1 + extra.storage_offset()"),
    "strides": ("self.long[::2] if odd else self.long[:4]", "1 + extra.is_contiguous()"),
    "size": ("self.long if odd else self.plain", "len(extra)"),
    "dtype": ("self.plain.int() if odd else self.plain", "1 + extra.is_floating_point()"),
}
#: What a block returns, and what the caller does with that `out`.
RESULTS = {
    "plain": ("h", "x = x + out"),
    "added in place": ("h * (x + 1).sin()", "x += out"),
    "changed": ("h", "x = x + out.mul_(2)"),
    "attribute": ("h, self.index", "x = x + out[0] * out[1]"),
    "own list": ("h, self.log", "x = x + out[0]; out[1].append(x.detach().sum())"),
    "one list twice": ("(pair := [h]), pair", "out[0].append(x); x = sum(out[1])"),
    "one tensor twice": ("h, h", "x = x + out[0] * (1 + (out[0] is out[1]))"),
    "input": ("h, x", "x = out[0] + x * (1 + (out[1] is x))"),
    "view of a result": ("h, h[:1]", "out[1].mul_(2); x = x + out[0]"),
    "view of the input": ("h, x[:1]", "x = out[0] + x + out[1]"),
    "weight": ("h, self.fc.bias", "x = x + out[0] * out[1]"),
    "steep and unused": ("h, (h - h).abs().sqrt()", "x = x + out[0]"),
    "steep and detached": ("h, (h - h).abs().sqrt()", "x = x + out[0] + out[1].detach()"),
    "used once": ("h, self.other(x)", "x = x + out[0] + (out[1] if odd else 0)"),
    "dict": ("{'h': h}", "x = x + out['h']"),
}
#: What the blocks are given as `cache`, and what each does with it.
CACHES = {
    "growing": ("Cache()", "h = h + cache.update(h, self.index).mean(0)"),
    "index as argument": ("Cache()", "h = h + cache.update(h, index).mean(0)"),
    "index read too": ("Cache()", "h = h + cache.update(h, self.index).mean(0) * self.index"),
    "argument read too": ("Cache()", "h = h + cache.update(h, index).mean(0) * index"),
    "twice": ("Cache()", "h = h + cache.update(cache.update(h, index).cos(), index).mean(0)"),
    "length": ("Cache()", "h = h / len(cache.update(h, self.index))"),
    "identity": ("Cache()", "h = h * (1 + (cache.update(h, self.index) is h))"),
    "views": (
        "Cache()",
        "a = h * 1; b = a[:1]; k = cache.update(b, index); a.mul_(2); h = a + b + k[0]",
    ),
    "halves": ("Cache()", "a, b = cat([h, x]).chunk(2); h = a + cache.update(b, index)[0]"),
    "options": ("Cache()", "o = {'k': 1.0}; h = h + cache.update(h, index, o)[0]; h = h * o['k']"),
    "layer": ("Cache()", "layer = cache.layers[self.index]; h = h * layer.gain; layer.k = h"),
    "layer's class": ("Cache()", "h = h * (1 + (type(cache.layers[index]) is Layer))"),
    "truth": ("Cache()", "h = h * 2 if cache and not cache.layers[index].flags else h"),
    "membership": ("Cache()", "h = h * 2 if 'odd' not in cache.layers[self.index].flags else h"),
    "counter": ("Cache()", "cache.count += 1; h = h * cache.count; cache.count %= 4"),
    "in place": (
        "Cache()",
        "k = cache.layers[index].k; h = h + k[0]; k[0] = h.detach()[0]; h = h + k[0]",
    ),
    "given the block": ("Cache()", "h = h + cache.update(h, index, self)[0] * self.fc.in_features"),
    "shared object": ("Cache()", "h = h + cache.update(h, index)[0]; h = h * GAIN.k"),
    "borrowed global": ("Cache()", "GAIN.k = 3.0; h = h + cache.update(h, index)[0]; GAIN.k = 1.0"),
    "iteration": ("Cache()", "h = h + sum(layer.k[0] for layer in cache.layers)"),
    "inside a tuple": ("Cache()", "h = h * (1 + sum(map(len, (cache.layers[index].flags,))))"),
    "error": (
        "Cache()",
        "try: h = h * cache.layers[index].flags['odd']\n        except KeyError: h = -h",
    ),
    "list": (
        "[ones(2, 4) for _ in range(4)]",
        "h = h + (k := cache[index])[0]; cache[index] = cat([k, h])",
    ),
    "pairs": (
        "[(ones(4), 1.0)] * 4",
        "k, gain = cache[self.index]; cache[self.index] = h[0] + k, gain",
    ),
    "dict": ("{}", "h = h + cache.get(self.index, x)[0]; cache[self.index] = h"),
    "appended to": ("[]", "cache.append(h)"),
    "last of a list": ("[ones(2, 4)]", "h = h + cache[-1][0]; cache.append(h)"),
}
#: How the cache's layer for the odd block differs.
LAYERS = {
    "longer": "layer.k = ones(5, 4)",
    "other values": "layer.k = ones(2, 4) * 2",
    "other dtype": "layer.k = ones(2, 4).int()",
    "other number": "layer.gain = 2.0",
    "flagged": "layer.flags['odd'] = 2.0",
    "window": "layer.__class__ = Window",
    "echo": "layer.__class__ = Echo",
    "writes to its input": "layer.__class__ = Doubling",
    "changes the options": "layer.__class__ = Meddling",
    "reads a global": "layer.__class__ = Reading",
}
#: What the caller does before the blocks, and after each. What it leaves in `notes` is returned.
BETWEEN = {
    "index": ("pass", "x = x + index"),
    "index's type": ("pass", "x = x + (x > 0).add(True if odd else 1)"),
    "signed zero": ("pass", "x = x.copysign(-0.0 if odd else 0.0)"),
    "operands": ("y = x.cos()", "x, y = (y - x if odd else x - y), x"),
    "one operand twice": ("y = x.cos()", "x = x * (x if odd else y)"),
    "other result": ("pass", "a, b = x.sin(), x.cos(); x = a if odd else b"),
    "slice": ("pass", "x = x + self.long[index : index + 4]"),
    "size": ("n = len(x)", "x = x * (n + int(odd)) / len(x)"),
    "transposed": ("y = x.T * 2", "x = x + y.T; y = y.T.contiguous().T if odd else y.contiguous()"),
    "transposed in place": ("y = x[:2, :2] * 2", "x = x + y[0, 1]; y.t_()"),
    "draw": ("pass", "torch.rand(2); x = F.dropout(x, 0.5)"),
    "write": ("pass", "block.count.add_(x.detach()[0]); x = x + block.count"),
    "write again": ("pass", "x = x + self.long[:4]; self.long.mul_(2)"),
    "write to a row": ("pass", "self.long[index] = x.detach().sum(); x = x + self.long[:4]"),
    "write under a view": ("y = self.long[:4]", "self.long.mul_(2); x = x + y"),
    "write through a view": ("y = self.long[:4]", "y.mul_(2); x = x + self.long[:4]"),
    "write under an alias": ("self.alias.add_(1)", "self.long.mul_(2); x = x + self.alias"),
    "write to a sum": ("y = x * 0; notes[0] = y", "y += x; x = x + y"),
    "write under a sum's view": ("y = x * 0; z = y[0]", "y += x; x = x + z"),
    "write after a copy": ("y = self.long.clone()", "self.long.mul_(2); x = x + y[:4]"),
    "write of another layout": ("y = x.T * 0", "y.copy_(x.reshape(4, -1)); x = x + y.T"),
    "written and returned": ("notes[0] = self.long.to('cpu')", "self.long.add_(1)"),
    "view returned": ("notes[0] = self.long[2:]", "self.long.add_(1)"),
    "address": ("y = (self.long * 2)[2:]", "x = x + y.as_strided((4,), (1,), 1)"),
    "constant": ("y = torch.tensor(2)", "x = x * y + torch.tensor([1.0, 2, 3, index])"),
    "several results": ("pair = x.chunk(2, 1)", "x = x + pair[index % 2].sum()"),
    "autocast": ("pass", "with torch.autocast('cpu', enabled=odd): x = x + (x @ ones(4, 4) * 0)"),
    "gradient on": ("pass", "with torch.enable_grad(): x = x * self.weight"),
}

SOURCE = """
import copy, enum, math, operator, re
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import cat, nn, ones
from torch.compiler import allow_in_graph
from torch.utils.checkpoint import checkpoint

FIRST, SECOND, ABSENT, ONES = object(), object(), object(), ones(4)
TABLE, SHARED, LOG = {{FIRST: 1.0, SECOND: 2.0}}, {{}}, []
Pair, Mode = namedtuple("Pair", "j k"), enum.Enum("Mode", "A B")

class Gain:
    def __init__(self, k): self.k = k
    def get(self): return self.k
    def apply(self, h): return h * self.k

class Loss(Gain):
    def apply(self, h): return h / self.k

class Slots:
    __slots__ = ("k",)
    def __init__(self, k): self.k = k

GAIN, HOLDER = Gain(1.0), Gain(ones(4))

def times(k): return lambda h: h * k
def reverse(gradient): return -gradient

def tagged(tensor):
    tensor.tag = 2.0
    return tensor

def hooked(prepend):
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, out: out + 1)
    module.register_forward_hook(lambda module, args, out: out * 2, prepend=prepend)
    return module

class Layer:
    def __init__(self): self.k, self.gain, self.flags = ones(2, 4), 1.0, {{}}
    def update(self, h, options):
        self.k = cat([self.k, h])
        return self.k

class Window(Layer):
    def update(self, h, options): return super().update(h, options)[-2:]

class Echo(Layer):
    def update(self, h, options): return h

class Doubling(Layer):
    def update(self, h, options): return super().update(h.mul_(2), options)

class Reading(Layer):
    def update(self, h, options): return super().update(h * GAIN.k, options)

class Meddling(Layer):
    def update(self, h, options):
        GAIN.k = 2.0
        if isinstance(options, dict):
            options["k"] = 2.0
        return super().update(h, options)

class Cache:
    def __init__(self):
        self.layers, self.count = [Layer() for _ in range(4)], 0
        layer = self.layers[{odd_one}]
        {odd_layer}
    def __len__(self): return len(self.layers)
    def update(self, h, index, options=None): return self.layers[index].update(h, options)

def new_cache(): return {new_cache}

class Block(nn.Module):
    def __init__(self, index, value):
        super().__init__()
        self.fc, self.other, self.index, self.log = nn.Linear(4, 4), nn.Linear(4, 4), index, []
        self.register_buffer("count", torch.zeros(4))
        {store}
        if value is ABSENT:
            {remove}

    @property
    def by_property(self): return self.f

    def forward(self, x, extra, notes, cache, index):
        h = self.fc(x + 1).sin()
        try:
            v = {read}
        except (AttributeError, LookupError):
            v = None if {is_none} else 1.0
        h = ({use}) * ({question}) * 0.5
        {effect}
        {visit}
        return {returned}

class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.weight = nn.Linear(4, 4), nn.Parameter(ones(4))
        self.frozen = nn.Parameter(ones(4), False)
        self.plain, self.tagged = ones(4), tagged(ones(4))
        self.long, self.with_grad = torch.arange(8.0), ones(4, requires_grad=True)
        self.with_grad.grad, self.alias = ones(4), self.long[4:]
        values = [({odd}) if index == {odd_one} else ({usual}) for index in range(4)]
        self.blocks = nn.ModuleList(Block(*each) for each in enumerate(values))

    def forward(self, x, cache):
        x, notes = self.first(x), [1.0]
        {before}
        for index, block in enumerate(self.blocks):
            odd = index == {odd_one}
            out = block(x, {extra}, notes, cache, index if cache is not None else None)
            x = x * getattr(out, "tag", 1.0) * len(notes)
            {caller}
            {after}
        return x, notes[0]
"""


@dataclass(frozen=True)
class Stack:
    value: str = "tensor"
    holder: str = "attribute"
    reading: int = 0
    effect: str | None = None
    argument: str | None = None
    result: str = "plain"
    odd_one: int = 3
    training: bool = False
    cache: str | None = None
    odd_layer: str | None = None
    #: Whether the sizes differ from call to call, and whether they are dynamic from the first.
    varying: bool = False
    dynamic: bool | None = None
    between: str | None = None

    @classmethod
    def drawn(cls, seed):
        """Mostly one hazard at a time: a block that is refused for one hides the others."""
        rng = random.Random(seed)
        chosen = {"odd_one": rng.randrange(4), "training": rng.random() < 0.5}
        tables = {"value": VALUES, "effect": EFFECTS, "argument": ARGUMENTS, "result": RESULTS}
        for name in rng.choices(list(tables), [6, 1, 1, 1], k=rng.choice([1, 1, 2, 3])):
            chosen[name] = rng.choice(list(tables[name]))
        if "value" in chosen:
            holder = chosen["holder"] = rng.choice(["attribute", *HOLDERS])
            chosen["reading"] = rng.randrange(len(HOLDERS[holder][2]))
        return cls(**chosen)

    @classmethod
    def drawn_with_state(cls, seed):
        """With a cache, dynamic sizes or both, and for half of them a hazard of another kind."""
        rng = random.Random(-seed)
        stack = cls.drawn(seed)
        stack = rng.choice([stack, cls(odd_one=stack.odd_one, training=stack.training)])
        cache = rng.choice([*CACHES, *["growing"] * 10, *[None] * 6])
        return replace(
            stack,
            cache=cache,
            odd_layer=rng.choice([*LAYERS, *[None] * 5]) if cache else None,
            varying=not cache or rng.random() < 0.3,
            dynamic=rng.choice([None, None, None, True]),
        )

    @classmethod
    def drawn_with_work_between(cls, seed):
        """In inference, where that work is lowered once too."""
        rng = random.Random(f"between {seed}")
        stack = rng.choice([cls.drawn_with_state(seed), cls(odd_one=rng.randrange(4))])
        return replace(stack, training=False, between=rng.choice(list(BETWEEN)))

    def source(self):
        chosen = {
            "usual odd use": VALUES[self.value],
            "store remove readings": HOLDERS[self.holder],
            "extra question": ARGUMENTS.get(self.argument, ("self.plain", "extra")),
            "returned caller": RESULTS[self.result],
            "new_cache visit": CACHES.get(self.cache, ("None", "pass")),
            "before after": BETWEEN.get(self.between, ("pass", "pass")),
        }
        parts = {
            name: text
            for names, texts in chosen.items()
            for name, text in zip(names.split(), texts, strict=True)
        }
        return SOURCE.format(
            **parts,
            read=parts["readings"][self.reading],
            effect=EFFECTS.get(self.effect, "pass"),
            odd_layer=LAYERS.get(self.odd_layer, "pass"),
            is_none=self.value == "None",
            odd_one=self.odd_one,
        )

    def inputs(self):
        return [torch.randn(rows, 4) for rows in ((3, 5, 6) if self.varying else (3, 3))]


def contents(value):
    """A copy of what a cache holds now, in containers that `assert_close` knows."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, list | tuple):
        return [contents(each) for each in value]
    members = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return value if members is None else {key: contents(each) for key, each in members.items()}


def imported(stack, name):
    source, module = stack.source(), types.ModuleType(f"stack_{name}_{abs(hash(stack))}")
    file = f"/{module.__name__}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return module


def observed(stack, wrap):
    """All that can be seen of a few calls of `wrap(model)`, and that callable."""
    module = imported(stack, id(wrap))
    torch.manual_seed(0)
    model, seen = module.Stack(), []
    run, cache = wrap(model), module.new_cache()
    for x in stack.inputs():
        cache = module.new_cache() if stack.training else cache
        model.zero_grad()
        with torch.set_grad_enabled(stack.training):
            out, note = run(x, cache)
        if stack.training:
            out.sum().backward()
        parts = [each for block in model.blocks for each in (block, block.fc)]
        seen += [
            {
                "output": [out, contents(note), note is model.long],
                "gradients": {name: each.grad for name, each in model.named_parameters()},
                "buffers": [each.clone() for each in (*model.buffers(), model.plain, model.long)],
                "attributes": [getattr(each, "last", None) for each in parts],
                "lists": [[*module.LOG], *([*block.log] for block in model.blocks)],
                "cache": contents(cache),
                "global": module.GAIN.k,
                "random state": torch.rand(1),
            }
        ]
    return seen, run


def check(stack, transforms=None):
    """Assert that the compiled stack does as eager does, and return it. None: eager raises."""
    try:
        expected, _ = observed(stack, lambda model: model)
    except (RuntimeError, TypeError):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        transforms = transforms or [tq.ShareRepeats()]
        found, fast = observed(stack, lambda m: tq.compile(m, transforms, dynamic=stack.dynamic))
    assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    return fast


def shared_calls(fast):
    """How many calls of blocks ran a trace that was made once for several."""
    notes = (each.reason for each in fast._scope.traces if each.kind == "block")
    return sum(int(note.split()[3]) for note in notes)
