"""Time recurra beside its peers, after checking that all results agree. Prints Markdown."""

import argparse
import os
from statistics import geometric_mean

import torch

from benchmarks import agreement, conditions, ours
from benchmarks.case import SHAPES, Case, Shape
from benchmarks.cells import CELLS
from benchmarks.conditions import DEFAULT, Timings
from benchmarks.measure import OURS, ROUNDS, describe_machine, print_head, print_row, product_rate
from benchmarks.peers import PEERS, plain, stored


def main(arguments=None):
    """Returns the timings by mode, cell and shape."""
    options = parse(arguments)
    os.environ.setdefault("RECURRA_BACKEND", "compiled")  # a fall back to the loop would be timed as ours
    rate = product_rate(options.device, options.bfloat16)
    precision = "bfloat16" if options.bfloat16 else "float32"
    print(f"{describe_machine(options.device)}. Best {precision} matrix product: {rate / 1e9:,.0f} GFLOP/s.")
    results = {}
    for mode in options.modes:
        peers = [peer for peer in options.peers if peer not in options.skip]
        peers = [peer for peer in peers if not (mode == "training" and peer == "onnxruntime")]
        reused = stored.PEERS if options.stored else ()
        timed = [peer for peer in peers if peer not in reused]
        columns = conditions.columns([*timed, *reused], options.conditions)
        print_head(
            f"{mode.capitalize()}, {precision}, milliseconds", "cell", "T, B, I, H", *columns, "of best"
        )
        rows = results[mode] = {}
        for name in options.cells:
            for shape in sorted(options.shapes):  # shortest first, for compile-loop to give up early
                case = Case(name, shape, mode == "training", options.device, options.bfloat16)
                timings = rows[name, shape] = conditions.isolated(
                    options.conditions, time, case, timed, options
                )
                if reused:
                    stored.add(timings, mode, name, shape)
                share = case.flops / timings.seconds[DEFAULT][OURS] / rate
                print_row(name, shape, *timings.cells([*timed, *reused]), f"{share:.0%}")
        for condition in DEFAULT, *options.conditions:
            if speed_ups := [each for row in rows.values() if (each := row.speed_up(condition))]:
                mean, least = geometric_mean(speed_ups), min(speed_ups)
                print(f"\nSpeed-up, {condition}: geometric mean {mean:.2f}×, least {least:.2f}×.")
    return results


def time(case, peers, options):
    contenders, excuses = checked_contenders(case, peers)
    return Timings(conditions.time_under(options, contenders), excuses)


def checked_contenders(case, peers):
    """Those that run and agree with the float32 loop, and for each of the others a word on why not."""
    if any(peer.startswith("compile") for peer in peers):
        torch.compiler.reset()
    expected = plain.eager(Case(case.name, case.shape, case.training, case.device))()
    contenders, excuses = {OURS: ours.contender(case)}, {}
    check(contenders[OURS](), expected, case)
    for peer in peers:
        with agreement.excusing(peer, excuses):
            run = PEERS[peer](case)
            check(run(), expected, case)
            contenders[peer] = run
    return contenders, excuses


def check(results, expected, case):
    # On a GPU, cuDNN and JAX multiply in TF32 by default.
    tolerance = 5e-2 if case.bfloat16 else 1e-4 if case.device == "cpu" else 5e-3
    names = ["ys", *(f"the gradient of {name}" for name in case.cell.shapes(1, 1) if case.training)]
    agreement.check(results, expected, [f"{case.name} ({case.shape}): {name}" for name in names], tolerance)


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
    parser.add_argument("--stored", action="store_true", help="take torch.compile's times from their file")
    conditions.add_options(parser, ROUNDS)
    options = parser.parse_args(arguments)
    is_other = options.bfloat16 or options.device != "cpu" or conditions.COLD in options.conditions
    if options.stored and (is_other or not stored.fits_this_machine()):
        parser.error(f"the stored times are of warm calls in float32, on {stored.read()['machine']}.")
    return options


if __name__ == "__main__":
    main()
