"""Calls a compiled program: shares out the rows, finds memory and fills in the arguments."""

import array
import functools
from collections.abc import Mapping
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
from recurra.compiler.program import Buffer, Loop, Program, Space

_WORK_FOR_A_THREAD = 400_000  # multiply-adds; less is done before another thread has woken
_WORK_OF_AN_ELEMENT = 2
_FEW_ROWS = 8


class _Split(NamedTuple):
    threads: int
    settings: tuple[int, int, int, int, int]  # parts, blocks, block_rows, ring_mask, by_columns


class CpuKernel:
    def __init__(self, program: Program, shapes: Mapping[Name, tuple[int, ...]]) -> None:
        self.program, self.layout = program, Layout(program, target.current())
        self.source = emit_kernel(self.layout)
        self._code = _load(self.source, self.layout.target)
        self._prepare, self._run, self._finish = (threads.Entry(self._code, name) for name in ENTRIES)
        self._routines = [
            _products(flavour).address(name) for flavour in self.layout.flavours for name in ROUTINES
        ]
        self._inputs = [(buffer.name, buffer.space is Space.SEQUENCE) for buffer in program.inputs]
        self._shapes = {b: shapes.get(b.name, (b.size,)) for b in program.outputs + program.carries}
        self._tape_pitch = self.layout.records[Space.TAPE].pitch
        self._work = sum(
            _WORK_OF_AN_ELEMENT * len(stage.body + stage.accesses) * stage.stores[0].value.size
            if isinstance(stage, Loop)
            else stage.sizes.groups * stage.sizes.m * stage.sizes.k * stage.sizes.n
            for stage in program.stages
        )
        self._split = functools.lru_cache(maxsize=64)(self._choose_split)

    def __call__(self, extent: Extent, arrays: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        return self.bind()(extent, arrays)

    def bind(self) -> "_Binding":
        return _Binding(self)

    def _choose_split(self, steps: int, rows: int, available: int, can_wait: bool) -> _Split:
        layout = self.layout
        count = max(1, min(available, self._work * steps * rows // _WORK_FOR_A_THREAD))
        by_columns = (
            can_wait and rows < _FEW_ROWS * count and layout.packed_bytes > CACHE_BYTES * min(rows, 2)
        )
        parts = 1 if by_columns else min(count, rows)
        blocks = parts * -(-rows // (parts * layout.block_rows))
        block_rows = -(-rows // blocks)
        ring = 1 << (CHUNK_ITEMS // block_rows).bit_length() if layout.after_reads_carry else 2
        return _Split(count if by_columns else parts, (parts, blocks, block_rows, ring - 1, int(by_columns)))


class _Binding:
    """A kernel with memory of its own. It packs the weights on its first call, and keeps them."""

    def __init__(self, kernel: CpuKernel) -> None:
        self.kernel = kernel
        self.memory: Tensor | None = None
        self.threads = 0

    def __call__(self, extent: Extent, arrays: Mapping[Name, Tensor]) -> dict[Name, Tensor]:
        kernel, (steps, rows, lengths, reverse, seed) = self.kernel, extent
        layout, program, openmp = kernel.layout, kernel.program, threads.openmp
        count, settings = kernel._split(steps, rows, torch.get_num_threads(), openmp is not None)
        is_new = self.memory is None or count > self.threads
        if self.memory is None or is_new:
            self.memory = memory.empty((layout.packed_bytes + count * layout.workspace_bytes,), torch.uint8)
            self.threads = count
        results: dict[Name, Tensor] = {}
        if kernel._tape_pitch and not program.is_backward:
            results[TAPE] = memory.empty(((steps + 1) * rows * kernel._tape_pitch,), torch.uint8)
        tape = results.get(TAPE) if TAPE in results else arrays.get(TAPE)
        order = None if lengths is None else lengths.argsort(descending=True, stable=True)
        packed = self.memory.data_ptr()

        values = [0, *(openmp[1:] if openmp else (0, 0, 0)), steps, rows, _address(lengths), _address(order)]
        values += [
            reverse,
            seed,
            *settings,
            packed + layout.packed_bytes,
            packed,
            _address(tape),
            *kernel._routines,
        ]
        for name, is_sequence in kernel._inputs:
            given = arrays[name]
            values += (given.data_ptr(), *given.stride()[:2]) if is_sequence else (given.data_ptr(),)
        for buffer in program.outputs:
            lead = (
                (steps, rows)
                if buffer.space is Space.SEQUENCE
                else (rows,)
                if buffer.space is Space.ROW
                else ()
            )
            values.append(self._allocate(results, buffer, lead))
            values += (rows * buffer.size, buffer.size) if buffer.space is Space.SEQUENCE else ()
        for buffer in program.carries:
            values += _address(arrays.get(buffer.name)), self._allocate(results, buffer, (rows,))

        arguments = array.array("q", values)
        address = arguments.buffer_info()[0]
        if is_new and layout.packed:
            kernel._prepare(address, count)
        kernel._run(address, count)
        if layout.totals and settings[0] > 1:
            kernel._finish(address, count)
        if arguments[0] == BAD_INDEX:
            raise IndexError("An index that the step looks up is out of range.")
        if arguments[0]:
            raise ZeroDivisionError("The step divides an integer by zero.")
        return results

    def _allocate(self, results: dict[Name, Tensor], buffer: Buffer, lead: tuple[int, ...]) -> int:
        results[buffer.name] = result = memory.empty(lead + self.kernel._shapes[buffer], buffer.dtype)
        return result.data_ptr()


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


_load = functools.lru_cache(maxsize=256)(MachineCode)


@functools.cache
def _products(flavour: Flavour) -> MachineCode:
    return MachineCode(emit_products(flavour), flavour.target)
