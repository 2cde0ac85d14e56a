"""Large arrays from a bounded pool. Faulting fresh pages in would cost as much as the arithmetic."""

import functools
import math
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

# Oldest first. Blocks come back from any thread, even inside `empty`, so only atomic operations touch this.
_idle: deque[np.ndarray] = deque(maxlen=MAX_IDLE_BLOCKS)


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An ordinary tensor, whose memory returns to the pool when its storage is freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_FROM_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = _take(size + _ALIGNMENT)
    array = np.ndarray(shape, str(dtype).removeprefix("torch."), block, -block.ctypes.data % _ALIGNMENT)
    weakref.finalize(array, _give_back, block).atexit = False
    return torch.from_numpy(array)


def allocator(shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    """The quickest way to call `empty` with these arguments again and again."""
    if math.prod(shape) * dtype.itemsize < _TEMPLATE_BELOW_BYTES:
        return functools.partial(torch.empty_like, empty(shape, dtype))
    return functools.partial(empty, shape, dtype)


class Scratch(NamedTuple):
    owner: Tensor
    address: int
    size: int


def scratch(size: int) -> Scratch:
    """Bytes for one kernel call. Each thread keeps its largest, unless that is large."""
    kept = getattr(_local, "scratch", None)
    if kept is None or kept.size < size:
        owner = empty((size,), torch.uint8)
        kept = Scratch(owner, owner.data_ptr(), size)
        _local.scratch = kept if size <= MAX_KEPT_SCRATCH_BYTES else None
    return kept


def empty_cache() -> None:
    """Frees the idle memory that CPU kernels keep for later calls, in all threads."""
    global _local
    _local = threading.local()  # every thread's scratch returns to the pool
    _idle.clear()


def _take(size: int) -> np.ndarray:
    blocks = _drain()
    fitting = [at for at, block in enumerate(blocks) if size <= block.size <= 2 * size]
    if fitting:
        found = blocks.pop(min(reversed(fitting), key=lambda at: blocks[at].size))
    else:  # it replaces blocks that have become a little too small, as when sequences grow
        blocks = [block for block in blocks if not size / 1.5 < block.size < size]
        found = np.empty(size + size // 16, np.uint8)
    _idle.extendleft(reversed(blocks))
    return found


def _give_back(block: np.ndarray) -> None:
    blocks = [*_drain(), block]
    while sum(kept.size for kept in blocks) > MAX_IDLE_BYTES:
        del blocks[0]
    _idle.extend(blocks)


def _drain() -> list[np.ndarray]:
    blocks = []
    try:
        while True:
            blocks.append(_idle.popleft())
    except IndexError:
        return blocks
