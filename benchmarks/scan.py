"""Time recurra beside its peers, after checking that all results agree. Prints Markdown."""

import argparse
import os
import sys
import warnings
from statistics import geometric_mean

import numpy as np
import torch

from benchmarks import ours
from benchmarks.case import SHAPES, Case, Shape, UnsupportedError
from benchmarks.cells import CELLS
from benchmarks.measure import (
    ROUNDS,
    describe_machine,
    figure,
    interleaved,
    print_head,
    print_row,
    product_rate,
)
from benchmarks.peers import PEERS, plain

OURS = "recurra"


def main(arguments=None):
    options = parse(arguments)
    os.environ.setdefault(
        "RECURRA_BACKEND", "compiled"
    )  # a quiet fall back to the loop would be timed as ours
    rate = product_rate(options.device, options.bfloat16)
    precision = "bfloat16" if options.bfloat16 else "float32"
    print(f"{describe_machine(options.device)}. Best {precision} matrix product: {rate / 1e9:,.0f} GFLOP/s.")
    for mode in options.modes:
        training = mode == "training"
        peers = [peer for peer in options.peers if peer not in options.skip]
        peers = [peer for peer in peers if not (training and peer == "onnxruntime")]
        columns = "cell", "T, B, I, H", OURS, *peers, "speed-up", "GFLOP/s", "of best"
        print_head(f"{mode.capitalize()}, {precision}, milliseconds", *columns)
        speed_ups = []
        for name in options.cells:
            for shape in sorted(options.shapes):  # shortest first, for compile-loop to give up early
                case = Case(name, shape, training, options.device, options.bfloat16)
                speed_ups += report(case, peers, options.rounds, rate)
        if speed_ups:
            mean, least = geometric_mean(speed_ups), min(speed_ups)
            print(
                f"\nSpeed-up over each case's fastest peer: geometric mean {mean:.2f}×, least {least:.2f}×."
            )


def report(case, peers, rounds, rate):
    """Print the case's row; return its speed-up in a list, which is empty if no peer could run."""
    contenders, excuses = checked_contenders(case, peers)
    seconds = interleaved(contenders, rounds, protected=[OURS])
    fastest = min((peer for peer in peers if peer in seconds), key=seconds.get, default=None)
    cells = {name: figure(1e3 * time) for name, time in seconds.items()} | excuses
    speed_up = []
    if fastest:
        cells[fastest] = f"**{cells[fastest]}**"
        speed_up = [seconds[fastest] / seconds[OURS]]
    reached = case.flops / seconds[OURS]
    ratio = f"{speed_up[0]:.2f}×" if speed_up else "-"
    times = [cells[name] for name in (OURS, *peers)]
    print_row(case.name, case.shape, *times, ratio, figure(reached / 1e9), f"{reached / rate:.0%}")
    return speed_up


def checked_contenders(case, peers):
    """Those that run and agree with the float32 loop, and for each of the others a word on why not."""
    torch.compiler.reset()
    expected = plain.eager(Case(case.name, case.shape, case.training, case.device))()
    contenders, excuses = {OURS: ours.contender(case)}, {}
    check(contenders[OURS](), expected, case)
    for peer in peers:
        try:
            with warnings.catch_warnings(action="ignore"):
                run = PEERS[peer](case)
                check(run(), expected, case)
            contenders[peer] = run
        except UnsupportedError as reason:
            excuses[peer] = str(reason)
        except ModuleNotFoundError as error:
            excuses[peer] = f"no {error.name}"
        except Exception as error:  # one peer's fault should not cost the whole run
            excuses[peer] = "differs" if isinstance(error, DisagreementError) else "fails"
            print(f"{peer} on {case.name} ({case.shape}): {error!r:.300}", file=sys.stderr)
    return contenders, excuses


class DisagreementError(Exception):
    pass


def check(results, expected, case):
    # On a GPU, cuDNN and JAX multiply in TF32 by default.
    tolerance = 5e-2 if case.bfloat16 else 1e-4 if case.device == "cpu" else 5e-3
    names = ["ys", *(f"the gradient of {name}" for name in case.cell.shapes(1, 1) if case.training)]
    for name, found, right in zip(names, map(_array, results), map(_array, expected), strict=True):
        error = (
            np.linalg.norm(found - right) / np.linalg.norm(right) if found.shape == right.shape else np.inf
        )
        if not error <= tolerance:
            raise DisagreementError(f"{case.name} ({case.shape}): {name} is off by {error:.1e} of its norm.")


def _array(result):
    return result.float().numpy(force=True) if isinstance(result, torch.Tensor) else np.asarray(result)


def shape(text):
    """A name in `SHAPES`, or `T,B,I,H`."""
    return SHAPES[text] if text in SHAPES else Shape(*map(int, text.split(",", 3)))


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scan", description=__doc__)
    modes, named = ["training", "inference"], f"{', '.join(SHAPES)}, or T,B,I,H"
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--shapes", nargs="+", type=shape, default=list(SHAPES.values()), help=named)
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="none: recurra alone")
    parser.add_argument("--skip", nargs="+", choices=PEERS, default=[], help="peers to leave out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="products in bfloat16, under autocast")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="turns that each contender takes")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
