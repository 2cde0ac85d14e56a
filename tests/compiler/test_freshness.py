"""A kernel is never stale, and a step whose Python keeps state is never fused."""

import collections
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import recurra
from recurra.compiler.cpu import kernel
from tests.compiler.agreement import assert_close


@pytest.fixture(autouse=True)
def in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run(step, backend, leaves=(), steps=3, rows=2):
    generator = torch.Generator().manual_seed(0)
    init, xs = (
        torch.randn(*lead, 4, generator=generator).requires_grad_() for lead in ([rows], [steps, rows])
    )
    last, _ = recurra.scan(lambda h, x: (step(h, x), None), init, xs, backend=backend)
    return [last, *torch.autograd.grad(last.square().sum(), [init, xs, *leaves], materialize_grads=True)]


def agree(step, leaves=(), **sizes):
    assert_close(run(step, "compiled", leaves, **sizes), run(step, "eager", leaves, **sizes), 1e-12)


class Scaled(torch.autograd.Function):
    """The identity, with a gradient scaled by a class attribute."""

    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * Scaled.scale


def test_captured_numbers_and_branches():
    for rate, squash in [(0.3, torch.tanh), (0.7, torch.tanh), (1, torch.tanh), (0.7, torch.sin), (0.0, abs)]:
        agree(lambda h, x, rate=rate, squash=squash: squash(h * rate + x))


def test_numbers_read_from_captured_tensors():
    rate = torch.tensor(0.3)
    for value in (0.3, 0.6, -0.4):
        rate.fill_(value)
        agree(lambda h, x: h * rate.item() + (x if rate > 0 else -x))


def test_a_training_flag():
    dropout = nn.Dropout(1.0)
    for training in (False, True, False):
        dropout.train(training)
        agree(lambda h, x: h + dropout(x))


def test_replaced_frozen_tied_and_edited_parameters():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    for change in (
        lambda: None,
        lambda: first.weight.data.mul_(2),
        lambda: setattr(first.weight, "data", torch.randn(4, 4).T),
        lambda: setattr(first, "weight", nn.Parameter(torch.randn(4, 4))),
        lambda: setattr(second, "weight", first.weight),
        lambda: first.weight.requires_grad_(False),
        lambda: first.weight.requires_grad_(True),
    ):
        change()
        leaves = [p for p in (*first.parameters(), *second.parameters()) if p.requires_grad]
        agree(lambda h, x: torch.tanh(first(h) + second(x)), leaves)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda layer: nn.utils.spectral_norm(layer).eval(),
        lambda layer: parametrizations.spectral_norm(layer).eval(),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_reparametrised_weights(wrap):
    layer = wrap(nn.Linear(4, 4))
    for _ in range(2):
        agree(lambda h, x: torch.tanh(layer(h) + x), list(layer.parameters()))
        for parameter in layer.parameters():
            parameter.data += 0.1


def test_a_constant_in_a_custom_backward(monkeypatch):
    for scale in (0.3, -0.8):
        monkeypatch.setattr(Scaled, "scale", scale)
        agree(lambda h, x: Scaled.apply(h).tanh() + x)


def test_a_function_that_is_switched_on_later(monkeypatch):
    monkeypatch.setattr(Scaled, "scale", -2.0)
    weight = torch.randn(4, requires_grad=True)
    for on_state, on_weight in [(abs, abs), (None, None), (Scaled.apply, None), (None, Scaled.apply)]:
        first, second = (change or (lambda tensor: tensor) for change in (on_state, on_weight))
        agree(lambda h, x, first=first, second=second: first(h).tanh() * second(weight) + x, [weight])


def test_indices_that_change_between_calls():
    column, rows = torch.tensor(0), torch.arange(2)
    table, picks = torch.randn(2, 4, 4, requires_grad=True), torch.tensor([1, 3])
    for value in (0, 0, 2):
        column.fill_(value)
        agree(lambda h, x: h[:, column, None] + x + h[:, [0, 2]].sum(1, True))
    for order in ([0, 1], [0, 1], [1, 0]):
        rows.copy_(torch.tensor(order))
        agree(lambda h, x: table[rows, picks * (h[:, 0] > 0)] + x * h, [table])


def test_an_unchanged_step_is_not_recorded_again(monkeypatch):
    cell, gain = nn.GRUCell(4, 4), torch.randn(4, requires_grad=True)

    def step(h, x):
        first, second = cell(x, h).chunk(2, dim=-1)
        return torch.cat([second, first], 1) * gain.sigmoid() + torch.zeros(len(h), 4) + h.max(1, True).values

    agree(step, [gain, *cell.parameters()], rows=6)
    monkeypatch.delattr("recurra.compiler.api.Trace")
    gain.data += 1
    cell.weight_hh = nn.Parameter(torch.randn(12, 4))
    agree(step, [gain, *cell.parameters()], rows=6)


def test_steps_that_differ_only_in_their_gradient():
    def frozen(h):
        with torch.no_grad():
            return h.tanh()

    for part in (torch.tanh, frozen, lambda h: h.detach().tanh(), lambda h: h.tanh().detach()):
        agree(lambda h, x, part=part: part(h) + x + h)


def test_a_constant_that_is_edited_after_it_is_made():
    def step(h, x):
        mask = torch.ones(4)
        mask.numpy()[:2] = 0
        return h * mask + x

    agree(step)


def test_new_lengths_batches_and_numbers_build_no_machine_code():
    weight = torch.randn(4, 4, requires_grad=True)

    def train(steps, rows, rate):
        agree(lambda h, x: torch.tanh(h @ weight * rate + x), [weight], steps=steps, rows=rows)

    train(3, 2, 0.3)
    built = kernel._load.cache_info().misses
    for sizes in [(9, 2, 0.3), (3, 50, 0.3), (1, 4, 0.31), (3, 1, 0.9)]:
        train(*sizes)
    assert kernel._load.cache_info().misses == built


def counter():
    count = 0

    def step(h, x):
        nonlocal count
        count += 1
        return h + x * count

    return step


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = 0

    def forward(self, h, x):
        self.time += 1
        return h + x * (self.time > 2)


class Remembering(nn.Module):
    """Keeps a state on itself, as spiking libraries do."""

    def __init__(self):
        super().__init__()
        self.potential = 0.0

    def forward(self, h, x):
        self.potential = self.potential + x
        return h + self.potential


class Decaying:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 1.0

    def __call__(self, h, x):
        self.rate *= 0.5
        return h + x * self.rate


def class_counter():
    class Shared:
        time = 0

        def step(self, h, x):
            Shared.time += 1
            return h + x * (Shared.time > 2)

    return Shared().step


def array_counter():
    time = np.zeros(1)

    def step(h, x):
        time[0] += 1
        return h + x * float(time[0] > 2)

    return step


def holding(make, step):
    def build():
        held = make()
        return lambda h, x: step(held, h, x)

    return build


def _doubled(held, h, x):
    held.scale = held.scale * 2
    return h + x * held.scale


def _python_random(h, x):
    return h + x * (random.random() < 0.5)


IMPURE = {
    "closure": counter,
    "attribute": Counting,
    "tensor attribute": Remembering,
    "submodule": holding(lambda: nn.ModuleList([Counting()]), lambda inner, h, x: inner[0](h, x)),
    "slots": Decaying,
    "class attribute": class_counter,
    "array": array_counter,
    "rebound tensor": holding(lambda: SimpleNamespace(scale=torch.ones(4)), _doubled),
    "list": holding(list, lambda seen, h, x: seen.append(h) or sum(seen) + x),
    "deque": holding(lambda: collections.deque([0, 0], 2), lambda past, h, x: past.append(x) or h + past[0]),
    "iterator": holding(itertools.count, lambda count, h, x: h + x * (next(count) > 1)),
    "random": lambda: random.seed(1) or _python_random,
    "own random": holding(lambda: random.Random(1), lambda source, h, x: h + x * (source.random() < 0.5)),
    "numpy random": holding(lambda: np.random.default_rng(0), lambda source, h, x: h + x * source.random()),
    "buffer": holding(lambda: torch.zeros(()), lambda time, h, x: h + x + time.add_(1)),
    "batch norm": holding(
        lambda: nn.BatchNorm1d(4), lambda norm, h, x: norm(h + x) + norm.running_mean.clone()
    ),
}


@pytest.mark.parametrize("make", IMPURE.values(), ids=IMPURE)
def test_a_step_with_side_effects_gets_the_loops_result(make, monkeypatch):
    monkeypatch.delenv("RECURRA_BACKEND", raising=False)
    monkeypatch.setattr("recurra.compiler.errors._warned", set())
    with pytest.warns(RuntimeWarning, match="cannot fuse"):
        found = run(make(), "auto", steps=5)
    assert_close(found, run(make(), "eager", steps=5))


def test_a_step_may_fill_a_cache():
    layer = nn.Linear(4, 4)

    def step(h, x):
        if not hasattr(layer, "mask"):
            layer.mask = torch.ones(4, 4).tril()
        return F.linear(h, layer.weight * layer.mask).tanh() + x

    agree(step, [layer.weight])


def test_a_mask_that_the_first_step_draws_and_keeps_is_refused():
    held = SimpleNamespace(mask=None)

    def step(h, x):
        if held.mask is None:
            held.mask = torch.rand_like(h)
        return h + held.mask + x

    with pytest.raises(recurra.CompileError, match="keeps state"):
        run(step, "compiled")
