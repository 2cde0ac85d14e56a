"""One step at a time, for streams: a scan of length one, without what a scan works out at each call."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.compiler import api, recordings, running, torch_private, tree
from recurra.compiler.backend import Extent
from recurra.compiler.graph import numbered
from recurra.compiler.launch import dense, outputs_of, seed_for
from recurra.compiler.plan import Plan
from recurra.compiler.problem import Step, pose
from recurra.compiler.recordings import Recording
from recurra.compiler.step_graph import STATE, X
from recurra.compiler.tree import Tree

_FORM = operator.attrgetter("shape", "dtype", "device")


class Stepper:
    """`state, y = stepper(state, x)` is `step(state, x)` without gradients."""

    def __init__(self, step: Step, backend: str = "auto") -> None:
        self.step, self.backend = step, api.chosen_backend(backend)
        self._form: list[Any] = []
        self._recording: Recording | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_form": [], "_recording": None}

    def __call__(self, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        with_grad = torch.is_grad_enabled()
        torch_private.set_grad_enabled(False)  # `no_grad` would take a tenth of the step's time
        try:
            return self._step(state, x)
        finally:
            torch_private.set_grad_enabled(with_grad)

    def _step(self, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        if (
            self.backend == "eager"
            or torch.compiler.is_compiling()
            or torch_private.is_autocasting()
            or api.is_observed()
        ):
            return self.step(state, x)
        leaves, structure = tree.flatten((state, x), "The state or x")
        form = [structure, torch.get_default_dtype(), *map(type, leaves), *map(_FORM, leaves)]
        recording = self._recording if form == self._form else None
        if recording is None or (binding := recording.bind(self.step, None)) is None:
            return self._scan(state, x, form)
        if (
            recording.plan is None
            or recording.leaves_state
            or not all(map(torch_private.has_plain_memory, leaves))
        ):
            return self.step(state, x)
        return self._launch(recording.plan, binding.given, leaves)

    def _scan(self, state: Tree, x: Tree, form: list[Any]) -> tuple[Tree, Tree]:
        xs = tree.map_leaves(lambda leaf: leaf[None], x)
        problem = pose(self.step, state, xs, None, False, None)
        state, ys = api.scan(self.step, state, xs, backend=self.backend)
        binding = None if running.needs_plain_loop(problem) else recordings.find(problem)
        self._recording = binding and binding.recording
        if binding and running.refusal_by_the_back_end(binding, problem):
            self._recording = binding.recording._replace(plan=None)
        self._form, self._state_structure = form, problem.state_structure
        self._names = numbered(STATE, len(problem.init)) + numbered(X, len(problem.xs))
        self._arrange = (
            dense if any(t.dtype.itemsize == 2 for t in problem.init + problem.xs) else Tensor.contiguous
        )
        self._extent = Extent(1, problem.rows, None, False, 0)
        return state, tree.map_leaves(lambda y: y[0], ys)

    def _launch(self, plan: Plan, given: Sequence[Tensor], leaves: Sequence[Tensor]) -> tuple[Tree, Tree]:
        kernel = plan.kernels.forward
        arrays = plan.captured_arrays(kernel, given)
        extent = self._extent._replace(seed=seed_for(plan)) if plan.is_random else self._extent
        for name, leaf in zip(self._names, map(self._arrange, leaves), strict=True):
            arrays[name] = leaf if name.kind == STATE else leaf.unsqueeze(0)
        outputs = outputs_of(plan, kernel(extent, arrays), extent)
        ys = outputs[plan.states :]
        for y in ys:
            y.squeeze_(0)
        return tree.unflatten(self._state_structure, outputs), tree.unflatten(plan.y_structure, ys)
