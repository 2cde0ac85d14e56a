"""Nested tuples, lists, dicts and dataclasses of tensors, in which None is structure and not a leaf."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

Tree = Any
Structure = Hashable
MAX_DEPTH = 64


def flatten(tree: Tree, name: str = "the value") -> tuple[list[Tensor], Structure]:
    leaves: list[Tensor] = []
    return leaves, _take_apart(tree, leaves, name, 0)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Tree:
    return next(iter(leaves)) if structure is Tensor else _put_together(structure, iter(leaves))


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves, *(flatten_like(structure, other) for other in others)))


def flatten_like(structure: Structure, tree: Tree, name: str = "the value") -> list[Tensor]:
    """The leaves of `tree` in the order of `structure`; tuples and lists match, as do dicts in any order."""
    leaves: list[Tensor] = []
    if not _match(structure, tree, leaves):
        found = flatten(tree, name)[1]
        raise ValueError(f"{name} is nested as {describe(found)}, but {describe(structure)} is expected.")
    return leaves


def describe(structure: Structure) -> str:
    return repr(_put_together(structure, iter(lambda: "tensor", None))).replace("'tensor'", "tensor")


def _take_apart(tree: Tree, leaves: list[Tensor], name: str, depth: int) -> Structure:
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return Tensor
    if tree is None:
        return None
    if depth == MAX_DEPTH:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep.")
    if isinstance(tree, (tuple, list)):
        return type(tree), None, tuple([_take_apart(item, leaves, name, depth + 1) for item in tree])
    if isinstance(tree, dict):
        kind, members = dict, tree
    elif dataclasses.is_dataclass(type(tree)):
        kind, members = type(tree), _attributes(tree)
    else:
        raise TypeError(
            f"{name} must be tensors in tuples, lists, dicts or dataclasses, "
            f"but holds a {type(tree).__name__}."
        )
    return (
        kind,
        tuple(members),
        tuple([_take_apart(item, leaves, name, depth + 1) for item in members.values()]),
    )


def _attributes(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and whatever its `__post_init__` added."""
    fields = {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
    return fields | getattr(instance, "__dict__", {})


def _put_together(structure: Any, leaves: Iterator[Any]) -> Tree:
    if structure is Tensor:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, children = structure
    items = [next(leaves) if child is Tensor else _put_together(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    if keys is not None:  # without `__post_init__`, which has already had its effect on these values
        instance = object.__new__(kind)
        for key, item in zip(keys, items, strict=True):
            object.__setattr__(instance, key, item)
        return instance
    return kind(*items) if kind is not tuple and hasattr(kind, "_fields") else kind(items)


def _match(structure: Any, tree: Tree, leaves: list[Tensor]) -> bool:
    if structure is Tensor:
        leaves.append(tree)
        return isinstance(tree, Tensor)
    if structure is None:
        return tree is None
    kind, keys, children = structure
    if keys is not None and kind is not dict:
        if type(tree) is not kind:
            return False
        tree = _attributes(tree)
    if not isinstance(tree, (tuple, list) if keys is None else dict) or len(tree) != len(children):
        return False
    if keys is not None and set(tree) != set(keys):
        return False
    items = tree if keys is None else [tree[key] for key in keys]
    return all(_match(child, item, leaves) for child, item in zip(children, items, strict=True))
