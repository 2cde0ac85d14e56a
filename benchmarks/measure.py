"""Timing, and the words and tables around it."""

import os
import platform
import time
from importlib.metadata import version
from statistics import median

import torch

import recurra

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
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return median(times[1:] or times)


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
