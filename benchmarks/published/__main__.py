"""Prints how much faster `recurra.accelerate` trains published models."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from statistics import geometric_mean

from benchmarks.measure import describe_machine, figure, in_new_process, print_head, print_row
from benchmarks.published import first_group, held_out, trial

GROUPS = {"first": first_group.MODELS, "held-out": held_out.MODELS}
TIMINGS = (
    "Original ms",
    "Accelerated ms",
    "Speed-up",
    "Memory kept",
    "First call, extra s",
    "New T compiles",
    "Of by hand",
)


def run_apart(build, is_timed):
    """In a forked process with an empty kernel cache, so that no model gains from another's kernels."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, fork) as pool:
        os.environ["RECURRA_CACHE"] = cache
        return pool.submit(trial.run, build, is_timed).result()


def timing_cells(result):
    seconds = result.seconds
    if not result.is_equal:
        return [""] * len(TIMINGS)
    return [
        figure(1000 * seconds["original"]),
        figure(1000 * seconds["accelerated"]),
        f"{figure(result.speed_up)}×",
        f"{figure(result.kept_speed_up)}×",
        f"{result.first_call_extra:.1f}",
        "yes" if result.new_length_compiles else "no",
        f"{seconds['by hand'] / seconds['accelerated']:.0%}" if "by hand" in seconds else "",
    ]


def run_group(title, models, is_timed):
    columns = TIMINGS if is_timed else ()
    print_head(title, "Model", *columns, "Loops fused", "Outputs and gradients")
    results = {}
    for name, build in models.items():
        try:
            result = run_apart(build, is_timed)
        except ModuleNotFoundError as error:
            print_row(name, *[""] * len(columns), "", f"not run: {error.name} is not installed")
            continue
        except Exception as error:
            result = trial.Result(f"failed: {type(error).__name__}", explanation=traceback.format_exc())
        results[name] = result
        print_row(name, *(timing_cells(result) if is_timed else ()), result.fused, result.check)
    return results


def print_summary(groups):
    print_head("Summary", "Group", "Models", "2× or better", "Geometric mean", "Memory kept")
    for title, results in groups.items():
        if gains := [result.speed_up for result in results.values()]:
            share = sum(gain >= 2 for gain in gains) / len(gains)
            means = map(geometric_mean, (gains, [result.kept_speed_up for result in results.values()]))
            print_row(title, len(gains), f"{share:.0%}", *(f"{figure(mean)}×" for mean in means))


def main(arguments=None):
    """Returns the results by model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="names or their beginnings, such as ncps or fla-gla")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--explain", action="store_true", help="print each model's loops, or its error")
    parser.add_argument("--check-only", action="store_true", help="compare results, and time nothing")
    options = parser.parse_args(arguments)
    names = [name for group in options.groups for name in GROUPS[group]]
    for prefix in options.models:
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no model begins with {prefix!r}. Choose from {', '.join(names)}.")

    print(f"{in_new_process(describe_machine)}.")  # here, it would load LLVM ahead of the timed first calls
    prefixes, groups = tuple(options.models) or "", {}
    for group in options.groups:
        if models := {name: build for name, build in GROUPS[group].items() if name.startswith(prefixes)}:
            groups[group] = run_group(f"The {group} group", models, not options.check_only)
    results = {name: result for group in groups.values() for name, result in group.items()}
    if not options.check_only:
        print_summary({**groups, "all": results})
    if options.explain:
        for name, result in results.items():
            print(f"\n### {name}\n\n```\n{result.explanation}\n```")
    return results


if __name__ == "__main__":
    sys.exit(not all(result.is_equal for result in main().values()))
