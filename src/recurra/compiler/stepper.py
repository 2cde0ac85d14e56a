"""One step at a time, for streams. The step is recorded again only when something that it reads changes."""

import ctypes
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recurra.compiler import api, torch_private, tree
from recurra.compiler.backend import is_proven
from recurra.compiler.errors import CompileError
from recurra.compiler.graph import numbered
from recurra.compiler.launch import dense, extent_of, launch, outputs_of
from recurra.compiler.plan import plan_for
from recurra.compiler.problem import Problem, Step, pose
from recurra.compiler.step_graph import STATE, X
from recurra.compiler.tracing.surroundings import Surroundings
from recurra.compiler.tracing.trace import Trace
from recurra.compiler.tree import Tree

_FORM = operator.attrgetter("shape", "dtype", "device")


class Stepper:
    """`state, y = stepper(state, x)` is `step(state, x)` without gradients."""

    def __init__(self, step: Step, backend: str = "auto") -> None:
        self.step, self.backend = step, api.chosen_backend(backend)
        self._bound: _Bound | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_bound": None}

    def __call__(self, state: Tree, x: Tree) -> tuple[Tree, Tree]:
        leaves, structure = tree.flatten((state, x), "The state or x")
        bound = self._bound
        is_watched = torch_private.is_transformed() or torch_private.has_users_function_mode()
        if self.backend == "eager" or torch.compiler.is_compiling() or is_watched:
            bound = None
        elif bound is None or not bound.fits(leaves, structure):
            bound = self._bound = self._bind(state, x, leaves, structure)
        if bound is None:
            with torch.no_grad():
                return self.step(state, x)
        return bound.run(leaves)

    def _bind(
        self, state: Tree, x: Tree, leaves: Sequence[Tensor], structure: tree.Structure
    ) -> "_Bound | None":
        problem = pose(self.step, state, tree.map_leaves(lambda leaf: leaf[None], x), None, False, None)
        if api.needs_plain_loop(problem) or torch.is_autocast_enabled(problem.device.type):
            return None
        try:
            with torch.no_grad():
                return _Bound(problem, leaves, structure)
        except CompileError as error:
            if self.backend == "compiled":
                raise
            api.warn_once(error)
            self.backend = "eager"
            return None


def _sample(storage: torch.UntypedStorage) -> np.ndarray:
    """A live view of a few bytes: an update through `.data` changes no version, but it changes these."""
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.ctypeslib.as_array(memory)[:: storage.nbytes() // 16 | 1]


class _Bound:
    def __init__(self, problem: Problem, leaves: Sequence[Tensor], structure: tree.Structure) -> None:
        trace = Trace(problem, wants_grad=False)
        self.problem, self.plan = problem, plan_for(trace, None)
        if not is_proven(problem.device):  # a launch checks the kernel against the loop
            launch(self.plan, problem, trace.recorder.given, (), None)
        self.kernel = self.plan.kernels.forward.bind()
        self.arrays = self.plan.captured_arrays(self.plan.kernels.forward, trace.recorder.given)
        self.names = numbered(STATE, len(problem.init)) + numbered(X, len(problem.xs))
        self.arrange = dense if any(leaf.dtype.itemsize == 2 for leaf in leaves) else Tensor.contiguous
        self.extent = extent_of(self.plan, problem)
        self.surroundings = Surroundings(problem.step)
        self.weights = list(trace.recorder.roots.values())
        self.versioned = [weight for weight in self.weights if not weight.is_inference()]
        self.signature = self._signature(leaves, structure)
        self.storages = [w.untyped_storage() for w in self.weights if w.is_cpu and w.numel()]
        self.samples = list(map(_sample, self.storages))
        self.sampled = list(map(np.ndarray.tobytes, self.samples))

    def _signature(self, leaves: Sequence[Tensor], structure: tree.Structure) -> list[Any]:
        versions = map(torch_private.version, self.versioned)
        return [structure, *versions, *map(Tensor.data_ptr, self.weights), *map(_FORM, leaves)]

    def fits(self, leaves: Sequence[Tensor], structure: tree.Structure) -> bool:
        return (
            self._signature(leaves, structure) == self.signature
            and list(map(np.ndarray.tobytes, self.samples)) == self.sampled
            and not self.surroundings.changes()
        )

    def run(self, leaves: Sequence[Tensor]) -> tuple[Tree, Tree]:
        plan, arrays = self.plan, self.arrays
        extent = extent_of(plan, self.problem) if plan.is_random else self.extent
        for name, leaf in zip(self.names, map(self.arrange, leaves), strict=True):
            arrays[name] = leaf if name.kind == STATE else leaf.unsqueeze(0)
        outputs = outputs_of(plan, self.kernel(extent, arrays), extent)
        ys = outputs[plan.states :]
        for y in ys:
            y.squeeze_(0)
        return tree.unflatten(self.problem.state_structure, outputs), tree.unflatten(plan.y_structure, ys)
