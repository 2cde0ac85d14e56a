"""Kill runs with SIGKILL at random moments, resume them, and compare each with an unbroken run.

    python -m benchmarks.kills

Trials take turns between a recipe and `fit`. Every other pair is killed in the first save after its random
moment. The exit status is 1 unless every run ends with the same weights and records, having lost no more
than the steps since its last checkpoint.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

import recurra
from recurra.training.checkpoints import Checkpoints
from recurra.training.journal import Journal

EVERY = 3  # Steps between checkpoints.
COMMON = {"checkpoint_every": EVERY, "log_every": 1, "device": "cpu"}


class NoisyWaves(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        wave = torch.arange(13.0).add(index + random.random()).sin()[:, None]
        return wave[:-1] + 0.1 * np.random.randn() * torch.randn(12, 1), wave[1:]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 4, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, inputs, state):
        outputs, state = self.lstm(inputs, state)
        return self.head(outputs), state


def fit(out):
    """Augmentation in a worker, dropout, carried state, accumulation, rounding and a plateau schedule."""
    torch.manual_seed(0)
    settings = {"epochs": 6, "batch_size": 4, "truncate": 4, "accumulate": 2, "rounding": 10, "lr": 0.2}
    settings |= {"schedule": {"kind": "plateau", "patience": 1, "factor": 0.5}, "patience": 3, **COMMON}
    data = (NoisyWaves(), NoisyWaves())
    recurra.fit(
        Forecaster(), nn.MSELoss(), *data, out=out, resume=True, workers=1, progress=False, **settings
    )


def recipe(out):
    if (out / "recipe.yaml").exists():
        recurra.resume(out, progress=False)
    else:
        overrides = {"model.hidden_size": 4, "train": {"epochs": 4, "batch_size": 128, **COMMON}}
        recurra.train("digits", overrides, out=out, progress=False)


def start(job, out):
    """Forked, so that no trial pays for importing torch."""
    process = multiprocessing.get_context("fork").Process(target=job, args=(out,))
    process.start()
    return process


def outcome(out):
    records = [record | {"time": 0, "seconds": 0} for record in Journal(out / "metrics.jsonl").read()]
    return (out / "model.safetensors").read_bytes(), records


def kill(job, out, delay, in_a_save):
    """Where the run was when it died, or None if it ended first."""
    process, saving = start(job, out), out / "checkpoints" / ".partial"
    time.sleep(delay)
    while in_a_save and process.is_alive() and not saving.exists():
        pass
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"a run failed by itself, with status {process.exitcode}")
    if process.exitcode == 0 or (out / "result.json").exists():
        return None
    return "during a save" if saving.exists() else "elsewhere"


def steps_lost(out):
    saved = Checkpoints(out / "checkpoints").load()
    records = Journal(out / "metrics.jsonl").read() if (out / "metrics.jsonl").exists() else []
    return (records[-1]["step"] if records else 0) - (saved["progress"]["step"] if saved else 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    moments, places, faults, most_lost = random.Random(options.seed), Counter(), 0, 0

    with tempfile.TemporaryDirectory() as scratch:
        unbroken, seconds = {}, {}
        for job in (recipe, fit):
            job(Path(scratch, f"{job.__name__}-first"))  # Here, so that every fork finds all imported.
            began = time.perf_counter()
            start(job, Path(scratch, job.__name__)).join()
            seconds[job] = time.perf_counter() - began
            unbroken[job] = outcome(Path(scratch, job.__name__))

        while (trial := places.total()) < options.kills:
            job, out = (recipe, fit)[trial % 2], Path(tempfile.mkdtemp(dir=scratch))
            if place := kill(job, out, moments.uniform(0, seconds[job]), in_a_save=trial % 4 >= 2):
                places[place] += 1
                lost = steps_lost(out)
                most_lost = max(most_lost, lost)
                start(job, out).join()
                same = lost <= EVERY and (out / "result.json").exists() and outcome(out) == unbroken[job]
                faults += not same
                verdict = "identical" if same else "FAILED"
                print(f"{trial + 1}: {job.__name__}, killed {place}: {verdict}", flush=True)

    print(f"{options.kills - faults} of {options.kills} killed runs ended bit-identical")
    print(f"{places['during a save']} were killed during a save; at most {most_lost} steps were repeated")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
