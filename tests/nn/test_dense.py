import pytest
import torch
from torch.nn import functional

import recurra
from recurra.nn import dense

FORMS = {
    "plain": lambda t: t,
    "by columns": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "sliced": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "expanded": lambda t: t[:1].expand_as(t),
}


def operands(rows, inputs, outputs):
    torch.manual_seed(0)
    shapes = (*rows, inputs), (outputs, inputs), (outputs,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def close(ours, theirs):
    for got, wanted in zip(ours, theirs, strict=True):
        largest = wanted.detach().abs().numpy().max(initial=0)
        torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=1e-5 * largest)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [((131,), 257, 101), ((9, 301), 19, 203), ((0,), 300, 300), ((), 40, 7)])
def test_values_and_two_derivatives_match_torch(sizes, form):
    def results(function, leaves):
        y = function(*map(FORMS[form], leaves))
        first = torch.autograd.grad(y.square().sum() + y.sum(), leaves, create_graph=True)
        return y.sum(dim=0), *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    leaves = operands(*sizes)
    exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
    close(results(dense.linear, leaves), results(functional.linear, exact))


@pytest.mark.skipif(not dense._AVAILABLE, reason="needs oneDNN on x86")
def test_a_large_product_takes_the_fast_way():
    assert dense.linear(*operands((128,), 256, 128)).grad_fn.name() == "_ProductBackward"


def test_it_fuses_in_a_scan_and_obeys_autocast_and_vmap():
    layer, xs = dense.Linear(256, 256), torch.randn(3, 64, 256)

    def step(state, x):
        return layer(state + x).tanh(), None

    close(*([recurra.scan(step, xs[0], xs, backend=backend)[0]] for backend in ("compiled", "eager")))
    close([torch.vmap(layer)(xs)], [layer(xs)])
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(xs).dtype == torch.bfloat16


def test_wrong_shapes_get_torchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        dense.Linear(256, 256)(torch.randn(64, 255))
