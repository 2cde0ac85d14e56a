"""Calls a compiled program: shares out the rows, finds memory and fills in the arguments."""

import array
import functools
import math
import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.compiler.backend import TAPE, Extent
from recurra.compiler.cpu import memory, target, threads
from recurra.compiler.cpu.driver import ENTRIES, emit_kernel
from recurra.compiler.cpu.layout import BAD_INDEX, CACHE_BYTES, CHUNK_ITEMS, Layout
from recurra.compiler.cpu.machine_code import MachineCode
from recurra.compiler.cpu.products import ROUTINES, Flavour, emit_products
from recurra.compiler.graph import Name
from recurra.compiler.program import Loop, Program, Space

_WORK_FOR_A_THREAD = 400_000  # multiply-adds; less is done before another thread has woken
_WORK_OF_AN_ELEMENT = 2
_FEW_ROWS = 8


class _Sizing(NamedTuple):
    """All about a call that follows from T, B and the number of threads."""

    threads: int
    parts: int
    settings: tuple[int, ...]
    results: list[tuple[Name, Callable[[], Tensor]]]
    memory_bytes: int


class CpuKernel:
    def __init__(self, program: Program, shapes: Mapping[Name, tuple[int, ...]]) -> None:
        self.program, self._shapes = program, shapes
        self._layout = layout = Layout(program, target.current())
        self.source = emit_kernel(layout)
        self._code = _load(self.source, layout.target)
        self._prepare, self._run, self._finish = (threads.Entry(self._code, name) for name in ENTRIES)
        self._routines = [
            _products(flavour).address(name) for flavour in layout.flavours for name in ROUTINES
        ]
        arrays = program.inputs + program.outputs
        self._arrays = [buffer.name for buffer in program.carries + arrays]
        self._sequences = [buffer.name for buffer in arrays if buffer.space is Space.SEQUENCE]
        self._carries = [buffer.name for buffer in program.carries]
        self._pack = struct.Struct(f"{layout.argument_count}q").pack
        self._sizing = functools.lru_cache(maxsize=64)(self._choose_sizing)

    def __call__(self, extent: Extent, arrays: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        sizing = self._sizing(extent.steps, extent.rows, torch.get_num_threads(), threads.openmp)
        return self._call(extent, arrays, sizing, memory.scratch(sizing.memory_bytes), is_packed=False)

    def bind(self) -> Callable[[Extent, Mapping[Name, Tensor]], dict[Name, Tensor]]:
        kept: dict[int, Tensor] = {}

        def call(extent: Extent, arrays: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
            sizing = self._sizing(extent.steps, extent.rows, torch.get_num_threads(), threads.openmp)
            is_packed = sizing.memory_bytes in kept
            if not is_packed:
                kept[sizing.memory_bytes] = memory.empty((sizing.memory_bytes,), torch.uint8)
            return self._call(extent, arrays, sizing, kept[sizing.memory_bytes], is_packed)

        return call

    def _call(
        self, extent: Extent, given: Mapping[Name, Tensor], sizing: _Sizing, scratch: Tensor, is_packed: bool
    ) -> dict[Name, Tensor]:
        layout, lengths, packed = self._layout, extent.lengths, scratch.data_ptr()
        results = {name: allocate() for name, allocate in sizing.results}
        arrays = {**given, **results}
        order = None if lengths is None else lengths.argsort(descending=True, stable=True)
        optional = [lengths, order, arrays.get(TAPE), *map(given.get, self._carries)]

        values = [0, *sizing.settings, extent.reverse, extent.seed, packed, packed + layout.packed_bytes]
        values += [0 if tensor is None else tensor.data_ptr() for tensor in optional]
        values += map(Tensor.data_ptr, map(arrays.__getitem__, self._arrays))
        for name in self._sequences:
            values += arrays[name].stride()[:2]
        arguments = array.array("q", self._pack(*values, *self._routines))
        address = arguments.buffer_info()[0]

        if layout.packed and not is_packed:
            self._prepare(address, sizing.threads)
        self._run(address, sizing.threads)
        if layout.totals and sizing.parts > 1:
            self._finish(address, sizing.threads)
        if arguments[0] == BAD_INDEX:
            raise IndexError("An index that the step looks up is out of range.")
        if arguments[0]:
            raise ZeroDivisionError("The step divides an integer by zero.")
        return results

    def _choose_sizing(self, steps: int, rows: int, available: int, openmp: threads.OpenMP | None) -> _Sizing:
        layout, program = self._layout, self.program
        count = max(1, min(available, _work(program) * steps * rows // _WORK_FOR_A_THREAD))
        has_large_weights = layout.packed_bytes > CACHE_BYTES * min(rows, 2)
        by_columns = openmp is not None and rows < _FEW_ROWS * count and has_large_weights
        parts = 1 if by_columns else min(count, rows)
        count = count if by_columns else parts
        blocks = parts * math.ceil(rows / (parts * layout.block_rows))
        block_rows = math.ceil(rows / blocks)
        ring = 1 << (CHUNK_ITEMS // block_rows).bit_length() if layout.after_reads_carry else 2
        split = parts, blocks, block_rows, ring - 1, by_columns

        leads = {Space.SEQUENCE: (steps, rows), Space.TOTAL: ()}
        results = [
            (name, leads.get(space, (rows,)) + self._shapes.get(name, (size,)), dtype)
            for space, name, dtype, size in program.outputs + program.carries
        ]
        if program.tape and not program.is_backward:
            results.append((TAPE, (steps + 1, rows, layout.records[Space.TAPE].pitch), torch.uint8))
        settings = *(openmp[1:] if openmp else (0, 0, 0)), steps, rows, *split
        allocators = [(name, memory.allocator(shape, dtype)) for name, shape, dtype in results]
        return _Sizing(
            count, parts, settings, allocators, layout.packed_bytes + count * layout.workspace_bytes
        )


def _work(program: Program) -> int:
    """For one item, in multiply-adds."""
    return sum(
        _WORK_OF_AN_ELEMENT * (len(stage.body) + len(stage.accesses)) * math.prod(stage.shape)
        if isinstance(stage, Loop)
        else math.prod(stage.sizes)
        for stage in program.stages
    )


_load = functools.lru_cache(maxsize=256)(MachineCode)


@functools.cache
def _products(flavour: Flavour) -> MachineCode:
    return MachineCode(emit_products(flavour), flavour.target)
