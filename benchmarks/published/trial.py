"""Checks and times one model. It expects a process in which nothing has been compiled yet."""

import contextlib
import re
import time
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import torch
from torch import nn

import recurra
from benchmarks.conditions import keep_freed_memory
from benchmarks.measure import interleaved, stopwatch
from benchmarks.published.workload import training_step

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}  # of a tensor's largest entry
CHECKED_STEPS = 19


@dataclass
class Result:
    check: str
    is_equal: bool = False
    explanation: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    kept_speed_up: float = 1.0  # with glibc keeping freed memory
    first_call_extra: float = 0.0
    new_length_compiles: bool = False

    @property
    def speed_up(self):
        """A model that differs or fails counts as not accelerated."""
        return self.seconds["original"] / self.seconds["accelerated"] if self.is_equal else 1.0

    @property
    def fused(self):
        verdicts = re.findall(r"^.+:\d+: (fused|ran as written)", self.explanation, re.MULTILINE)
        return f"{verdicts.count('fused')} of {len(verdicts)}"


def run(build, is_timed):
    # Timing comes first, so that the check leaves no kernel for the first call to find.
    timings = _time(build) if is_timed else {}
    result = Result(**{**_check(build), **timings})
    return result if result.is_equal else replace(result, kept_speed_up=1.0)


def _built(build, dtype=torch.float32):
    torch.manual_seed(0)
    workload = build()
    if isinstance(workload.model, nn.Module):
        workload.model.to(dtype)
    return workload


def _contenders(build, dtype, steps):
    """Each has its own copy of the model, since `accelerate` works in place."""
    original, other = _built(build, dtype), _built(build, dtype)
    contenders = {"original": training_step(original, steps)}
    if original.by_hand:
        contenders["by hand"] = partial(training_step(original, steps), call=original.by_hand)
    step = training_step(other, steps)
    start = time.perf_counter()
    fast = recurra.accelerate(other.model)
    seconds = time.perf_counter() - start
    return {**contenders, "accelerated": partial(step, fast)}, other, fast, seconds


def _time(build):
    contenders, workload, fast, setup = _contenders(build, torch.float32, _built(build).steps)
    contenders["original"]()  # torch's own first-use costs would otherwise flatter the second contender
    extra = setup + stopwatch(contenders["accelerated"])[1] - stopwatch(contenders["original"])[1]
    if "by hand" in contenders:
        contenders["by hand"]()
    seconds = interleaved(contenders, rounds=3, protected=tuple(contenders))
    contenders.pop("by hand", None)
    keep_freed_memory(contenders)
    kept = interleaved(contenders, rounds=3, protected=tuple(contenders))
    explanation = recurra.explain(fast)

    from recurra.compiler.cpu.kernel import _load  # not earlier: the first call pays for importing LLVM

    misses = _load.cache_info().misses
    training_step(workload, workload.steps + 7)(fast)
    return {
        "seconds": seconds,
        "kept_speed_up": kept["original"] / kept["accelerated"],
        "first_call_extra": extra,
        "explanation": explanation,
        "new_length_compiles": _load.cache_info().misses > misses,
    }


def _check(build):
    workload = _built(build)
    dtype = torch.float32 if workload.only_float32 else torch.float64
    torch.set_default_dtype(dtype)
    contenders, _, fast, _ = _contenders(build, dtype, CHECKED_STEPS)
    errors = {name: [] for name in contenders if name != "original"}
    with _without_noise() if workload.draws_noise else contextlib.nullcontext():
        for _ in range(2):  # a second call may take another path than the one that compiles
            expected = _seeded(contenders["original"])
            for name, found in errors.items():
                found += [_error(*pair) for pair in zip(_seeded(contenders[name]), expected, strict=True)]
    worst = {name: torch.tensor(found).max().item() for name, found in errors.items()}
    faults = [f"{name} differs by {e:.0e}" for name, e in worst.items() if not e <= TOLERANCES[dtype]]
    words = [*(faults or ["equal"]), str(dtype).removeprefix("torch.")] + ["noise off"] * workload.draws_noise
    return {"check": ", ".join(words), "is_equal": not faults, "explanation": recurra.explain(fast)}


def _seeded(step):
    torch.manual_seed(2)  # a model may draw its first state
    return step()


def _error(actual, expected):
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return float("inf")
    actual, expected = actual.detach().double(), expected.detach().double()
    return ((actual - expected).abs().max() / expected.abs().max().clamp(min=1e-3)).item()


@contextlib.contextmanager
def _without_noise():
    """A kernel draws other numbers than torch does, and these models have no switch for their noise."""
    with (
        mock.patch("torch.randn_like", torch.zeros_like),
        mock.patch("torch.nn.functional.dropout", lambda x, *_, **__: x),
    ):
        yield
