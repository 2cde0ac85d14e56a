"""Leaves a kernel's results where the loop's iterations would have left them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from recurra.compiler.loops import stacking
from recurra.compiler.loops.indices import Iterations
from recurra.compiler.loops.layout import Layout, Output, along_time, positions_of
from recurra.compiler.loops.templates import put_together


def hand_over(
    layout: Layout, iterations: Iterations, state: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    objects = iterations.objects
    firsts = (objects[leaf] for carried in layout.carried for leaf in carried.leaves)
    leaves: list[Any] = [new.to(old.dtype).contiguous() for new, old in zip(state, firsts, strict=False)]
    ys = iter(outputs)
    for at, earlier in layout.aliases.items():
        if at < len(leaves) and leaves[at].requires_grad == leaves[earlier].requires_grad:
            leaves[at] = _shaped(leaves[earlier], leaves[at].shape)
    finals, results = list(leaves), [*leaves, *outputs]
    for output in layout.outputs:
        for dtype in output.dtypes:
            whole, other = next(ys).to(dtype), layout.aliases.get(len(leaves))
            if output.place.dim is not None:
                leaves.append(whole)
            elif other is None or whole.requires_grad != results[other].requires_grad:
                leaves.append(stacking.steps_of(whole))
            elif other < len(finals):
                leaves.append(stacking.steps_of(whole, _shaped(finals[other], whole.shape[1:])))
            else:
                leaves.append([_shaped(piece, whole.shape[1:]) for piece in leaves[other]])
    _leave_outputs(layout, iterations, iter(leaves[len(finals) :]))
    _leave_state(layout, iterations, finals)


def _shaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.view(shape)


def _leave_outputs(layout: Layout, iterations: Iterations, ys: Iterator[Any]) -> None:
    objects = iterations.objects
    # Every expression is evaluated first, since some depend on a list's length.
    written = [
        (output, positions_of(output.place, iterations), _values(output, iterations, ys))
        for output in layout.outputs
    ]
    added: dict[int, list[Sequence[Any]]] = {}
    for output, positions, values in written:
        holder = objects[output.place.source]
        if output.added_at:
            added.setdefault(output.place.source, []).append(values)
        elif output.place.dim is None:
            for position, value in zip(positions, values, strict=True):
                holder[position] = value
        elif positions == range(holder.shape[output.place.dim]):  # a write through a view copies gradients
            holder.copy_(values.movedim(0, output.place.dim))
        else:
            index, is_flipped = along_time(holder, positions)
            holder.movedim(output.place.dim, 0)[index] = values.flip(0) if is_flipped else values
    ends = {output.place.source: output.added_at for output in layout.outputs}
    for source, columns in added.items():
        items = (
            list(itertools.chain.from_iterable(zip(*columns, strict=True)))
            if len(columns) > 1
            else columns[0]
        )
        if ends[source] == "front":
            objects[source][:0] = items[::-1]
        else:
            objects[source].extend(items)


def _values(output: Output, iterations: Iterations, ys: Iterator[Any]) -> Any:
    """For a tensor, all steps in one. For a list, one element for each step."""
    pieces = [next(ys) for _ in output.dtypes]
    if output.template == ("tensor",):
        return pieces[0]

    def element(at: int) -> Any:
        own = (each[at] for each in pieces)
        return put_together(
            output.template, own, iterations.objects, lambda number: iterations.values(number)[at]
        )

    return list(map(element, range(iterations.count)))


def _leave_state(layout: Layout, iterations: Iterations, state: Sequence[Tensor]) -> None:
    objects, finals = iterations.objects, iter(state)
    for number, (variable, increment) in enumerate(layout.counters):
        variable.of(objects).set(iterations.values(("counter", number))[-1] + increment)
    for carried in layout.carried:
        leaves = [next(finals) for _ in carried.leaves]
        for at in carried.kept:
            new, leaves[at] = leaves[at], objects[carried.leaves[at]]
            (leaves[at].data if at in carried.statistics else leaves[at]).copy_(new)
        carried.variable.of(objects).set(put_together(carried.template, iter(leaves), objects, repr))
