"""The matrix products that kernels call. They take sizes at run time, so they are compiled once a machine.

The right side is packed in panels, each as wide as a register tile. A *word* is one number or, for bfloat16,
the pair that one lane of a dot-product instruction takes from two neighbouring k.
"""

from typing import NamedTuple

import torch

from recurra.compiler.cpu.ir import (
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Operand,
    Type,
    Value,
    Variable,
    element_of,
)
from recurra.compiler.cpu.target import Target

ROUTINES = ("pack", "multiply", "accumulate")


class Flavour(NamedTuple):
    target: Target
    dtype: torch.dtype
    is_bfloat: bool

    @staticmethod
    def choose(target: Target, dtype: torch.dtype, narrow_products: str | None) -> "Flavour":
        return Flavour(
            target, dtype, narrow_products == "bfloat16" and dtype.itemsize == 4 and target.has("avx512bf16")
        )

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.dtype.itemsize

    @property
    def panel(self) -> int:
        return self.lanes * self.target.tile[1]

    def words(self, k: int) -> int:
        return (k + 1) // 2 if self.is_bfloat else k

    def packed_bytes(self, k: int, n: int) -> int:
        return self.words(k) * -(-n // self.lanes) * self.target.vector_bytes

    def scratch_bytes(self, items: int, m: int) -> int:
        """For `multiply` with k = m, or `accumulate`."""
        return (items + 1) * (m + 3 * self.lanes + self.panel) * self.dtype.itemsize + 16 * (m + items)


def emit_products(flavour: Flavour) -> str:
    return str(_Library(flavour).module)


class _Library:
    def __init__(self, flavour: Flavour) -> None:
        self.flavour, self.module = flavour, Module()
        self.size, self.lanes, self.panel = flavour.dtype.itemsize, flavour.lanes, flavour.panel
        self.vector = Type(element_of(flavour.dtype), flavour.lanes)
        self.depth = 2 if flavour.is_bfloat else 1  # numbers in a word
        self.tile_rows, self.tile_vectors = flavour.target.tile
        for rows in range(1, self.tile_rows + 1):
            for vectors in range(1, self.tile_vectors + 1):
                self._define_tile(rows, vectors)
        self._define_panel()
        self._define_pack_row()
        self._define_pack()
        self._define_multiply()
        self._define_accumulate()

    def _define_tile(self, rows: int, vectors: int) -> None:
        f = self.module.define(f"tile{rows}x{vectors}", PTR, I64, I64, PTR, PTR, I64, I64, I64, PTR, I64)
        lefts, left_stride, words, panel, outs, column, width, adds, ahead, ahead_stride = f.parameters
        starts = [(lefts + 8 * row).load(PTR) for row in range(rows)]
        targets = [(outs + 8 * row).load(PTR) + column * self.size for row in range(rows)]
        vector_bytes = self.lanes * self.size
        chains = 2 if rows * vectors <= 4 else 1  # a small tile waits on the latency of each sum
        sums = [
            [[Variable(f.constant(self.vector, 0)) for _ in range(vectors)] for _ in starts]
            for _ in range(chains)
        ]

        def step(k: Value, chain: int) -> None:
            right = [(panel + (k * vectors + at) * vector_bytes).load(self.vector) for at in range(vectors)]
            if rows > 2:
                f.prefetch(ahead + k * ahead_stride)
            for start, row_sums in zip(starts, sums[chain], strict=True):
                left = (start + k * left_stride).load(Type(self.vector.element)).splat(self.lanes)
                for total, other in zip(row_sums, right, strict=True):
                    total.set(self._multiply_add(left, other, total.get()))

        with f.range(0, words - (chains - 1), chains) as k:
            for chain in range(chains):
                step(k + chain, chain)
        if chains == 2:
            with f.when((words & 1).equals(1)):
                step(words - 1, 0)

        def finish(mask: Value | None) -> None:
            for adding in (False, True):
                with f.when(adds.equals(adding)):
                    for row, target in enumerate(targets):
                        for at in range(vectors):
                            total = sums[0][row][at].get()
                            total = total + sums[1][row][at].get() if chains == 2 else total
                            place, part = target + at * vector_bytes, mask if at == vectors - 1 else None
                            place.store(total + place.load(self.vector, part) if adding else total, part)

        with f.when(width.equals(vectors * self.lanes)):
            finish(None)
        with f.when(width.differs(vectors * self.lanes)):
            finish(f.first_lanes(width - (vectors - 1) * self.lanes, self.lanes))

    def _multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        if not self.flavour.is_bfloat:
            return left.intrinsic("fmuladd", right, total)
        pairs = Type("bfloat", 2 * self.lanes)
        sides = (side.function.emit(pairs, f"bitcast {side} to {pairs}") for side in (left, right))
        return total.function.call(self.vector, "llvm.x86.avx512bf16.dpbf16ps.512", total, *sides)

    def _define_panel(self) -> None:
        """Runs one panel against all rows, in tiles of nearly equal height that fetch the next panel meanwhile."""
        f = self.module.define("panel", PTR, I64, I64, PTR, PTR, I64, I64, I64, I64, I64)
        lefts, left_stride, words, panel, outs, column, width, adds, count, ahead_bytes = f.parameters
        vectors = (width + (self.lanes - 1)) / self.lanes
        tiles = (count + (self.tile_rows - 1)) / self.tile_rows
        done = Variable(f.integer(0))
        with f.range(0, tiles) as tile:
            first = done.get()
            rows = (count - first + (self.tile_rows - 1)) / self.tile_rows
            rows = (rows < 4).select((count - first + rows - 1) / rows, self.tile_rows)
            done.set(first + rows)
            ahead = panel + ahead_bytes + (tile * words * 64).at_most(ahead_bytes)
            for height in range(1, self.tile_rows + 1):
                for across in range(1, self.tile_vectors + 1):
                    with f.when(rows.equals(height) & vectors.equals(across)):
                        arguments = (
                            lefts + first * 8,
                            left_stride,
                            words,
                            panel,
                            outs + first * 8,
                            column,
                            width,
                            adds,
                        )
                        f.call(
                            VOID, f"tile{height}x{across}", *arguments, ahead, (ahead_bytes > 0).select(64, 0)
                        )

    def _define_pack_row(self) -> None:
        """Writes `count` words from one strided row (two for bfloat16; the second may be null), in whole vectors."""
        f = self.module.define("pack_row", PTR, PTR, PTR, I64, I64)
        target, first, second, stride, count = f.parameters
        has_second = second.convert("ptrtoint", "i64").differs(0)

        def copy(at: Value, mask: Value | None, offsets: Value | None) -> None:
            def read(row: Value) -> Value:
                start = row + at * stride
                return (start if offsets is None else start.splat(self.lanes) + offsets).load(
                    self.vector, mask
                )

            words = read(first)
            if self.flavour.is_bfloat:
                other = has_second.select(read(has_second.select(second, first)), 0)
                words = words.shuffle(
                    other, [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)]
                )
                words = words.convert("fptrunc", "bfloat")
            (target + at * self.size).store(words)

        whole = stride.equals(self.size).select(count & -self.lanes, 0)
        with f.range(0, whole, self.lanes) as at:
            copy(at, None, None)
        with f.range(whole, count, self.lanes) as at:
            mask = f.first_lanes((count - at).at_most(self.lanes), self.lanes)
            with f.when(stride.equals(self.size)):
                copy(at, mask, None)
            with f.when(stride.differs(self.size)):
                copy(at, mask, f.vector("i64", range(self.lanes)) * stride.splat(self.lanes))

    def _words(self, k: Value) -> Value:
        return (k + (self.depth - 1)) / self.depth

    def _padded_bytes(self, width: Value) -> Value:
        return ((width + (self.lanes - 1)) & -self.lanes) * self.size

    def _own_columns(self, n: Value, rank: Value, team: Value) -> tuple[Value, Value, int]:
        panels = (n + (self.panel - 1)) / self.panel
        return (
            panels * rank / team * self.panel,
            (panels * (rank + 1) / team * self.panel).at_most(n),
            self.panel,
        )

    def _define_pack(self) -> None:
        f = self.module.define("pack", PTR, PTR, I64, I64, I64, I64, I64, I64)
        packed, weight, k_stride, n_stride, k, n, rank, team = f.parameters
        with f.range(*self._own_columns(n, rank, team)) as column, f.range(0, self._words(k)) as word:
            width = (n - column).at_most(self.panel)
            row = weight + column * n_stride + word * self.depth * k_stride
            second = (word * 2 + 1 < k).select(row + k_stride, Value(f, PTR, "null"))
            target = packed + column * self._words(k) * self.size + word * self._padded_bytes(width)
            f.call(VOID, "pack_row", target, row, second, n_stride, width)

    def _define_multiply(self) -> None:
        """outs[j] = lefts[j] @ packed, for `count` rows."""
        f = self.module.define("multiply", PTR, PTR, I64, PTR, I64, I64, PTR, I64, I64)
        lefts, outs, count, packed, k, n, scratch, rank, team = f.parameters
        words = self._words(k)
        if self.flavour.is_bfloat:
            self._narrow_rows(f, lefts, count, k, scratch)
        with f.range(*self._own_columns(n, rank, team)) as column:
            panel, width = packed + column * words * self.size, (n - column).at_most(self.panel)
            f.call(VOID, "panel", lefts, self.size, words, panel, outs, column, width, 0, count,
                   words * (self.panel * self.size))  # fmt: skip

    def _narrow_rows(self, f: Function, rows: Value, count: Value, k: Value, scratch: Value) -> None:
        with f.range(0, count) as at:
            source, target = (rows + at * 8).load(PTR), scratch + at * self._padded_bytes(self._words(k))
            (rows + at * 8).store(target)
            with f.range(0, k, 2 * self.lanes) as start:
                mask = f.first_lanes((k - start).at_most(2 * self.lanes), 2 * self.lanes)
                numbers = (source + start * 4).load(Type("float", 2 * self.lanes), mask)
                (target + start * 2).store(numbers.convert("fptrunc", "bfloat"))

    def _define_accumulate(self) -> None:
        """total[m, n] += Σ_j lefts[j][m] × rights[j][n]"""
        f = self.module.define("accumulate", PTR, I64, PTR, I64, I64, PTR, I64, I64, PTR, I64, I64)
        lefts, left_stride, rights, right_stride, count, total, m, n, scratch, rank, team = f.parameters
        words = self._words(count)
        pitch = (
            self._padded_bytes(m) | self.lanes * self.size
        )  # an odd number of vectors spreads over the cache
        panel = scratch
        packed_left = panel + words * (self.panel * self.size)
        starts = packed_left + words * pitch
        outs = starts + m * 8

        def pack(
            target: Value, pitch: Value, rows: Value, skip: Operand, stride: Value, width: Value
        ) -> None:
            with f.range(0, words) as word:
                first, second = ((rows + (word * self.depth + at) * 8).load(PTR) + skip for at in (0, 1))
                second = (word * 2 + 1 < count).select(second, Value(f, PTR, "null"))
                f.call(VOID, "pack_row", target + word * pitch, first, second, stride, width)

        with f.when(count > 0):
            pack(packed_left, pitch, lefts, 0, left_stride, m)
            with f.range(0, m) as row:
                (starts + row * 8).store(packed_left + row * self.size)
                (outs + row * 8).store(total + row * n * self.size)
            with f.range(*self._own_columns(n, rank, team)) as column:
                width = (n - column).at_most(self.panel)
                pack(panel, self._padded_bytes(width), rights, column * right_stride, right_stride, width)
                f.call(VOID, "panel", starts, pitch, words, panel, outs, column, width, 1, m, 0)
