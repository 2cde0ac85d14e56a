"""Timings through the command line."""

import json
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.recipes.in_python import peak_bytes

STEPS = 2  # Of each stage.


def run(*arguments):
    """The seconds and the peak bytes of a new Python process."""
    with tempfile.TemporaryFile() as output:
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{output.read().decode(errors='replace')}")
    return time.perf_counter() - started, peak_bytes(usage)


def time_commands(name, overrides, inputs, folder):
    """Leaves a trained run in `folder`."""
    settings = [f"{key}={_text(value)}" for key, value in (overrides | {"train.max_steps": STEPS}).items()]
    commands = {
        "train": [name, *settings, "--out", folder, "--quiet"],
        "eval": [folder],
        "predict": [folder, inputs, "--out", folder.with_suffix(".csv")],
    }
    taken = {command: run("-m", "recurra", command, *rest) for command, rest in commands.items()}
    seconds = {f"recurra {command}": each for command, (each, _) in taken.items()}
    return seconds | {"command bytes": max(peak for _, peak in taken.values())}


def _text(value):
    return str(value) if isinstance(value, str | os.PathLike) else json.dumps(value, default=str)
