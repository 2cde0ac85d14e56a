"""The operands of the instruction that a traced frame is about to execute.

CPython has no interface for them, so they are read from the frame's memory. `is_readable` proves the layout
on plain addresses before any of them is taken for an object.
"""

import _ctypes
import ctypes
import dis
import functools
import itertools
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any

NULL = object()  # an empty place on the stack
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TAGS = 3  # the low bits of a reference; with both set it is a plain integer


def operands(frame: FrameType, count: int) -> list[Any]:
    """The top of the stack, the last pushed last."""
    return list(map(_object_at, _top_addresses(frame, count)))


def local(frame: FrameType, number: int) -> Any:
    """A variable by its number in the bytecode. One that a closure shares is its cell."""
    return _object_at(_word(_interpreter_frame(frame) + (_offsets()[0] + number) * _WORD))


def function_of(frame: FrameType) -> FunctionType:
    return _object_at(_word(_interpreter_frame(frame) + _offsets()[1] * _WORD))


@functools.cache
def is_readable() -> bool:
    first, second, seen = [0], [1], []

    def compare() -> bool:
        return first == second

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        frame.f_trace, frame.f_trace_opcodes = trace, True
        if event == "opcode" and frame.f_code is compare.__code__:
            seen.append([address & ~_TAGS for address in _top_addresses(frame, 2)])
        return trace

    def run() -> None:
        previous = sys.gettrace()
        start_tracing(trace)
        try:
            compare()
        finally:
            sys.settrace(previous)

    try:
        _offsets()
    except ValueError:
        return False
    sys.call_tracing(run, ())
    return [id(first), id(second)] in seen


def start_tracing(trace: Any) -> None:
    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no instructions unless some frame asked before
    sys.settrace(trace)


@functools.cache
def _offsets() -> tuple[int, int]:
    """In words, of a frame's first variable and of its function."""

    def probe(marker: object) -> tuple[int, int]:
        start = _interpreter_frame(sys._getframe())
        words = [_word(start + at * _WORD) & ~_TAGS for at in range(14)]
        return words.index(id(marker)), words.index(id(probe))

    if sys.implementation.name != "cpython":
        raise ValueError(sys.implementation.name)
    return probe(object())


def _top_addresses(frame: FrameType, count: int) -> list[int]:
    start = _interpreter_frame(frame)
    variables = start + _offsets()[0] * _WORD
    if sys.version_info >= (3, 14):
        top = _word(variables - 8 - _WORD)
    elif sys.version_info >= (3, 12):  # these do not store the depth before they trace an instruction
        top = variables + _depths(frame.f_code)[frame.f_lasti] * _WORD
    else:
        top = variables + ctypes.c_int.from_address(variables - 8).value * _WORD
    is_inside = variables <= top <= variables + frame.__sizeof__()
    return (ctypes.c_size_t * count).from_address(top - count * _WORD)[:] if is_inside else []


@functools.lru_cache(maxsize=4096)
def _depths(code: CodeType) -> dict[int, int]:
    """By offset, the places that the variables and the stack take before each instruction."""
    listed = list(dis.get_instructions(code))
    following = {before.offset: after.offset for before, after in itertools.pairwise(listed)}
    instructions, depths = {each.offset: each for each in listed}, {}
    base = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    waiting = [(0, base), *((each.target, base + each.depth + each.lasti + 1) for each in handlers)]
    while waiting:
        offset, depth = waiting.pop()
        if offset in depths:
            continue
        depths[offset], each = depth, instructions[offset]
        if each.opcode in dis.hasjrel:
            waiting.append((each.argval, depth + dis.stack_effect(each.opcode, each.arg, jump=True)))
        if each.opname == "RETURN_GENERATOR":  # it resumes with the value that is sent
            waiting.append((following[offset], depth + 1))
        elif not each.opname.startswith(("RETURN_", "RERAISE", "RAISE_", "JUMP_")):
            waiting.append((following[offset], depth + dis.stack_effect(each.opcode, each.arg, jump=False)))
    return depths


def _interpreter_frame(frame: FrameType) -> int:
    return _word(id(frame) + object.__basicsize__ + _WORD)


def _word(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _object_at(reference: int) -> Any:
    if reference & _TAGS == _TAGS or not reference & ~_TAGS:
        return NULL
    return _ctypes.PyObj_FromPtr(reference & ~_TAGS)
