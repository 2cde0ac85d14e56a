"""The nesting of a value that a loop carries or collects: any containers and plain objects around tensors."""

import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from recurra.compiler.errors import CompileError
from recurra.compiler.loops.indices import Changing, Expression
from recurra.compiler.loops.undoing import UndoableAccesses
from recurra.compiler.watching.accesses import is_native
from recurra.compiler.watching.guards import is_constant, same

# ("tensor",), ("object", number), ("number", expression), or (class, keys or None, templates)
Template = tuple[Any, ...]


def take_apart(value: Any, leaves: list[Tensor], number_of: Callable[[Any], int | None]) -> Template:
    """`number_of` gives None for an object that the iteration made."""
    kind = type(value)
    if kind is Changing:
        return "number", value.expression
    if isinstance(value, Tensor):
        leaves.append(value)
        return ("tensor",)
    if (is_constant(value) or not isinstance(value, tuple)) and (number := number_of(value)) is not None:
        return "object", number
    keys, parts = _parts(value)
    return kind, keys, tuple(take_apart(part, leaves, number_of) for part in parts)


def put_together(
    template: Template, leaves: Iterator[Tensor], objects: Sequence[Any], number: Callable[[Expression], Any]
) -> Any:
    kind = template[0]
    if kind == "tensor":
        return next(leaves)
    if kind in ("object", "number"):
        return objects[template[1]] if kind == "object" else number(template[1])
    keys, parts = template[1], [put_together(each, leaves, objects, number) for each in template[2]]
    if keys is None:
        return parts if kind is list else tuple.__new__(kind, parts)
    if kind in (dict, OrderedDict):
        return kind(zip(keys, parts, strict=True))
    made = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    for key, part in zip(keys, parts, strict=True):
        object.__setattr__(made, key, part)
    return made


def numbers_in(template: Template) -> list[Expression]:
    if isinstance(template[0], str):
        return [template[1]] if template[0] == "number" else []
    return [number for part in template[2] for number in numbers_in(part)]


def match(
    template: Template, old: Any, leaves: list[Tensor], objects: Sequence[Any], accesses: UndoableAccesses
) -> bool:
    """Whether `old`, from outside the iteration, has this nesting, which the guards then check."""
    kind = template[0]
    if kind == "tensor":
        leaves.append(old)
        return isinstance(old, Tensor)
    if kind in ("object", "number"):
        return kind == "object" and same(objects[template[1]], old)
    if type(old) is not kind or accesses.has_stores(old):
        return False
    keys, parts = _parts(old)
    if keys is None or kind in (dict, OrderedDict):
        accesses.contents(old)
    else:
        for key in keys:
            accesses.read_attribute(old, key)
        if accesses.has_stores(getattr(old, "__dict__", None)):
            return False
    if keys != template[1] or len(parts) != len(template[2]):
        return False
    return all(
        match(each, part, leaves, objects, accesses) for each, part in zip(template[2], parts, strict=True)
    )


def _parts(value: Any) -> tuple[tuple[Any, ...] | None, Sequence[Any]]:
    kind = type(value)
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return None, value
    if kind in (dict, OrderedDict) and is_constant(tuple(value)):
        return tuple(value), list(value.values())
    is_plain = not any(map(is_native, kind.__mro__[:-1])) and not isinstance(value, nn.Module)
    if not is_plain or not (kind.__dictoffset__ or hasattr(kind, "__slots__")):
        raise CompileError(f"a loop that carries or collects a {kind.__name__}", "Use tensors in containers.")
    slots = [name for base in kind.__mro__ for name, member in vars(base).items() if _is_slot(name, member)]
    keys = (*getattr(value, "__dict__", ()), *slots)
    return keys, [object.__getattribute__(value, key) for key in keys]


def _is_slot(name: str, member: Any) -> bool:
    return isinstance(member, types.MemberDescriptorType) and name != "__dict__"
