"""The public entry points, and the rule that picks a back end."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.compiler import backend as backends
from recurra.compiler import eager, exporting, torch_private, tree
from recurra.compiler.describe import describe
from recurra.compiler.errors import CompileError, warn_once
from recurra.compiler.launch import launch
from recurra.compiler.plan import known_plan_for, plan_for, scripts_for
from recurra.compiler.problem import Lengths, Problem, Result, Step, pose, select_rows
from recurra.compiler.recompute import in_segments
from recurra.compiler.tracing.plain_forms import widened
from recurra.compiler.tracing.trace import Trace
from recurra.compiler.tree import Tree
from recurra.errors import InputError

BACKENDS = ("auto", "compiled", "eager")
_Compiled = Callable[[Problem, str | None], Result]


def scan(
    step: Step,
    init: Tree,
    xs: Tree,
    *,
    lengths: Lengths = None,
    reverse: bool = False,
    resets: Tensor | None = None,
    backend: str = "auto",
    recompute: bool = False,
) -> tuple[Tree, Tree]:
    """Runs `step(state, x) -> (state, y)` along the first axis of `xs`; returns the last state and every `y`.

    Args:
        step: A function or module in plain PyTorch. Tensors that it captures get gradients.
        init: The first state: `[B, ...]` tensors, nested in tuples, lists and dicts.
        xs: `[T, B, ...]` tensors, nested likewise.
        lengths: `[B]`. A row runs only its own steps, and its later outputs are zero.
        reverse: Each row starts at its own last step. The outputs stay in input order.
        resets: `[T, B]`, boolean. The row's state returns to `init` before that step.
        backend: "eager" is the plain loop. "compiled" raises `CompileError` for a step that cannot be
            fused; "auto" warns once and runs the loop. `RECURRA_BACKEND` replaces "auto".
        recompute: Runs the forward again during the backward, so that saved activations grow as √T.
    """
    return _outside_dynamo(_scan)(step, init, xs, lengths, reverse, resets, backend, recompute, _run_traced)


def scan_known(
    signature: Hashable,
    step: Callable[[Any, Tree, Tree], tuple[Tree, Tree]],
    weights: Sequence[Tensor | None],
    init: Tree,
    xs: Tree,
    *,
    lengths: Lengths = None,
    reverse: bool = False,
    backend: str = "auto",
    recompute: bool = False,
) -> tuple[Tree, Tree]:
    """`scan` for `step(weights, state, x)`, recorded once: `signature` must name all else it depends on."""
    given = [weight for weight in weights if weight is not None]

    def run(problem: Problem, narrow_products: str | None) -> Result:
        are_tied = len(set(map(id, given))) < len(given)
        are_plain = all(_is_ordinary(t) and t.is_floating_point() for t in given)
        if are_tied or not are_plain or torch_private.has_users_function_mode():
            return _run_traced(problem, narrow_products)
        key = signature, *(weight is None for weight in weights)
        try:
            plan = known_plan_for(key, problem, given, narrow_products)
        except CompileError:  # A recorded step leaves the backward of work on weights alone to torch.
            return _run_traced(problem, narrow_products)
        return launch(plan, problem, given, (), None)

    return _outside_dynamo(_scan)(
        functools.partial(step, weights), init, xs, lengths, reverse, None, backend, recompute, run
    )


def every(period: int, clock: Tensor, block: Callable[[], Tree], otherwise: Tree) -> Tree:
    """Inside a step: `block()` for the rows whose `clock` is a multiple of `period`, else `otherwise`.

    `clock` is an integer `[B]` member of the state that the step advances by one, so it carries across
    chunks and restarts on a reset. Compiled, a row that is not due does none of the block's work.
    """
    if not isinstance(period, int) or period < 1:
        raise ValueError(f"period must be a positive integer, not {period!r}.")
    if not isinstance(clock, Tensor) or clock.ndim != 1 or clock.is_floating_point():
        raise ValueError("clock must be an integer tensor of shape [B], carried in the state.")
    return tree.map_leaves(functools.partial(select_rows, clock.fmod(period) == 0), block(), otherwise)


def explain(step: Step, init: Tree, xs: Tree, *, kernels: bool = False) -> str:
    """The stages that `scan` would run for this step, or why it cannot fuse it. `kernels` adds their code."""
    problem = pose(step, init, xs, None, False, None)
    if not problem.steps or not problem.rows:
        raise ValueError("explain needs at least one step and one row.")
    try:
        return describe(plan_for(Trace(problem, torch.is_grad_enabled()), None), kernels)
    except CompileError as error:
        return str(error)


def chosen_backend(backend: str) -> str:
    chosen = os.environ.get("RECURRA_BACKEND") or backend if backend == "auto" else backend
    if chosen not in BACKENDS:
        source = "backend" if chosen is backend else "RECURRA_BACKEND"
        raise InputError(f"{source} must be one of {', '.join(BACKENDS)}, not {chosen!r}.")
    return chosen


def needs_plain_loop(problem: Problem) -> bool:
    """An empty scan has nothing to fuse, and a kernel reads only ordinary tensors."""
    is_empty = (
        not problem.steps or not problem.rows or (problem.lengths is not None and not problem.lengths.any())
    )
    return is_empty or not all(map(_is_ordinary, problem.init + problem.xs))


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and torch_private.has_plain_memory(tensor)


def _outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return torch.compiler.disable(function) if is_compiling else function


def _scan(
    step: Step,
    init: Tree,
    xs: Tree,
    lengths: Lengths,
    reverse: bool,
    resets: Tensor | None,
    backend: str,
    recompute: bool,
    compiled: _Compiled,
) -> tuple[Tree, Tree]:
    problem, backend = pose(step, init, xs, lengths, reverse, resets), chosen_backend(backend)
    is_exported = exporting.is_active()
    is_watched = is_exported or torch_private.is_transformed()
    run: exporting.Runner = functools.partial(_run, "eager" if is_watched else backend, compiled)
    run = exporting.run if is_exported else run
    in_pieces = recompute and problem.steps > 3 and torch.is_grad_enabled() and not is_watched
    result = in_segments(problem, run) if in_pieces else run(problem)
    return tree.unflatten(problem.state_structure, result.state), tree.unflatten(
        result.y_structure, result.ys
    )


def _run(backend: str, compiled: _Compiled, problem: Problem) -> Result:
    kind = problem.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return _run_on(backend, problem, lambda: compiled(problem, None))
    # Under autocast only products are narrow: states, sums and outputs are float32.
    problem = dataclasses.replace(
        problem, init=widened(problem.init), xs=widened(problem.xs), restart=widened(problem.restart)
    )
    narrow_products = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
    result = _run_on(
        backend, problem, lambda: torch.autocast(kind, enabled=False)(compiled)(problem, narrow_products)
    )
    return dataclasses.replace(result, ys=widened(result.ys))


def _run_on(backend: str, problem: Problem, compiled: Callable[[], Result]) -> Result:
    if backend != "eager" and not needs_plain_loop(problem):
        try:
            backends.kernel_type(problem.device)
            return _linked_to_empty_rows(problem, compiled())
        except CompileError as error:
            if backend == "compiled":
                raise
            warn_once(error)
    return eager.run(problem)


def _linked_to_empty_rows(problem: Problem, result: Result) -> Result:
    """A row of length 0 passes its gradient to `init`, even in a state that the step detaches."""
    if problem.lengths is not None and torch.is_grad_enabled():
        for at, (first, last) in enumerate(zip(problem.init, result.state, strict=True)):
            if first.requires_grad and not last.requires_grad:
                result.state[at] = select_rows(problem.lengths.to(first.device) == 0, first, last)
    return result


def _run_traced(problem: Problem, narrow_products: str | None) -> Result:
    scripts = scripts_for(problem, narrow_products)
    is_scripted = not torch_private.has_users_function_mode()  # a rehearsal's calls would never reach it
    if is_scripted and (rehearsed := scripts.rehearse(problem)):
        return launch(rehearsed.plan, problem, *rehearsed[1:])
    widen = narrow_products is not None
    trace = Trace(
        problem, torch.is_grad_enabled(), widen=widen, write_script=is_scripted and scripts.room > 0
    )
    try:
        plan = plan_for(trace, narrow_products)
    except CompileError:
        trace.surroundings.restore()  # the loop must start from what the recording found
        raise
    if trace.writer:
        scripts.learn(trace.writer, plan)
    return launch(plan, problem, trace.recorder.given, trace.roots, trace.surroundings)
