"""python -m benchmarks.recipes [RECIPE ...]"""

import argparse
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.measure import describe_machine
from benchmarks.recipes import commands, in_python, tables
from benchmarks.recipes.workloads import workloads

# Each timing gets a new process, forked from one that has imported these and computed nothing.
PROCESSES = multiprocessing.get_context("forkserver")
PRELOADED = ["torch._dynamo", "pandas", "recurra.runs", "benchmarks.recipes.in_python"]


def apart(work, *arguments):
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(in_python.measured, work, *arguments).result()


def measure(name, scale, options):
    clock = time.process_time if options.processor_time else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        data.mkdir()
        # Apart too: writing may train a run, and a command's peak memory is at least its parent's.
        (overrides, inputs), _ = apart(in_python.written, name, data, scale)
        overrides = overrides | {"train.device": "cpu"} | dict(options.set)
        result, peak = apart(in_python.training, name, overrides, clock)
        if "step" in result:
            result |= apart(in_python.plain_training, name, overrides, clock)[0]
        if not options.steps_only:
            result |= commands.time_commands(name, overrides, inputs, run)
            scoring, scoring_peak = apart(in_python.inference, run, inputs, clock)
            result |= scoring | {"python bytes": max(peak, scoring_peak)}
        return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=sorted(workloads()))
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="of the data")
    parser.add_argument("--steps-only", action="store_true", help="time only the training steps")
    parser.add_argument("--processor-time", action="store_true", help="in Python; for a busy machine")
    parser.add_argument("--set", nargs="+", default=[], type=lambda text: text.split("=", 1), metavar="K=V")
    parser.add_argument("--keep", type=Path, help="a JSON file of results; those in it are not taken again")
    options = parser.parse_args()

    PROCESSES.set_forkserver_preload(PRELOADED)
    kept = json.loads(options.keep.read_text()) if options.keep and options.keep.exists() else {}
    for name in options.recipes:
        for scale in options.scales:
            if str(scale) not in kept.setdefault(name, {}):
                kept[name][str(scale)] = measure(name, scale, options)
                print(f"Timed {name} at scale {scale}.", file=sys.stderr)
            if options.keep:
                options.keep.write_text(json.dumps(kept))

    results = {name: {scale: kept[name][str(scale)] for scale in options.scales} for name in options.recipes}
    print(f"{describe_machine()}. Cells hold the scales {' / '.join(map(str, options.scales))}.")
    tables.print_steps(results, workloads())
    if not options.steps_only:
        tables.print_costs(results, median(commands.run("-c", "import torch")[0] for _ in range(3)))


if __name__ == "__main__":
    main()
