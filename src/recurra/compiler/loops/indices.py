"""Numbers that change with the iteration, such as `t - 1`, as expressions to evaluate at each call."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

# ("position", offset in the period), ("constant", its type, value), ("column", number, index),
# ("item", object, index), ("end", object, offset from a list's length), ("counter", number),
# or (function, *arguments)
Expression = tuple[Any, ...]
NUMBERS = int, float, np.number, np.bool_


class Observer(Protocol):
    def decide(self, number: "Changing") -> bool: ...
    def refuse(self, what: str) -> Any: ...
    def call_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...


class Changing:
    """Stands for such a number in a trial. `value` is what it is in the first iteration of those on trial."""

    __slots__ = "expression", "observer", "value"
    __array_ufunc__ = None

    def __init__(self, expression: Expression, value: Any, observer: Observer) -> None:
        self.expression, self.value, self.observer = expression, value, observer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def __bool__(self) -> bool:
        return self.observer.decide(self)

    def _needs_one_value(self, *_: Any) -> Any:
        return self.observer.refuse("a use of the loop's index that needs one fixed value")

    __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = __getattr__ = _needs_one_value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return changing_in([*args, *(kwargs or {}).values()])[0].observer.call_torch(
            function, args, kwargs or {}
        )


def computed(function: Callable[..., Any], *args: Any) -> Any:
    if not all(type(arg) is Changing or isinstance(arg, NUMBERS) for arg in args):
        return NotImplemented
    expressions = (arg.expression if type(arg) is Changing else ("constant", type(arg), arg) for arg in args)
    return Changing((function, *expressions), function(*map(value_of, args)), changing_in(args)[0].observer)


def value_of(number: Any) -> Any:
    return number.value if type(number) is Changing else number


def changing_in(value: Any) -> list[Changing]:
    """In an index or in arguments."""
    if type(value) is slice:
        value = value.start, value.stop, value.step
    if type(value) in (tuple, list):
        return [found for item in value for found in changing_in(item)]
    return [value] if type(value) is Changing else []


def _define(name: str) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(Changing, f"__{name}__", lambda *args: computed(function, *args))
    if hasattr(int, f"__r{name}__"):
        setattr(Changing, f"__r{name}__", lambda right, left: computed(function, left, right))


for (
    _name
) in "add sub mul truediv floordiv mod pow and or xor lshift rshift neg pos abs lt le gt ge eq ne".split():  # noqa: SIM905
    _define(_name)


class Iterations:
    """The values of expressions over `count` periods of iterations, from the one at `start`."""

    def __init__(
        self, start: int, count: int, period: int, columns: Sequence[Any], objects: Sequence[Any]
    ) -> None:
        self.start, self.count, self.period = start, count, period
        self.columns, self.objects = columns, objects
        self.growth: dict[int, int] = {}  # of each list that the loop appends to, in a period
        self.counters: list[tuple[Any, Any]] = []  # the first value of each, and its increment
        self._known: dict[Expression, Sequence[Any]] = {}

    def values(self, expression: Expression) -> Sequence[Any]:
        if expression not in self._known:
            self._known[expression] = self._evaluate(*expression)
        return self._known[expression][: self.count]

    def _evaluate(self, kind: Any, *parts: Any) -> Sequence[Any]:
        if kind == "position":
            return self._counting(self.start + parts[0], self.period)
        if kind == "end":
            return self._counting(len(self.objects[parts[0]]) + parts[1], self.growth[parts[0]])
        if kind == "constant":
            return [parts[1]] * self.count
        if kind == "counter":
            first, increment = self.counters[parts[0]]
            return list(itertools.accumulate([increment] * (self.count - 1), initial=first))
        if kind not in ("column", "item"):
            return list(map(kind, *map(self.values, parts)))
        holder, index = (self.columns if kind == "column" else self.objects)[parts[0]], self.values(parts[1])
        if type(holder) is range and type(index) is range and index.step > 0 and index.start >= 0:
            return holder[index.start : index.stop : index.step]
        found = list(map(holder.__getitem__, index))
        if not all(issubclass(each, NUMBERS) for each in set(map(type, found))):
            raise TypeError("a list that holds more than numbers")
        return found

    def _counting(self, first: int, step: int) -> range:
        return range(first, first + self.count * step, step)
