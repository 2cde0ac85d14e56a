"""A graph from Dynamo as a plain function, which the watcher can follow and which names the user's lines."""

import ast
import re
import sysconfig
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from recurra.compiler import torch_private

_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[2])
_STANDARD = sysconfig.get_path("stdlib")


def function_of(graph: fx.Graph, module: fx.GraphModule) -> Callable[..., Any]:
    """Takes the graph apart. `module` holds its constants and inner graphs."""
    for node in list(graph.nodes):
        _make_plain(node, module)
    graph.eliminate_dead_code(lambda node: node.op != "get_attr")
    code = graph.python_code("self")
    (definition,) = (each for each in ast.parse(code.src).body if isinstance(each, ast.FunctionDef))
    del definition.args.args[0]
    scope: dict[str, Any] = code.globals | {
        "__name__": "traced_step",
        "self": module if graph.find_nodes(op="get_attr") else None,
    }
    exec(compile(ast.Module([definition], []), _move_to_users_lines(definition, graph), "exec"), scope)
    return scope[definition.name]


def _make_plain(node: Any, module: fx.GraphModule) -> None:
    kind = torch_private.kind_of(node)
    if node.op == "call_method" and node.target == "item":
        node.op, node.target = "call_function", _item
    elif kind == "data":
        node.target, node.args = getattr, (*node.args, "data")
    elif kind == "function":
        forward, backward = (getattr(module, body.target) for body in node.args[:2])
        node.target = _applying(forward, backward, *torch_private.function_options(node))
        node.args, node.kwargs = node.args[2:], {}
    elif kind == "checkpoint":  # a kernel chooses for itself what it saves
        body = getattr(module, node.args[0].target)
        node.target, node.args, node.kwargs = function_of(_copy(body), body), node.args[1:], {}
    elif kind == "subgraph":
        inner = node.target.wrapper(getattr(module, node.args[0].target))
        node.target, node.args = _as_function(inner), node.args[1:]


def _as_function(inner: Callable[..., Any]) -> Callable[..., Any]:
    def subgraph(*arguments: Any) -> Any:
        return inner(*arguments)

    return subgraph


def _copy(module: fx.GraphModule) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return graph


def _item(value: Any) -> Any:
    """Dynamo passes a Python number that may change as a tensor, and the step gets the number."""
    return value.item() if isinstance(value, Tensor) else value


def _applying(
    forward_body: fx.GraphModule, backward_body: fx.GraphModule, lead: tuple[None, ...], constant: list[int]
) -> Callable[..., Any]:
    """The user's `autograd.Function` again. torch's own operator would define a class at each step."""
    run_forward, run_backward = map(_without_grad_modes, (forward_body, backward_body))

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            outputs, saved = run_forward(*lead, *arguments)
            ctx.save_for_backward(*[each if isinstance(each, Tensor) else None for each in saved])
            ctx.numbers = [None if isinstance(each, Tensor) else each for each in saved]
            ctx.count = len(arguments)
            if constant:
                ctx.mark_non_differentiable(*[outputs[at] for at in constant])
            return outputs

        @staticmethod
        def backward(ctx: Any, *cotangents: Any) -> Any:
            saved = [n if t is None else t for t, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
            found = run_backward(*lead, *cotangents, *saved)
            gradients = tuple(found) if isinstance(found, (tuple, list)) else (found,)
            return gradients + (None,) * (ctx.count - len(gradients))

    def apply(*arguments: Any) -> Any:
        return Traced.apply(*arguments)

    return apply


def _without_grad_modes(module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo wraps each half in `no_grad`, which autograd sees to."""
    graph = _copy(module)
    switches = graph.find_nodes(op="call_function", target=torch_private.set_grad_enabled)
    for node in {*switches[:1], *switches[-1:]}:
        graph.erase_node(node)
    return function_of(graph, module)


def _move_to_users_lines(definition: ast.FunctionDef, graph: fx.Graph) -> str:
    """Gives each statement the line that it came from, in the file that most came from; returns that file."""
    frames = {node.name: _users_frames(node.stack_trace or "") for node in graph.nodes}
    files = Counter(each[-1][0] for each in frames.values() if each)
    file = max(files, key=files.__getitem__, default="<step>")
    lines = {name: line for name, each in frames.items() for path, line in each if path == file}
    line = next(iter(lines.values()), 1)
    for statement in (definition, *definition.body):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            line = lines.get(getattr(target, "id", ""), line)
        for part in ast.walk(statement):
            vars(part).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return file


def _users_frames(stack: str) -> list[tuple[str, int]]:
    frames = re.findall(r'File "(.+)", line (\d+)', stack)
    return [
        (path, int(line))
        for path, line in frames
        if not path.startswith(_LIBRARIES) and (not path.startswith(_STANDARD) or "-packages" in path)
    ]
