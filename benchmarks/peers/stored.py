"""torch.compile's times from an earlier run, since compiling every case takes hours."""

import json
from pathlib import Path

from benchmarks.conditions import DEFAULT
from benchmarks.measure import describe_machine, describe_processor

PEERS = "compile-scan", "compile-loop"
FILE = Path(__file__).with_suffix(".json")  # by case, each peer's milliseconds or its excuse


def read():
    return json.loads(FILE.read_text("utf-8"))


def fits_this_machine():
    return read()["machine"].startswith(f"{describe_processor()};")


def add(timings, mode, name, shape):
    """The one stored time stands under every condition."""
    for peer, entry in zip(PEERS, read().get(f"{mode} {name} {shape}", ["-", "-"]), strict=True):
        if isinstance(entry, str):
            timings.excuses[peer] = entry
        else:
            for seconds in timings.seconds.values():
                seconds[peer] = entry / 1e3


def write(results):
    """Of what `benchmarks.scan` returns, one case a line."""
    entries = {"machine": describe_machine()}
    for mode, rows in results.items():
        for (name, shape), timings in rows.items():
            times = {peer: float(f"{1e3 * time:.3g}") for peer, time in timings.seconds[DEFAULT].items()}
            entries[f"{mode} {name} {shape}"] = [(timings.excuses | times)[peer] for peer in PEERS]
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
