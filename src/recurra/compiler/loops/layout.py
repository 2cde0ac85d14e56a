"""How a loop's variables, lists and tensors map to the state, inputs and outputs of a scan."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.compiler import tree
from recurra.compiler.errors import CompileError
from recurra.compiler.loops.indices import Expression, Iterations
from recurra.compiler.loops.speculation import Number, Place
from recurra.compiler.loops.templates import Template, numbers_in
from recurra.compiler.watching.accesses import Location

Form = tuple[Any, ...]


class Variable(NamedTuple):
    """A variable, attribute or item, by the numbers of its holder and its key among the call's objects."""

    holder: int
    key: int

    def of(self, objects: Sequence[Any]) -> Location:
        return Location(objects[self.holder], objects[self.key])


class Carried(NamedTuple):
    variable: Variable
    template: Template
    leaves: list[int]  # the first values, among the call's objects
    mutated: tuple[int, ...]  # by place among the leaves, those that the iteration writes into, ...
    kept: tuple[int, ...]  # ... and leaves there, ...
    statistics: tuple[int, ...]  # ... as a batch norm does, whose writes autograd does not count


class Output(NamedTuple):
    place: Place
    template: Template
    dtypes: list[torch.dtype]
    added_at: str


class Layout(NamedTuple):
    period: int  # iterations in a step, where a branch depends on `t % period`
    decisions: dict[Expression, bool]  # how the branches on the index went
    growth: dict[int, int]
    counters: list[tuple[Variable, Any]]  # Python numbers, each with its increment
    carried: Sequence[Carried] = ()
    reads: Sequence[Place] = ()
    links: Mapping[Place, Place] = MappingProxyType(
        {}
    )  # a read of what the step before wrote, which is state
    numbers: Sequence[Number] = ()
    outputs: Sequence[Output] = ()
    leaves_values: bool = False  # other than in dead variables, so Python must run the last iteration
    collects_state: bool = False  # the one that it found, so Python must run the first iteration
    # Counting the leaves of `carried` and then of `outputs`: those that are an earlier one, reshaped or not.
    aliases: Mapping[int, int] = MappingProxyType({})

    @property
    def statistics(self) -> list[int]:
        """By place among the states."""
        flags = (at in each.statistics for each in self.carried for at in range(len(each.leaves)))
        return [at for at, is_statistic in enumerate(flags) if is_statistic]

    @staticmethod
    def common(layouts: Sequence["Layout"]) -> "Layout":
        """Of the paths through a body's branches on tensors."""
        first = layouts[0]
        fixed = [(*each[:5], each.links, each.outputs) for each in layouts]
        if any(each != fixed[0] for each in fixed):
            raise CompileError("a branch on a tensor whose sides differ in their state or outputs")
        aliases = {
            at: to for at, to in first.aliases.items() if all(e.aliases.get(at) == to for e in layouts)
        }
        return first._replace(
            reads=list(dict.fromkeys(place for each in layouts for place in each.reads)),
            numbers=list(dict.fromkeys(number for each in layouts for number in each.numbers)),
            leaves_values=any(each.leaves_values or each.aliases != aliases for each in layouts),
            collects_state=any(each.collects_state for each in layouts),
            aliases=aliases,
        )

    def iterations(self, start: int, end: int, columns: Sequence[Any], objects: Sequence[Any]) -> Iterations:
        """As many periods as take the same branches and stay inside what they index."""
        found = Iterations(start, (end - start) // self.period, self.period, columns, objects)
        found.growth = self.growth
        found.counters = [(variable.of(objects).get(), increment) for variable, increment in self.counters]
        for expression, outcome in self.decisions.items():
            outcomes = list(map(bool, found.values(expression)))
            found.count = outcomes.index(not outcome) if (not outcome) in outcomes else found.count
        for place in (*self.reads, *(output.place for output in self.outputs)):
            if place.source not in self.growth and found.count:
                size, values = _size(place, objects), found.values(place.position)
                ends = (values[0], values[-1]) if type(values) is range else (min(values), max(values))
                if not all(-size <= end < size for end in ends):
                    found.count = next(at for at, value in enumerate(values) if not -size <= value < size)
        return found

    def arguments(self, iterations: Iterations) -> tuple[list[Tensor], list[Tensor]]:
        """The first state, and the inputs with time first."""
        objects = iterations.objects
        init = [objects[leaf] for carried in self.carried for leaf in carried.leaves]
        xs = []
        for place in self.reads:
            holder, positions = objects[place.source], positions_of(place, iterations)
            if place not in self.links:
                xs += _gathered(holder, place, positions)
            else:
                first = holder[positions[0]] if place.dim is None else holder.select(place.dim, positions[0])
                init += tree.flatten(first)[0]
        for expression, dtype, device in self.numbers:
            values = list(iterations.values(expression))
            if not dtype.is_floating_point and np.asarray(values).dtype.kind == "f":
                raise TypeError("floats among integers")
            xs.append(torch.tensor(values, dtype=dtype, device=device))
        for output in self.outputs:  # any error must come before the kernel has run
            for expression in numbers_in(output.template):
                iterations.values(expression)
        return init, xs or [init[0].new_empty(iterations.count, 0)]

    def find_links(self, iterations: Iterations) -> dict[Place, Place] | None:
        """None if iterations meet in a tensor or list in any other way."""
        links = {}
        written = {output.place: positions_of(output.place, iterations) for output in self.outputs}
        for source in {place.source for place in written}:
            own = {place: positions for place, positions in written.items() if place.source == source}
            reads = [place for place in self.reads if place.source == source]
            if not reads and len(own) == 1 and type(*own.values()) is range:
                continue
            covered = {position for positions in own.values() for position in positions}
            if (
                len(covered) < len(own) * iterations.count
                or len({(p.dim, p.width) for p in (*own, *reads)}) > 1
            ):
                return None
            for place in (place for place in reads if place not in own):
                first, *later = positions_of(place, iterations)
                if first in covered:
                    return None
                if not covered.isdisjoint(later):
                    before = [other for other, positions in own.items() if list(positions[:-1]) == later]
                    if not before:
                        return None
                    links[place] = before[0]
        return links


def positions_of(place: Place, iterations: Iterations) -> Sequence[int]:
    """Counted from the start, and as a range where they are evenly spaced."""
    values = iterations.values(place.position)
    if min(values[0], values[-1]) < 0 if type(values) is range else min(values) < 0:
        size = _size(place, iterations.objects)
        values = [value % size for value in values]
    if type(values) is range or len(values) < 2 or values[0] == values[1]:
        return values
    even = range(values[0], values[0] + len(values) * (values[1] - values[0]), values[1] - values[0])
    return even if list(even) == values else values


def along_time(tensor: Tensor, positions: Sequence[int]) -> tuple[Any, bool]:
    """An index into the first axis, and whether what it picks is in the opposite order."""
    if type(positions) is not range:
        return torch.tensor(positions, device=tensor.device), False
    ascending = positions if positions.step > 0 else positions[::-1]
    return slice(ascending.start, ascending[-1] + 1, ascending.step), positions.step < 0


def forms_of(init: Sequence[Tensor], xs: Sequence[Tensor]) -> list[Form]:
    shapes = [*(state.shape for state in init), *(x.shape[1:] for x in xs)]
    return [
        (shape, type(t), t.dtype, t.device, t.requires_grad)
        for shape, t in zip(shapes, (*init, *xs), strict=True)
    ]


def forms_without_time(objects: Sequence[Any], time_axes: Mapping[int, int | None]) -> list[Form]:
    """Of the tensors that a body met before it was refused, which may be the reason."""
    return [
        ([size for at, size in enumerate(t.shape) if at != time_axes.get(number)], type(t), t.dtype, t.device)
        for number, t in enumerate(objects)
        if isinstance(t, Tensor) and not t.is_nested
    ]


def _gathered(holder: Any, place: Place, positions: Sequence[int]) -> list[Tensor]:
    if place.dim is None:
        leaves, structure = tree.flatten(holder[positions[0]])
        rows = [tree.flatten_like(structure, holder[at]) for at in positions]
        columns = list(zip(*rows, strict=True))
        if any(len({(t.dtype, t.requires_grad) for t in column}) > 1 for column in columns if leaves):
            raise TypeError("a list whose tensors differ in type")
        return list(map(torch.stack, columns))
    if place.width is None:
        steps = holder.movedim(place.dim, 0) if place.dim else holder
    else:
        steps = holder.unfold(place.dim, place.width, 1).movedim(place.dim, 0).movedim(-1, place.dim + 1)
    index, is_flipped = along_time(holder, positions)
    picked = steps if len(positions) == len(steps) and type(index) is slice else steps[index]
    return [picked.flip(0) if is_flipped else picked]


def _size(place: Place, objects: Sequence[Any]) -> int:
    holder = objects[place.source]
    return len(holder) if place.dim is None else holder.shape[place.dim] - (place.width or 1) + 1
