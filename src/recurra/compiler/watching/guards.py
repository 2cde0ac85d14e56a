"""The values that a step read from outside itself, as a function that checks them at a later call.

Each value is known by the expression that reaches it from the step, so a new closure over new tensors passes
the same check. Numbers must be equal, classes and modules the same, and tensors of the same form.
"""

import enum
import functools
import operator
import re
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.compiler import torch_private
from recurra.compiler.errors import is_library_module

MISSING = object()
_BY_VALUE = (int, float, complex, str, bytes, range, np.generic, np.dtype, torch.device)
_BY_IDENTITY = (
    *(type(None), type(...), type(NotImplemented), bool, type, enum.Enum, re.Pattern, np.ufunc),
    *(types.ModuleType, types.CodeType, types.UnionType, types.GenericAlias),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, property, staticmethod, classmethod),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_FORM = operator.attrgetter("shape", "dtype", "device", "requires_grad", "layout")

Check = Callable[..., tuple[list[Any], list[Any], dict[str, Callable[[], bool]]] | None]


def is_fixed(value: Any) -> bool:
    """Whether only this very object will do."""
    if type(value) is types.BuiltinFunctionType:
        return is_free_function(value)
    if type(value) is types.FunctionType:  # nobody edits these in place, as a notebook does the user's
        return (
            not value.__closure__ and is_library_module(value.__globals__) and "<" not in value.__qualname__
        )
    return issubclass(type(value), _BY_IDENTITY) or type(value) is object


def is_free_function(function: Any) -> bool:
    """Of native ones. pybind11 binds its plain functions to a record of its own."""
    owner = function.__self__
    return isinstance(owner, types.ModuleType | None) or type(owner).__name__.startswith(
        ("PyCapsule", "pybind11")
    )


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, torch.Size, frozenset):
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return (issubclass(kind, _BY_VALUE) and not kind.__dictoffset__) or is_fixed(value)


def same(first: Any, second: Any) -> bool:
    """Stricter than `==`, for which 1 is 1.0 and 0.0 is -0.0."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        pairs = first, second
        return len(first) == len(second) and (all(map(operator.is_, *pairs)) or all(map(same, *pairs)))
    if isinstance(first, float | complex | np.generic | slice):
        return repr(first) == repr(second)
    return isinstance(first, (*_BY_VALUE, frozenset, types.MethodType)) and bool(first == second)


class Guards:
    def __init__(self) -> None:
        self.objects: list[Any] = []  # held, so that their ids stay theirs
        self.section: str | None = None  # what is read under a name can be checked again later
        self._names: dict[int, str] = {}
        self._constants: dict[str, Any] = {"MISSING": MISSING, "same": same, "form_of": _FORM}
        self._lines: dict[
            str, tuple[str, bool]
        ] = {}  # by expression; each with whether it compares a quantity
        self._formed: set[int] = set()
        self._absent: dict[str, set[str]] = {}  # by dictionary, the names that it must not have
        self._expressions: set[str] = set()
        self._sections: dict[str, dict[str, None]] = {}

    def is_outside(self, value: Any) -> bool:
        return id(value) in self._names or isinstance(value, type | types.ModuleType)

    def name(self, value: Any) -> str:
        """The variable that holds an outside object. Anything else becomes a constant."""
        if type(value) is str:
            return repr(value)
        if id(value) not in self._names:
            self._names[id(value)] = self._constant(value)
        return self._names[id(value)]

    def expression_of(self, value: Any) -> str | None:
        """None for an object that the step made."""
        if type(value) is tuple and not self.is_outside(value):
            items = list(map(self.expression_of, value))
            return None if None in items else f"({''.join(f'{item},' for item in items)})"
        if type(value) in (str, int, bool):
            return repr(value)
        return self.name(value) if self.is_outside(value) or is_constant(value) else None

    def add(self, expression: str, value: Any) -> bool:
        """Notes that `expression` gave `value`. True if that is an outside object not seen before."""
        if self.section:
            self._sections.setdefault(self.section, {})[expression] = None
        if expression in self._expressions:
            return False
        self._expressions.add(expression)
        if value is True or value is False or value is None:
            self._require(f"({expression}) is {value}")
        elif type(value) is int and expression.startswith("len("):
            self._require(f"{expression} == {value}", True)
        elif is_constant(value) and not is_fixed(value):
            name = self._constant(value)
            self._require(
                f"(v := {expression}) is {name} or same(v, {name})", type(value) is not str, expression
            )
        elif is_fixed(value) or id(value) in self._names:
            self._require(f"{expression} is {self.name(value)}")
        else:
            self._add_object(expression, value)
            return True
        return False

    def require_only_type(self, expression: str, kind: type) -> None:
        self._require(f"type({expression}) is {self.name(kind)}", False, expression)

    def require_form(self, tensor: Tensor) -> None:
        """A tensor that is only passed along, or indexed by a loop, may have another shape next time."""
        if id(tensor) in self._names:
            self._formed.add(id(tensor))

    def allow_any_form(self, tensor: Tensor) -> None:
        self._formed.discard(id(tensor))

    def add_absent(self, holder: Any, key: Any) -> None:
        if type(key) is str and not self.section:
            self._absent.setdefault(self.name(holder), set()).add(key)
        else:
            self.add(f"{self.expression_of(key)} in {self.name(holder)}", False)

    def compile(self, parameters: str, *wanted: Sequence[Any], quantities: bool = True) -> Check:
        """A function that returns None if a guard fails, and otherwise that call's `wanted` objects.

        With those comes a function for each section, which tells whether its values are still the same.
        Without `quantities`, numbers, lengths and shapes may differ.
        """
        for name, keys in self._absent.items():
            self._require(" and ".join(f"{key!r} not in {name}" for key in sorted(keys)))
        if dense := [each for each in self.objects if id(each) in self._formed and _is_dense(each)]:
            listed = ", ".join(map(self.name, dense))
            self._require(f"{self._constant(torch_private.form_check(dense))}({listed})", True)
        lines = [line for line, is_quantity in self._lines.values() if quantities or not is_quantity]
        sections = ", ".join(
            f"{name!r}: unchanged(lambda: ({''.join(f'{expression},' for expression in read)}))"
            for name, read in self._sections.items()
        )
        lists = "".join(f"[{', '.join(map(self.name, group))}], " for group in wanted)
        lines.append(f"return {lists}{{{sections}}}")
        return _function(parameters, lines, self._constants | {"unchanged": _unchanged})

    def compile_sizes(self, parameters: str) -> Callable[..., Any]:
        """A function that gives the shapes of the tensors, by which a likely recording is found.

        It is only compiled if it is called, and returns None if the objects differ in more than quantities.
        """
        tensors = (each for each in self.objects if id(each) in self._formed)
        lines = [line for line, is_quantity in self._lines.values() if not is_quantity]
        lines.append(f"return ({''.join(f'{self.name(tensor)}.shape,' for tensor in tensors)})")
        make = functools.cache(functools.partial(_function, parameters, lines, dict(self._constants)))
        return lambda *args: make()(*args)

    def require_distinct(self, objects: Iterable[Any]) -> None:
        names = [self._names[id(value)] for value in objects]
        if len(names) > 1:
            self._require(f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}")

    def _add_object(self, expression: str, value: Any) -> None:
        name = self._names[id(value)] = f"v{len(self.objects)}"
        self.objects.append(value)
        self._require(f"type({name} := {expression}) is {self.name(type(value))}")
        if isinstance(value, Tensor) and not _is_dense(value):
            self._require(f"form_of({name}) == {self._constant(_FORM(value))}", True)

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _require(self, condition: str, is_quantity: bool = False, expression: str = "") -> None:
        self._lines[expression or condition] = f"if not ({condition}): return None", is_quantity


def _function(parameters: str, lines: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    body = "\n".join(f"  {line}" for line in lines)
    exec(_compiled(f"def check({parameters}):\n try:\n{body}\n except Exception: return None"), scope)
    return scope.pop("check")


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> types.CodeType:
    """Values lie in the scope, so other shapes and numbers give the same source."""
    return compile(source, "<guards>", "exec")


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and torch_private.has_plain_memory(value) and not value.is_nested


def _unchanged(read: Callable[[], tuple[Any, ...]]) -> Callable[[], bool]:
    before = read()

    def is_unchanged() -> bool:
        try:
            return same(read(), before)
        except (LookupError, AttributeError):
            return False

    return is_unchanged
