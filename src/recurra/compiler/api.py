"""The public entry points."""

from torch import Tensor

from recurra.compiler import eager, tree
from recurra.compiler.problem import Lengths, Step, pose
from recurra.compiler.tree import Tree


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
    """Run `step(state, x) -> (state, y)` along the first axis of `xs`; return the last state and all `y`."""
    problem = pose(step, init, xs, lengths, reverse, resets)
    result = eager.run(problem)
    return tree.unflatten(problem.state_structure, result.state), tree.unflatten(result.y_structure, result.ys)
