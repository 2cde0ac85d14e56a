"""A `Loop` stage for one item, vectorised along its densest axis."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from recurra.compiler import geometry
from recurra.compiler.cpu import elementwise, functions
from recurra.compiler.cpu.frame import Frame, Item
from recurra.compiler.cpu.ir import Function, Operand, Type, Value, Variable, element_of
from recurra.compiler.faults import Fault
from recurra.compiler.geometry import Window
from recurra.compiler.graph import Indexing, Node
from recurra.compiler.program import Access, Loop, Program, Space, Store

_BAD_INDEX = Fault(0, IndexError, "An index that the step looks up is out of range.")
_DIVISION_BY_ZERO = Fault(0, ZeroDivisionError, "The step divides an integer by zero.")


def faults_of(program: Program) -> list[Fault]:
    """A kernel's status is 0, or a place in this list counted from 1."""
    return [_BAD_INDEX, _DIVISION_BY_ZERO, *program.faults]


def load(address: Value, dtype: torch.dtype, lanes: int = 1, mask: Value | None = None) -> Value:
    if dtype == torch.bool:
        return address.load(Type("i8", lanes), mask).differs(0)
    return address.load(Type(element_of(dtype), lanes), mask)


def store(address: Value, value: Value, mask: Value | None = None) -> None:
    address.store(value.convert("zext", "i8") if value.type.element == "i1" else value, mask)


def sweep(f: Function, count: int, lanes: int, body: Callable[[Value, Value | None], None]) -> None:
    """Calls `body(start, mask)` for whole vectors, and then for the rest."""
    whole = count // lanes * lanes
    if whole:
        with f.range(0, whole, lanes) as start:
            body(start, None)
    if whole < count:
        body(f.integer(whole), f.first_lanes(count - whole, lanes))


class LoopEmitter:
    def __init__(self, frame: Frame, loop: Loop, item: Item) -> None:
        self.frame, self.f, self.loop, self.item = frame, frame.function, loop, item
        accesses = list(dict.fromkeys(loop.accesses))
        windows = [access.window for access in accesses]
        if len(loop.shape) > 1:
            axes = range(len(loop.shape))
            inner = max(reversed(axes), key=lambda axis: _fitness_for_lanes(windows, axis))
            windows = [w.take_axes(sorted(axes, key=lambda axis: axis == inner)) for w in windows]
        windows = [w if w.shape else Window((1,), (0,), w.offset) for w in geometry.coalesce(*windows)]
        self.strides = {access: window.strides for access, window in zip(accesses, windows, strict=True)}
        *self.outer, self.count = windows[0].shape
        self.lanes = self._choose_lanes()

    def emit(self) -> None:
        f = self.f
        self.starts = {access: self._start(access) for access in self.strides}
        self.keys = {node: self._random_key(*node.detail) for node in self.loop.body if node.op == "uniform"}
        for target in self.loop.stores:
            if target.fresh and not self._is_written_once(target):
                self._fill(target)
        with self._outer_loops():
            self.fixed = {
                node: self._load(a, f.integer(0), None)
                for node, a in self.loop.loads.items()
                if self._is_fixed(a)
            }
            self.sums = {
                s: Variable(self._identity(s, self.lanes)) for s in self.loop.stores if self._reduces_lanes(s)
            }
            sweep(f, self.count, self.lanes, self._body)
            for target, partial in self.sums.items():
                total = _across_lanes(str(target.combine), partial.get(), target.value.dtype)
                self._write(target, self.starts[target.access], total, None)

    def _start(self, access: Access) -> Value:
        if access.buffer.space is Space.INDEX:
            return self.f.integer(access.window.offset)
        return self.frame.address(access, self.item)

    def _choose_lanes(self) -> int:
        indices = [target.scatter[0] for target in self.loop.stores if target.scatter]
        if self.count == 1 or not all(map(self._is_same_across_lanes, indices)):
            return 1  # lanes of a scatter could collide
        nodes = [*self.loop.loads, *self.loop.body]
        widest = max((node.dtype.itemsize for node in nodes if node.dtype.is_floating_point), default=4)
        return min(self.frame.layout.target.vector_bytes // widest, 1 << (self.count - 1).bit_length())

    def _is_fixed(self, access: Access) -> bool:
        return self.strides[access][-1] == 0

    def _is_same_across_lanes(self, node: Node) -> bool:
        return node.op == "const" or (node in self.loop.loads and self._is_fixed(self.loop.loads[node]))

    def _reduces_lanes(self, target: Store) -> bool:
        return target.combine is not None and self._is_fixed(target.access) and not target.scatter

    def _is_written_once(self, target: Store) -> bool:
        return target.fresh and not target.scatter and all(self.strides[target.access][:-1])

    def _identity(self, target: Store, lanes: int) -> Value:
        dtype = target.value.dtype
        return self.f.constant(
            Type(element_of(dtype), lanes), elementwise.identity(str(target.combine), dtype)
        )

    def _fill(self, target: Store) -> None:
        buffer = target.access.buffer
        start, lanes = self.frame.start(buffer, self.item, target.access.later), max(self.lanes, 4)
        value = self._identity(target, lanes)
        sweep(
            self.f,
            buffer.size,
            lanes,
            lambda at, mask: store(start + at * buffer.dtype.itemsize, value, mask),
        )

    def _random_key(self, stream: int, for_each_row: bool) -> Value:
        key = functions.scramble(functions.scramble(self.frame.number("seed"), stream), self.item.step)
        return functions.scramble(key, self.item.row) if for_each_row else key

    @contextlib.contextmanager
    def _outer_loops(self) -> Iterator[None]:
        with contextlib.ExitStack() as loops:
            for axis, n in enumerate(self.outer):
                index = loops.enter_context(self.f.range(0, n))
                self.starts = {
                    a: start + index * (self.strides[a][axis] * _unit(a)) for a, start in self.starts.items()
                }
            yield

    def _place(self, access: Access, at: Value, shift: Operand = 0) -> Value:
        """A pointer if the lanes are neighbours or all the same, and otherwise a vector of pointers."""
        stride = self.strides[access][-1]
        first = self.starts[access] + at * (stride * _unit(access))
        is_spread = isinstance(shift, Value) and shift.type.lanes > 1
        if self.lanes == 1 or (stride in (0, 1) and not is_spread and access.buffer.space is not Space.INDEX):
            return first + shift
        offsets = self.f.vector("i64", [lane * stride * _unit(access) for lane in range(self.lanes)])
        return (first.splat(self.lanes) + shift if is_spread else (first + shift).splat(self.lanes)) + offsets

    def _load(self, access: Access, at: Value, mask: Value | None, shift: Operand = 0) -> Value:
        place, dtype = self._place(access, at, shift), access.buffer.dtype
        if access.buffer.space is Space.INDEX:
            return place.convert("trunc", "i32")
        if place.type.lanes == 1 and self._is_fixed(access):
            return load(place, dtype).splat(self.lanes)
        return load(place, dtype, self.lanes, mask)

    def _write(self, target: Store, place: Value, value: Value, mask: Value | None) -> None:
        if target.combine and not self._is_written_once(target):
            dtype = target.value.dtype
            value = elementwise.combine(
                target.combine, load(place, dtype, value.type.lanes, mask), value, dtype
            )
        store(place, value, mask)

    def _body(self, at: Value, mask: Value | None) -> None:
        values = {
            node: self.fixed.get(node) or self._load(access, at, mask)
            for node, access in self.loop.loads.items()
        }

        def value_of(node: Node) -> Value:
            return values.get(node) or self.f.constant(Type(element_of(node.dtype), self.lanes), node.detail)

        def shift(index: Node, indexing: Indexing, access: Access) -> Value:
            value = value_of(index).lane(0) if self._is_same_across_lanes(index) else value_of(index)
            is_bad = value.compare("", "uge", indexing.bound)
            self._report_if(is_bad, mask, _BAD_INDEX)
            return is_bad.select(0, value) * (indexing.stride * _unit(access))

        for node in self.loop.body:
            if node.op == "lookup":
                table = self.loop.tables[node]
                values[node] = self._load(table, at, mask, shift(node.args[1], node.detail, table))
            elif node.op == "check":
                self._report_if(value_of(node.args[0]) ^ 1, mask, node.detail)
            elif node.op == "uniform":
                values[node] = functions.uniform(
                    self.keys[node], value_of(node.args[0]), element_of(node.dtype)
                )
            else:
                if node.op in ("div", "rem") and not node.dtype.is_floating_point:
                    self._report_if(value_of(node.args[1]).equals(0), mask, _DIVISION_BY_ZERO)
                values[node] = elementwise.evaluate(node, list(map(value_of, node.args)))
        for target in self.loop.stores:
            value = value_of(target.value)
            if target in self.sums:
                before = self.sums[target].get()
                after = elementwise.combine(str(target.combine), before, value, target.value.dtype)
                self.sums[target].set(mask.select(after, before) if mask else after)
            else:
                moved = shift(*target.scatter, target.access) if target.scatter else 0
                self._write(target, self._place(target.access, at, moved), value, mask)

    def _report_if(self, condition: Value, mask: Value | None, fault: Fault) -> None:
        if mask and condition.type.lanes > 1:
            condition &= mask
        with self.f.when(functions.any_lane(condition)):
            self.frame.report(faults_of(self.frame.layout.program).index(fault) + 1)


def _fitness_for_lanes(windows: list[Window], axis: int) -> float:
    """Gathers cost most; then a dense axis beats a broadcast one, and a long axis a short one."""
    strides = [window.strides[axis] for window in windows]
    return (
        -3 * sum(stride not in (0, 1) for stride in strides)
        + (1 in strides)
        + min(windows[0].shape[axis], 16) / 8
    )


def _across_lanes(op: str, vector: Value, dtype: torch.dtype) -> Value:
    while (half := vector.type.lanes // 2) > 1:
        low, high = (vector.shuffle(vector, range(start, start + half)) for start in (0, half))
        vector = elementwise.combine(op, low, high, dtype)
    return elementwise.combine(op, vector.lane(0), vector.lane(1), dtype) if half else vector


def _unit(access: Access) -> int:
    return 1 if access.buffer.space is Space.INDEX else access.buffer.dtype.itemsize
