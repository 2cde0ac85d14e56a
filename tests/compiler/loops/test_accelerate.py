"""An accelerated model is still the model that it was."""

import copy
import gc
import io
import linecache
import traceback
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import recurra
from recurra.compiler.cpu import kernel
from recurra.compiler.loops import matching


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell = nn.GRUCell(3, 5)

    def forward(self, x):
        h, outputs = x.new_zeros(len(x), 5), []
        for t in range(x.shape[1]):
            h = self.cell(x[:, t], h)
            outputs.append(h)
        return torch.stack(outputs, 1)

    def last(self, x):
        return self.forward(x)[:, -1]


def inputs(steps=9):
    return torch.randn(4, steps, 3, generator=torch.Generator().manual_seed(steps))


def trained(model, call=None, steps=9):
    ys = (model if call is None else call)(inputs(steps))
    return [ys, *torch.autograd.grad(ys.square().sum(), list(model.parameters()))]


def is_fused(model):
    return ": fused" in recurra.explain(model)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.copy, copy.deepcopy, pickled])
def test_copies_keep_their_class_and_their_speed(duplicate):
    plain, model = Looping(), duplicate(recurra.accelerate(Looping()))
    assert type(model) is Looping and model.state_dict().keys() == plain.state_dict().keys()
    assert_close(trained(model), trained(plain))
    assert is_fused(model) and not is_fused(plain)


def test_other_public_methods_are_accelerated():
    model = recurra.accelerate(Looping())
    assert_close(model.last(inputs()), Looping().last(inputs()))
    assert is_fused(model)


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda inner: inner.forward, torch.no_grad()])
def test_a_module_that_a_function_reaches_is_left_as_it_was(wrap):
    inner, seen = Looping(), []
    inner.register_forward_hook(lambda *_: seen.append(1))
    before, outer = dict(vars(inner)), wrap(inner)
    fast = recurra.accelerate(lambda x: outer(x))
    assert_close(fast(inputs()), outer(inputs()))
    assert is_fused(fast) and vars(inner) == before and len(seen) in (0, 2)


def test_a_new_length_records_and_compiles_nothing(monkeypatch):
    model = recurra.accelerate(Looping())
    trained(model)
    built = kernel._load.cache_info().misses
    monkeypatch.delattr(matching, "Probe")
    assert_close(trained(model, steps=14), trained(Looping(), steps=14))
    assert is_fused(model) and kernel._load.cache_info().misses == built


def test_a_traceback_shows_the_users_line():
    with pytest.raises(RuntimeError) as raised:
        recurra.accelerate(Looping())(torch.ones(4, 9, 2))
    assert "h = self.cell(x[:, t], h)" in [frame.line for frame in traceback.extract_tb(raised.tb)]


def test_a_model_without_loops_says_so_once():
    model = recurra.accelerate(nn.Sequential(nn.Linear(3, 3)))
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        for _ in range(3):
            model(inputs())
    assert [(each.filename, "compiled no loop" in str(each.message)) for each in given] == [(__file__, True)]
    assert recurra.explain(model) == "The last call met no loop."


@pytest.mark.filterwarnings("ignore")
def test_a_refusal_outlasts_calls_of_other_methods():
    class Unfused(Looping):
        def forward(self, x):
            h = self.first(x)
            for t in range(x.shape[1]):
                h = self.cell(x[:, t], h * h.sum().item())
            return h

        def first(self, x):
            return x.new_zeros(len(x), 5)

    model = recurra.accelerate(Unfused())
    for _ in range(2):
        model(inputs())
        assert "ran as written: cannot fuse" in recurra.explain(model)


def test_an_operation_without_a_rule_is_named_and_recorded_once(monkeypatch):
    @recurra.accelerate
    def two_loops(x):
        h = g = x[0]
        for row in x:
            h = (h * 0.5 + row).tanh()
        for row in x:
            g = torch.special.bessel_j0(g + row)
        return h, g

    x = torch.randn(12, 2, 3)
    for _ in range(2):
        assert_close(two_loops(x), two_loops.__wrapped__(x))
        assert is_fused(two_loops) and "bessel_j0" in recurra.explain(two_loops)
        monkeypatch.setattr(matching, "Probe", None)


def test_numpy_on_lists_of_numbers_fuses_and_sees_them_change():
    widths = [2, 4]

    @recurra.accelerate
    def split(x):
        h = x[0]
        for row in x:
            _, middle, end = np.cumsum([0, *widths])
            h = torch.cat([h[:, middle:end], h[:, :middle].tanh()], 1) + row
        return h

    x = torch.randn(12, 2, 6)
    for widths[:] in ([2, 4], [5, 1]):
        assert_close(split(x), split.__wrapped__(x))
        assert is_fused(split)


CELL = "def total(x):\n    h = x[0]\n    for row in x:\n        h = (h * 0.5 + row).tanh()\n    return h\n"


@pytest.mark.filterwarnings("ignore:accelerate compiled no loop")
@pytest.mark.parametrize("shown", [CELL, CELL.replace("0.5", "0.7"), ""], ids=["same", "edited", "gone"])
def test_a_notebooks_cell_is_compiled_only_from_its_own_source(shown, monkeypatch):
    name, scope = f"<cell {len(shown)} {'0.7' in shown}>", {}
    monkeypatch.setitem(linecache.cache, name, (len(shown), None, shown.splitlines(True), name))
    exec(compile(CELL, name, "exec"), scope)
    fast, x = recurra.accelerate(scope["total"]), torch.randn(12, 2, 3)
    assert_close(fast(x), scope["total"](x))
    assert is_fused(fast) == (shown == CELL) != ("source code" in recurra.explain(fast))


TOOLS = {
    "compile": lambda model: torch.compile(model, backend="eager", fullgraph=True),
    "export": lambda model: torch.export.export(model, (inputs(),)).module(),
    "trace": lambda model: torch.jit.trace(model, inputs()),
    "functional_call": lambda model: (
        lambda x: torch.func.functional_call(model, dict(model.named_parameters()), x)
    ),
    "checkpoint": lambda model: lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)
def test_other_tools_still_work(tool):
    torch.compiler.reset()
    model = recurra.accelerate(Looping())
    assert_close(trained(model, tool(model)), trained(Looping()))


def test_under_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, plain = recurra.accelerate(Looping()), Looping()
        for each in (DistributedDataParallel(model), plain):
            for _ in range(2):
                each(inputs()).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert is_fused(model), recurra.explain(model)
    assert_close(*([weight.grad for weight in each.parameters()] for each in (model, plain)))


def test_the_model_and_its_inputs_are_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        model, x = recurra.accelerate(Looping()), inputs()
        for _ in range(2):
            model(x).sum().backward()
        references = weakref.ref(model), weakref.ref(x)
        del model, x
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_noise_and_distributions_fuse():
    @recurra.accelerate
    def likelihood(x):
        h, total = x[0], 0
        for row in x:
            h = (h + row + 0 * torch.randn_like(h)).tanh()
            total += torch.distributions.Normal(h, h.exp(), validate_args=True).log_prob(row)
        return total

    x = torch.randn(12, 2, 3, requires_grad=True)
    assert_close(likelihood(x), likelihood.__wrapped__(x))
    assert is_fused(likelihood)
