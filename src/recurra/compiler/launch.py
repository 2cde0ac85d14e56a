"""Runs a plan's kernels as one autograd operation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler.backend import TAPE, Extent, Kernel
from recurra.compiler.geometry import Window
from recurra.compiler.graph import Name
from recurra.compiler.lowering.rows import compute_type
from recurra.compiler.plan import Plan
from recurra.compiler.problem import Problem, Result
from recurra.compiler.second_order import differentiable_gradients
from recurra.compiler.step_graph import DSTATE, DX, DY, STATE, X
from recurra.compiler.tracing.surroundings import Surroundings


class _Call(NamedTuple):
    plan: Plan
    problem: Problem  # without its tensors, which autograd holds and frees
    extent: Extent
    inputs: int
    surroundings: Surroundings | None


def launch(
    plan: Plan,
    problem: Problem,
    given: Sequence[Tensor],
    roots: Sequence[Tensor],
    surroundings: Surroundings | None,
) -> Result:
    extent, held = extent_of(plan, problem), plan.hold(given)
    if plan.trains:
        call = _Call(
            plan, dataclasses.replace(problem, init=[], xs=[]), extent, len(problem.xs), surroundings
        )
        outputs = _Scan.apply(call, *problem.init, *problem.xs, *held, *roots)
    else:
        with torch.no_grad():
            outputs = outputs_of(
                plan, _forward(plan, plan.kernels.forward, extent, problem.init, problem.xs, held), extent
            )
    return Result(list(outputs[: plan.states]), list(outputs[plan.states :]), plan.y_structure)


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
    lead, compact = tensor.shape[:free_axes], tensor
    for axis in range(free_axes):
        compact = compact.narrow(axis, 0, 1) if tensor.stride(axis) == 0 else compact
    compact = compact.to(compute_type(tensor.dtype))
    return (compact if compact[(0,) * free_axes].is_contiguous() else compact.contiguous()).expand(
        *lead, *tensor.shape[free_axes:]
    )


def _forward(
    plan: Plan,
    kernel: Kernel,
    extent: Extent,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    held: Sequence[Tensor],
) -> dict[Name, Tensor]:
    arrays = plan.captured_arrays(kernel, held)
    arrays |= {Name(STATE, at): dense(state) for at, state in enumerate(init)}
    return kernel(extent, arrays | {Name(X, at): dense(x, 2) for at, x in enumerate(xs)})


def _groups(call: _Call, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The initial states, the inputs and the captured tensors."""
    first_x = call.plan.states
    first_held = first_x + call.inputs
    return [
        tensors[:first_x],
        tensors[first_x:first_held],
        tensors[first_held : first_held + len(call.plan.held)],
    ]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        plan = call.plan
        results = _forward(plan, plan.kernels.forward, call.extent, *_groups(call, tensors))  # type: ignore[call-arg]
        outputs = outputs_of(plan, results, call.extent)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results.get(TAPE), *(t.clone() if t.is_inference() else t for t in tensors))
        ctx.mark_non_differentiable(
            *(out for out, flows in zip(outputs, plan.differentiable, strict=True) if not flows)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        plan, (tape, *tensors) = call.plan, ctx.saved_tensors
        init, xs, held = _groups(call, tensors)
        if torch.is_grad_enabled():
            return None, *_differentiable_backward(call, tensors, cotangents, ctx)
        arrays = {
            Name(DSTATE, at) if at < plan.states else Name(DY, at - plan.states): dense(
                given, 2 * (at >= plan.states)
            )
            for at, given in enumerate(cotangents)
            if given is not None and plan.differentiable[at]
        }
        kernel = plan.kernels.backward(tuple(arrays))
        arrays |= plan.captured_arrays(kernel, held) | {Name(X, at): dense(x, 2) for at, x in enumerate(xs)}
        results = kernel(call.extent, arrays if tape is None else arrays | {TAPE: tape.contiguous()})
        gradients = [results.get(Name(DSTATE, at)) for at in range(len(init))]
        gradients += [results.get(Name(DX, at)) for at in range(len(xs))] + _captured_gradients(plan, results)
        return None, *gradients, *[None] * (len(tensors) - len(gradients))


def _captured_gradients(plan: Plan, results: dict[Name, Tensor]) -> list[Tensor | None]:
    sums: dict[int, Tensor] = {}
    used: set[Name] = set()
    for number, name, form in plan.lowered.gradients:
        if name in results:
            array = (
                results[name].clone() if name in used else results[name]
            )  # two `.grad`s must not share memory
            used.add(name)
            term = array.as_strided(*form) if isinstance(form, Window) else form.restore(array)
            sums[number] = sums[number] + term if number in sums else term
    return [sums.get(number) for number in plan.held]


def _differentiable_backward(
    call: _Call, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None], ctx: Any
) -> list[Tensor | None]:
    plan, (init, xs, held) = call.plan, _groups(call, tensors)
    draws = []
    if plan.is_random:
        with torch.no_grad():
            results = _forward(plan, plan.drawing_kernel(), call.extent, init, xs, held)
        draws = [(results[Name("y", at)], layout) for at, (_, layout) in enumerate(plan.lowered.draws)]
    problem = dataclasses.replace(call.problem, init=list(init), xs=list(xs))
    outside = ctx.next_functions[len(init) + len(xs) :]
    return differentiable_gradients(problem, call.surroundings, draws, cotangents, outside)
