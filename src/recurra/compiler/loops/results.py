"""Leaves a kernel's results where the loop's iterations would have left them."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from recurra.compiler.loops import stacking
from recurra.compiler.loops.indices import Iterations
from recurra.compiler.loops.layout import Layout, Output, along_time, positions_of
from recurra.compiler.loops.templates import put_together


def hand_over(
    layout: Layout, iterations: Iterations, state: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    objects, ys = iterations.objects, iter(outputs)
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
    _leave_state(layout, iterations, state)


def _values(output: Output, iterations: Iterations, ys: Any) -> Any:
    """For a tensor, all steps in one. For a list, one element for each step."""
    leaves = [next(ys).to(dtype) for dtype in output.dtypes]
    if output.place.dim is not None:
        return leaves[0]
    pieces = list(map(stacking.steps_of, leaves))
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
        leaves = [next(finals).to(objects[leaf].dtype).contiguous() for leaf in carried.leaves]
        if carried.stays:
            objects[carried.leaves[0]].copy_(leaves[0])
        else:
            carried.variable.of(objects).set(put_together(carried.template, iter(leaves), objects, repr))
