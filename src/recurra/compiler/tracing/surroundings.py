"""The Python state that a step can reach: closures, globals, attributes and the containers in them.

A kernel runs none of the step's Python, so a step that counts, appends or advances an iterator cannot be
fused. A snapshot finds such a step and undoes its one recorded run.
"""

import contextlib
import dis
import functools
import itertools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.compiler import torch_private

_PLAIN = frozenset(
    {int, float, bool, str, bytes, type(None), Tensor, torch.nn.Parameter, torch.dtype, torch.device}
)
_LIBRARIES = (sys.stdlib_module_names | {"torch", "numpy"}) - {"types", "argparse", "__main__"}
_MISSING = object()
MAX_DEPTH = 12
MAX_OBJECTS = 2000
MAX_FOLLOWED_ITEMS = 256


class Surroundings:
    def __init__(self, step: Any) -> None:
        self._iterators = False
        self._calls_next = False
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[Any, list[Any]]] = []
        self._cells: list[tuple[types.CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._attributes: list[tuple[Any, str, Any]] = []  # of classes, modules and objects with slots
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._long: list[tuple[Any, int]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._visit((step,), 0)

    @property
    def advances_an_iterator(self) -> bool:
        return self._iterators and self._calls_next

    def changes(self) -> list[tuple[Any, Any]]:
        """The (old, new) values of whatever has been rebound, added or removed since the snapshot."""
        found = []  # in plain loops: a stream asks at every step, and most of these are empty
        for cell, old in self._cells:
            if _contents(cell) is not old:
                found.append((old, _contents(cell)))
        for scope, name, old in self._globals:
            if scope.get(name) is not old:
                found.append((old, scope.get(name)))
        for owner, name, old in self._attributes:
            if getattr(owner, name, _MISSING) is not old:
                found.append((old, getattr(owner, name, _MISSING)))
        for array, old in self._arrays:
            if array.tobytes() != old.tobytes():
                found.append((old, array))
        for live, old in () if self._dicts_are_unchanged() else self._dicts:
            if len(live) != len(old) or not all(map(operator.is_, live.values(), old.values())):
                found += [
                    (old.get(key), live.get(key))
                    for key in {*old, *live}
                    if old.get(key) is not live.get(key)
                ]
        for items, before in self._lists:
            if len(items) != len(before) or not all(map(operator.is_, items, before)):
                found.append((before, items))
        for items, size in self._long:
            if len(items) != size:
                found.append((size, items))
        for source, old in self._generators:
            if _has_drawn(source, old):
                found.append((old, source))
        return found

    def _dicts_are_unchanged(self) -> bool:
        dicts, sizes, views, values = self._flat_dicts
        now = itertools.chain.from_iterable(views)
        return list(map(len, dicts)) == sizes and all(map(operator.is_, now, values))

    @functools.cached_property
    def _flat_dicts(self) -> tuple[list[Any], list[int], list[Any], list[Any]]:
        filled = [(live, old) for live, old in self._dicts if old]
        values = [value for _, old in filled for value in old.values()]
        sizes = [len(old) for _, old in self._dicts]
        return [live for live, _ in self._dicts], sizes, [live.values() for live, _ in filled], values

    def restore(self) -> None:
        for items, size in self._long:
            while len(items) > size and not isinstance(items, set):
                items.popitem() if isinstance(items, dict) else items.pop()
        for cell, old in self._cells:
            if old is not _MISSING:
                cell.cell_contents = old
        for scope, name, old in self._globals:
            scope[name] = old
        for owner, name, old in self._attributes:
            if getattr(owner, name, _MISSING) is not old:
                setattr(owner, name, old)
        for array, old in self._arrays:
            if array.tobytes() != old.tobytes():
                array[...] = old
        for source, state in self._generators:
            _set_state(source, state)
        for live, entries in self._dicts:
            for key in live.keys() - entries.keys():
                del live[key]
            live.update(entries)
        for items, before in self._lists:
            if len(items) != len(before) or not all(map(operator.is_, items, before)):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(before)

    @contextlib.contextmanager
    def as_they_were(self) -> Iterator[None]:
        """Puts the snapshot back for a while, to run the step again as it ran then."""
        now = Surroundings(None)
        now._cells = [(cell, _contents(cell)) for cell, _ in self._cells]
        now._globals = [(scope, name, scope.get(name)) for scope, name, _ in self._globals]
        now._dicts = [(live, dict(live)) for live, _ in self._dicts]
        now._lists = [(items, list(items)) for items, _ in self._lists]
        now._attributes = [(owner, name, getattr(owner, name, None)) for owner, name, _ in self._attributes]
        now._arrays = [(array, array.copy()) for array, _ in self._arrays]
        self._long.clear()
        self._generators.clear()
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def _visit(self, values: Any, depth: int) -> None:
        for value in values:
            if type(value) in _PLAIN or id(value) in self._seen or isinstance(value, Tensor):
                continue
            if depth < MAX_DEPTH and len(self._seen) < MAX_OBJECTS:
                self._seen.add(id(value))
                self._visit(self._note(value), depth + 1)

    def _note(self, value: Any) -> Any:
        """Remembers what `value` holds, and returns the parts to look into."""
        if isinstance(value, types.FunctionType):
            return self._note_function(value)
        if isinstance(value, torch.nn.Module):
            stores = [vars(value), *torch_private.module_stores(value)]
            self._dicts += [(store, dict(store)) for store in stores]
            inside = [item for name, item in stores[0].items() if name not in torch_private.MODULE_OWN]
            hooks = [hook for store in stores[3:] for hook in store.values()]
            return [*inside, *stores[2].values(), *hooks, getattr(type(value), "forward", None)]
        if isinstance(value, type | types.ModuleType):
            self._note_namespace(value)
            return ()
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if callable(value) and hasattr(type(value), "__self__"):  # a compiled method
            return [getattr(value, "__self__", None)]
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._generators += [] if isinstance(value, random.SystemRandom) else [(value, _state_of(value))]
            return ()
        if isinstance(value, np.ndarray):
            self._arrays += [(value, value.copy())] if value.size <= MAX_FOLLOWED_ITEMS else []
            return ()
        if isinstance(value, dict | list | deque | set | tuple) and len(value) > MAX_FOLLOWED_ITEMS:
            self._long.append((value, len(value)))
            return ()
        if isinstance(value, dict):
            self._dicts.append((value, dict(value)))
            value = value.values()
        elif isinstance(value, list | deque | set):
            self._lists.append((value, list(value)))
        elif not isinstance(value, tuple):
            self._iterators |= isinstance(value, Iterator)
            return () if _is_library(type(value).__module__) else self._note_object(value)
        return value

    def _note_namespace(self, namespace: type | types.ModuleType) -> None:
        if not _is_library(namespace.__module__ if isinstance(namespace, type) else namespace.__name__):
            held = vars(namespace).items()
            self._attributes += [(namespace, name, item) for name, item in held if type(item) in _PLAIN]

    def _note_object(self, value: Any) -> list[Any]:
        kind = type(value)
        slots = getattr(kind, "__slots__", ())
        held = [(value, name, getattr(value, name)) for name in slots if hasattr(value, name)]
        self._attributes += held
        return [getattr(value, "__dict__", None), vars(kind).get("__call__"), *(item for _, _, item in held)]

    def _note_function(self, function: types.FunctionType) -> list[Any]:
        cells = [(cell, _contents(cell)) for cell in function.__closure__ or ()]
        self._cells += cells
        found = [content for _, content in cells]
        if not (function.__module__ or "").startswith(("torch.", "recurra.")):
            scope = function.__globals__
            self._calls_next |= "next" in function.__code__.co_names
            if "random" in function.__code__.co_names:
                found += [random.random, np.random.random]  # methods of the global generators
            named = [(scope, name, scope[name]) for name in _global_names(function.__code__) if name in scope]
            self._globals += named
            found += [content for _, _, content in named]
        return [*found, *(function.__defaults__ or ())]


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _state_of(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    return source.get_state() if isinstance(source, np.random.RandomState) else source.bit_generator.state


def _set_state(source: Any, state: Any) -> None:
    if isinstance(source, np.random.Generator):
        source.bit_generator.state = state
    else:
        (source.setstate if isinstance(source, random.Random) else source.set_state)(state)


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_comparable(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _has_drawn(source: Any, before: Any) -> bool:
    now = _state_of(source)
    return now != before if isinstance(source, random.Random) else _comparable(now) != _comparable(before)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return frozenset(
        names.union(*(_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))
    )
