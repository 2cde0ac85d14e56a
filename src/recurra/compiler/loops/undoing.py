"""The accesses of a trial run of a loop's body, whose stores are the loop's state, and are put back."""

import dis
import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from recurra.compiler.errors import CompileError, is_library_module
from recurra.compiler.watching.accesses import WHOLE, Accesses, Location, base_of, items_in, side_effect
from recurra.compiler.watching.guards import MISSING


class UndoableAccesses(Accesses):
    def __init__(self, calls: Any) -> None:
        super().__init__(calls)
        self.originals: dict[Location, Any] = {}  # of this run
        self._read_at: dict[Location, str] = {}  # the expression of each value that was read before any store
        self._looked_into: set[int] = set()
        self._names: dict[Location, str] = {}
        self.appended: Counter[int] = Counter()  # in this run, by the list's id
        self.found_empty: set[int] = set()
        self._changed: set[int] = set()

    def enter(self, function: types.FunctionType) -> None:
        """Once a run has been stopped, nothing watches what its handlers do."""
        code = function.__code__
        if not is_library_module(function.__globals__) and _handles_everything(code):
            place = f"{code.co_filename}:{code.co_firstlineno}"
            raise CompileError("`finally`, a bare `except` or a context manager of your own", "", place)
        super().enter(function)

    def install(self, location: Location, stand_in: Any) -> None:
        self.originals.setdefault(location, location.get())
        location.set(stand_in)

    def restart(self) -> None:
        self.stores = {}
        self._looked_into.clear()

    def undo(self) -> None:
        self.appended.clear()
        while self.originals:
            location, value = self.originals.popitem()
            location.set(value)

    def was_read(self, location: Location) -> bool:
        return location.id in self._reads or (id(location.holder), WHOLE) in self._reads

    def read_values(self) -> list[tuple[Location, Any]]:
        return [(location, location.get()) for location in self._read_at]

    def looked_into(self, holder: Any) -> bool:
        """In the last run, other than through a slot."""
        return id(holder) in self._looked_into

    def has_stores(self, holder: Any) -> bool:
        return id(holder) in self._changed

    def describe(self, location: Location) -> str:
        return self._names.get(location) or self.label(location.get())

    def allow_any_value(self, location: Location) -> None:
        if location not in self._read_at:
            raise side_effect(f"keeps a Python number in {self.describe(location)}")
        self.guards.require_only_type(self._read_at[location], type(location.get()))

    def reach_holder(self, location: Location) -> None:
        holder = location.holder
        if type(holder) is types.CellType:
            self.guards.add(self._cells[id(holder)].removesuffix(".cell_contents"), holder)
        elif type(holder) is list:  # its key counts from the start
            self.guards.add(f"len({self.guards.name(holder)})", len(holder))

    def test_truth(self, value: Any) -> None:
        """`if outputs:` holds for as long as the list grows."""
        if type(value) is not list or not self.guards.is_outside(value):
            return self.read_length(value)
        is_filled = len(value) > self.appended[id(value)]
        self.guards.add(f"bool({self.guards.name(value)})", is_filled)
        if not is_filled:
            self.found_empty.add(id(value))

    def read_length(self, value: Any) -> None:
        self._looked_into.add(id(value))
        super().read_length(value)

    def _as_it_was(self, container: Any) -> tuple[Any, ...]:
        own = {where.key: old for where, old in self.originals.items() if where.holder is container}
        if not own:
            return items_in(container)
        if base_of(container) is list:
            return tuple(own.get(at, item) for at, item in enumerate(container))
        return items_in({key: old for key, old in (dict(container) | own).items() if old is not MISSING})

    def _read(
        self, holder: Any, key: Hashable, expression: str, get: Callable[[], Any], label: Any = None
    ) -> Any:
        self._looked_into.add(id(holder))
        location = Location(holder, key)
        if location.id in self.stores:
            return get()
        self._read_at.setdefault(location, expression)
        if location in self.originals:  # a stand-in lies there
            super()._read(holder, key, expression, lambda: self.originals[location], label)
            return get()
        return super()._read(holder, key, expression, get, label)

    def _store(self, holder: Any, key: Hashable, what: str) -> None:
        if type(holder) is types.MappingProxyType:
            raise side_effect(f"assigns to {what}")
        super()._store(holder, key, what)
        location = Location(holder, key)
        self.originals.setdefault(location, location.get())
        self._names[location] = what
        self._changed.add(id(holder))
        self._looked_into.add(id(holder))


@functools.lru_cache(maxsize=1024)
def _handles_everything(code: types.CodeType) -> bool:
    if code.co_name == "__enter__" or "BaseException" in code.co_names:
        return True
    names = (each.opname for each in dis.get_instructions(code))
    steps = [name for name in names if not name.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG", "NOP"))]
    return any(
        step == "PUSH_EXC_INFO" and following not in ("CHECK_EXC_MATCH", "WITH_EXCEPT_START")
        for step, following in itertools.pairwise(steps)
    )
