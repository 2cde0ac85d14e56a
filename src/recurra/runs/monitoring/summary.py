"""A model's parts and their parameter counts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from recurra.nn import Recurrent

MAX_PARTS = 200
# Shown and watched whole. A hook on a recurrent layer's cell would also cost it its bound kernel.
_WHOLE = (Recurrent, nn.RNNBase, nn.MultiheadAttention, torch.jit.ScriptModule)


class Part(NamedTuple):
    name: str  # As in `named_modules`; the model's own is empty.
    depth: int
    module: nn.Module


def parts(module: nn.Module, name: str = "", depth: int = 0) -> Iterator[Part]:
    """Parents before their children."""
    yield Part(name, depth, module)
    if not isinstance(module, _WHOLE) and not is_compiled(module):
        for key, child in module.named_children():
            if key != "parametrizations":
                yield from parts(child, f"{name}.{key}" if name else key, depth + 1)


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` wraps the module, or `module.compile()` was called."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def describe(model: nn.Module) -> list[dict[str, Any]]:
    """One row a part, the whole model first. Of a very large model, the deepest levels are left out."""
    shown = list(parts(model))
    while len(shown) > MAX_PARTS and (deepest := max(part.depth for part in shown)) > 1:
        shown = [part for part in shown if part.depth < deepest]
    return [
        {
            "name": name,
            "depth": depth,
            "type": type(module).__name__,
            "settings": module.extra_repr().partition("\n")[0],
            "parameters": _count(module.parameters()),
            "trainable": _count(weight for weight in module.parameters() if weight.requires_grad),
        }
        for name, depth, module in shown
    ]


def summary(model: nn.Module) -> str:
    """A table of the model's parts and their parameters. A shared weight counts once in each total."""
    return as_text(describe(model))


def as_text(rows: Sequence[dict[str, Any]]) -> str:
    table = [("part", "type", "parameters", "trainable")]
    for row in rows:
        name = "  " * row["depth"] + (row["name"].rpartition(".")[2] or "model")
        kind = f"{row['type']}({row['settings']})" if row["settings"] else row["type"]
        table.append((name, kind, f"{row['parameters']:,}", f"{row['trainable']:,}"))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, cells, "<<>>", widths)) for cells in table)


def _count(weights: Iterable[nn.Parameter]) -> int:
    return sum(weight.numel() for weight in weights if not nn.parameter.is_lazy(weight))
