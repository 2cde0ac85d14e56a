"""Timing, and the words and tables around it."""

import ctypes
import gc
import os
import platform
import re
import time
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


def interleaved(contenders, rounds=ROUNDS, protected=()):
    """Median seconds a call. Contenders take turns, so a change in the machine's speed reaches them all.

    After two rounds, those far behind the fastest sit out; the `protected` neither do so nor set the pace.
    """
    samples = {name: [] for name in contenders}
    running = list(contenders)
    for done in range(1, rounds + 1):
        for name in running:
            samples[name].append(_burst(contenders[name]))
        if done >= 2:
            pace = min((median(samples[name]) for name in running if name not in protected), default=0)
            running = [
                name for name in running if name in protected or min(samples[name]) < FAR_BEHIND * pace
            ]
    return {name: median(times) for name, times in samples.items()}


def _burst(run):
    time.sleep(SETTLE_SECONDS)
    times = []
    # The first call wakes threads and fills caches. It counts only where it is too long for that to matter.
    while sum(times) < BURST_SECONDS or (len(times) < 2 and times[0] < 5 * BURST_SECONDS):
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


def describe_machine(device="cpu"):
    import llvmlite.binding  # not at the top, where it would be paid before a timed first call

    processor = (
        f"{platform.machine()} {llvmlite.binding.get_host_cpu_name()}, {torch.get_num_threads()} threads"
    )
    parts = [processor if device == "cpu" else torch.cuda.get_device_name(device)]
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
