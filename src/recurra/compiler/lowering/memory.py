"""The contents of each recorded storage as a graph node, and the captured tensors that the graph reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recurra.compiler import graph
from recurra.compiler.errors import CompileError, mixes_rows
from recurra.compiler.geometry import Shape, Window
from recurra.compiler.graph import Name, Node
from recurra.compiler.lowering.rows import Layout, Rows, compute_type, row_shape, without_batch
from recurra.compiler.step_graph import ROW, SHARED
from recurra.compiler.tracing.recorder import Captured, Ref

_TYPES = {
    torch.float32,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
}
_LITERALS = (0, 1, -1, 2, 0.5, math.inf, -math.inf)


@dataclass
class Storage:
    size: int
    content: Node | Captured | CompileError  # an error is raised only if something needs the value
    run: int | None = None  # the stride of the batch; None where every row sees the same
    owner: Ref | None = None  # the view that a Captured content fills
    row_sum: CompileError | None = None  # set where the true value is the sum of the rows' contents
    conjunct: Node | None = None  # set where an error stands for `all` over the rows: one row's part


def window_of(operand: Ref | Captured) -> Window:
    return Window(tuple(operand.shape), operand.strides, operand.offset if isinstance(operand, Ref) else 0)


def node_type(dtype: torch.dtype) -> torch.dtype:
    if compute_type(dtype) not in _TYPES:
        raise CompileError(
            f"a tensor of type {dtype}", "Use real floating-point, integer or boolean tensors."
        )
    return compute_type(dtype)


class Memory:
    """With a batch of one no tensor has rows: nothing can mix them, and the graph comes out the same."""

    def __init__(self, batch: int, noise_rows: dict[Shape, Rows | None], spreads: bool = False) -> None:
        self.batch = batch
        self.spreads = spreads  # a shared value that is broadcast to the batch's size gains rows
        self.noise_rows = noise_rows  # for draws that are given only a shape
        self.storages: dict[int, Storage] = {}
        self.captured: dict[tuple[int, Layout], Name] = {}
        self.scalars: dict[Name, Tensor] = {}
        self.checks: list[Node] = []
        self.leading = Rows(0) if batch > 1 else None

    def declare(self, ref: Ref, name: Name, rows: Rows | None, row_sum: CompileError | None = None) -> None:
        shape = self.shape(ref, rows)
        node = graph.make("input", (), shape, node_type(ref.dtype), name)
        self.write(ref, node if node.size else graph.const(0, shape, node.dtype), rows, row_sum)

    def shape(self, operand: Ref | Captured, rows: Rows | None) -> Shape:
        return row_shape(operand.shape, rows, self.batch)

    def rows(self, operand: Any, *, of_constant: bool = False) -> Rows | None:
        """Where the batch lies in a varying operand. A constant fits any batch axis, so it claims none."""
        if not isinstance(operand, Ref) or operand.storage not in self.storages or 0 in operand.shape:
            return None
        storage = self._storage(operand)
        if storage.run is None:
            return None
        found = without_batch(window_of(operand), storage.run, self.batch)
        if _is_constant(storage):
            return found[1] if found and of_constant else None
        if found is None:
            raise mixes_rows("a slice or reshape")
        return found[1]

    def row_sum(self, operand: Any) -> CompileError | None:
        return self._storage(operand).row_sum if isinstance(operand, Ref) else None

    def conjunct(self, operand: Ref | Captured) -> Node | None:
        storage = self.storages[operand.storage] if isinstance(operand, Ref) else None
        return storage.conjunct if storage and isinstance(storage.content, CompileError) else None

    def is_constant(self, ref: Ref) -> bool:
        return ref.storage not in self.storages or _is_constant(self._storage(ref))

    def spread_rows(self, shape: Shape, operands: Sequence[Ref | Captured]) -> Rows | None:
        """An axis of `shape` that has the batch's size, and along which no varying operand changes."""
        refs = [ref for ref in operands if isinstance(ref, Ref) and not self.is_constant(ref)]
        if any(map(self.row_sum, refs)):
            return None
        for axis, n in enumerate(shape):
            back = axis - len(shape)
            if n == self.batch > 1 and all(
                len(ref.shape) < -back or ref.shape[back] == 1 or ref.strides[back] == 0 for ref in refs
            ):
                return Rows(axis)
        return None

    def is_zero(self, operand: Any) -> bool:
        content = self._storage(operand).content if isinstance(operand, Ref) else None
        return content.is_const(0) if isinstance(content, Node) else getattr(operand, "fill", None) == 0

    def read(self, operand: Ref | Captured, rows: Rows | None, *, as_term: bool = False) -> Node:
        """One row's part of `operand`. Only `as_term` may read a term of a sum over rows."""
        shape, dtype = self.shape(operand, rows), node_type(operand.dtype)
        if 0 in shape:
            return graph.const(0, shape, dtype)
        if isinstance(operand, Captured):
            return self._read_captured(operand, rows)
        storage, window = self._settled(operand, rows), window_of(operand)
        assert isinstance(storage.content, Node)
        if storage.row_sum and not as_term:
            raise storage.row_sum
        if storage.content.dtype != dtype:
            raise CompileError("a view as another type")
        if _is_constant(storage):
            return _spread(storage.content, shape)
        if storage.run is None and (rows is None or window.strides[rows.axis] == 0):
            return graph.view(storage.content, window._replace(shape=shape))
        return graph.view(storage.content, self._row_window(storage, window, rows))

    def write(self, ref: Ref, node: Node, rows: Rows | None, row_sum: CompileError | None = None) -> None:
        window, node = window_of(ref), graph.cast(node, node_type(ref.dtype))
        if ref.storage not in self.storages:
            self.storages[ref.storage] = Storage(window.extent, graph.const(0, (), node.dtype))
        storage = self.storages[ref.storage]
        if not window.size:
            return
        if window.size < storage.size and not row_sum and _is_same_zero(node, storage.content):
            return
        if window.size == storage.size:
            storage.content = graph.const(0, (), node.dtype)
        elif not _is_constant(storage) and bool(row_sum) != bool(storage.row_sum):
            raise row_sum or storage.row_sum  # type: ignore[misc]
        base = self._settled(ref, rows).content
        assert isinstance(base, Node)
        if _is_constant(storage):
            storage.run = window.strides[rows.axis] * rows.run if rows else None
            base = _spread(base, (storage.size // self.batch if rows else storage.size,))
        storage.content = graph.overwrite(base, self._row_window(storage, window, rows), node)
        storage.row_sum = row_sum

    def start_varying(self, owner: Ref, before: Captured) -> None:
        content = before if before.fill is None else graph.const(before.fill, (), node_type(owner.dtype))
        self.storages[owner.storage] = Storage(window_of(owner).extent, content, owner=owner)

    def scalar(self, value: float, shape: Shape, dtype: torch.dtype) -> Node:
        """A Python number as a run-time argument, so that a new value needs no new kernel."""
        if value in _LITERALS or dtype == torch.bool:
            return graph.const(value, shape, dtype)
        name = Name(SHARED, len(self.captured) + len(self.scalars))
        exact = torch.float64 if isinstance(value, float) else torch.int64
        self.scalars[name] = torch.tensor(value, dtype=exact, device="cpu").to(dtype)
        return _spread(graph.make("input", (), (), dtype, name), shape)

    def _storage(self, ref: Ref) -> Storage:
        storage = self.storages[ref.storage]
        if isinstance(storage.content, CompileError):
            raise storage.content
        return storage

    def _settled(self, ref: Ref, rows: Rows | None) -> Storage:
        """A storage that began as a captured tensor learns its batch axis from its first use."""
        storage = self._storage(ref)
        if isinstance(storage.content, Captured) and storage.owner:
            owner_rows = None
            if rows:
                found = without_batch(window_of(storage.owner), ref.strides[rows.axis] * rows.run, self.batch)
                if found is None:
                    raise mixes_rows("a write")
                owner_rows = found[1]
            self.write(storage.owner, self._read_captured(storage.content, owner_rows), owner_rows)
        return storage

    def _row_window(self, storage: Storage, window: Window, rows: Rows | None) -> Window:
        if storage.run is None and rows is None:
            return window
        found = without_batch(window, storage.run, self.batch) if storage.run else None
        if found is None or found[1] != rows:
            raise mixes_rows("an operation")
        return found[0]

    def _read_captured(self, operand: Captured, rows: Rows | None) -> Node:
        shape, dtype = self.shape(operand, rows), node_type(operand.dtype)
        if operand.fill is not None:
            return self.scalar(operand.fill, shape, dtype)
        layout = Layout.of(window_of(operand), rows, self.batch)
        fresh = Name(ROW if rows else SHARED, len(self.captured) + len(self.scalars))
        name = self.captured.setdefault((operand.number, layout), fresh)
        return layout.restore_node(graph.make("input", (), (layout.row_size,), dtype, name), shape)


def _is_constant(storage: Storage) -> bool:
    """Whether one number, a literal or a run-time one, fills the storage."""
    if not isinstance(storage.content, Node) or storage.row_sum:
        return False
    source = graph.source_of(storage.content)[0]
    return source.op == "const" or (
        source.op == "input" and source.detail.kind == SHARED and not source.shape
    )


def _is_same_zero(node: Node, content: object) -> bool:
    return isinstance(content, Node) and node.is_const(0) and content is content.like(node.detail)


def _spread(constant: Node, shape: Shape) -> Node:
    return graph.view(graph.source_of(constant)[0], Window((), ()).broadcast(shape))
