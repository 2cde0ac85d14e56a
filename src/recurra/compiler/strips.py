"""Schedules a step with matrix states, a segment of steps at a time.

The work on the matrices is cut out of the step. What it needs runs ahead of it, and what needs it behind.
In between, one strip of the state after another goes through the whole segment while it stays in cache.
Only each segment's first state is saved, and the backward replays the rest from it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from recurra.compiler import graph, sleeping
from recurra.compiler.geometry import Window
from recurra.compiler.graph import ELEMENTWISE, Name, Node
from recurra.compiler.lowering.rows import Rows, without_batch
from recurra.compiler.matrix_states import STRIP_BYTES
from recurra.compiler.program import (
    TEMPORARY,
    Access,
    Buffer,
    Loop,
    Phases,
    Sink,
    Space,
    Store,
    Strips,
    touched_by,
)
from recurra.compiler.step_graph import DSTATE, STATE

_LOCAL = Space.STRIP, Space.REPLAY
_MIN_RUN = 16  # of neighbouring elements in a strip
_MIN_STRIPS = 4  # for threads to share
Scheduler = Callable[[Sequence[Sink], Mapping[Node, Access], Sequence[Node]], Phases]


class Cut:
    """Sorts the nodes of one pass. Those that depend on a matrix are `inside` the strips, or else behind."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        checks: Sequence[Node],
        given: Mapping[Node, Access],
        replays: Sequence[Sink],
    ) -> None:
        """`given` has the homes of the matrices, and `replays` the sinks of their next values."""
        self.sinks, self.checks, self.given, self.replays = sinks, checks, given, replays
        self.matrices = {node for node, home in given.items() if home.buffer.space in _LOCAL}
        self.size = min(node.size for node in self.matrices)
        self.saved = {
            node: home for node, home in given.items() if not node.args or node not in self.matrices
        }
        self.nodes = graph.ordered([*(sink.value for sink in sinks), *checks], given)
        self.dependent = self._dependent()
        seeds = [sink.value for sink in sinks if sink.access.buffer.space in _LOCAL]
        seeds += [n for n in self.dependent if n not in given and any(map(self._is_large, (n, *n.args)))]
        self.inside = self.dependent.intersection(graph.ordered(seeds, given))

    @property
    def is_possible(self) -> bool:
        """Not if the matrix drives its own inputs, through a product or another state."""
        inside = [node for node in self.inside if node not in self.matrices]
        are_plain = all(
            node.op in ELEMENTWISE or node.op == "view" or (node.op == "reduce" and not self._is_large(node))
            for node in inside
        )
        return are_plain and not any(map(sleeping.clock_of, self.nodes))

    def scheduled(self, schedule: Scheduler) -> tuple[Phases, Strips]:
        def is_inside(sink: Sink) -> bool:
            return sink.access.buffer.space in _LOCAL or (
                sink.value in self.inside and self._is_large(sink.value)
            )

        inner = [sink for sink in self.sinks if is_inside(sink)]
        late = [sink for sink in self.sinks if not is_inside(sink) and sink.value in self.dependent]
        early = [sink for sink in self.sinks if not is_inside(sink) and sink.value not in self.dependent]
        early_checks, late_checks = (
            [check for check in self.checks if (check in self.dependent) == is_late]
            for is_late in (False, True)
        )
        inner_checks = [check for check in late_checks if check in self.inside]
        late_checks = [check for check in late_checks if check not in self.inside]
        read_late = graph.ordered(
            [*(s.value for s in late), *late_checks], {*self.inside_sources, *self.given}
        )
        results = _handed_over([n for n in read_late if n in self.inside_sources], "strip")
        inputs = _handed_over(self._inputs(), "ahead")

        ahead = schedule([*early, *itertools.starmap(Sink, inputs.items())], self.given, early_checks)
        sinks = [*inner, *(Sink(node, access, is_copy=True) for node, access in results.items())]
        loop = _loops(schedule(sinks, {**self.given, **inputs}, inner_checks))
        replay = _loops(schedule(self.replays, {**self.saved, **inputs}, ()))
        behind = schedule(late, {**self.given, **inputs, **results}, late_checks)
        if not any(buffer.space is Space.REPLAY for buffer in touched_by(loop)):
            replay = []
        carried = [sink for sink in inner if sink.access.buffer.space is Space.STRIP]
        for sink in carried:
            loop = _updating_in_place(loop, sink)
        enter = [_copy(s.value, _between_segments(s), s.access) for s in carried]
        enter += [
            _copy(s.value, _between_segments(s), s.access._replace(later=False))
            for s in self.replays
            if replay
        ]
        leave = [_copy(s.value, s.access, _between_segments(s)._replace(later=True)) for s in carried]
        first = next(node for node in self.given if node in self.matrices and not node.args)
        strips = _in_strips(Strips((), enter, replay, loop, leave, behind), first)
        return ahead._replace(after=[*ahead.after, *_clearing(strips)]), strips

    @property
    def inside_sources(self) -> set[Node]:
        return {node for node in self.inside if node.op != "view"}

    def _is_large(self, node: Node) -> bool:
        return node.size >= self.size

    def _dependent(self) -> set[Node]:
        carries = {sink.access.buffer.name: sink.value for sink in self.sinks if sink.is_carry}
        found, known = set(self.matrices), 0
        while len(found) > known:
            known = len(found)
            for node in self.nodes:
                origins = [carries.get(node.detail)] if node.op == "input" else node.args
                if node not in self.given and not found.isdisjoint(origins):
                    found.add(node)
        return found

    def _inputs(self) -> list[Node]:
        """The small values that are computed ahead. Large ones, such as outer products, are not stored."""
        replayed = graph.ordered((sink.value for sink in self.replays), self.saved)
        stack = [sink.value for sink in (*self.sinks, *self.replays) if sink.access.buffer.space in _LOCAL]
        stack += [node for node in self.nodes if node in self.dependent]
        found: dict[Node, None] = {}
        seen: set[Node] = set()
        while stack:
            node = stack.pop()
            if node in seen or node in self.saved or (node in self.given and node not in replayed):
                continue
            seen.add(node)
            is_inline = node.op == "view" or (node.op in ELEMENTWISE and self._is_large(node))
            if node in self.dependent or is_inline:
                stack += node.args
            elif node.args:
                found[node] = None
        return list(found)


def between_segments(buffer: Buffer) -> Buffer:
    return buffer._replace(space=Space.SEGMENT) if buffer.space in _LOCAL else buffer


def _between_segments(sink: Sink) -> Access:
    return Access(between_segments(sink.access.buffer), sink.access.window)


def _handed_over(nodes: Sequence[Node], kind: str) -> dict[Node, Access]:
    return {
        node: Access(Buffer(Space.CHUNK, Name(kind, at), node.dtype, node.size), Window.dense(node.shape))
        for at, node in enumerate(nodes)
    }


def _copy(like: Node, source: Access, target: Access) -> Loop:
    return Loop(like.shape, None, {like: source}, {}, [], [Store(like, target)])


def _changed(loop: Loop, change: Callable[[Access], Access]) -> Loop:
    return dataclasses.replace(
        loop,
        loads={node: change(access) for node, access in loop.loads.items()},
        stores=[store._replace(access=change(store.access)) for store in loop.stores],
    )


def _loops(phases: Phases) -> list[Loop]:
    def in_strip(access: Access) -> Access:
        is_temporary = access.buffer.name.kind == TEMPORARY
        return access._replace(buffer=access.buffer._replace(space=Space.STRIP)) if is_temporary else access

    return [_changed(stage, in_strip) for stage in itertools.chain(*phases) if isinstance(stage, Loop)]


def _updating_in_place(loops: list[Loop], sink: Sink) -> list[Loop]:
    """A strip has one copy of its state. Where the old value is still needed, the new one waits beside it."""
    new = sink.access
    written = next(at for at, loop in enumerate(loops) if any(s.access == new for s in loop.stores))
    if not any(
        access.buffer == new.buffer and access.later != new.later and (at or access.window != new.window)
        for at, loop in enumerate(loops[written:])
        for access in loop.loads.values()
    ):
        return loops
    beside = new.buffer._replace(name=Name(f"next_{new.buffer.name.kind}", new.buffer.name.number))

    def moved(access: Access) -> Access:
        return (
            access._replace(buffer=beside)
            if (access.buffer, access.later) == (new.buffer, new.later)
            else access
        )

    return [*(_changed(loop, moved) for loop in loops), _copy(sink.value, moved(new), new)]


def _in_strips(strips: Strips, matrix: Node) -> Strips:
    """Cuts each axis along which the work is independent, until a strip is small enough."""
    shape = list(matrix.shape)
    for axis, n in enumerate(matrix.shape):
        run, size = math.prod(shape[axis + 1 :]), math.prod(shape) * matrix.dtype.itemsize
        counts = [count for count in range(1, n + 1) if n % count == 0 and n // count * run >= _MIN_RUN]
        least = _MIN_STRIPS if axis == 0 and len(shape) > 2 else 1
        count = next((c for c in counts if size <= c * STRIP_BYTES and c >= least), max(counts, default=1))
        if count > 1 and (cut := _split(strips, matrix.detail.number, n // count * run, count)):
            strips, shape[axis] = cut, n // count
    return strips


def _split(strips: Strips, number: int, run: int, count: int) -> Strips | None:
    """Treats `count` parts of the matrix as lowering treats the rows of a batch. None if they mix."""
    loops = strips.loops
    names = Name(STATE, number), Name(DSTATE, number)
    runs = {buffer: run for buffer in touched_by(loops) if buffer.space in _LOCAL and buffer.name in names}
    axes: dict[Loop, Rows] = {}
    while loop := next(
        (s for s in loops if s not in axes and any(a.buffer in runs for a in s.accesses)), None
    ):
        local = [access for access in loop.accesses if access.buffer.space in _LOCAL]
        for access in sorted(local, key=lambda access: access.buffer not in runs):
            if access.buffer not in runs:
                runs[access.buffer] = access.window.strides[axes[loop].axis] * axes[loop].run
            own = runs[access.buffer]
            found = without_batch(access.window, own, count) if own > 0 else None
            if not found or access.buffer.size % (own * count) or axes.setdefault(loop, found[1]) != found[1]:
                return None
        if loop.shape[axes[loop].axis] != axes[loop].run * count:
            return None
    if len(axes) < len(loops):
        return None

    def narrowed(loop: Loop) -> Loop:
        axis, length = axes[loop]

        def narrow(access: Access) -> Access:
            buffer, window = access.buffer, access.window
            if buffer not in runs:
                shifts = (*access.shifts, window.strides[axis] * length)
                return access._replace(window=window.narrowed(axis, 0, length), shifts=shifts)
            found = without_batch(window, runs[buffer], count)
            assert found is not None
            return access._replace(buffer=buffer._replace(size=buffer.size // count), window=found[0])

        shape = *loop.shape[:axis], length, *loop.shape[axis + 1 :]
        return dataclasses.replace(_changed(loop, narrow), shape=shape)

    shared = (store for loop in loops for store in loop.stores if store.access.buffer not in runs)
    if any(store.combine not in (None, "add") for store in shared):
        return None
    enter, replay, steps, leave = (list(map(narrowed, part)) for part in strips[1:5])
    return Strips((*strips.counts, count), enter, replay, steps, leave, strips.behind)


def _clearing(strips: Strips) -> Iterator[Loop]:
    """No strip can start a result afresh, since the others write to it too."""
    for loop in strips.loop:
        for at, store in enumerate(loop.stores):
            buffer = store.access.buffer
            if store.fresh and buffer.space not in _LOCAL and strips.counts:
                loop.stores[at] = store._replace(fresh=False)
                zero = graph.const(0, (buffer.size,), buffer.dtype)
                yield Loop(
                    zero.shape, None, {}, {}, [], [Store(zero, Access(buffer, Window.dense(zero.shape)))]
                )
