"""Train every cell on psmnist and copy for the same time. Prints Markdown.

Each cell first tries three rates for a tenth of that time, and keeps the one with the least training loss.
"""

import argparse
import math
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

import recurra
from benchmarks.measure import describe_machine, print_head, print_row
from recurra.nn import CELLS
from recurra.runs.folder import RunFolder
from recurra.runs.recipe import resolve_given
from recurra.runs.session import Session
from recurra.training.loop import DivergedError
from recurra.training.schedules import Clock, Schedule
from recurra.training.storage import snapshot

RECIPES = "psmnist", "copy"
# The shipped recipes are tuned for their own cells, so all cells get these instead.
COMMON = {
    "model.hidden_size": 128,
    "train.batch_size": 32,
    "train.precision": "float32",
    "train.epochs": 10**6,
    "train.log_every": 1,
    "train.log.samples": 0,
}
RATES, TRIAL_SHARE = (3e-4, 2e-3, 1e-2), 0.1
COSINE, WARMUP, TICKS = Schedule(kind="cosine"), 0.05, 10**6


class Spent(Exception):
    pass


class Budget(recurra.Callback):
    """Schedules the rate by the time spent, and ends the run. Compiling and validating are free."""

    def __init__(self, rate, seconds):
        self.rate, self.seconds = rate, seconds
        self.spent, self.last, self.losses = 0.0, None, []

    def before_step(self, trainer):
        rate = COSINE.value(self.rate, Clock(int(TICKS * self.spent / self.seconds), TICKS), WARMUP)
        for group in trainer.optimiser.param_groups:
            group["lr"] = rate

    def after_step(self, trainer):
        now = _clock()
        self.spent += 0 if self.last is None else now - self.last
        self.last = now
        if self.spent >= self.seconds:
            raise Spent

    def record(self, trainer, record):
        if record["split"] == "train":
            self.losses.append(record["loss"])

    def after_validation(self, trainer, scores):
        self.last = _clock()


def _clock():
    """One thread is charged its processor time, which leaves out the waits for other programs."""
    return time.thread_time() if torch.get_num_threads() == 1 else time.perf_counter()


def train(session, initial, rate, seconds):
    """Every update's loss, the last of which is infinite if the run diverged."""
    session.task.model.load_state_dict(initial)
    budget = Budget(rate, seconds)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            session.run(RunFolder(Path(scratch)), progress=False, callbacks=[budget])
        except DivergedError:
            return [*budget.losses, math.inf]
        except Spent:
            return budget.losses


def compete(recipe, overrides, seconds):
    """The last weights' test accuracy, the rate chosen and the number of updates."""
    session = Session(resolve_given(recipe, overrides))
    task, initial = session.task, snapshot(session.task.model.state_dict())

    def late_loss(rate):
        losses = train(session, initial, rate, TRIAL_SHARE * seconds)
        return fmean(losses[-(len(losses) // 4 or 1) :])

    rate = min(RATES, key=late_loss)
    losses = train(session, initial, rate, seconds)
    task.model.eval()
    with torch.no_grad():
        accuracy = (
            "diverged" if math.isinf(losses[-1]) else f"{task.evaluate(session.data.test)['accuracy']:.1%}"
        )
    return accuracy, f"{rate:g}", f"{len(losses):,}"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contest", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of training, for each cell and task")
    parser.add_argument("--cells", nargs="+", default=list(CELLS), help="shipped names, or your own")
    parser.add_argument("--mnist", type=Path, help="a folder of MNIST's files; by default they are fetched")
    options = parser.parse_args(arguments)
    os.environ.setdefault("RECURRA_BACKEND", "compiled")
    data = {"psmnist": {"data.path": options.mnist}, "copy": {}}

    print(describe_machine())
    columns = [title for recipe in RECIPES for title in (recipe, "rate", "updates")]
    print_head(f"Test accuracy after {options.seconds:g} s of training", "cell", *columns)
    for cell in options.cells:
        settings = COMMON | {"model.cell": cell}
        results = [compete(recipe, settings | data[recipe], options.seconds) for recipe in RECIPES]
        print_row(cell, *(entry for result in results for entry in result))


if __name__ == "__main__":
    main()
