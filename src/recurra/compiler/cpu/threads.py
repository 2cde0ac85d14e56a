"""Runs a kernel on torch's own OpenMP threads; a second pool would fight them for the cores."""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from recurra.compiler import torch_private
from recurra.compiler.cpu.machine_code import MachineCode

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


class OpenMP(NamedTuple):
    parallel: int
    thread_number: int
    thread_count: int
    barrier: int


def _find_openmp() -> OpenMP | None:
    library = torch_private.native_library()
    names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads", "GOMP_barrier"
    if not all(hasattr(library, name) for name in names):
        return None
    return OpenMP(*(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names))


openmp = _find_openmp()
_parallel = _Parallel(openmp.parallel) if openmp else None


class Entry:
    def __init__(self, code: MachineCode, name: str) -> None:
        self._alone, self._in_team = _Function(code.address(name)), code.address(f"{name}_in_team")

    def __call__(self, arguments: int, threads: int) -> None:
        if threads == 1:
            self._alone(arguments, 0, 1)
        elif openmp and _parallel:
            _parallel(self._in_team, arguments, threads, 0)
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
