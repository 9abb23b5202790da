"""A model given to tq.load must equal the saved one in all that the traces read."""

import functools
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import torchquilt as tq
from tests.models import llama

FIRST, SECOND = object(), object()


class Model(nn.Module):
    def __init__(self, body, **attributes):
        super().__init__()
        self.linear, self.body = nn.Linear(4, 4), body
        vars(self).update(attributes)

    def forward(self, x):
        return self.body(self, self.linear(x))


def saved(model, x):
    fast, file = tq.compile(model, [tq.ShareRepeats(), tq.CUDAGraphRunner()]), io.BytesIO()
    fast(**x) if isinstance(x, dict) else fast(x)
    fast.save(file, weights=False)
    return file.getvalue()


def optional(self, x):
    try:
        return x * self.f
    except AttributeError:
        return x


def hooked(prepend):
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, out: out + 1)
    module.register_forward_hook(lambda module, args, out: out * 2, prepend=prepend)
    return module


RELU, TANH = torch.Tensor.relu, torch.Tensor.tanh
CASES = {
    "method": (lambda s, x: s.f(x), lambda odd: {"f": TANH if odd else RELU}),
    "computed name": (
        lambda s, x: getattr(s, "fg"[:1])(x),
        lambda odd: {"f": TANH if odd else RELU},
    ),
    "in a dict": (lambda s, x: s.f["k"](x), lambda odd: {"f": {"k": TANH if odd else RELU}}),
    "partial": (
        lambda s, x: s.f(x),
        lambda odd: {"f": functools.partial(TANH if odd else RELU)},
    ),
    "dispatcher": (
        lambda s, x: x + s.f(x, 4).sum(),
        lambda odd: {"f": F.adaptive_max_pool1d if odd else F.max_pool1d},
    ),
    "absent": (optional, lambda odd: {"f": 5.0} if odd else {}),
    "__dict__": (lambda s, x: x * s.__dict__.get("f", 1.0), lambda odd: {"f": 5.0} if odd else {}),
    "sentinel": (
        lambda s, x: x if s.f is FIRST else -x,
        lambda odd: {"f": SECOND if odd else FIRST},
    ),
    "alias": (
        lambda s, x: x if s.f[0] is s.f[1] else -x,
        lambda odd: {"f": [nn.ReLU()] * 2 if odd else [nn.ReLU(), nn.ReLU()]},
    ),
    "hook order": (lambda s, x: s.f(x), lambda odd: {"f": hooked(odd)}),
}


@pytest.mark.parametrize(("body", "attributes"), CASES.values(), ids=CASES)
def test_a_model_that_differs_where_no_guard_looks_is_refused_or_compiled(body, attributes):
    x, like, other = torch.randn(2, 4), *(Model(body, **attributes(odd)) for odd in (False, True))
    file = saved(Model(body, **attributes(False)), x)
    tq.load(file, model=like)
    with pytest.raises(tq.ArtifactError, match=r"for another model: its (f|own state)"):
        tq.load(file, model=other)
    with pytest.warns(tq.QuiltWarning, match="for another model"):
        assert_close(tq.load(file, model=other, on_miss="compile")(x), other(x))


def test_a_file_that_is_loaded_and_saved_again_still_knows_what_was_read():
    def make(f):
        return Model(CASES["method"][0], f=f)

    again = io.BytesIO()
    tq.load(saved(make(RELU), torch.randn(2, 4)), model=make(RELU)).save(again, weights=False)
    with pytest.raises(tq.ArtifactError, match="its f is"):
        tq.load(again.getvalue(), model=make(TANH))


def test_what_was_not_read_or_is_guarded_may_differ():
    def body(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        self.last = x.detach()
        return F.dropout(x, 0.5, self.training) * self.table

    x, other = torch.randn(2, 4), Model(body, table=None, unread=TANH)
    loaded = tq.load(saved(Model(body, table=None, unread=RELU).eval(), x), model=other)
    assert_close(loaded.eval()(x), other(x))
    assert loaded.stats.traces == 0


def test_a_library_model_from_another_checkpoint_is_taken():
    (model, inputs), (other, _) = llama(3), llama(3)
    other.config._name_or_path, given = "tuned", inputs()
    with torch.no_grad():
        loaded = tq.load(saved(model, given), model=other)
        assert_close(loaded(**given).logits, other(**given).logits)
