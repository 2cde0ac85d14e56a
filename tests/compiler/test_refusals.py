"""What cannot be fused is named, and bad input is an exception, never a crash."""

import ctypes
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import recurra
from recurra.compiler import tree
from tests.compiler.agreement import assert_close


def hooked(h, x):
    h = h + x
    h.register_hook(lambda grad: grad.clamp(-1, 1))
    return h


REFUSED = {
    "mean over rows": (lambda h, x: h - x.mean(0), "mean, which mixes the rows"),
    "softmax over rows": (lambda h, x: (h + x).softmax(0), "mixes the rows"),
    "rows by rows": (lambda h, x: (h @ x.T) @ x, "mixes the rows"),
    "a weight over rows": (lambda h, x: torch.ones(4, 4).tril() @ h + x, "mixes the rows"),
    "one row for all": (lambda h, x: h + x[0], "mixes the rows"),
    "transposed": (lambda h, x: h + x.T, "mixes the rows"),
    "rolled rows": (lambda h, x: h.roll(1, 0) + x, "mixes the rows"),
    "permuted rows": (lambda h, x: h[torch.tensor([1, 0, 3, 2])] + x, "mixes the rows"),
    "another's row": (lambda h, x: h[torch.arange(4).flip(0), x.argmax(1)][:, None] + x, "mixes the rows"),
    "norm of the batch": (lambda h, x: h / h.norm() + x, "mixes the rows"),
    "batch norm": (lambda h, x: F.batch_norm(h, None, None, training=True) + x, "mixes the rows"),
    "branch": (lambda h, x: h if x.sum() > 0 else x, "mixes the rows"),
    "item": (lambda h, x: h + x.sum().item(), "item.*torch.where"),
    "tolist": (lambda h, x: h + x.tolist()[0][0], "tensor's value"),
    "mask": (lambda h, x: h + x[x > 0].sum(), "mask.*torch.where"),
    "eigenvalues": (lambda h, x: torch.linalg.eigvalsh(torch.diag_embed(x)) + h, "eig"),
    "in place": (lambda h, x: h.clone() + x.detach().mul_(1), "in-place mul.*Make a new tensor"),
    "own generator": (lambda h, x: h + 0 * torch.rand(4, generator=torch.Generator()), "torch.manual_seed"),
}


def scan(update, backend, rows=4):
    init, xs = torch.randn(4, rows, 4, generator=torch.Generator().manual_seed(0)).split([1, 3])
    init = init[0].clone().requires_grad_()
    lengths = [3] * rows  # without them, rows that mix run as one
    last = recurra.scan(lambda h, x: (update(h, x), None), init, xs, lengths=lengths, backend=backend)[0]
    return [last, *torch.autograd.grad(last.square().sum() + init.sum(), init)]


@pytest.mark.parametrize(("update", "words"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_line_and_auto_warns_once(update, words, monkeypatch):
    monkeypatch.delenv("RECURRA_BACKEND", raising=False)
    monkeypatch.setattr("recurra.compiler.errors._warned", set())
    with pytest.raises(recurra.CompileError, match=words) as refusal:
        scan(update, "compiled")
    assert refusal.value.place == f"{__file__}:{update.__code__.co_firstlineno}"
    assert refusal.value.remedy in str(refusal.value)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        found = [scan(update, "auto") for _ in range(2)]
    assert [str(warning.message) for warning in warned] == [f"{refusal.value} Running the plain loop."]
    assert warned[0].filename == __file__
    assert_close(found[1], scan(update, "eager"))


def test_a_hook_in_the_step_is_refused():
    with pytest.raises(recurra.CompileError, match="hook"):
        scan(hooked, "compiled")


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, limit):
        ctx.limit = limit
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-ctx.limit, ctx.limit), None


def test_a_function_of_weights_fuses_only_if_its_backward_is_linear():
    def gradient(limit, backend):
        weight = torch.eye(4, requires_grad=True)
        last, _ = recurra.scan(
            lambda h, x: (h @ Binarised.apply(weight, limit) + x, None),
            torch.ones(2, 4),
            torch.ones(3, 2, 4),
            backend=backend,
        )
        return torch.autograd.grad(last.sum(), weight)

    assert_close(gradient(torch.inf, "compiled"), gradient(torch.inf, "eager"))
    with pytest.raises(recurra.CompileError, match="not linear"):
        gradient(1, "compiled")


def test_a_reentrant_checkpoint_is_refused_and_leaves_no_gradient():
    layer = torch.nn.Linear(4, 4)
    with pytest.raises(recurra.CompileError, match="recompute=True"):
        scan(lambda h, x: checkpoint(layer, h, use_reentrant=True), "compiled")
    assert layer.weight.grad is None


def test_native_code_that_torch_does_not_see_is_refused():
    def native_copy(h, x):
        out = torch.empty_like(x)
        with torch._C.DisableTorchFunction():  # as in a C++ extension
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return h + out

    with pytest.raises(recurra.CompileError, match="data_ptr"):
        scan(native_copy, "compiled")


@pytest.mark.parametrize("emit", [torch.sum, lambda h: h.T])
def test_a_y_without_the_batch_first_is_refused(emit):
    init = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(recurra.CompileError, match="batch axis first"):
        recurra.scan(lambda h, x: (h, emit(h)), init, torch.ones(1, 2), lengths=[1, 1], backend="compiled")


def test_a_step_that_mixes_rows_fuses_for_one_row_only():
    update = REFUSED["mean over rows"][0]
    assert_close(scan(update, "compiled", rows=1), scan(update, "eager", rows=1))
    with pytest.raises(recurra.CompileError):
        scan(update, "compiled", rows=2)


def test_explain_gives_the_refusal():
    words = recurra.explain(lambda h, x: (h - x[x > 0].sum(), None), torch.ones(2, 3), torch.ones(1, 2, 3))
    assert "cannot fuse indexing with a mask" in words


def test_the_environment_replaces_auto_only(monkeypatch):
    monkeypatch.setenv("RECURRA_BACKEND", "compiled")
    scan(REFUSED["branch"][0], "eager")
    with pytest.raises(recurra.CompileError):
        scan(REFUSED["branch"][0], "auto")


GOOD = {"step": lambda h, x: (h + x, h), "init": torch.zeros(2, 3), "xs": torch.ones(4, 2, 3)}


@pytest.mark.parametrize("backend", ["compiled", "eager"])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"step": None}, TypeError, "must be a function"),
        ({"step": lambda h, x: h}, TypeError, "pair"),
        ({"step": lambda h, x: (h[:, :1], None)}, ValueError, "shape"),
        ({"step": lambda h, x: (h.double(), None)}, TypeError, "type"),
        ({"step": lambda h, x: ((h, h), None)}, ValueError, "nested"),
        ({"step": lambda h, x: (h, 1.0)}, TypeError, "holds a float"),
        ({"step": lambda h, x: (h @ torch.ones(4, 3), None)}, RuntimeError, "cannot be multiplied"),
        ({"init": torch.zeros(3, 3)}, ValueError, "B = 2"),
        ({"init": torch.zeros(())}, ValueError, "B = 2"),
        ({"init": torch.zeros(2, 3, device="meta")}, ValueError, "one device"),
        ({"xs": None}, ValueError, "no tensor"),
        ({"xs": torch.ones(())}, ValueError, "T, B"),
        ({"xs": (torch.ones(4, 2), torch.ones(5, 2))}, ValueError, "one T and B"),
        ({"lengths": [1, 5]}, ValueError, "0..4"),
        ({"lengths": [-1, 2]}, ValueError, "0..4"),
        ({"lengths": [1]}, ValueError, "B = 2"),
        ({"lengths": [1.0, 2.0]}, TypeError, "integers"),
        ({"resets": torch.ones(4, 2)}, ValueError, "boolean"),
        ({"resets": torch.ones(2, 4, dtype=torch.bool)}, ValueError, "boolean"),
    ],
)
def test_bad_arguments_are_named(change, error, words, backend):
    with pytest.raises(error, match=words):
        recurra.scan(**GOOD | change, backend=backend)


@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda h, k: torch.ones(5, 5)[k],
        lambda h, k: h.scatter_add(1, k[:, None], h),
        lambda h, k: h[torch.arange(2), k][:, None] + h,
    ],
)
def test_an_index_out_of_range_at_a_later_step(use, bad):
    tokens = torch.tensor([[0, 1], [2, 3], [4, bad]])
    step, init = (lambda h, k: (use(h, k), None)), torch.ones(2, 5)
    with pytest.raises(IndexError):
        recurra.scan(step, init, tokens, backend="compiled")
    found = recurra.scan(step, init, tokens, lengths=[3, 2], backend="compiled")
    assert_close(found[:1], recurra.scan(step, init, tokens, lengths=[3, 2], backend="eager")[:1])


def test_integer_division_by_zero_or_with_overflow():
    def step(_, x):
        return None, -(2**63) // x

    with pytest.raises(ZeroDivisionError):
        recurra.scan(step, None, torch.tensor([[1], [0]]), backend="compiled")
    assert recurra.scan(step, None, torch.tensor([[2], [-1]]), backend="compiled")[1][0] == -(2**62)


@pytest.mark.parametrize(("steps", "rows", "width"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_empty_sizes(steps, rows, width):
    def results(backend):
        init, xs, weight = (
            torch.ones(shape, requires_grad=True) for shape in ((rows, width), (steps, rows, 2), (2, width))
        )
        last, ys = recurra.scan(lambda h, x: (h + x @ weight, h.sum(1)), init, xs, backend=backend)
        return [
            last,
            ys,
            *torch.autograd.grad(last.sum() + ys.sum(), [init, xs, weight], materialize_grads=True),
        ]

    assert_close(results("compiled"), results("eager"))


@pytest.mark.parametrize("backend", ["compiled", "eager"])
def test_a_negated_view_is_read_with_its_sign(backend):
    xs = torch.complex(torch.zeros(1, 1, 1), torch.ones(1, 1, 1)).conj().imag
    assert recurra.scan(lambda h, x: (h + x, None), torch.zeros(1, 1), xs, backend=backend)[0] == -1


@pytest.mark.filterwarnings("ignore:.*plain loop")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("nest", [lambda a, b: (a, (None, b)), lambda a, b: {"a": a, "b": [b]}])
def test_a_step_that_is_refused_at_every_call(nest, reverse):
    def step(state, x):
        seen.append(0)
        a, b = tree.flatten(x)[0]
        return (state[0] * a, state[1] + b), nest(*state)

    seen, init, xs = [], (torch.ones(2, 3), torch.zeros(2, 3)), nest(*torch.arange(48.0).view(2, 4, 2, 3))
    expected = tree.flatten(recurra.scan(step, init, xs, reverse=reverse, backend="eager"))
    for _ in range(40):
        found = tree.flatten(recurra.scan(step, init, xs, reverse=reverse))
        assert found[1] == expected[1]
        assert_close(found[0], expected[0], 0)
    assert len(seen) == 41 * 4
