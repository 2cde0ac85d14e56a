"""`recurra::scan` and its backward: a function that runs as it does uncompiled, inside a compiled graph.

The forward runs it under ordinary autograd. The result's graph, and so the kernel's tape, lives as long as a
small handle does, which the compiled graph saves for its backward like any other tensor.
"""

import itertools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from recurra.compiler import torch_private
from recurra.compiler.dynamo.dependence import Dependence, Function, dependence_of, empty_like
from recurra.compiler.watching.watcher import is_watching


class _Site(NamedTuple):
    """One call in a graph. Its arguments are tensors and integers."""

    run: Function
    sample: Function
    is_tensor: list[bool]
    autocast: tuple[str, torch.dtype, bool]
    dependence: Dependence
    inputs: list[tuple[torch.dtype, torch.device]]

    def call(self, function: Function, tensors: Sequence[Tensor], integers: Sequence[int]) -> list[Tensor]:
        """The results, then new values for the tensors that it writes to."""
        written, types = self.dependence.written, self.dependence.types
        tensors = [tensor.clone() if at in written else tensor for at, tensor in enumerate(tensors)]
        sources = iter(integers), iter(tensors)
        is_plain = not self.autocast[2] and not torch_private.is_autocasting()
        # Autocast's cache would keep each call's copy of the weights.
        with nullcontext() if is_plain else torch.autocast(*self.autocast, cache_enabled=False):
            results = function([next(sources[is_tensor]) for is_tensor in self.is_tensor])
        pairs = zip([*results, *(tensors[at] for at in written)], types, strict=True)
        return [result if result.dtype == dtype else result.to(dtype) for result, dtype in pairs]


class _Graph(NamedTuple):
    outputs: list[GradientEdge | None]
    inputs: list[Tensor]


_sites: dict[str, _Site] = {}
_graphs: dict[int, _Graph] = {}
_site_numbers, _graph_numbers = itertools.count(), itertools.count()


def require_plain_autograd() -> None:
    """Breaks the graph where something must see the operations or tensors that the operator hides."""
    torch_private.while_dynamo_traces(_require_plain_autograd)


def _require_plain_autograd(dynamo: Any) -> None:
    if torch_private.has_transforms():
        dynamo.graph_break("Under torch.func or forward-mode AD, a scan runs as the plain loop.")
    if torch.is_grad_enabled() and torch_private.has_foreign_saved_tensor_hooks():
        dynamo.graph_break("Under saved-tensor hooks, a scan runs outside the graph.")


def call(
    run: Function, sample: Function, arguments: Sequence[Any], carried: Sequence[int] = ()
) -> list[Tensor]:
    """`run(arguments)`, as one operator if a compiler is tracing them.

    `sample` stands in for `run` on fake tensors: its results have the same shapes and types, and it has the
    same writes and paths for gradients, given that its first results return to the arguments at `carried`.
    """
    is_tensor = [isinstance(argument, Tensor) for argument in arguments]
    tensors = list(itertools.compress(arguments, is_tensor))
    if is_watching() or not all(map(torch_private.is_plain_fake, tensors)):
        return list(run(arguments))
    kind = next((tensor.device.type for tensor in tensors if not tensor.is_cpu), "cpu")
    kind = kind if torch.amp.is_autocast_available(kind) else "cpu"
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    dependence = dependence_of(sample, arguments, carried)
    # Inductor's cache knows the operator by its arguments alone. The number keeps two calls apart.
    key = f"{next(_site_numbers)}: {dependence.description}"
    _sites[key] = _Site(run, sample, is_tensor, autocast, dependence, [(t.dtype, t.device) for t in tensors])
    integers = [argument for argument in arguments if not isinstance(argument, Tensor)]
    results = list(_Scan.apply(key, integers, *tensors))
    for at in reversed(dependence.written):
        is_weight = tensors[at].is_leaf and tensors[at].requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_weight):
            tensors[at].copy_(results.pop())
    return results


class _Scan(torch.autograd.Function):
    """Runs only while a compiler traces it."""

    @staticmethod
    def forward(ctx: Any, key: str, integers: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, handle = torch.ops.recurra.scan(tensors[0], tensors[1:], integers, key)
        ctx.key, ctx.shapes = key, [tensor.shape for tensor in tensors]
        ctx.save_for_backward(handle)
        ctx.set_materialize_grads(False)
        pairs = zip(results, _sites[key].dependence.sources, strict=True)
        ctx.mark_non_differentiable(*(result for result, sources in pairs if not sources))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        sources = _sites[ctx.key].dependence.sources
        seeded = [at for at, cotangent in enumerate(cotangents) if cotangent is not None and sources[at]]
        wanted = sorted({source for at in seeded for source in sources[at]})
        sizes = [size for at in wanted for size in (len(ctx.shapes[at]), *ctx.shapes[at])]
        seeds = [cotangents[at] for at in seeded]
        found = wanted and torch.ops.recurra.scan_backward(
            *ctx.saved_tensors, seeds, seeded, wanted, sizes, ctx.key
        )
        gradients: dict[int, Any] = dict(zip(wanted, found, strict=True))
        return None, None, *map(gradients.get, range(len(ctx.shapes)))


def _forward(first: Tensor, others: list[Tensor], integers: list[int], key: str) -> list[Tensor]:
    site, tensors, number = _sites[key], [first, *others], next(_graph_numbers)
    handle = torch.full((1,), number, dtype=torch.int64, device="cpu")
    if learning := frozenset().union(*site.dependence.sources):
        with torch_private.recording_autograd(), torch_private.keeping_saved_tensors(), torch.enable_grad():
            # Inductor reuses its own tensors' memory once it has passed them, and the backward reads these.
            leaves = [t.detach() if isinstance(t, nn.Parameter) else t.detach().clone() for t in tensors]
            for at in learning:
                leaves[at].requires_grad_()
            results = site.call(site.run, leaves, integers)
            edges = [get_gradient_edge(result) if result.requires_grad else None for result in results]
        _graphs[number] = _Graph(edges, leaves)
        weakref.finalize(handle.untyped_storage(), _graphs.pop, number, None).atexit = False
    else:
        with torch.no_grad():
            results = site.call(site.run, tensors, integers)
    return [*_owning_memory(results), handle]


def _backward(
    handle: Tensor, seeds: list[Tensor], seeded: list[int], wanted: list[int], sizes: list[int], key: str
) -> list[Tensor]:
    graph = _graphs.get(int(handle))
    if graph is None:
        raise RuntimeError(
            "A saved-tensor hook has dropped what a scan under torch.compile keeps for its backward. "
            "Compile the model under the hook, and the scan will run outside the graph."
        )
    pairs = [(edge, seed) for at, seed in zip(seeded, seeds, strict=True) if (edge := graph.outputs[at])]
    inputs = [graph.inputs[at] for at in wanted]
    if not pairs:
        return [each.new_zeros(each.shape) for each in inputs]
    edges, cotangents = zip(*pairs, strict=True)
    with torch_private.recording_autograd():
        found = list(
            torch.autograd.grad(edges, inputs, cotangents, retain_graph=True, materialize_grads=True)
        )
    return _owning_memory(found)


def _owning_memory(tensors: list[Tensor]) -> list[Tensor]:
    """Empties the list. A graph may write over an operator's results, so autograd must hold none."""
    results = []
    while tensors:
        tensor = tensors.pop(0).detach().resolve_conj().resolve_neg()
        is_free = (
            tensor.is_contiguous() and not tensor.storage_offset() and torch_private.owns_storage(tensor)
        )
        results.append(tensor if is_free else tensor.clone(memory_format=torch.contiguous_format))
    return results


def _fake_forward(first: Tensor, others: list[Tensor], integers: list[int], key: str) -> list[Tensor]:
    site = _sites[key]
    with torch.no_grad(), torch_private.ignoring_new_symbols(first):
        results = site.call(site.sample, list(map(empty_like, (first, *others))), integers)
    handle = torch.empty(1, dtype=torch.int64, device="cpu")
    return [*(result.new_empty(result.shape) for result in results), handle]


def _fake_backward(
    handle: Tensor, seeds: list[Tensor], seeded: list[int], wanted: list[int], sizes: list[int], key: str
) -> list[Tensor]:
    """`sizes` has the rank and then the shape of each gradient."""
    rest, inputs = iter(sizes), [_sites[key].inputs[at] for at in wanted]
    return [
        torch.empty([next(rest) for _ in range(next(rest))], dtype=dtype, device=device)
        for dtype, device in inputs
    ]


_library = torch.library.Library("recurra", "DEF")
_library.define(
    # torch looks at the first argument for the device whose random state a checkpoint restores.
    "scan(Tensor first, Tensor[] others, SymInt[] integers, str key) -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
_library.define(
    "scan_backward(Tensor handle, Tensor[] seeds, int[] seeded, int[] wanted, SymInt[] sizes, str key)"
    " -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
for _name, _real, _fake in ("scan", _forward, _fake_forward), ("scan_backward", _backward, _fake_backward):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"recurra::{_name}", _fake, lib=_library)
