"""Runs a plan's kernels as one autograd operation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recurra.compiler import backend, torch_private
from recurra.compiler.backend import TAPE, Extent, Kernel
from recurra.compiler.errors import CompileError, warn_once
from recurra.compiler.graph import Name, numbered
from recurra.compiler.lowering.batching import Axis
from recurra.compiler.lowering.rows import Layout, compute_type
from recurra.compiler.plan import Plan
from recurra.compiler.problem import Problem, Result
from recurra.compiler.recordings import Binding
from recurra.compiler.second_order import differentiable_gradients, with_draws
from recurra.compiler.step_graph import DSTATE, DX, DY, STATE, X, Y
from recurra.compiler.vetting import vet


class _Call(NamedTuple):
    binding: Binding
    plan: Plan
    problem: Problem  # without its tensors, which autograd holds and frees
    extent: Extent
    inputs: int
    versions: list[tuple[Tensor, int]]

    def groups(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The initial states, the inputs and the given tensors."""
        first_x = self.plan.states
        first_given = first_x + self.inputs
        given = tensors[first_given : first_given + self.plan.given]
        return tensors[:first_x], tensors[first_x:first_given], given


def launch(binding: Binding, problem: Problem) -> Result:
    plan, given, init, xs = binding.recording.plan, binding.given, problem.init, problem.xs
    assert plan is not None
    extent = extent_of(plan, problem)
    if plan.trains:
        # Where the given tensors were made from others, a double backward gives those their gradients.
        made_from = binding.roots if binding.recording.script.prologue else []  # type: ignore[union-attr]
        tensors = (source for source in binding.sources if isinstance(source, Tensor))
        versions = [(t, torch_private.version(t)) for t in tensors if not t.is_inference()]
        call = _Call(
            binding._replace(given=(), objects=()), plan, problem.without_tensors(), extent, len(xs), versions
        )
        outputs = list(_Scan.apply(call, *init, *xs, *given, *made_from))
    else:
        outputs = outputs_of(plan, _forward(plan, plan.kernels.forward, extent, init, xs, given), extent[:2])
    return Result(outputs[: plan.states], outputs[plan.states :], plan.y_structure)


def single_step(plan: Plan, given: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
    """The new state and the outputs, without gradients. `leaves` are the state and one step's inputs."""
    extent, xs = Extent(1, plan.rows, None, False, seed_for(plan)), [x[None] for x in leaves[plan.states :]]
    results = _forward(plan, plan.kernels.forward, extent, leaves[: plan.states], xs, given)
    outputs = outputs_of(plan, results, extent[:2])
    return outputs[: plan.states] + [y[0] for y in outputs[plan.states :]]


def vet_forward(binding: Binding, problem: Problem) -> None:
    assert binding.recording.plan is not None
    _vet(binding, binding.recording.plan, problem, binding.recording.plan.differentiable)


def _vet(binding: Binding, plan: Plan, problem: Problem, seeded: Sequence[bool]) -> None:
    def with_same_draws(short: Problem) -> Problem:
        draws = _draws(plan, extent_of(plan, short), short.init, short.xs, binding.given)
        return with_draws(binding.replayed(short), draws) if draws else binding.replayed(short)

    vet(plan, problem, binding.roots, functools.partial(launch, binding), with_same_draws, seeded)


@torch.enable_grad()
def _vet_backward(call: _Call, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> None:
    init, xs, given = map(list, call.groups(tensors))
    seeded = [cotangent is not None for cotangent in cotangents]
    _vet(call.binding._replace(given=given), call.plan, call.problem.on(init, xs), seeded)


def _can_fuse_backward(call: _Call, cotangents: Sequence[Tensor | None]) -> bool:
    are_plain = all(c is None or torch_private.has_plain_memory(c) for c in cotangents)
    return are_plain and not torch.is_grad_enabled() and call.binding.is_unchanged("backward")


def _draws(
    plan: Plan, extent: Extent, init: Sequence[Tensor], xs: Sequence[Tensor], given: Sequence[Tensor]
) -> list[tuple[Tensor, Layout]]:
    if not plan.is_random:
        return []
    with torch.no_grad():
        results = _forward(plan, plan.drawing_kernel(), extent, init, xs, given)
    return [(results[Name(Y, at)], layout) for at, (_, layout) in enumerate(plan.lowered.draws)]


def seed_for(plan: Plan) -> int:
    return int(torch.randint(2**62, (), device="cpu")) if plan.is_random else 0


def extent_of(plan: Plan, problem: Problem) -> Extent:
    if problem.lengths is not None and plan.lowered.mixing:
        raise CompileError(*plan.lowered.mixing.args)
    return Extent(problem.steps, plan.rows, problem.lengths, problem.reverse, seed_for(plan))


def outputs_of(plan: Plan, results: dict[Name, Tensor], lead: Sequence[int]) -> list[Tensor]:
    """`lead` is T and B, or B alone for one step."""
    outputs = []
    for name, dtype in zip(plan.outputs, plan.output_types, strict=True):
        result = results.get(name)
        if result is None:  # it has no elements
            axes = lead[-1:] if name.kind == STATE else lead
            result = torch.empty(*axes, *plan.shapes[name], device=plan.device)
        outputs.append(result if result.dtype == dtype else result.to(dtype))
    if plan.batching:  # detached, since autograd forbids writing to a Function's output that is a view
        return [axis.restore(out).detach() for axis, out in zip(plan.batching.outputs, outputs, strict=True)]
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


def _each(
    change: Callable[[Axis, Tensor], Tensor], axes: Sequence[Axis], tensors: Sequence[Any]
) -> list[Any]:
    return [None if t is None else change(axis, t) for axis, t in zip(axes, tensors, strict=True)]


def _arranged_xs(plan: Plan, xs: Sequence[Tensor]) -> Sequence[Tensor]:
    return _each(Axis.arrange, plan.batching.inputs[plan.states :], xs) if plan.batching else xs


def _forward(
    plan: Plan,
    kernel: Kernel,
    extent: Extent,
    init: Sequence[Tensor],
    xs: Sequence[Tensor],
    given: Sequence[Tensor],
) -> dict[Name, Tensor]:
    arrays = plan.captured_arrays(kernel, given)
    if plan.batching:
        init, xs = _each(Axis.arrange, plan.batching.inputs[: plan.states], init), _arranged_xs(plan, xs)
    _add_arrays(arrays, STATE, init)
    _add_arrays(arrays, X, xs)
    return kernel(extent, arrays)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        plan = call.plan
        results = _forward(plan, plan.kernels.forward, call.extent, *call.groups(tensors))
        outputs = outputs_of(plan, results, call.extent[:2])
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
        if not _can_fuse_backward(call, cotangents):
            return None, *_differentiable_backward(call, tensors, cotangents, ctx)
        init, xs, given = call.groups(tensors)
        arrays: dict[Name, Tensor] = {}
        seeds = (
            _each(Axis.arrange_gradient, plan.batching.outputs, cotangents) if plan.batching else cotangents
        )
        _add_arrays(arrays, DSTATE, seeds[: plan.states])
        _add_arrays(arrays, DY, seeds[plan.states :])
        try:
            kernel = plan.kernels.backward(tuple(arrays))
            if not backend.is_proven(plan.device):
                _vet_backward(call, tensors, cotangents)
        except CompileError as error:
            warn_once(error)
            return None, *_differentiable_backward(call, tensors, cotangents, ctx)
        arrays |= plan.captured_arrays(kernel, given)
        _add_arrays(arrays, X, _arranged_xs(plan, xs))
        if tape is not None:
            arrays[TAPE] = tape.contiguous()
        results = kernel(call.extent, arrays)
        gradients = list(map(results.get, numbered(DSTATE, len(init)) + numbered(DX, len(xs))))
        if plan.batching:
            gradients = _each(Axis.restore_gradient, plan.batching.inputs, gradients)
        gradients += _captured_gradients(plan, results, given)
        return None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients))


def _captured_gradients(
    plan: Plan, results: dict[Name, Tensor], given: Sequence[Tensor]
) -> list[Tensor | None]:
    sums: list[Tensor | None] = [None] * plan.given
    used: set[Name] = set()
    for number, name, form in plan.lowered.gradients:
        if name in results:
            array = results[name].clone() if name in used else results[name]  # each `.grad` owns its memory
            used.add(name)
            term = form.restore(array)
            sums[number] = term if (earlier := sums[number]) is None else earlier + term
    return [
        None if total is None else _laid_out_like(tensor, total)
        for tensor, total in zip(given, sums, strict=True)
    ]


def _laid_out_like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """As torch's own are, so that `gradient.view(-1)` works."""
    return gradient if gradient.stride() == tensor.stride() else torch.empty_like(tensor).copy_(gradient)


def _differentiable_backward(
    call: _Call, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None], ctx: Any
) -> list[Tensor | None]:
    if any(torch_private.version(root) != version for root, version in call.versions):
        raise RuntimeError("A tensor that the step reads was modified in place after the forward pass.")
    plan, (init, xs, given) = call.plan, call.groups(tensors)
    draws = _draws(plan, call.extent, init, xs, given)
    problem = call.binding.replayed(call.problem.on(list(init), list(xs)))
    outside = ctx.next_functions[len(init) + len(xs) :]
    return differentiable_gradients(problem, draws, cotangents, outside)
