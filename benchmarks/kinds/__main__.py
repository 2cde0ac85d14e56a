"""Train each kind of step with recurra, beside the loop, JAX and a specialised form. Prints Markdown."""

import argparse
import os
import sys
import tempfile
import warnings
from functools import partial
from unittest import mock

import torch

import recurra
from benchmarks.agreement import check, excusing
from benchmarks.kinds import KINDS
from benchmarks.kinds.matrix_states import SPELLINGS
from benchmarks.kinds.workload import fused, looped
from benchmarks.measure import (
    MEBIBYTE,
    OURS,
    describe_machine,
    figure,
    interleaved,
    peak_growth,
    print_head,
    print_row,
    stopwatch,
)

PEERS = "loop", "jax", "specialised"
TOLERANCE = 2e-4  # of each result's norm, in float32


def main(arguments=None):
    options = parse(arguments)
    print(f"{describe_machine()}.")
    columns = "kind", "sizes", OURS, *options.peers, "speed-up", "specialised form"
    print_head("Training, float32, milliseconds", *columns)
    for name, make in KINDS.items():
        if name.startswith(tuple(options.kinds)):
            settings = {"steps": options.steps, "spelling": name.startswith("matrix") and options.spelling}
            torch.manual_seed(0)
            with warnings.catch_warnings(action="ignore"):
                workload = make(**{key: value for key, value in settings.items() if value})
                print_row(name, workload.sizes, *compare(workload, options.peers, options.rounds))


def compare(workload, peers, rounds):
    """The cells of the workload's row, from recurra's time on."""
    contenders, first, excuses = checked_contenders(workload, [p for p in peers if p in workload.peers])
    forms = sorted(workload.specialised.keys() & contenders.keys(), key=first.get)
    for form in forms[2:]:
        del contenders[form]
    seconds = first if workload.first_call else interleaved(contenders, rounds, protected=[OURS])
    note = min(forms[:2], key=seconds.get, default="")
    if note:
        seconds["specialised"] = seconds[note]
    if workload.memory and sys.platform == "linux":
        peaks = [figure(peak_growth(contenders[name]) / MEBIBYTE) for name in (OURS, note) if name]
        note += "; " * bool(note) + " against ".join(peaks) + " MiB"
    cells = excuses | {name: figure(1e3 * time) for name, time in seconds.items()}
    if is_refused(workload):
        cells[OURS] += " (refused)"
    fastest = min((peer for peer in peers if peer in seconds), key=seconds.get, default=None)
    if fastest:
        cells[fastest] = f"**{cells[fastest]}**"
    speed_up = f"{seconds[fastest] / seconds[OURS]:.2f}×" if fastest else "-"
    return *(cells.get(name, "-") for name in (OURS, *peers)), speed_up, note


def checked_contenders(workload, peers):
    """Those that agree, the seconds of their first calls, and a word on each of the others.

    The reference is the loop or, where that takes too much memory, a specialised form.
    """
    loop = workload.in_torch(workload.model, looped)
    forms = {name: workload.in_torch(model, fused) for name, model in workload.specialised.items()}
    expected = (loop if "loop" in workload.peers else list(forms.values())[-1])()
    names = [f"result {place} ({workload.sizes})" for place in range(len(expected))]
    contenders, first, excuses = {}, {}, {}

    def enter(name, run):
        results, first[name] = stopwatch(run)
        check(results, expected, names, TOLERANCE)
        contenders[name] = run

    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
        if workload.first_call:
            os.environ["RECURRA_CACHE"] = empty
        enter(OURS, workload.in_torch(workload.model, fused))
    if "loop" in peers:
        enter("loop", loop)
    if "jax" in peers:
        with excusing("jax", excuses):
            enter("jax", workload.in_jax())
    for name, run in forms.items() if "specialised" in peers else ():
        with excusing("specialised", excuses):
            enter(name, run)
    return contenders, {name: first[name] for name in contenders}, excuses


def is_refused(workload):
    try:
        workload.in_torch(workload.model, partial(fused, backend="compiled"))()
    except recurra.CompileError as refusal:
        print(refusal, file=sys.stderr)
        return True
    return False


def parse(arguments):
    def prefix(text):
        if not any(name.startswith(text) for name in KINDS):
            raise ValueError(text)
        return text

    parser = argparse.ArgumentParser(prog="python -m benchmarks.kinds", description=__doc__)
    parser.add_argument("kinds", nargs="*", type=prefix, default=[""], help=f"prefixes of {', '.join(KINDS)}")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="none: recurra alone")
    parser.add_argument(
        "--spelling", choices=SPELLINGS, help="of the matrix states' products; default: a mix"
    )
    parser.add_argument("--steps", type=int, help="T, in place of each kind's own")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
