"""Walks part of an autograd graph by hand.

`torch.autograd.grad` cannot stop at a boundary: it fires the hooks of the tensors there, and counts a
gradient twice where one of them is made from another.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from recurra.compiler import torch_private

Edge = tuple[Any, int]
Caller = Callable[..., Any]
T = TypeVar("T")


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        view: Any = tensor.view_as(tensor)
    return view.grad_fn.next_functions[0]  # no node for a view taken under no_grad, though it "requires grad"


def backpropagate(
    seeds: Sequence[tuple[Edge, Tensor]],
    boundary: Container[Edge | None],
    made_during: range,
    call: Caller = operator.call,
) -> dict[Edge, list[Tensor]]:
    """The terms of the gradient at each edge that is in `boundary` or older than `made_during`.

    The backward of a user's Function is run through `call`.
    """

    def is_inside(edge: Edge) -> bool:
        return edge not in boundary and torch_private.sequence_number(edge[0]) in made_during

    seeds = [(edge, gradient) for edge, gradient in seeds if edge[0] is not None]
    waiting: Counter[Any] = Counter()
    stack = [edge for edge, _ in seeds]
    while stack:
        edge = stack.pop()
        if is_inside(edge):
            waiting[edge[0]] += 1
            if waiting[edge[0]] == 1:
                stack += _edges(edge[0])

    terms: dict[Edge, list[Tensor]] = defaultdict(list)
    arrived: dict[Edge, Tensor] = {}
    pending: list[tuple[Edge, Tensor | None]] = list(seeds)
    while pending:
        edge, gradient = pending.pop()
        node = edge[0]
        if gradient is not None:
            gradient = _conform(gradient, edge)
        if not is_inside(edge):
            terms[edge] += [] if gradient is None else [gradient]
            continue
        if gradient is not None:
            arrived[edge] = arrived[edge] + gradient if edge in arrived else gradient
        waiting[node] -= 1
        if not waiting[node]:
            pending += zip(_edges(node), _differentiate(node, arrived, call), strict=True)
    return {edge: found for edge, found in terms.items() if found}


def outer_edges(start: Edge, made_during: range, boundary: Container[Edge]) -> set[Edge]:
    """Where the graph behind an edge leaves the part that was `made_during`."""
    seen, found, stack = set(), set(), [start]
    while stack:
        edge = stack.pop()
        if edge in boundary or edge[0] is None or torch_private.sequence_number(edge[0]) not in made_during:
            found.add(edge)
        elif edge[0] not in seen:
            seen.add(edge[0])
            stack += _edges(edge[0])
    return found


def reached_edges(
    starts: Sequence[Edge], made_during: range, wanted: Container[Edge], choices: Container[Any]
) -> list[set[Edge]]:
    """The `wanted` edges behind each start, whichever one input each node of `choices` passes on."""
    behind: dict[Any, set[Edge]] = {}

    def reached(edge: Edge) -> set[Edge]:
        return behind.get(edge[0], set()) | ({edge} if edge in wanted else set())

    for node in sorted(_nodes_behind(starts, made_during), key=torch_private.sequence_number):
        inputs = list(map(reached, node.next_functions))
        behind[node] = set.intersection(*inputs) if node in choices else set().union(*inputs)
    return list(map(reached, starts))


def users_functions(edges: Sequence[Edge], made_during: range) -> list[Any]:
    """The nodes of `autograd.Function`s behind these edges."""
    return list(filter(torch_private.is_users_function, _nodes_behind(edges, made_during)))


def _nodes_behind(edges: Sequence[Edge], made_during: range) -> set[Any]:
    seen, stack = set(), [edge for edge in edges if edge[0] is not None]
    while stack:
        node, _ = stack.pop()
        if node not in seen and torch_private.sequence_number(node) in made_during:
            seen.add(node)
            stack += _edges(node)
    return seen


@torch.no_grad()
def is_additive(node: Any, call: Caller) -> bool:
    """Tries the node's backward on two gradients, large enough to be clipped, and on their sum."""
    expected = torch_private.expected_gradients(node)
    with torch.random.fork_rng(devices={device for _, _, device in expected if device.type == "cuda"}):
        ramps = [torch.arange(shape.numel(), device=device).view(shape) for shape, _, device in expected]
        first, second = (
            [
                ((ramp % period + 1) * size).to(dtype)
                for ramp, (_, dtype, _) in zip(ramps, expected, strict=True)
            ]
            for period, size in ((7, 256), (5, -128))
        )
        both = [a + b for a, b in zip(first, second, strict=True)]
        results = [call(node.apply, *given) for given in (first, second, both)]
    for a, b, total in zip(
        *(found if isinstance(found, tuple) else [found] for found in results), strict=True
    ):
        if isinstance(total, Tensor) and total.numel():
            allowed = 64 * torch.finfo(total.dtype).eps * (a.abs() + b.abs()).max()
            if (a + b - total).abs().max() > allowed:
                return False
    return True


def outside_backward(function: Callable[[], T]) -> T:
    """Calls `function` where nodes compute all their gradients, not only those a running pass asks for."""
    if not torch_private.in_backward():
        return function()
    results, grad_mode = [], torch.is_grad_enabled()

    def call(_: Tensor) -> None:
        with torch.set_grad_enabled(grad_mode):
            results.append(function())

    trigger = torch.zeros((), requires_grad=True, device="cpu")
    trigger.register_hook(call)
    torch_private.run_backward(trigger)
    return results[0]


def _edges(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _differentiate(node: Any, arrived: dict[Edge, Tensor], call: Caller) -> Sequence[Tensor | None]:
    expected = torch_private.expected_gradients(node)
    incoming = [arrived.pop((node, at), None) for at in range(len(expected))]
    if all(gradient is None for gradient in incoming):
        return [None] * len(_edges(node))
    if torch_private.is_users_function(node):
        if not getattr(node, "takes_absent_gradients", False):  # torch's own flag for that cannot be read
            zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in expected)
            incoming = [zero if given is None else given for given, zero in zip(incoming, zeros, strict=True)]
        result = call(node.apply, *incoming)
        wanted = node.needs_input_grad
    else:
        result = node(*incoming)
        wanted = [edge[0] is not None for edge in node.next_functions]
    gradients = result if isinstance(result, tuple) else (result,)
    return [gradient for gradient, keep in zip(gradients, wanted, strict=False) if keep]


def _conform(gradient: Tensor, edge: Edge) -> Tensor:
    shape, dtype, _ = torch_private.expected_gradients(edge[0])[edge[1]]
    return (gradient if gradient.shape == shape else gradient.sum_to_size(shape)).to(dtype)
