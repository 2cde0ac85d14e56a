"""What each bytecode instruction does to objects, for the versions of Python from 3.11 on."""

import dis
import functools
import re
import types
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from recurra.compiler.errors import CompileError, is_library, users_line
from recurra.compiler.watching import frames
from recurra.compiler.watching.accesses import base_of, side_effect
from recurra.compiler.watching.calls import Calls
from recurra.compiler.watching.frames import NULL, operands
from recurra.compiler.watching.guards import MISSING

# These only move references about, or leave the work to Python code that is followed in its turn.
_INERT = re.compile(
    r"(LOAD|STORE|DELETE)_FAST.*|LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|CLOSURE|ASSERTION_ERROR)|BUILD_.*"
    r"|POP_(TOP|ITER|EXCEPT)|PUSH_.*|COPY.*|SWAP|NOP|NOT_TAKEN|RESUME|CACHE|JUMP_(FOR|BACK)WARD.*|.*_NONE"
    r"|RETURN_.*|YIELD_VALUE|SEND|END_.*|FOR_ITER|MAKE_.*|SET_FUNCTION_ATTRIBUTE|KW_NAMES|PRECALL|LIST_APPEND"
    r"|LIST_TO_TUPLE|SET_ADD|MAP_ADD|RAISE_VARARGS|RERAISE|CHECK_EXC_MATCH|WITH_EXCEPT_START|CLEANUP_THROW"
    r"|IMPORT_NAME|MATCH_(SEQUENCE|MAPPING)"
)
_USES = {  # so many operands go to native code
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX", "BEFORE_WITH"), 1),
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE", "DICT_UPDATE", "LOAD_SPECIAL", "CALL_INTRINSIC_1"), 1),
    **dict.fromkeys(
        ("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT", "CONVERT_VALUE", "FORMAT_SIMPLE"), 1
    ),
    **{"FORMAT_WITH_SPEC": 2, "MATCH_KEYS": 2, "BINARY_SLICE": 3},
}


class Instruction(NamedTuple):
    """`follow` returns true if what a Python callee returns goes straight back to the frame."""

    follow: Callable[[Calls, FrameType, "Instruction"], bool | None]
    number: int
    value: Any
    keywords: tuple[str, ...] = ()


@functools.lru_cache(maxsize=4096)
def instructions_of(code: types.CodeType) -> dict[int, Instruction]:
    """By offset, without the inert ones."""
    found, prefixes, keywords = {}, [], ()
    for each in dis.get_instructions(code):
        name, number = each.opname, each.arg or 0
        prefixes.append(each.offset)
        if name == "EXTENDED_ARG":  # Python 3.11 reports it in place of its instruction
            continue
        keywords = code.co_consts[number] if name == "KW_NAMES" else keywords
        if name == "BINARY_OP":
            found[prefixes[0]] = Instruction(
                _subscript if each.argrepr == "[]" else _operate, 2, each.argrepr
            )
        elif name in _USES or name == "FORMAT_VALUE":
            found[prefixes[0]] = Instruction(_use, _USES.get(name, 1 + bool(number & 4)), None)
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            found[prefixes[0]] = Instruction(_store_item, 3 + (name == "STORE_SLICE"), None)
        elif name in _RULES:
            found[prefixes[0]] = Instruction(_RULES[name], number, each.argval, keywords)
        elif re.fullmatch(r".*IF_(TRUE|FALSE).*|TO_BOOL|UNARY_NOT|GET_LEN", name):
            found[prefixes[0]] = Instruction(_test, 1, None)
        elif not _INERT.fullmatch(name):
            found[prefixes[0]] = Instruction(_unknown, 0, name)
        prefixes, keywords = [], () if name == "CALL" else keywords
    return found


def _use(calls: Calls, frame: FrameType, at: Instruction) -> None:
    calls.accesses.use(*operands(frame, at.number))


def _test(calls: Calls, frame: FrameType, _: Instruction) -> None:
    (value,) = operands(frame, 1)
    if base_of(value) or hasattr(type(value), "__len__") or hasattr(type(value), "__bool__"):
        calls.accesses.test_truth(value)


def _compare(calls: Calls, frame: FrameType, _: Instruction) -> None:
    pair = operands(frame, 2)
    if all(isinstance(value, types.SimpleNamespace) for value in pair):
        calls.accesses.use(*map(calls.accesses.attributes_of, pair))
    calls.accesses.use(*pair)


def _identify(calls: Calls, frame: FrameType, _: Instruction) -> None:
    """`h is init` holds in the first step alone. Torch asks such things only to pick a faster way."""
    accesses, pair = calls.accesses, operands(frame, 2)
    for argument, other in (pair, pair[::-1]):
        is_known = id(other) in accesses.arguments or accesses.guards.is_outside(other)
        if (
            isinstance(other, Tensor)
            and is_known
            and id(argument) in accesses.arguments
            and not is_library(frame)
        ):
            raise side_effect(f"asks whether its argument is {accesses.label(other)}", "Pass a flag in xs.")


def _operate(calls: Calls, frame: FrameType, at: Instruction) -> None:
    left, right = operands(frame, 2)
    if at.value == "+=" and calls.accesses.guards.is_outside(left) and calls.appends(left, "extend", [right]):
        return
    is_mutable = base_of(left) and not isinstance(left, tuple | frozenset)
    if at.value.endswith("=") and is_mutable and calls.accesses.guards.is_outside(left):
        raise side_effect(f"changes {calls.accesses.label(left)} with {at.value}")
    calls.accesses.use(left, right)


def _is_python(calls: Calls, owner: Any, method: str) -> bool:
    return not isinstance(owner, Tensor) and isinstance(
        calls.accesses.look_up(type(owner).__mro__, method), types.FunctionType
    )


def _subscript(calls: Calls, frame: FrameType, _: Instruction) -> bool:
    holder, key = operands(frame, 2)
    if _is_python(calls, holder, "__getitem__") or isinstance(holder, type):
        return True
    if base_of(holder):
        calls.read_item(holder, key, fills=True)
    else:
        calls.accesses.use(holder, key)
    return True


def _contains(calls: Calls, frame: FrameType, _: Instruction) -> None:
    key, holder = operands(frame, 2)
    if _is_python(calls, holder, "__contains__"):
        return
    if isinstance(holder, dict | types.MappingProxyType):
        calls.accesses.test_key(holder, key)
    elif base_of(holder) in (set, frozenset) and not calls.accesses.guards.is_outside(holder):
        return
    else:
        calls.accesses.use(holder, key)


def _store_item(calls: Calls, frame: FrameType, at: Instruction) -> None:
    value, holder, key, *end = operands(frame, at.number)
    key = slice(key, *end) if end else key
    if _is_python(calls, holder, "__setitem__"):
        return
    if not isinstance(holder, Tensor):
        calls.accesses.write_item(holder, key)
    if not base_of(holder) or isinstance(key, slice):
        calls.accesses.use(key, value)


def _delete_item(calls: Calls, frame: FrameType, _: Instruction) -> None:
    holder, key = operands(frame, 2)
    if isinstance(holder, dict):
        calls.accesses.read_item(holder, key)
    if not _is_python(calls, holder, "__delitem__"):
        calls.accesses.write_item(holder, key if isinstance(holder, dict) else slice(None))


def _delete_attribute(calls: Calls, frame: FrameType, at: Instruction) -> None:
    (owner,) = operands(frame, 1)
    calls.accesses.read_attribute(owner, at.value)
    calls.assign(owner, at.value, "__delattr__")


def _load_global(calls: Calls, frame: FrameType, at: Instruction) -> None:
    if at.value not in frame.f_globals and is_library(frame):
        return  # a built-in, which nobody replaces there
    for scope in (frame.f_globals, frame.f_builtins):
        calls.accesses.guards.name(scope)
        if calls.accesses.read_item(scope, at.value) is not MISSING:
            return


def _store_global(calls: Calls, frame: FrameType, at: Instruction) -> None:
    calls.accesses.guards.name(frame.f_globals)
    calls.accesses.write_item(frame.f_globals, at.value)


def _load_attribute(calls: Calls, frame: FrameType, at: Instruction) -> bool:
    calls.accesses.read_attribute(operands(frame, 1)[0], at.value)
    return True


def _load_inherited(calls: Calls, frame: FrameType, at: Instruction) -> bool:
    calls.accesses.read_attribute(super(*operands(frame, 2)), at.value)
    return True


def _call(calls: Calls, stack: list[Any], keywords: tuple[str, ...]) -> bool:
    function, *args = (value for value in stack if value is not NULL)
    split = len(args) - len(keywords)
    return calls.call(function, args[:split], dict(zip(keywords, args[split:], strict=True)))


def _call_with_keywords(calls: Calls, frame: FrameType, at: Instruction) -> bool:
    *stack, keywords = operands(frame, at.number + 3)
    return _call(calls, stack, keywords)


def _call_with_stars(calls: Calls, frame: FrameType, at: Instruction) -> bool:
    has_mapping = at.value is None or at.number & 1  # from Python 3.14 on, it always has a place
    function, args, *mapping = (v for v in operands(frame, 3 + bool(has_mapping)) if v is not NULL)
    if not base_of(args):  # an iterator, which cannot be looked into
        calls.accesses.use(args, *([] if isinstance(function, types.FunctionType) else [function]))
        return False
    kwargs = mapping[0] if mapping else {}
    calls.accesses.contents(kwargs)
    return calls.call(function, calls.accesses.contents(args), kwargs)


def _merge(calls: Calls, frame: FrameType, _: Instruction) -> None:
    (mapping,) = operands(frame, 1)
    calls.accesses.contents(mapping) if base_of(mapping) else None


def _match_class(calls: Calls, frame: FrameType, at: Instruction) -> None:
    subject, kind, names = operands(frame, 3)
    for name in (*getattr(kind, "__match_args__", ())[: at.number], *names):
        calls.accesses.read_attribute(subject, name)


def _unknown(_: Calls, __: FrameType, at: Instruction) -> None:
    raise CompileError(f"the Python instruction {at.value}", place=users_line())


_RULES: dict[str, Callable[[Calls, FrameType, Instruction], bool | None]] = {
    "LOAD_GLOBAL": _load_global,
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), _store_global),
    "LOAD_DEREF": lambda calls, frame, at: calls.accesses.read_cell(frames.local(frame, at.number), at.value),
    **dict.fromkeys(
        ("STORE_DEREF", "DELETE_DEREF"),
        lambda calls, frame, at: calls.accesses.write_cell(frames.local(frame, at.number), at.value),
    ),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), _load_attribute),
    "LOAD_SUPER_ATTR": _load_inherited,
    "STORE_ATTR": lambda calls, frame, at: calls.assign(operands(frame, 1)[0], at.value),
    "DELETE_ATTR": _delete_attribute,
    "BINARY_SUBSCR": _subscript,
    "COMPARE_OP": _compare,
    "IS_OP": _identify,
    "CONTAINS_OP": _contains,
    "DELETE_SUBSCR": _delete_item,
    "DICT_MERGE": _merge,
    "MATCH_CLASS": _match_class,
    "CALL": lambda calls, frame, at: _call(calls, operands(frame, at.number + 2), at.keywords),
    "CALL_KW": _call_with_keywords,
    "CALL_FUNCTION_EX": _call_with_stars,
}
