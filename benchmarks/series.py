"""Test accuracy of `classify-series` on a folder of UEA/UCR sets, beside the Euclidean nearest neighbour."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import describe_machine, figure, print_head, print_row


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train(folder, seed, overrides):
    """The result and processor time of the whole command, with its start-up and report."""
    with tempfile.TemporaryDirectory() as scratch:
        run, start = Path(scratch) / "run", processor_seconds()
        arguments = ["train", "classify-series", f"data.path={folder}", f"seed={seed}", *overrides]
        command = [sys.executable, "-m", "recurra", *arguments, "--out", run, "--quiet"]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            sys.exit(finished.stderr)
        return json.loads((run / "result.json").read_text()), processor_seconds() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME/NAME_TRAIN.ts and NAME/NAME_TEST.ts")
    parser.add_argument("overrides", nargs="*", help="such as model.cell=tcn")
    parser.add_argument("--sets", nargs="+", help="by default, all")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    columns = "Set", "Accuracy, %", "By seed", "Nearest neighbour", "Longest processor time, s"
    print_head(describe_machine(), *columns)
    for name in options.sets or sorted(each.name for each in options.folder.iterdir() if each.is_dir()):
        runs = [train(options.folder / name, seed, options.overrides) for seed in range(options.seeds)]
        scores = [100 * result["test"]["accuracy"] for result, _ in runs]
        nearest = 100 * runs[0][0]["baselines"]["nearest neighbour"]["accuracy"]
        each, longest = ", ".join(f"{score:.1f}" for score in scores), max(seconds for _, seconds in runs)
        print_row(name, f"{fmean(scores):.1f}", each, f"{nearest:.1f}", figure(longest))


if __name__ == "__main__":
    main()
