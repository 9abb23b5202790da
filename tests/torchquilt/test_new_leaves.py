"""``requires_grad_()`` on a computed tensor stays in the graph, unless someone could tell."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchquilt as tq


def leaf_of(x):
    return x.sin().requires_grad_()


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.sum())
        return gradient, None


def returned(fc, x, total):
    return fc(leaf := leaf_of(x)), leaf


def returned_as_a_view(fc, x, total):
    return fc(leaf := leaf_of(x)), leaf[0]


def differentiated(fc, x, total):
    out = fc(leaf := leaf_of(x))
    return out, *torch.autograd.grad(out.sum(), leaf, retain_graph=True)


def backpropagated(fc, x, total):
    fc(leaf := leaf_of(x)).sum().backward()
    return [leaf.grad]


def hooked(fc, x, total):
    (hidden := leaf_of(x) * 2).register_hook(lambda gradient: total.add_(1) * gradient)
    return [fc(hidden)]


SEEN = [returned, returned_as_a_view, differentiated, backpropagated, hooked]
SEEN += [lambda fc, x, total: [fc(Counting.apply(leaf_of(x), total))]]
SEEN += [lambda fc, x, total: [leaf_of(x) * 2]]
UNSEEN = [
    lambda fc, x, total: [fc(leaf_of(x))],
    lambda fc, x, total: [fc(x), leaf_of(x) * 2],
    lambda fc, x, total: [fc(x) * leaf_of(x).requires_grad],
]


@pytest.mark.parametrize("function", [*UNSEEN, *SEEN])
def test_it_does_all_that_eager_does(function):
    def observed(run):
        torch.manual_seed(0)
        fc, total = nn.Linear(4, 4), torch.zeros(())
        results = run(fc, torch.randn(2, 4), total)
        wanting = [each for each in results if each.requires_grad]
        if wanting:
            sum(each.sum() for each in wanting).backward()
        kinds = [(each.requires_grad, each.is_leaf) for each in results]
        bases = [each if each._base is None else each._base for each in results]
        return results, kinds, [each.grad for each in bases if each.is_leaf], fc.weight.grad, total

    fast = tq.compile(function, [], fullgraph=function in UNSEEN)
    assert_close(observed(fast), observed(function))
