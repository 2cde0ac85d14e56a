"""Runs a plan's kernels as one autograd operation."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import backend, torch_private
from recurra.compiler.backend import TAPE, Extent, Kernel
from recurra.compiler.errors import CompileError, warn_once
from recurra.compiler.geometry import Window
from recurra.compiler.graph import Name, numbered
from recurra.compiler.lowering.rows import Layout, compute_type
from recurra.compiler.plan import Plan
from recurra.compiler.problem import Problem, Result
from recurra.compiler.second_order import differentiable_gradients, with_draws
from recurra.compiler.step_graph import DSTATE, DX, DY, STATE, X, Y
from recurra.compiler.tracing.surroundings import Surroundings
from recurra.compiler.vetting import vet


class _Call(NamedTuple):
    plan: Plan
    problem: Problem  # without its tensors, which autograd holds and frees
    extent: Extent
    inputs: int
    surroundings: Surroundings | None
    roots: list[tuple[Tensor, int]]  # with their versions

    def groups(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The initial states, the inputs and the given tensors."""
        first_x = self.plan.states
        first_given = first_x + self.inputs
        given = tensors[first_given : first_given + self.plan.given]
        return tensors[:first_x], tensors[first_x:first_given], given


def launch(
    plan: Plan,
    problem: Problem,
    given: Sequence[Tensor],
    roots: Sequence[Tensor],
    surroundings: Surroundings | None,
) -> Result:
    """`roots`, which the step made `given` from, get their gradients directly in a double backward."""
    if not backend.is_proven(plan.device):
        _vet(plan, problem, given, roots, surroundings, plan.differentiable)
    extent, init, xs = extent_of(plan, problem), problem.init, problem.xs
    if plan.trains:
        versions = [(root, torch_private.version(root)) for root in roots if not root.is_inference()]
        call = _Call(plan, problem.on([], []), extent, len(xs), surroundings, versions)
        outputs = list(_Scan.apply(call, *init, *xs, *given, *roots))
    else:
        outputs = outputs_of(plan, _forward(plan, plan.kernels.forward, extent, init, xs, given), extent)
    return Result(outputs[: plan.states], outputs[plan.states :], plan.y_structure)


def _vet(
    plan: Plan,
    problem: Problem,
    given: Sequence[Tensor],
    roots: Sequence[Tensor],
    surroundings: Surroundings | None,
    seeded: Sequence[bool],
) -> None:
    def with_same_draws(short: Problem) -> Problem:
        draws = _draws(plan, extent_of(plan, short), short.init, short.xs, given)
        return with_draws(short, draws) if draws else short

    fused = functools.partial(launch, plan, given=given, roots=roots, surroundings=surroundings)
    vet(plan, problem, roots or given, fused, with_same_draws, seeded)


def _can_fuse_backward(call: _Call, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled() or not all(c is None or torch_private.has_plain_memory(c) for c in cotangents):
        return False
    if backend.is_proven(call.plan.device):
        return True
    (init, xs, given), surroundings = call.groups(tensors), call.surroundings
    problem, roots = call.problem.on(list(init), list(xs)), [root for root, _ in call.roots]
    try:
        with torch.enable_grad(), surroundings.as_they_were() if surroundings else contextlib.nullcontext():
            _vet(call.plan, problem, given, roots, surroundings, [c is not None for c in cotangents])
    except CompileError as error:
        warn_once(error)
        return False
    return True


def _draws(
    plan: Plan, extent: Extent, init: Sequence[Tensor], xs: Sequence[Tensor], given: Sequence[Tensor]
) -> list[tuple[Tensor, Layout]]:
    if not plan.is_random:
        return []
    with torch.no_grad():
        results = _forward(plan, plan.drawing_kernel(), extent, init, xs, given)
    return [(results[Name(Y, at)], layout) for at, (_, layout) in enumerate(plan.lowered.draws)]


def extent_of(plan: Plan, problem: Problem) -> Extent:
    seed = int(torch.randint(2**62, (), device="cpu")) if plan.is_random else 0
    return Extent(problem.steps, problem.rows, problem.lengths, problem.reverse, seed)


def outputs_of(plan: Plan, results: dict[Name, Tensor], extent: Extent) -> list[Tensor]:
    outputs = []
    for name, dtype in zip(plan.outputs, plan.output_types, strict=True):
        result = results.get(name)
        if result is None:  # it has no elements
            lead = (extent.rows,) if name.kind == STATE else extent[:2]
            result = torch.empty(*lead, *plan.shapes[name], device=plan.device)
        outputs.append(result if result.dtype == dtype else result.to(dtype))
    return outputs


def dense(tensor: Tensor, free_axes: int = 0) -> Tensor:
    """In the kernels' types, and dense past the first `free_axes`; an expanded free axis is not filled in."""
    if tensor.is_contiguous() and tensor.dtype == compute_type(tensor.dtype):
        return tensor
    compact = tensor.detach()
    for axis in range(free_axes):
        compact = compact.narrow(axis, 0, 1) if tensor.stride(axis) == 0 else compact
    compact = compact.to(compute_type(tensor.dtype))
    if not compact[(0,) * free_axes].is_contiguous():
        compact = compact.contiguous()
    return compact.expand(tensor.shape)


def _add_arrays(arrays: dict[Name, Tensor], kind: str, tensors: Sequence[Tensor | None]) -> None:
    free_axes = 2 if kind in (X, DY) else 0
    for name, tensor in zip(numbered(kind, len(tensors)), tensors, strict=True):
        if tensor is not None:
            arrays[name] = dense(tensor, free_axes)


def _forward(
    plan: Plan,
    kernel: Kernel,
    extent: Extent,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    given: Sequence[Tensor],
) -> dict[Name, Tensor]:
    arrays = plan.captured_arrays(kernel, given)
    _add_arrays(arrays, STATE, init)
    _add_arrays(arrays, X, xs)
    return kernel(extent, arrays)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        plan = call.plan
        results = _forward(plan, plan.kernels.forward, call.extent, *call.groups(tensors))
        outputs = outputs_of(plan, results, call.extent)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.takes_absent_gradients = True
        read = tensors[: plan.states + call.inputs + plan.given]
        ctx.save_for_backward(results.get(TAPE), *[t.clone() if t.is_inference() else t for t in read])
        if not all(plan.differentiable):
            flows = zip(outputs, plan.differentiable, strict=True)
            ctx.mark_non_differentiable(*(out for out, has_gradient in flows if not has_gradient))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        plan, (tape, *tensors) = call.plan, ctx.saved_tensors
        if not _can_fuse_backward(call, tensors, cotangents):
            return None, *_differentiable_backward(call, tensors, cotangents, ctx)
        init, xs, given = call.groups(tensors)
        arrays: dict[Name, Tensor] = {}
        _add_arrays(arrays, DSTATE, cotangents[: plan.states])
        _add_arrays(arrays, DY, cotangents[plan.states :])
        kernel = plan.kernels.backward(tuple(arrays))
        arrays |= plan.captured_arrays(kernel, given)
        _add_arrays(arrays, X, xs)
        if tape is not None:
            arrays[TAPE] = tape.contiguous()
        results = kernel(call.extent, arrays)
        gradients = list(map(results.get, numbered(DSTATE, len(init)) + numbered(DX, len(xs))))
        gradients += _captured_gradients(plan, results)
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


def _captured_gradients(plan: Plan, results: dict[Name, Tensor]) -> list[Tensor | None]:
    sums: list[Tensor | None] = [None] * plan.given
    used: set[Name] = set()
    for number, name, form in plan.lowered.gradients:
        if name in results:
            array = results[name].clone() if name in used else results[name]  # each `.grad` owns its memory
            used.add(name)
            term = array.as_strided(*form) if isinstance(form, Window) else form.restore(array)
            sums[number] = term if (earlier := sums[number]) is None else earlier + term
    return sums


def _differentiable_backward(
    call: _Call, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None], ctx: Any
) -> list[Tensor | None]:
    if any(torch_private.version(root) != version for root, version in call.roots):
        raise RuntimeError("A tensor that the step reads was modified in place after the forward pass.")
    plan, (init, xs, given) = call.plan, call.groups(tensors)
    draws = _draws(plan, call.extent, init, xs, given)
    problem = call.problem.on(list(init), list(xs))
    outside = ctx.next_functions[len(init) + len(xs) :]
    return differentiable_gradients(problem, call.surroundings, draws, cotangents, outside)
