"""What recurra costs besides steady speed: the first call, memory, long sequences, a stream's step."""

import argparse
import os
import tempfile
import time

import torch

import recurra
from benchmarks import ours
from benchmarks.case import SHAPES, Case, Shape
from benchmarks.cells import CELLS
from benchmarks.measure import (
    MEBIBYTE,
    describe_machine,
    figure,
    in_new_process,
    interleaved,
    print_head,
    print_row,
    resident_bytes,
)
from benchmarks.peers import plain


def first_call():
    print_head("First forward and backward in a new process, seconds", "cell", "cold", "from the disk cache")
    for name in CELLS:
        with tempfile.TemporaryDirectory() as cache:
            print_row(name, *(figure(in_new_process(_time_first_call, name, cache)) for _ in range(2)))


def memory():
    columns = "T, B, I, H", "recurra.nn.LSTM", "with recompute", "torch.nn.LSTM"
    print_head("Growth of peak memory over three training steps, MiB", *columns)
    for shape in (SHAPES[name] for name in ("small", "long", "wide", "batch512")):
        peaks = [
            in_new_process(_train, make, shape)[1] for make in (ours.contender, _recomputing, plain.native)
        ]
        print_row(shape, *(figure(peak / MEBIBYTE) for peak in peaks))


def linearity():
    columns = "T", "µs a step", "peak MiB", "µs a step with recompute", "peak MiB with recompute"
    print_head("Training an LSTM at B, I, H = 8, 8, 64", *columns)
    for steps in (1_000, 10_000, 100_000):
        cells = []
        for make in (ours.contender, _recomputing):
            seconds, peak = in_new_process(_train, make, Shape(steps, 8, 8, 64))
            cells += [figure(1e6 * seconds / steps), figure(peak / MEBIBYTE)]
        print_row(f"{steps:,}", *cells)


def stream():
    print_head("One step of a 128-wide GRU, µs", "B", "recurra stream", "torch.nn.GRUCell", "speed-up")
    for rows in (1, 32):
        seconds = _time_streams(rows)
        print_row(rows, *(figure(1e6 * time) for time in seconds), f"{seconds[1] / seconds[0]:.2f}×")


def _time_first_call(name, cache):
    os.environ["RECURRA_CACHE"] = cache
    forward, _ = ours.forward_and_weights(Case(name, SHAPES["small"], training=True))
    start = time.perf_counter()
    forward().sum().backward()
    return time.perf_counter() - start


def _recomputing(case):
    xs = case.xs
    layer = case.loaded(recurra.nn.Recurrent(torch.nn.LSTMCell, *case.shape[2:4], recompute=True))
    return case.timed(lambda: layer(xs)[0], layer.parameters())


def _train(make, shape):
    """The best of three steps in seconds, and how far resident memory rose, in bytes (Linux)."""
    make(Case("lstm", shape._replace(steps=4), training=True))()  # load libraries and kernels
    case = Case("lstm", shape, training=True)
    run = make(case)
    before, times = resident_bytes("VmRSS"), []
    for _ in range(3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times), resident_bytes("VmHWM") - before


@torch.no_grad()
def _time_streams(rows, steps=200):
    layer = recurra.nn.Recurrent(torch.nn.GRUCell, 128, 128).eval()
    cell, stream, xs = layer.cells[0], layer.stream(), torch.randn(steps, rows, 128).unbind()

    def streamed():
        for x in xs:
            h = stream(x)
        return h

    def looped():
        h = None
        for x in xs:
            h = cell(x, h)
        return h

    torch.testing.assert_close(streamed(), looped())
    return [seconds / steps for seconds in interleaved({"ours": streamed, "torch": looped}).values()]


PARTS = {"first-call": first_call, "memory": memory, "linearity": linearity, "stream": stream}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args(arguments).parts
    os.environ.setdefault("RECURRA_BACKEND", "compiled")
    print(f"{describe_machine()}.")
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
