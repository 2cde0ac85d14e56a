"""A function's syntax tree, and code made from a tree that can take that function's place."""

import __future__

import ast
import copy
import dis
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

RUNTIME = "_recurra_"  # the one free variable that rewritten code adds
_SAME_WORK = {"LOAD_METHOD": "LOAD_ATTR"}  # Python compiles a call on an imported module in another way


class Definition(NamedTuple):
    node: ast.FunctionDef | ast.Lambda
    class_name: str  # which private names are mangled with


def definition_of(function: FunctionType) -> Definition | None:
    """A copy to edit. None without source, or if the source is no longer that of the running code."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node, class_name in _definitions(text).get((code.co_name, code.co_firstlineno), ()):
        found = Definition(copy.deepcopy(node), class_name)
        if _work_of(compiled(found, code)) == _work_of(code):
            return found
    return None


def compiled(definition: Definition, like: CodeType) -> CodeType:
    """Inside a class in a function, which give it the free variables and the private names of `like`."""
    names = ", ".join([RUNTIME, *(name for name in like.co_freevars if name not in ("__class__", RUNTIME))])
    module: Any = ast.parse(f"def outer({names}):\n class {definition.class_name}: pass")
    node = definition.node
    module.body[0].body[0].body = [
        ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    ]
    if definition.class_name not in like.co_freevars:
        module.body[0].body.insert(0, ast.Global([definition.class_name]))
    flags = like.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), like.co_filename, "exec", flags, dont_inherit=True)
    for _ in range(3):
        code = [inner for inner in code.co_consts if isinstance(inner, CodeType)][-1]
    return _renamed(code, code.co_qualname, like.co_qualname)


@functools.lru_cache(maxsize=64)
def _definitions(text: str) -> dict[tuple[str, int], list[tuple[Any, str]]]:
    """By name and first line, each with the class that it lies in."""
    found: dict[tuple[str, int], list[tuple[Any, str]]] = {}
    waiting: list[tuple[ast.AST, str]] = [(ast.parse(text), "_")]
    while waiting:
        node, class_name = waiting.pop()
        if isinstance(node, ast.FunctionDef):
            line = (node.decorator_list[0] if node.decorator_list else node).lineno
            found.setdefault((node.name, line), []).append((node, class_name))
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append((node, class_name))
        inside = node.name if isinstance(node, ast.ClassDef) else class_name
        waiting += ((child, inside) for child in ast.iter_child_nodes(node))
    return found


def _work_of(code: CodeType) -> list[Any]:
    return [code.co_varnames, code.co_argcount, *_steps(code)]


def _steps(code: CodeType) -> Iterator[Any]:
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield _work_of(each.argval)
        elif each.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            argument = code.co_consts[each.arg or 0] if each.opname == "KW_NAMES" else each.argval
            is_ordered = each.opcode not in dis.hasjrel and not isinstance(argument, frozenset)
            yield _SAME_WORK.get(each.opname, each.opname), repr(argument) if is_ordered else None


def _renamed(code: CodeType, old: str, new: str) -> CodeType:
    constants = tuple(
        _renamed(each, old, new) if isinstance(each, CodeType) else each for each in code.co_consts
    )
    return code.replace(co_qualname=code.co_qualname.replace(old, new, 1), co_consts=constants)
