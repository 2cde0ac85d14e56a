"""Walks part of an autograd graph by hand.

`torch.autograd.grad` cannot stop at a boundary: it fires the hooks of the tensors there, and counts a
gradient twice where one of them is made from another.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from recurra.compiler import torch_private

Edge = tuple[Any, int]
T = TypeVar("T")


def edge_of(tensor: Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def backpropagate(
    seeds: Sequence[tuple[Edge, Tensor]], boundary: Container[Edge], made_during: range
) -> dict[Edge, list[Tensor]]:
    """The terms of the gradient at each edge that is in `boundary` or older than `made_during`."""

    def is_inside(edge: Edge) -> bool:
        return edge not in boundary and torch_private.sequence_number(edge[0]) in made_during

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
            pending += zip(_edges(node), _differentiate(node, arrived), strict=True)
    return {edge: found for edge, found in terms.items() if found}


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


def _differentiate(node: Any, arrived: dict[Edge, Tensor]) -> Sequence[Tensor | None]:
    expected = torch_private.expected_gradients(node)
    incoming = [arrived.pop((node, at), None) for at in range(len(expected))]
    if all(gradient is None for gradient in incoming):
        return [None] * len(_edges(node))
    if torch_private.is_users_function(node):
        zeros = (torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in expected)
        result = node.apply(
            *(zero if given is None else given for given, zero in zip(incoming, zeros, strict=True))
        )
        wanted = node.needs_input_grad
    else:
        result = node(*incoming)
        wanted = [edge[0] is not None for edge in node.next_functions]
    gradients = result if isinstance(result, tuple) else (result,)
    return [gradient for gradient, keep in zip(gradients, wanted, strict=False) if keep]


def _conform(gradient: Tensor, edge: Edge) -> Tensor:
    shape, dtype, _ = torch_private.expected_gradients(edge[0])[edge[1]]
    return (gradient if gradient.shape == shape else gradient.sum_to_size(shape)).to(dtype)
