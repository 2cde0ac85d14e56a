"""The names that rewritten code uses. The watcher follows the Python here, as it would the plain syntax."""

from collections.abc import Callable
from typing import Any

from recurra.compiler.loops import speculation
from recurra.compiler.loops.following import call
from recurra.compiler.loops.items import lazily
from recurra.compiler.loops.iterating import loop
from recurra.compiler.loops.speculation import refuse

__all__ = ["at", "call", "loop", "over", "refuse", "with_numbers"]


class at:
    """`at(x)[i]` is `x[i]`, also where `i` changes with the iteration."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __getitem__(self, index: Any) -> Any:
        if speculation.is_special(self.holder, index):
            return speculation.read(self.holder, index)
        return self.holder[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if speculation.is_special(self.holder, index):
            speculation.write(self.holder, index, value)
        else:
            self.holder[index] = value

    def __delitem__(self, index: Any) -> None:
        del self.holder[index]


def with_numbers(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if speculation.takes_changing_number(function, args):
        return speculation.apply(function, args, kwargs)
    return function(*args, **kwargs)


def over(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a call in a `for` statement's head, such as `zip(...)` or `x.unbind(1)`."""
    return lambda *args, **kwargs: lazily(function, args, kwargs, call(function))
