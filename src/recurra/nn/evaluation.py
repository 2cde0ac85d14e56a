"""A module in evaluation mode, without setting the flags that its other users see."""

import functools
from typing import Any

import torch
from torch import nn


def in_evaluation(module: Any) -> Any:
    """`module` if it is in evaluation mode, and otherwise a view that shares all but that with it."""
    if module is None or not _is_training(module):
        return module
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("A TorchScript module keeps its mode to itself. Call `eval()` on the layer first.")
    view = object.__new__(_evaluating(module.__class__))
    object.__setattr__(view, "__dict__", vars(module))
    return view


def _is_training(module: nn.Module | None) -> bool:
    return module is not None and (module.training or any(map(_is_training, module._modules.values())))


@functools.cache
def _evaluating(kind: Any) -> Any:
    def children(self: nn.Module) -> dict[str, Any]:
        return {name: in_evaluation(child) for name, child in vars(self)["_modules"].items()}

    def get(self: nn.Module, name: str) -> Any:
        own = vars(self)["_modules"]
        return in_evaluation(own[name]) if name in own else kind.__getattr__(self, name)

    members = {"training": property(lambda _: False), "_modules": property(children), "__getattr__": get}
    return type(kind)(kind.__name__, (kind,), members)
