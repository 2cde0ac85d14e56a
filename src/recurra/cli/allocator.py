"""Keeps freed memory for the next step. On a CPU, fresh pages are a third of a dense network's step."""

import ctypes
import os
import platform

# The parameters of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT = 2**25  # The most that glibc allows. Larger blocks still go back to the system at once.
KEPT_IN_ALL = 2**30


def keep_freed_memory() -> None:
    """glibc cannot undo this, so it is only for a process that is ours."""
    if platform.libc_ver()[0] == "glibc" and not any(map(_tunes_malloc, os.environ)):
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT)
        libc.mallopt(M_TRIM_THRESHOLD, KEPT_IN_ALL)


def _tunes_malloc(variable: str) -> bool:
    return variable.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_", "GLIBC_TUNABLES"))
