import sys
from types import ModuleType

import pytest
import torch
from torch import Tensor, nn

import recurra
from tests.compiler.loops import random_loops
from tests.compiler.loops.random_loops import ROWS, WIDTH, random_programs

pytestmark = pytest.mark.filterwarnings("ignore:accelerate compiled no loop")
PROGRAMS = random_programs(44, seed=0)


def load(program, path, accelerate, monkeypatch):
    """The program's model, what `accelerate` returned, its leading arguments, and the module's log."""
    module = ModuleType(path.stem)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.decorate = accelerate
    if program.forms.get("obstacle") != "no source":
        path.write_text(program.source)
        module.__file__ = str(path)
    exec(compile(program.source, str(path), "exec"), vars(module))
    torch.manual_seed(0)
    model = module.Model().double()
    if not program.is_function:
        return model, accelerate(model), (), module.LOG
    is_decorated = program.forms["place"] == "decorated function"
    return model, module.run if is_decorated else accelerate(module.run), (model,), module.LOG


def leaves(value, path):
    """Every tensor, number and container type under `value`, by its path."""
    if isinstance(value, Tensor | int | float | str | None):
        return {path: value}
    if isinstance(value, dict):
        members = value
    elif isinstance(value, tuple | list):
        members = dict(enumerate(value))
    elif isinstance(value, nn.Module):
        public = {name: v for name, v in vars(value).items() if name[0] != "_" and not callable(v)}
        members = public | dict(value.named_buffers()) | dict(value.named_parameters())
    else:
        members = vars(value) if hasattr(value, "__dict__") else {"remaining": list(value)}
    found = {path: type(value).__name__}
    for name, member in members.items():
        found |= leaves(member, f"{path}.{name}")
    return found


def observe(model, call, leading, log, steps, capsys):
    """All that one call leaves behind, with the gradients of a random weighting of it."""
    generator = torch.Generator().manual_seed(steps)

    def draw(shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    x, z = (draw((steps, ROWS, WIDTH)).requires_grad_() for _ in range(2))
    found = leaves(call(*leading, x, z), "variables") | leaves(model, "model") | leaves(log, "log")
    ends = [value for _, value in sorted(found.items()) if isinstance(value, Tensor) and value.grad_fn]
    sources = {"x": x, "z": z, **dict(model.named_parameters())}
    loss = sum((end * draw(end.shape)).sum() for end in ends)
    gradients = torch.autograd.grad(loss, list(sources.values()), allow_unused=True)
    found |= leaves(dict(zip(sources, gradients, strict=True)), "gradients")
    return found | {"printed": capsys.readouterr().out}


@pytest.mark.parametrize("index", range(len(PROGRAMS)))
def test_an_accelerated_program_leaves_what_the_plain_one_does(index, tmp_path, monkeypatch, capsys):
    program = PROGRAMS[index]
    plain = load(program, tmp_path / "plain_program.py", lambda model: model, monkeypatch)
    fast = load(program, tmp_path / "fast_program.py", recurra.accelerate, monkeypatch)
    for steps in (8 + index % 5, 8 + (index + 2) % 5):
        expected, actual = observe(*plain, steps, capsys), observe(*fast, steps, capsys)
        context = f"T = {steps}, {program.forms}, in {tmp_path}"
        assert actual.keys() == expected.keys(), context
        for name, value in expected.items():
            where = f"{name}, {context}"
            assert type(actual[name]) is type(value), where
            if isinstance(value, Tensor):
                assert actual[name].requires_grad == value.requires_grad, where
                torch.testing.assert_close(
                    actual[name], value, rtol=1e-9, atol=1e-10, msg=lambda text, at=where: f"{at}\n{text}"
                )
            else:
                assert actual[name] == value, where
        if "obstacle" not in program.forms:
            said = recurra.explain(fast[1])
            assert f"fast_program.py:{program.loop_line}: fused" in said, f"{said}; {context}"


def test_every_form_occurs_in_a_program_that_must_fuse():
    used = {form for p in PROGRAMS if "obstacle" not in p.forms for form in p.forms.items()}
    kinds = {
        "iterable": random_loops.ITERABLES,
        "read": random_loops.READS,
        "t": random_loops.USES_OF_T,
        "layout": random_loops.LAYOUTS,
        "state": random_loops.STATES,
        "body": random_loops.BODIES,
        "output": random_loops.OUTPUTS,
        "place": random_loops.PLACES,
        **{f"feedback from {name}": ["yes"] for name, parts in random_loops.OUTPUTS.items() if parts[3]},
    }
    assert {(kind, form) for kind, forms in kinds.items() for form in forms} <= used
    assert {p.forms.get("obstacle") for p in PROGRAMS} >= set(random_loops.OBSTACLES)
