"""Runs a kernel on torch's own OpenMP threads; a second pool would fight them for the cores."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llvmlite.binding as llvm

from recurra.compiler import torch_private
from recurra.compiler.cpu import target
from recurra.compiler.cpu.machine_code import MachineCode

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class OpenMP(NamedTuple):
    parallel: int
    thread_number: int
    thread_count: int
    barrier: int


# GNU's two calls in terms of Intel's, which are all that torch's runtime has on Windows.
_GNU_FROM_INTEL = """
@source = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@place = private global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 22, ptr @source}
declare i32 @recurra_global_thread_num(ptr)
declare void @recurra_push_num_threads(ptr, i32, i32)
declare void @recurra_fork_call(ptr, i32, ptr, ...)
declare void @recurra_barrier(ptr, i32)

define private void @member(ptr %thread, ptr %rank, ptr %body, ptr %data) nounwind {
  call void %body(ptr %data)
  ret void
}
define void @parallel(ptr %body, ptr %data, i32 %threads, i32 %flags) nounwind {
  %thread = call i32 @recurra_global_thread_num(ptr @place)
  call void @recurra_push_num_threads(ptr @place, i32 %thread, i32 %threads)
  call void (ptr, i32, ptr, ...) @recurra_fork_call(ptr @place, i32 2, ptr @member, ptr %body, ptr %data)
  ret void
}
define void @barrier() nounwind {
  %thread = call i32 @recurra_global_thread_num(ptr @place)
  call void @recurra_barrier(ptr @place, i32 %thread)
  ret void
}"""


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache  # It keeps the code alive.
def _adapter(library: ctypes.CDLL) -> MachineCode:
    for name in ("global_thread_num", "push_num_threads", "fork_call", "barrier"):
        llvm.add_symbol(f"recurra_{name}", _address(library, f"__kmpc_{name}"))
    return MachineCode(_GNU_FROM_INTEL, target.current())


def _find_openmp(library: ctypes.CDLL) -> OpenMP | None:
    if hasattr(library, "GOMP_parallel"):
        parallel, barrier = (_address(library, f"GOMP_{name}") for name in ("parallel", "barrier"))
    elif hasattr(library, "__kmpc_fork_call"):
        parallel, barrier = map(_adapter(library).address, ("parallel", "barrier"))
    else:
        return None
    number, count = (_address(library, f"omp_get_{name}") for name in ("thread_num", "num_threads"))
    return OpenMP(parallel, number, count, barrier)


openmp = _find_openmp(torch_private.native_library())
_parallel = functools.cache(_Parallel)


class Entry:
    def __init__(self, code: MachineCode, name: str) -> None:
        self._alone, self._in_team = _Function(code.address(name)), code.address(f"{name}_in_team")

    def __call__(self, arguments: int, threads: int) -> None:
        if threads == 1:
            self._alone(arguments, 0, 1)
        elif openmp:
            _parallel(openmp.parallel)(self._in_team, arguments, threads, 0)
        else:
            others = [_pool().submit(self._alone, arguments, thread, threads) for thread in range(1, threads)]
            self._alone(arguments, 0, threads)
            for other in others:
                other.result()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="recurra")


def _after_fork() -> None:
    """A forked child inherits OpenMP's record of threads that it does not have, and would wait for them."""
    global openmp
    openmp = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
