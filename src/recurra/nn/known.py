"""Recognises cells whose step is fully decided by their types, settings and weights.

Those are ours and torch's, unchanged. Their scan skips the recording that any other step pays at every call.
"""

import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recurra.compiler import torch_private

_FROM_TORCH = (nn.Linear, nn.LayerNorm, nn.RNNCell, nn.GRUCell, nn.LSTMCell)
_SETTINGS = frozenset({bool, int, float, str, type(None)})
_MODULE_OWN = torch_private.MODULE_OWN - {"training"}


class KnownCell(NamedTuple):
    signature: list[Hashable]
    weights: list[Tensor]


def recognise(cell: nn.Module) -> KnownCell | None:
    found = KnownCell([], [])
    return found if _add(cell, found) else None


def call_with(cell: nn.Module, weights: list[Tensor], use: Callable[[], Any]) -> Any:
    """`use()` while `cell` holds `weights`: a double backward runs it again, when it may hold others."""
    now = dict(_named_weights(cell, "cell."))
    if all(current is then for current, then in zip(now.values(), weights, strict=True)):
        return use()
    return torch.func.functional_call(_Using(cell, use), dict(zip(now, weights, strict=True)))


class _Using(nn.Module):
    """`functional_call` reaches only `forward`, and a cell's `output` has weights too."""

    def __init__(self, cell: nn.Module, use: Callable[[], Any]) -> None:
        super().__init__()
        self.cell, self.use = cell, use

    def forward(self) -> Any:
        return self.use()


def _add(module: nn.Module, found: KnownCell) -> bool:
    kind, attributes = type(module), vars(module)
    if not (kind in _FROM_TORCH or kind.__module__.startswith("recurra.nn.cells.")):
        return False
    if getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__:  # it has been patched
        return False
    settings = [item for item in attributes.items() if item[0] not in _MODULE_OWN]
    if torch_private.has_hooks(module) or not all(type(v) in _SETTINGS or _is_fixed(v) for _, v in settings):
        return False
    parameters, buffers, children = torch_private.module_stores(module)[:3]
    found.signature.extend((kind, kind.forward, *settings))
    for name, weight in (*parameters.items(), *buffers.items()):
        if weight is not None:
            found.signature.append(name)
            found.weights.append(weight)
    found.signature.extend(children)
    return all(child is None or _add(child, found) for child in children.values())


def _is_fixed(value: Any) -> bool:
    """A tuple may hold a list, and a built-in may be the method of a tensor."""
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType)
    return type(value) in _SETTINGS or (type(value) is tuple and all(map(_is_fixed, value)))


def _named_weights(module: nn.Module, prefix: str) -> list[tuple[str, Tensor]]:
    parameters, buffers, children = torch_private.module_stores(module)[:3]
    own = [(prefix + name, weight) for name, weight in (parameters | buffers).items() if weight is not None]
    inner = (
        _named_weights(child, f"{prefix}{name}.") for name, child in children.items() if child is not None
    )
    return sum(inner, own)
