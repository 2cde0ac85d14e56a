"""Timing, and the words and tables around it."""

import ctypes
import gc
import math
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

import recurra

OURS = "recurra"
MEBIBYTE = 2**20
ROUNDS = 5
BURST_SECONDS = 0.03
SETTLE_SECONDS = 0.03  # for the last contender's worker threads to stop spinning
FAR_BEHIND = 2.0
PREPARED_CALLS = 5  # in a burst whose calls each wait for other work


def interleaved(contenders, rounds=ROUNDS, protected=(), before=None, limit=math.inf):
    """Median seconds a call. Contenders take turns, so a change in the machine's speed reaches them all.

    Those far behind the fastest sit out; the `protected` neither do so nor set the pace.
    `before(name)` runs ahead of each call, and is not timed. After `limit` seconds, no third or later
    round starts.
    """
    samples = {name: [] for name in contenders}
    running, start = list(contenders), time.perf_counter()
    for done in range(rounds):
        if done >= 2 and time.perf_counter() - start > limit:
            break
        for name in running:
            samples[name].append(_burst(name, contenders[name], before))
        pace = min((median(samples[name]) for name in running if name not in protected), default=0)
        running = [name for name in running if name in protected or min(samples[name]) < FAR_BEHIND * pace]
    return {name: median(times) for name, times in samples.items()}


def _burst(name, run, before):
    time.sleep(SETTLE_SECONDS)
    times = []
    # The first call wakes threads and fills caches. It counts only where it is too long for that to matter.
    while sum(times) < BURST_SECONDS or (len(times) < 2 and times[0] < 5 * BURST_SECONDS):
        if before:
            if len(times) > PREPARED_CALLS:
                break
            before(name)
        times.append(stopwatch(run)[1])
    return median(times[1:] or times)


def stopwatch(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def peak_growth(run):
    """How far one call raises resident memory, in bytes, after all freed memory is given back (Linux)."""
    gc.collect()
    recurra.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes("VmHWM") - before


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def product_rate(device, bfloat16):
    """FLOP/s of the fastest large matrix product that torch offers here."""
    on_cpu = device == "cpu"
    size = 2048 if on_cpu else 8192
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16 if bfloat16 else torch.float32)
    products = {"mm": lambda: (a @ a)[0, 0].item()}  # reading a value waits for the device
    if on_cpu and torch.backends.mkldnn.is_available():
        blocked = a.to_mkldnn()
        products["oneDNN"] = lambda: torch.nn.functional.linear(blocked, blocked)
    return 2 * size**3 / min(interleaved(products).values())


def describe_processor():
    import llvmlite.binding  # not at the top, where it would be paid before a timed first call

    listing = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name} ({llvmlite.binding.get_host_cpu_name()}), {torch.get_num_threads()} threads"


def describe_machine(device="cpu"):
    parts = [describe_processor() if device == "cpu" else torch.cuda.get_device_name(device)]
    parts += [f"recurra {recurra.__version__}", f"torch {version('torch')}"]
    parts += [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("MALLOC_")]
    return "; ".join(parts)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
