"""The conditions that contenders are timed under, and the times of one row of a table."""

import ctypes
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module

from benchmarks.measure import OURS, figure, interleaved

DEFAULT, COLD, KEPT = "default", "cold", "memory kept"
HOPELESS = 5.0  # a peer this far behind the fastest is not timed under further conditions
EVICTING_FLOATS = 2**25  # four times a last-level cache of 32 MiB
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
PRELOADED = ["jax", "onnxruntime", "recurra.compiler.cpu.kernel", "recurra.nn", "torch._dynamo"]


@dataclass
class Timings:
    seconds: dict[str, dict[str, float]]  # by condition, then by contender
    excuses: dict[str, str]  # for those that have no time

    def fastest(self, condition=DEFAULT):
        seconds = self.seconds[condition]
        return min((name for name in seconds if name != OURS), key=seconds.get, default=None)

    def speed_up(self, condition=DEFAULT, peer=None):
        seconds, peer = self.seconds[condition], peer or self.fastest(condition)
        return seconds[peer] / seconds[OURS] if peer and OURS in seconds else None

    def cells(self, peers):
        """Under the headings that `columns` gives."""
        times = self.excuses | {name: figure(1e3 * time) for name, time in self.seconds[DEFAULT].items()}
        names = OURS, *peers
        cells = [f"**{times[name]}**" if name == self.fastest() else times.get(name, "-") for name in names]
        for condition, seconds in self.seconds.items():
            if condition != DEFAULT:
                pair = [name for name in (OURS, self.fastest(condition)) if name in seconds]
                cells.append(" / ".join(figure(1e3 * seconds[name]) for name in pair) or "-")
            cells.append(f"{speed_up:.2f}×" if (speed_up := self.speed_up(condition)) else "-")
        return cells


def columns(peers, conditions):
    further = [
        (f"{condition}: {OURS} / best peer", f"speed-up, {condition}")
        for condition in (COLD, KEPT)
        if condition in conditions
    ]
    return OURS, *peers, "speed-up", *(heading for pair in further for heading in pair)


def time_under(options, contenders):
    """Seconds by condition: the default, then each that `options` asks for. `KEPT` cannot be undone."""
    timed = partial(interleaved, rounds=options.rounds, protected=[OURS], limit=options.limit)
    seconds = {DEFAULT: (first := timed(contenders))}
    pace = min((time for name, time in first.items() if name != OURS), default=0)
    close = {name: run for name, run in contenders.items() if name == OURS or first[name] < HOPELESS * pace}
    if COLD in options.conditions:
        seconds[COLD] = timed(close, before=evict_caches)
    if KEPT in options.conditions:
        keep_freed_memory(close)
        seconds[KEPT] = timed(close)
    return seconds


def evict_caches(contender):
    """In the contender's own library, like the rest of its model, so that no other threads are spinning."""
    float(_large_array({"jax": "jax.numpy", "onnxruntime": "numpy"}.get(contender, "torch")).sum())


@cache
def _large_array(library):
    module = import_module(library)
    return module.ones(EVICTING_FLOATS, dtype=module.float32)


def keep_freed_memory(contenders):
    """glibc cannot undo this. One call of each contender then grows the heap to its size."""
    libc = ctypes.CDLL(None)
    if not (libc.mallopt(M_MMAP_MAX, 0) and libc.mallopt(M_TRIM_THRESHOLD, -1)):
        raise OSError("Keeping freed memory needs glibc's mallopt.")
    for run in contenders.values():
        run()


def isolated(conditions, function, *arguments):
    """Calls the function, in a process of its own if it will change the allocator."""
    if KEPT not in conditions:
        return function(*arguments)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def add_options(parser, rounds):
    parser.add_argument("--rounds", type=int, default=rounds, help="turns that each contender takes")
    parser.add_argument("--limit", type=float, default=math.inf, help="seconds after which two turns will do")
    shared = {"dest": "conditions", "action": "append_const", "default": []}
    parser.add_argument("--cold", const=COLD, help="also time calls that follow other work", **shared)
    parser.add_argument("--keep-memory", const=KEPT, help="also with glibc keeping freed memory", **shared)
