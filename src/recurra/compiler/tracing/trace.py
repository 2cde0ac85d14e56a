"""One step, recorded forward and, where needed, backward."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.compiler import torch_private
from recurra.compiler.errors import CompileError, users_line
from recurra.compiler.problem import Problem
from recurra.compiler.tracing.backprop import (
    Edge,
    backpropagate,
    edge_of,
    is_additive,
    outside_backward,
    users_functions,
)
from recurra.compiler.tracing.plain_forms import PlainForms
from recurra.compiler.tracing.recorder import Captured, Recorder, Ref, writes_in_place
from recurra.compiler.tracing.rehearsal import ScriptWriter
from recurra.compiler.tracing.surroundings import Surroundings

Operand = Ref | Captured


class Trace:
    """Running the step anew at every call is what keeps a kernel from going stale: `key` is what it did."""

    def __init__(
        self,
        problem: Problem,
        wants_grad: bool,
        *,
        widen: bool = False,
        locate: bool = False,
        write_script: bool = False,
        weights: Sequence[Tensor] | None = None,
    ) -> None:
        """`widen` reads half-precision tensors as float32. With `weights`, those alone are given."""
        self.problem, self.wants_grad, self.widen = problem, wants_grad, widen
        self.recorder = recorder = Recorder(problem.device, derive=weights is not None, locate=locate)
        recorder.encode(weights)
        self._only_weights_are_given = weights is not None
        self._state = [_argument(state, wants_grad and state.is_floating_point()) for state in problem.init]
        self._x = [_argument(_first_input(x, problem), wants_grad and x.requires_grad) for x in problem.xs]
        self.state = [recorder.vary(tensor) for tensor in self._state]
        self.x = [recorder.vary(tensor) for tensor in self._x]

        first_node = torch_private.next_sequence_number()
        self.writer = ScriptWriter(recorder, self._state + self._x, widen) if write_script else None
        with self._recording(problem.step) as self.surroundings, self.writer or contextlib.nullcontext():
            result = problem.advance(self._state, self._x)
        self._nodes = range(first_node, torch_private.next_sequence_number())
        self._outputs = result.state + result.ys
        self.outputs: list[Operand] = [recorder.encode(tensor) for tensor in self._outputs]
        self.y_structure = result.y_structure
        self.differentiable = [wants_grad and tensor.requires_grad for tensor in self._outputs]
        self.roots = [tensor for tensor in recorder.roots.values() if tensor.requires_grad]
        seen = recorder.made.keys() | recorder.roots.keys()
        self.roots += [t for t in recorder.given if t.requires_grad and id(t) not in seen]
        self.trains = wants_grad and any(t.requires_grad for t in (*problem.init, *problem.xs, *self.roots))

        if self.trains and recorder.derived_without_grad:
            self._check_functions_of_weights()

        if self.writer:
            has_own_backward = self.trains and (recorder.ran_without_grad or recorder.derived_without_grad)
            self.writer.finish(result, is_plain=not has_own_backward and not self.surroundings.changes())

        self.cotangents: dict[int, Ref] = {}  # by output
        self.input_gradients: list[tuple[Operand, ...]] = []  # the terms for each state, then each x
        self.captured_gradients: list[tuple[Captured, tuple[Operand, ...]]] = []
        self._has_backward = False
        if self.trains and recorder.ran_without_grad:  # a user's Function: its backward is Python too
            self.record_backward()
        self.key: Hashable = (
            tuple(recorder.calls),
            tuple(recorder.autograd_marks) if self.trains else None,
            tuple(recorder.derivations),
            (*self.state, None, *self.x, None, *self.outputs),
            (self.y_structure, *self.differentiable, *self.input_gradients, *self.captured_gradients),
            *[tensor.device for tensor in recorder.given],
        )

    def _check_functions_of_weights(self) -> None:
        """The loop runs a Function's backward on each step's gradient, and a kernel only on their sum."""
        edges = [edge_of(tensor) for tensor in self.recorder.given if tensor.grad_fn is not None]
        if not all(map(is_additive, users_functions(edges, self._nodes))):
            raise CompileError(
                "an autograd.Function of weights alone whose backward is not linear",
                "Apply it once, before the scan.",
                place_of(self.problem.step),
            )

    def record_backward(self) -> None:
        if self.trains and not self._has_backward:
            self._has_backward = True
            outside_backward(self._record_backward)

    def _record_backward(self) -> None:
        recorder = self.recorder
        recorder.derive = True
        recorder.owners.clear()
        seeds = []
        for at, output in enumerate(self._outputs):
            if self.differentiable[at]:
                cotangent = torch.zeros(output.shape, dtype=output.dtype, device=output.device)
                self.cotangents[at] = recorder.vary(cotangent)
                seeds.append((edge_of(output), cotangent))
        inputs = [edge_of(tensor) if tensor.requires_grad else None for tensor in self._state + self._x]
        made = () if self._only_weights_are_given else recorder.made.values()
        fixed = (t for t in (*made, *self.roots) if t.requires_grad and not recorder.varies(t))
        captured = {edge_of(tensor): tensor for tensor in fixed}
        without_grad = [root for root in self.roots if root.is_leaf and root.grad is None]
        try:
            with torch.no_grad(), self._recording(None):
                terms = backpropagate(seeds, {*inputs, *captured}, self._nodes)
        finally:
            touched = [root for root in without_grad if root.grad is not None]
            for root in touched:
                root.grad = None
        if touched:
            raise CompileError(
                "a backward that writes to `.grad` itself, as a reentrant checkpoint does",
                "Use scan's recompute=True.",
                place_of(self.problem.step),
            )
        self.input_gradients = [recorder.encode(terms.pop(edge, ()) if edge else ()) for edge in inputs]
        for edge, found in terms.items():
            target = captured[edge] if edge in captured else self._unread_leaf(edge)
            if not recorder.varies(target):  # else a leaf of the step's own, as for an inner gradient
                self.captured_gradients.append((recorder.encode(target), recorder.encode(found)))

    def _unread_leaf(self, edge: Edge) -> Tensor:
        """A tensor handed to a user's Function, whose forward did not read it."""
        leaf = getattr(edge[0], "variable", None)
        if leaf is not None and self.recorder.varies(leaf):
            return leaf
        for tensor in itertools.chain([] if leaf is None else [leaf], self.recorder.roots.values()):
            if tensor.requires_grad and edge_of(tensor) == edge and not self.recorder.varies(tensor):
                self.roots.append(tensor)
                return tensor
        raise CompileError("a gradient for a tensor that the step never reads", place=users_line())

    @contextlib.contextmanager
    def _recording(self, step: Any) -> Iterator[Surroundings]:
        surroundings = Surroundings(step)
        if surroundings.advances_an_iterator:
            raise has_side_effects(step)
        hooks = torch_private.hooks_registered()
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),  # a GPU's thread numbers its nodes apart
                torch_private.keeping_saved_tensors(),
                PlainForms(self.recorder, self.widen),
                self.recorder,
            ):
                yield surroundings
            if not all(self._is_recomputed_weight(*change) for change in surroundings.changes()):
                raise has_side_effects(step)
            if self.recorder.locate and not self.recorder.saw_every_write():
                raise CompileError("native code that torch does not see", place=place_of(self.problem.step))
            if hooks != torch_private.hooks_registered():
                raise CompileError(
                    "a hook registered in the step", "Use an autograd.Function.", place_of(step)
                )
        except Exception as error:
            surroundings.restore()
            if "leaf Variable that requires grad" in str(error):
                raise writes_in_place("operation").at(place_of(step)) from error
            raise
        finally:
            self.recorder.restore_generator()

    def _is_recomputed_weight(self, old: Any, new: Any) -> bool:
        """Weight norm, pruning and caches rebind an attribute to the same value at every step."""
        is_fixed = isinstance(new, Tensor) and not self.recorder.varies(new)
        return is_fixed and id(old) not in self.recorder.roots


def _argument(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_(requires_grad)


def _first_input(xs: Tensor, problem: Problem) -> Tensor:
    first, lengths = xs.detach()[0], problem.lengths
    if lengths is None or lengths.all():
        return first
    return first[
        torch.where(lengths > 0, torch.arange(len(lengths)), lengths.argmax())
    ]  # padding may be invalid


def place_of(step: Any) -> str:
    code = getattr(getattr(step, "forward", step), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else users_line()


def has_side_effects(step: Any) -> CompileError:
    return CompileError(
        "a step whose Python code keeps state of its own, such as a counter, a list or a random number",
        "Carry it in the state, return it in y, or pass it in xs.",
        place_of(step),
    )
