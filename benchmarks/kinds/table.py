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
from benchmarks import conditions
from benchmarks.agreement import check, excusing
from benchmarks.conditions import DEFAULT, Timings
from benchmarks.kinds import KINDS
from benchmarks.kinds.matrix_states import SPELLINGS
from benchmarks.kinds.workload import PEERS, fused, looped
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

FINALISTS = 3  # the specialised forms with the fastest first calls are timed again, to choose one
TOLERANCE = 2e-4  # of each result's norm, in float32


def main(arguments=None):
    """Returns the timings by kind."""
    options = parse(arguments)
    print(f"{describe_machine()}.")
    columns = conditions.columns(options.peers, options.conditions)
    print_head("Training, float32, milliseconds", "kind", "sizes", *columns, "notes")
    results = {}
    for name in KINDS:
        if name.startswith(tuple(options.kinds)):
            sizes, results[name], notes = conditions.isolated(options.conditions, compare, name, options)
            print_row(name, sizes, *results[name].cells(options.peers), "; ".join(notes))
    return results


def compare(name, options):
    """The kind's sizes, its timings, and notes on them."""
    settings = {"steps": options.steps, "spelling": name.startswith("matrix") and options.spelling}
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        workload = KINDS[name](**{key: value for key, value in settings.items() if value})
        contenders, first, excuses = checked_contenders(workload, set(options.peers) & set(workload.peers))
        notes = ["refused, so the loop runs"] if OURS in contenders and is_refused(workload) else []
        forms = {
            form: contenders.pop(form)
            for form in sorted(first, key=first.get)
            if form in workload.specialised
        }
        if forms:
            finalists = interleaved(dict(list(forms.items())[:FINALISTS]), rounds=1)
            notes.append(min(finalists, key=finalists.get))
            contenders["specialised"] = forms[notes[-1]]
        if workload.memory and sys.platform == "linux":
            weighed = [contenders[each] for each in (OURS, "specialised") if each in contenders]
            notes.append(" / ".join(figure(peak_growth(run) / MEBIBYTE) for run in weighed) + " MiB")
        if workload.first_call:
            seconds = {DEFAULT: first} | {condition: {} for condition in options.conditions}
        else:
            seconds = conditions.time_under(options, contenders)
    return workload.sizes, Timings(seconds, excuses), notes


def checked_contenders(workload, peers):
    """Those that agree, the seconds of their first calls, and a word on each of the others.

    The reference is the loop or, where that takes too much memory, a specialised form.
    """
    loop = workload.in_torch(workload.model, looped)
    forms = {name: workload.in_torch(model, fused) for name, model in workload.specialised.items()}
    expected, loop_seconds = stopwatch(loop if "loop" in workload.peers else list(forms.values())[-1])
    names = [f"result {place} ({workload.sizes})" for place in range(len(expected))]
    contenders, first = ({"loop": loop}, {"loop": loop_seconds}) if "loop" in peers else ({}, {})
    excuses = {}

    def enter(name, run):
        results, seconds = stopwatch(run)
        check(results, expected, names, TOLERANCE)
        contenders[name], first[name] = run, seconds

    with excusing(OURS, excuses), tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
        if workload.first_call:
            os.environ["RECURRA_CACHE"] = empty
        enter(OURS, workload.in_torch(workload.model, fused))
    if "jax" in peers:
        with excusing("jax", excuses):
            enter("jax", workload.in_jax())
    for name, run in forms.items() if "specialised" in peers else ():
        with excusing("specialised", excuses):
            enter(name, run)
    return contenders, first, excuses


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
    conditions.add_options(parser, rounds=3)
    return parser.parse_args(arguments)
