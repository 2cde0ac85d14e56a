"""The Python state that a step can reach: closures, globals, attributes and the containers in them.

A kernel runs none of the step's Python, so a step that counts, appends or advances an iterator cannot be
fused. A snapshot finds such a step and undoes its one recorded run.
"""

import contextlib
import dis
import functools
import operator
import pickle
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
_NOT_FOLLOWED = (type, types.ModuleType, Tensor)
_MODULE_OWN = frozenset(vars(torch.nn.Module()))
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
        self._long: list[tuple[Any, int]] = []
        self._generators: list[tuple[Any, bytes]] = []
        self._seen: set[int] = set()
        self._visit((step,), 0)

    @property
    def advances_an_iterator(self) -> bool:
        return self._iterators and self._calls_next

    def changes(self) -> list[tuple[Any, Any]]:
        """The (old, new) values of whatever has been rebound, added or removed since the snapshot."""
        found = [(old, _contents(cell)) for cell, old in self._cells if _contents(cell) is not old]
        found += [(old, scope.get(name)) for scope, name, old in self._globals if scope.get(name) is not old]
        for live, old in self._dicts:
            if len(live) != len(old) or not all(map(operator.is_, live.values(), old.values())):
                found += [
                    (old.get(key), live.get(key))
                    for key in {*old, *live}
                    if old.get(key) is not live.get(key)
                ]
        for items, before in self._lists:
            if len(items) != len(before) or not all(map(operator.is_, items, before)):
                found.append((before, items))
        found += [(size, items) for items, size in self._long if len(items) != size]
        return found + [
            (state, source) for source, state in self._generators if pickle.dumps(source) != state
        ]

    def restore(self) -> None:
        for items, size in self._long:
            while len(items) > size and not isinstance(items, set):
                items.popitem() if isinstance(items, dict) else items.pop()
        for cell, old in self._cells:
            if old is not _MISSING:
                cell.cell_contents = old
        for scope, name, old in self._globals:
            scope[name] = old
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
        self._long.clear()
        self.restore()
        try:
            yield
        finally:
            now.restore()

    def _visit(self, values: Any, depth: int) -> None:
        for value in values:
            if type(value) in _PLAIN or id(value) in self._seen or isinstance(value, _NOT_FOLLOWED):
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
            inside = [item for name, item in stores[0].items() if name not in _MODULE_OWN]
            return [*inside, *(item for store in stores[3:] for item in store.values()), type(value).forward]
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if callable(value) and hasattr(type(value), "__self__"):  # a compiled method
            return [getattr(value, "__self__", None)]
        if isinstance(value, random.Random | np.random.RandomState | np.random.Generator):
            self._generators.append((value, pickle.dumps(value)))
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
            is_library = type(value).__module__.partition(".")[0] in _LIBRARIES
            return [vars(value)] if hasattr(value, "__dict__") and not is_library else ()
        return value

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
