"""A module in evaluation mode for a while: by a view, which others do not notice, or by its flags."""

import functools
import gc
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def in_evaluation(module: Any) -> Any:
    """`module` if it is in evaluation mode, and otherwise a view that shares all but that with it."""
    if module is None or not is_training(module):
        return module
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("A TorchScript module keeps its mode to itself. Call `eval()` on the layer first.")
    view = object.__new__(_evaluating(module.__class__))
    object.__setattr__(view, "__dict__", vars(module))
    return view


def hides_modules(module: nn.Module) -> bool:
    """Whether a part may reach a module past its children, as through a list. No view helps then."""
    waiting = [value for part in module.modules() for name, value in vars(part).items() if name != "_modules"]
    seen = set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, nn.Module):
            return True
        if id(value) not in seen and not isinstance(value, Tensor | type | types.ModuleType):
            seen.add(id(value))
            is_function = isinstance(value, types.FunctionType)
            waiting += (value.__closure__, value.__defaults__) if is_function else gc.get_referents(value)
    return False


@contextmanager
def evaluating(cell: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in cell.modules()}
    cell.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def is_training(module: nn.Module | None) -> bool:
    return module is not None and (module.training or any(map(is_training, module._modules.values())))


@functools.cache
def _evaluating(kind: Any) -> Any:
    def children(self: nn.Module) -> dict[str, Any]:
        return {name: in_evaluation(child) for name, child in vars(self)["_modules"].items()}

    def get(self: nn.Module, name: str) -> Any:
        own = vars(self)["_modules"]
        return in_evaluation(own[name]) if name in own else kind.__getattr__(self, name)

    members = {"training": property(lambda _: False), "_modules": property(children), "__getattr__": get}
    return type(kind)(kind.__name__, (kind,), members)
