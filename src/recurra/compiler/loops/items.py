"""What a loop iterates over, in a form whose length and any one item are known beforehand."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_SEQUENCES = range, list, tuple, np.ndarray
_MAX_LENGTH = 2**24  # a longer range only bounds a loop that ends in another way


class Items:
    """`form` is a column's number, `Slices`, `Reversed` or a list of forms, which makes a tuple."""

    def __init__(self, form: Any, columns: list[Any], plain: Callable[[], Iterable[Any]]) -> None:
        self.form, self.columns, self._plain = form, columns, plain

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plain())

    def __len__(self) -> int:
        return _length(self.form, self.columns)

    def at(self, position: Any, read: Callable[[int, Any], Any] | None = None) -> Any:
        """`read(column, index)` stands for indexing."""
        return _item(self.form, position, read or (lambda number, index: self.columns[number][index]))

    def after(self, done: int) -> Iterator[Any]:
        if not done or len(self) - done > 2:
            yield from islice(self, done, None)
        else:  # without unbinding a whole tensor
            while done < len(self):
                yield self.at(done)
                done += 1


class Slices(NamedTuple):
    column: int
    dim: int
    width: int | None  # None drops the axis


class Reversed(NamedTuple):
    positions: int  # a column that counts down
    inner: Any


def items_of(iterable: Any) -> Items | None:
    kind = type(iterable)
    if kind is Items:
        return iterable
    if kind in (Tensor, torch.nn.Parameter) and iterable.ndim:
        return Items(Slices(0, 0, None), [iterable], iterable.__iter__)
    if kind is range and iterable[_MAX_LENGTH:]:
        return None
    if kind in _SEQUENCES and (kind is not np.ndarray or iterable.ndim == 1):
        is_data = not len(iterable) or isinstance(iterable[0], Tensor | tuple | int | float | np.number)
        return Items(0, [iterable], iterable.__iter__) if is_data else None
    return None


def lazily(function: Any, args: Sequence[Any], kwargs: dict[str, Any], followed: Any) -> Any:
    """The call's `Items` if it has any, and else its result."""

    def plain() -> Any:
        if function is reversed:  # it needs a sequence
            return function(*(tuple(arg) if type(arg) is Items else arg for arg in args), **kwargs)
        return followed(
            *(
                iter(arg) if type(arg) is Items and function in (zip, enumerate) else _real(arg)
                for arg in args
            ),
            **kwargs,
        )

    try:
        found = _form_of(function, args, kwargs)
    except (TypeError, IndexError):  # the real call raises its own
        found = None
    return Items(*found, plain) if found else plain()


def _real(value: Any) -> Any:
    return value._plain() if type(value) is Items else value


def _form_of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[Any]] | None:
    owner = getattr(function, "__self__", None)
    if type(owner) in (Tensor, torch.nn.Parameter):
        return _form_of(getattr(torch, function.__name__), (owner, *args), kwargs)
    if function is torch.unbind or function is torch.split:
        return (
            _slices(*args, **kwargs)
            if function is torch.split
            else _slices(args[0], None, *args[1:], **kwargs)
        )
    if not any(function is known for known in (zip, enumerate, reversed)):
        return None
    parts = list(map(items_of, args if function is zip else args[:1]))
    columns: list[Any] = []
    forms, lengths = [], []
    for part in parts:
        if part is None:
            return None
        forms.append(_moved(part.form, len(columns)))
        lengths.append(len(part))
        columns += part.columns
    if function is zip:
        return (forms, columns) if forms and (len(set(lengths)) == 1 or not kwargs) else None
    if function is reversed:
        is_sequence = not isinstance(forms[0], list | Reversed) and not isinstance(args[0], Tensor)  # a copy
        return (
            (Reversed(len(columns), forms[0]), [*columns, range(lengths[0])[::-1]]) if is_sequence else None
        )
    start = operator.index(*args[1:], *kwargs.values()) if len(args) > 1 or kwargs else 0
    return [len(columns), forms[0]], [*columns, range(start, start + 2**60)]


def _slices(tensor: Any, width: Any, dim: int = 0) -> tuple[Any, list[Any]] | None:
    is_even = width is None or (type(width) is int and width > 0)
    if type(tensor) not in (Tensor, torch.nn.Parameter) or not is_even or not tensor.shape[dim]:
        return None
    return Slices(0, dim % tensor.ndim, width), [tensor]


def _moved(form: Any, by: int) -> Any:
    if isinstance(form, Slices):
        return form._replace(column=form.column + by)
    if isinstance(form, Reversed):
        return Reversed(form.positions + by, _moved(form.inner, by))
    return [_moved(each, by) for each in form] if isinstance(form, list) else form + by


def _length(form: Any, columns: list[Any]) -> int:
    if isinstance(form, Slices):
        return -(-columns[form.column].shape[form.dim] // (form.width or 1))
    if isinstance(form, list):
        return min(_length(each, columns) for each in form)
    return len(columns[form.positions if isinstance(form, Reversed) else form])


def _item(form: Any, position: Any, read: Callable[[int, Any], Any]) -> Any:
    if isinstance(form, Slices):
        width = form.width
        index = position if width is None else slice(position * width, position * width + width)
        return read(form.column, (*[slice(None)] * form.dim, index))
    if isinstance(form, Reversed):
        return _item(form.inner, read(form.positions, position), read)
    return (
        tuple(_item(each, position, read) for each in form)
        if isinstance(form, list)
        else read(form, position)
    )
