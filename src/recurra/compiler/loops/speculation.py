"""One trial run of a loop's body, which leaves no trace.

What the body indexes by the iteration is a *slot*: a private copy of that element. A slot that it reads is
an input of the step, and one that it changes an output.
"""

import math
import operator
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from recurra.compiler import torch_private, tree
from recurra.compiler.errors import CompileError, users_line
from recurra.compiler.loops.indices import NUMBERS, Changing, Expression, changing_in, computed, value_of
from recurra.compiler.loops.items import Items
from recurra.compiler.loops.undoing import UndoableAccesses
from recurra.compiler.watching.guards import is_constant
from recurra.compiler.watching.watcher import Stopped, Watcher

_TAKES_A_TENSOR_FOR_A_NUMBER = re.compile(
    r"[ri]?(add|sub|mul|div|truediv|pow|mod|floordiv)|true_divide|floor_divide|remainder|fmod"
    r"|lt|le|gt|ge|eq|ne|where|masked_fill|clamp(_min|_max)?|lerp|fill"
)
_local = threading.local()


class Place(NamedTuple):
    """An element of an outside tensor, or of a list, which has no `dim`."""

    source: int
    dim: int | None
    position: Expression
    width: int | None = None  # of a window along `dim`


class Number(NamedTuple):
    """A changing number as a tensor."""

    expression: Expression
    dtype: torch.dtype
    device: torch.device


@dataclass
class Slot:
    value: Any
    position: Any  # in the iteration on trial
    read: Any = None  # what it held, if the iteration needs that
    version: int | None = None  # while a tensor is unchanged; None once it has been replaced
    added_at: str = ""  # "front" or "back", if it is a new element of a list

    @property
    def is_written(self) -> bool:
        if self.version is None or not isinstance(self.value, Tensor):
            return self.version is None
        return torch_private.version(self.value) != self.version


class Speculation:
    """`inputs` replaces the real elements and numbers. `growing` has the ids of lists known to grow."""

    def __init__(
        self,
        watcher: Watcher,
        objects: list[Any],
        growing: set[int],
        inputs: Mapping[Place | Number, Any] | None,
    ) -> None:
        self.watcher, self.objects, self.growing, self.inputs = watcher, objects, growing, inputs
        self.accesses = cast(UndoableAccesses, watcher.accesses)
        self._lengths: dict[int, int] = {}
        self.slots: dict[Place, Slot] = {}
        self.numbers: dict[Number, Tensor] = {}
        self.decisions: dict[Expression, bool] = {}
        self.added: dict[int, int] = {}  # by source
        self._looked_up: list[tuple[Tensor, int]] = []

    def __enter__(self) -> None:
        _local.current, self.accesses.on_append = self, self.append

    def __exit__(self, error: Any, *_: Any) -> None:
        _local.current = self.accesses.on_append = None
        for place, slot in reversed(self.slots.items()):
            if slot.added_at:  # by identity, since another thread may use the list too
                held = self.objects[place.source]
                order = range(len(held))[:: 1 if slot.added_at == "front" else -1]
                if (at := next((at for at in order if held[at] is slot.read), None)) is not None:
                    del held[at]
                slot.read = None
        if not error and any(torch_private.version(copy) != version for copy, version in self._looked_up):
            self.refuse("a write through a view that the loop's index picks")

    def refuse(self, what: str, remedy: str = "") -> NoReturn:
        self.watcher.refuse(CompileError(what, remedy, users_line()))
        raise Stopped

    def decide(self, number: Changing) -> bool:
        return self.decisions.setdefault(number.expression, bool(number.value))

    def number_of(self, value: Any) -> int | None:
        """Where each call finds an outside object. None for one that the iteration made."""
        if not (self.watcher.guards.is_outside(value) or is_constant(value)):
            return None
        for at, known in enumerate(self.objects):
            if known is value or (is_constant(value) and type(known) is type(value) and known == value):
                return at
        self.objects.append(value)
        return len(self.objects) - 1

    def item(self, items: Items, start: int, offset: int) -> Any:
        def read(number: int, index: Any) -> Any:
            column = items.columns[number]
            if type(column) is range:
                return Changing(("column", number, index.expression), column[index.value], self)
            return self.read(column, index)

        return items.at(Changing(("position", offset), start + offset, self), read)

    def read(self, holder: Any, index: Any) -> Any:
        if isinstance(holder, Tensor):
            dim, position, width, rest = self._split(holder, index)
            if self.number_of(holder) is None:
                return self._look_up(holder, dim, position, width)[rest]
            part = self._slot(holder, dim, position, width).value
            return part if rest is ... else part[rest]
        position = self._position_in(holder, index)
        if id(holder) not in self.growing and isinstance(holder[position.value], NUMBERS):
            return Changing(
                ("item", self.number_of(holder), position.expression), holder[position.value], self
            )
        return self._slot(holder, None, position, None).value

    def write(self, holder: Any, index: Any, value: Any) -> None:
        if not isinstance(holder, Tensor):
            if type(holder) is not list:
                self.refuse(f"a write into a {type(holder).__name__} by the loop's index")
            slot = self._slot(holder, None, self._position_in(holder, index), None, is_read=False)
            slot.value, slot.version = value, None
            return
        dim, position, width, rest = self._split(holder, index)
        value = self.as_tensor(value, holder.dtype, holder.device)
        if width is not None:
            self.refuse("a write of several time steps at once")
        if self.number_of(holder) is None:
            part = self._look_up(holder, dim, position, None).clone()
            part[rest] = value
            holder.index_copy_(dim, self._index_tensor(holder, dim, position), part.unsqueeze(dim))
            return
        is_whole = rest is ... or all(each is None or each is ... or each == slice(None) for each in rest)
        slot = self._slot(holder, dim, position, None, is_read=not is_whole)
        if slot.value is None:
            shape = holder.shape[:dim] + holder.shape[dim + 1 :]
            wanted = np.broadcast_to(0, shape)[rest].shape
            spread = value.reshape(value.shape[max(value.ndim - len(wanted), 0) :]).expand(wanted)
            slot.value = spread.reshape(shape).to(holder.dtype, copy=True)
        else:
            slot.value[rest] = value

    def append(self, holder: list[Any], value: Any, end: str) -> None:
        """Called just before the list really takes `value`."""
        source = self.number_of(holder)
        assert source is not None
        count = self.added.get(source, 0)
        self.added[source] = count + 1
        self.accesses.appended[id(holder)] += 1
        self.slots[Place(source, None, ("end", source, count))] = Slot(
            value, self._length(holder) + count, value, None, end
        )

    def as_tensor(self, number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        if type(number) is not Changing:
            return (
                number if isinstance(number, Tensor) else torch.full((), number, dtype=dtype, device=device)
            )
        key = Number(number.expression, dtype, device)
        if key not in self.numbers:
            is_real = self.inputs is None
            self.numbers[key] = self.as_tensor(number.value, dtype, device) if is_real else self.inputs[key]  # type: ignore[index]
        return self.numbers[key].clone()

    def call_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = function.__name__.strip("_")
        if name in ("getitem", "setitem") and changing_in(args[1]):
            return self.read(*args) if name == "getitem" else self.write(*args)
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        if not tensors or not (name == "setitem" or _TAKES_A_TENSOR_FOR_A_NUMBER.fullmatch(name)):
            self.refuse(f"`{name}` of the loop's index")
        like = tensors[-1 if name == "where" else 0]

        def converted(arg: Any) -> Any:
            is_changing = type(arg) is Changing
            return (
                self.as_tensor(arg, torch.result_type(like, arg.value), like.device) if is_changing else arg
            )

        return function(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if function is len:
            return self.length(*args)
        if name in ("select", "narrow"):
            holder, dim, position, *length = (owner, *args) if isinstance(owner, Tensor) else args
            index = slice(position, position + length[0]) if length else position
            return self.read(holder, (*[slice(None)] * (dim % holder.ndim), index))
        if "tensor" not in name and "full" not in name:
            return self.refuse(f"`{name}` with keywords") if kwargs else computed(function, *args)
        like = function(*(_with_values(arg) for arg in args), **kwargs)
        if type(args[-1]) is Changing:
            return self.as_tensor(args[-1], like.dtype, like.device).expand(like.shape).clone()
        return torch.stack([self.as_tensor(each, like.dtype, like.device) for each in args[-1]]).view(
            like.shape
        )

    def _slot(
        self, holder: Any, dim: int | None, position: Changing, width: int | None, is_read: bool = True
    ) -> Slot:
        source = self.number_of(holder)
        assert source is not None
        place = Place(source, dim, position.expression, width)
        for other, slot in self.slots.items():
            is_alike = other._replace(position=place.position) == place and slot.position == position.value
            if is_alike and (other == place or position == Changing(other.position, slot.position, self)):
                return slot
        self.slots[place] = slot = Slot(None, position.value)
        if is_read:
            slot.read = (
                _element(holder, dim, position.value, width) if self.inputs is None else self.inputs[place]
            )
            slot.value = slot.read if dim is None else slot.read.clone()
            slot.version = torch_private.version(slot.value) if isinstance(slot.value, Tensor) else 0
        return slot

    def _length(self, holder: list[Any]) -> int:
        """As the run began. `extend` announces all its items before it adds any."""
        return self._lengths.setdefault(id(holder), len(holder))

    def length(self, holder: list[Any]) -> Changing:
        source: Any = self.number_of(holder)
        return Changing(("end", source, self.added.get(source, 0)), len(holder), self)

    def _position_in(self, holder: Any, index: Any) -> Changing:
        is_sequence = type(holder) in (list, tuple, np.ndarray) and self.number_of(holder) is not None
        if not is_sequence or not isinstance(value_of(index), int):
            self.refuse(f"indexing a {type(holder).__name__} by the loop's index")
        if id(holder) not in self.growing:
            return index
        if changing_in(index):
            return index if index >= 0 else self.refuse("indexing a list from its end as it grows")
        source: Any = self.number_of(holder)
        return Changing(("end", source, self.added.get(source, 0) + index), len(holder) + index, self)

    def _split(self, holder: Tensor, index: Any) -> tuple[int, Changing, int | None, Any]:
        """The axis that changes, the position on it, a window's width, and the index into what lies there."""
        entries = list(index) if type(index) is tuple else [index]
        (at, *others) = (at for at, entry in enumerate(entries) if changing_in(entry))
        entry, used = entries[at], list(map(_axes_used, entries))
        if others or type(entry) in (tuple, list) or (type(entry) is slice and entry.step not in (None, 1)):
            self.refuse("an index in which more than one position changes")
        is_from_the_end = any(each is ... for each in entries[:at])
        dim = holder.ndim - sum(used[at:]) if is_from_the_end else sum(used[:at])
        position: Any = entry
        kept: Sequence[slice | None] = []
        width = None
        if type(entry) is slice:
            if not changing_in(entry.start) or entry.stop is None:
                self.refuse("a slice whose length changes")
            position, width = entry.start, value_of(entry.stop - entry.start)
            if not (entry.stop - position == width and position >= 0 and width > 0):
                self.refuse("a slice that is empty or counts from the end")
            width, kept = (None, [None]) if width == 1 else (width, [slice(None)])
        if type(position.value) is bool or not isinstance(position.value, int | np.integer):
            self.refuse("an index that is no integer")
        rest = (*entries[:at], *kept, *entries[at + 1 :])
        is_trivial = all(each is ... or (type(each) is slice and each == slice(None)) for each in rest)
        return dim, position, width, ... if is_trivial else rest

    def _index_tensor(self, holder: Tensor, dim: int, position: Changing) -> Tensor:
        wrapped = computed(_from_the_start, position, holder.shape[dim])
        return self.as_tensor(wrapped, torch.int64, holder.device)[None]

    def _look_up(self, holder: Tensor, dim: int, position: Changing, width: int | None) -> Tensor:
        """In a tensor that the iteration made, and which therefore cannot be an input."""
        index = self._index_tensor(holder, dim, position)
        if width is None:
            found = holder.index_select(dim, index).squeeze(dim)
        else:
            found = holder.index_select(dim, index + torch.arange(width, device=index.device))
        self._looked_up.append((found, torch_private.version(found)))
        return found


def is_special(holder: Any, index: Any) -> bool:
    is_from_the_end = type(index) is int and index < 0 and id(holder) in _local.current.growing
    return is_from_the_end or bool(changing_in(index))


def read(holder: Any, index: Any) -> Any:
    return _local.current.read(holder, index)


def write(holder: Any, index: Any, value: Any) -> None:
    _local.current.write(holder, index, value)


def refuse(what: str) -> None:
    _local.current.refuse(what)


def takes_changing_number(function: Any, args: Sequence[Any]) -> bool:
    if function is len:
        return bool(args) and id(args[0]) in _local.current.growing
    owner = getattr(function, "__self__", None)
    if getattr(function, "__name__", "") == "pow" and any(
        isinstance(each, Tensor) for each in (owner, *args)
    ):
        return False
    is_known = (
        any(function is builtin for builtin in (float, int, round, pow))
        or isinstance(function, np.ufunc)
        or (
            type(function) is type(math.sin)
            and (function.__module__ in ("math", "torch") or isinstance(owner, Tensor))
        )
    )
    return is_known and bool(changing_in(args))


def apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _local.current.apply(function, args, kwargs)


def _element(holder: Any, dim: int | None, position: int, width: int | None) -> Any:
    if dim is not None:
        return holder.select(dim, position) if width is None else holder.narrow(dim, position, width)
    element = holder[position]
    if not isinstance(element, Tensor | tuple):
        _local.current.refuse(f"picking a {type(element).__name__} by the loop's index")
    return tree.map_leaves(lambda leaf: leaf, element)


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Tensor) and entry.dtype == torch.bool:
        return entry.ndim
    return 0 if entry is None or entry is ... or type(entry) is bool else 1


def _from_the_start(position: int, size: int) -> int:
    return operator.index(position) + size * (position < 0)


def _with_values(value: Any) -> Any:
    return type(value)(map(_with_values, value)) if type(value) in (list, tuple) else value_of(value)
