"""Keeps freed memory for the next step. On a CPU, fresh pages are a third of a dense network's step."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT = 2**25  # The most that glibc allows. Larger blocks still go back to the system at once.
KEPT_IN_ALL = 2**30


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """It leaves the thresholds that glibc reaches by itself, once it has freed a block of `LARGEST_KEPT`."""
    if platform.libc_ver()[0] != "glibc" or any(map(_tunes_malloc, os.environ)):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_IN_ALL)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_KEPT)
        libc.malloc_trim(0)


def _tunes_malloc(variable: str) -> bool:
    return variable.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES"))
