"""Rewrites a function so that its calls are followed and its loops can skip the iterations that a kernel ran.

    for t in range(T):            def _recurra_body(_recurra_item):
        h = cell(x[t], h)             nonlocal t, h
                                      t = _recurra_item
                                      h = cell(_recurra_.at(x)[t], h)
                                  for t in _recurra_.loop(_recurra_body, range(T), dead):
                                      h = _recurra_.call(cell)(x[t], h)

Every real iteration runs the loop's own body. The copy only ever runs on trial.
"""

import ast
import copy
from collections import Counter
from collections.abc import Iterator
from types import CodeType
from typing import Any

from recurra.compiler.loops.source import RUNTIME, Definition

BODY = "_recurra_body"
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef
_ITERABLES = frozenset({"zip", "enumerate", "reversed", "unbind", "split"})
_TAKE_NUMBERS = frozenset(
    "len float int round pow tensor as_tensor full full_like new_full new_tensor select narrow "  # noqa: SIM905
    "sin cos tan tanh exp log log1p log2 sqrt floor ceil".split()
)
_NEEDS_EACH_GRADIENT = frozenset({"retain_grad", "register_hook"})


def rewrite(definition: Definition, code: CodeType, *, loops: bool) -> None:
    node = definition.node
    rewriter = _Function(node, code, loops)
    if isinstance(node, ast.Lambda):
        node.body = rewriter.visit(node.body)
    else:
        node.body = rewriter.visit(ast.Module(node.body, [])).body


class _OneScope(ast.NodeTransformer):
    """An inner function is rewritten when it is called, if ever."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, _SCOPES) else super().visit(node)


class _Function(_OneScope):
    def __init__(self, function: ast.FunctionDef | ast.Lambda, code: CodeType, loops: bool) -> None:
        self.code, self.loops, self.depth = code, loops, 0
        self.reads = _reads(function)
        inside = list(_walk(function.body))
        self.globals = {name for node in inside if isinstance(node, ast.Global) for name in node.names}
        self.looks_at_gradients = any(map(_looks_at_gradients, ast.walk(function)))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _name_of(node.func) != "super":
            node.func = _runtime("call", node.func)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        return node

    def visit_For(self, node: ast.For) -> Any:
        if not self.loops:
            return self.generic_visit(node)
        assigned = sorted(_assigned([node.target, *node.body]) - self.globals)
        body, outside = self._trial_body(node, assigned), self.reads - _reads(ast.Module(node.body, []))
        dead = [
            name for name in assigned if not (self.depth or outside[name] or name in self.code.co_freevars)
        ]
        iterable, node.iter = self._iterable(node.iter), ast.Constant(None)
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        node.iter = _runtime("loop", ast.Name(BODY, ast.Load()), iterable, ast.Constant(tuple(dead)))  # type: ignore[arg-type]
        ast.copy_location(node.iter, iterable)
        declared = [f"{name}: object" for name in assigned if name not in self.code.co_freevars]
        return [*(_statement(text, node) for text in declared), body, node]

    def _trial_body(self, loop: ast.For, assigned: list[str]) -> ast.stmt:
        function: Any = _statement(f"def {BODY}(_recurra_item): pass", loop)
        lines = [
            f"{word} {', '.join(names)}"
            for word, names in (("nonlocal", assigned), ("global", self.globals))
            if names
        ]
        if self.looks_at_gradients:  # the steps' results are no longer nodes of their own
            lines.append(f"{RUNTIME}.refuse('a loop in a function that asks for gradients or hooks them')")
        target = ast.copy_location(ast.Assign([loop.target], ast.Name("_recurra_item", ast.Load())), loop)
        first = self.code.co_varnames[0] if self.code.co_argcount else None
        body = _TrialBody(first).visit(ast.Module(copy.deepcopy([target, *loop.body]), [])).body
        function.body = [*(_statement(line, loop) for line in lines), *body]
        return function

    def _iterable(self, node: ast.expr) -> ast.expr:
        if not (isinstance(node, ast.Call) and _name_of(node.func) in _ITERABLES):
            return self.visit(node)
        node.func = _runtime("over", self.visit(node.func))
        takes_iterables = _name_of(node.func.args[0]) not in ("unbind", "split")
        node.args = [self._iterable(arg) if takes_iterables else self.visit(arg) for arg in node.args]
        return node


class _TrialBody(_OneScope):
    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter, self.depth = first_parameter, 0

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _runtime("at", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if _name_of(node.func) == "super" and not node.args and self.first_parameter:
            node.args = [ast.Name(name, ast.Load()) for name in ("__class__", self.first_parameter)]
        elif _name_of(node.func) in _TAKE_NUMBERS:
            node.func, node.args = _runtime_name("with_numbers", node), [node.func, *node.args]
        return node

    def visit_For(self, node: ast.For | ast.While) -> ast.AST:
        otherwise, node.orelse = ast.Module(node.orelse, []), []
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        node.orelse = self.visit(otherwise).body
        return node

    visit_While = visit_For

    def visit_Continue(self, node: ast.stmt) -> ast.AST:
        return node if self.depth else _statement("return", node)

    def visit_Break(self, node: ast.stmt) -> ast.AST:
        return node if self.depth else _statement(f"{RUNTIME}.refuse('`break`')", node)

    def visit_Return(self, node: ast.stmt) -> ast.AST:
        return _statement(f"{RUNTIME}.refuse('`return` in the loop')", node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A nonlocal variable takes no annotation."""
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.generic_visit(ast.copy_location(plain, node))

    def visit_Global(self, node: ast.stmt) -> ast.AST:
        return _statement("pass", node)

    visit_Nonlocal = visit_Global


def _runtime_name(name: str, place: ast.AST) -> ast.Attribute:
    return ast.copy_location(ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load()), place)


def _runtime(name: str, first: ast.expr, *others: ast.expr) -> ast.Call:
    place = first if hasattr(first, "lineno") else others[0]
    return ast.copy_location(ast.Call(_runtime_name(name, place), [first, *others], []), place)


def _statement(text: str, place: ast.AST) -> ast.stmt:
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _name_of(function: ast.AST) -> str | None:
    return getattr(function, "attr", None) or getattr(function, "id", None)


def _looks_at_gradients(node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute):
        return False
    return node.attr in _NEEDS_EACH_GRADIENT or (node.attr == "grad" and _name_of(node.value) == "autograd")


def _reads(node: ast.AST) -> Counter[str]:
    if isinstance(node, ast.Name):
        return Counter([] if isinstance(node.ctx, ast.Store) else [node.id])
    reads: Counter[str] = Counter()
    for child in ast.iter_child_nodes(node):
        found = _reads(child)
        if isinstance(child, ast.Lambda):  # whose parameters are other variables
            for parameter in child.args.args:
                found[parameter.arg] = _reads(child.args)[parameter.arg]
        reads += found
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        reads[node.target.id] += 1
    return reads


def _walk(nodes: Any) -> Iterator[ast.AST]:
    """The nodes of one scope. An inner definition counts, but nothing in it."""
    for node in nodes if isinstance(nodes, list) else [nodes]:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _walk([node.iter, *node.ifs])
        elif not isinstance(node, _SCOPES):
            yield from _walk(list(ast.iter_child_nodes(node)))


def _assigned(nodes: list[Any]) -> set[str]:
    names = set()
    for node in _walk(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif name := getattr(node, "name", None) or getattr(node, "rest", None):
            names.add(name)
    return names
