"""What a compiled graph must know of a function before it runs: what it writes, and where gradients go."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import torch_private

Function = Callable[[Sequence[Any]], Sequence[Tensor]]


class Dependence(NamedTuple):
    """Arguments are numbered among the tensors. Those that are written count as further results."""

    written: list[int]
    sources: list[frozenset[int]]  # for each result, the arguments that get a gradient from it
    types: list[torch.dtype]
    description: str


def dependence_of(sample: Function, arguments: Sequence[Any], carried: Sequence[int]) -> Dependence:
    """Runs `sample` on fresh fake tensors, unseen by the compiler's record."""
    places = [at for at, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    learning = {number for number, at in enumerate(places) if arguments[at].requires_grad}
    fresh, numbers = list(arguments), {}
    with torch_private.only_faking(arguments[places[0]]):
        for number, at in enumerate(places):
            fresh[at] = empty_like(arguments[at])
            if torch.is_grad_enabled() and (number in learning or (at in carried and may_learn(fresh[at]))):
                fresh[at] = fresh[at].requires_grad_().clone()  # a leaf could not be written
                numbers[fresh[at].grad_fn] = number
        storages = [torch_private.storage_of(fresh[at]) for at in places]
        with _Writes() as writes:
            results = list(sample(fresh))
        written = [number for number, storage in enumerate(storages) if storage in writes.storages]
        results += [fresh[places[number]] for number in written]
    returns: dict[int, list[Tensor]] = {}
    for at, result in zip(carried, results, strict=False):
        returns.setdefault(places.index(at), []).append(result)
    return Dependence(
        written,
        [frozenset(_reached(result, numbers, returns) & learning) for result in results],
        [result.dtype for result in results],
        " ".join(f"{result.dtype}{list(result.shape)}{result.device}" for result in results),
    )


def empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def may_learn(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _reached(result: Tensor, numbers: Mapping[Any, int], returns: Mapping[int, list[Tensor]]) -> set[int]:
    pending, seen = [result.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            pending += [later.grad_fn for later in returns.get(numbers.get(node, -1), ())]
    return {numbers[node] for node in seen if node in numbers}


class _Writes(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(operator, torch_private.Operator):
            for at, name in torch_private.written_arguments(operator):
                target = args[at] if at < len(args) else (kwargs or {}).get(name)
                targets = target if isinstance(target, list | tuple) else [target]
                self.storages |= {torch_private.storage_of(t) for t in targets if isinstance(t, Tensor)}
        return operator(*args, **kwargs or {})
