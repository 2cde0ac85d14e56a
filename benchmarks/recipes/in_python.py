"""Timings through the Python interface. Each function is run in a process of its own."""

import resource
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean

import recurra
from benchmarks.recipes import plain
from benchmarks.recipes.workloads import workloads
from recurra.cli.allocator import keep_freed_memory
from recurra.runs import session as sessions
from recurra.runs.recipe import resolve

WARM_STEPS, LEAST_STEPS, SECONDS = 2, 3, 0.6


class Enough(Exception):
    pass


class Laps(recurra.Callback):
    """A step runs from the end of the one before, so it includes fetching its batch and any logging."""

    def __init__(self, clock, stage=None):
        self.clock, self.stage, self.seconds, self.last = clock, stage, [], clock()

    def begin(self, trainer):
        self.last = self.clock()

    def after_validation(self, trainer, scores):
        self.last = self.clock()

    def after_step(self, trainer):
        if trainer.stage is self.stage and self.lap():
            raise Enough

    def lap(self):
        """Whether enough steps have been timed."""
        self.seconds.append(self.clock() - self.last)
        self.last, timed = self.clock(), self.seconds[WARM_STEPS:]
        return len(timed) >= LEAST_STEPS and sum(timed) >= SECONDS

    @property
    def mean(self):
        return fmean(self.seconds[WARM_STEPS:])


def timed_stage(session, workload):
    stepping = [stage for stage in session.stages if stage.batches is not None]
    return next(stage for stage in reversed(stepping) if workload.stage in (None, stage.name))


def written(name, folder, scale):
    return workloads()[name].write(folder, scale)


def training(name, overrides, clock):
    started = clock()
    session = sessions.Session(resolve(name, overrides))
    loading = clock() - started
    if workloads()[name].plain is None:
        return {"load": loading}
    laps = Laps(clock, timed_stage(session, workloads()[name]))
    for stage in session.stages:
        length = {"epochs": 10**6, "max_steps": None} if stage is laps.stage else {"max_steps": 1}
        stage.config = stage.config.model_copy(update=length | {"patience": None, "checkpoint_seconds": 1e9})
    laps.stage.validate = cache(laps.stage.validate)  # It is not timed, so once is enough.
    keep_freed_memory()  # As `recurra train` does, and a call from Python does not.
    with tempfile.TemporaryDirectory() as scratch, suppress(Enough):
        sessions.start(lambda: session, Path(scratch), name, progress=False, callbacks=[laps])
    return {"load": loading, "step": laps.mean}


def plain_training(name, overrides, clock):
    session, workload = sessions.Session(resolve(name, overrides)), workloads()[name]
    steps = plain.steps(workload.plain(session), timed_stage(session, workload).config)
    laps = Laps(clock)
    while next(steps) is not None and not laps.lap():
        pass
    return {"plain step": laps.mean}


def inference(folder, inputs, clock):
    run, started = recurra.load(folder), clock()
    run.evaluate()
    evaluated = clock()
    run.predict(inputs)
    return {"evaluate": evaluated - started, "predict": clock() - evaluated}


def measured(work, *arguments):
    return work(*arguments), peak_bytes(resource.getrusage(resource.RUSAGE_SELF))


def peak_bytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
