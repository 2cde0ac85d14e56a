"""Large arrays from a bounded pool. Faulting fresh pages in would cost as much as the arithmetic."""

import functools
import math
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

POOLED_FROM_BYTES = 128 * 1024  # malloc keeps smaller blocks warm by itself
MAX_IDLE_BYTES = 1 << 30
MAX_IDLE_BLOCKS = 64
MAX_KEPT_SCRATCH_BYTES = 8 << 20
_TEMPLATE_BELOW_BYTES = 16 * 1024
_ALIGNMENT = 64
_local = threading.local()


class _Block:
    def __init__(self, size: int) -> None:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        self.size, self.memory = size, memory[-memory.ctypes.data % _ALIGNMENT :]


# Oldest first. Blocks come back from any thread, even inside `_take`, so only atomic operations touch these.
# `list` is one; `tuple` is not, as on Python 3.11 it may collect garbage after it has begun to iterate.
_idle: deque[_Block] = deque(maxlen=MAX_IDLE_BLOCKS)
_lent: dict[int, tuple[object, _Block]] = {}
_size = operator.attrgetter("size")


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes ordinary tensors, whose memory returns to the pool when their storage is freed."""
    size, plain = (
        math.prod(shape) * dtype.itemsize,
        functools.partial(torch.empty, shape, dtype=dtype, device="cpu"),
    )
    if size < POOLED_FROM_BYTES:
        return functools.partial(torch.empty_like, plain()) if size < _TEMPLATE_BELOW_BYTES else plain
    return functools.partial(_lend, size, shape, np.dtype(str(dtype).removeprefix("torch.")))


def _lend(size: int, shape: Sequence[int], dtype: np.dtype) -> Tensor:
    block = _take(size)
    array = np.ndarray(shape, dtype, block.memory)
    loan = weakref.ref(array, _give_back)
    _lent[id(loan)] = loan, block
    return torch.from_numpy(array)


class Scratch(NamedTuple):
    owner: Tensor
    address: int
    size: int


def scratch(size: int) -> Scratch:
    """Bytes for one kernel call. Each thread keeps its largest, unless that is large."""
    kept = getattr(_local, "scratch", None)
    if kept is None or kept.size < size:
        owner = allocator((size,), torch.uint8)()
        kept = Scratch(owner, owner.data_ptr(), size)
        _local.scratch = kept if size <= MAX_KEPT_SCRATCH_BYTES else None
    return kept


def empty_cache() -> None:
    """Frees the idle memory that CPU kernels keep for later calls, in all threads."""
    global _local
    _local = threading.local()  # every thread's scratch returns to the pool
    _idle.clear()


def _take(size: int) -> _Block:
    found = None
    for block in list(_idle):
        if size <= block.size <= (found.size if found else 2 * size):
            found = block
    if found and _claim(found):
        return found
    for block in list(_idle):  # it replaces those that are now a little too small, as when sequences grow
        if size / 1.5 < block.size < size:
            _claim(block)
    return _Block(size + size // 16)


def _claim(block: _Block) -> bool:
    try:
        _idle.remove(block)
    except ValueError:  # another thread was faster
        return False
    return True


def _give_back(loan: object) -> None:
    _idle.append(_lent.pop(id(loan))[1])
    while sum(map(_size, blocks := list(_idle))) > MAX_IDLE_BYTES:
        _claim(blocks[0])
