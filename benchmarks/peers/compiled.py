"""torch.compile, over torch's own scan operator and over the unrolled loop."""

import json
import multiprocessing
import os
import resource
import signal
from contextlib import suppress

import platformdirs
import torch

from benchmarks.case import Case, UnsupportedError
from benchmarks.cells import TorchOps
from benchmarks.peers.plain import loop

COMPILE_SECONDS = 120
CORES = torch.get_num_threads()
START_SECONDS = 5  # for imports, whatever the length
FOLDER = platformdirs.user_cache_path("recurra-benchmarks") / f"torch-{torch.__version__}"


def scanned(case):
    from torch._higher_order_ops.scan import scan

    cell, w = case.cell, case.cell.named(case.weights)

    def step(state, p):
        state = cell.update(TorchOps, w, state, p)
        # The operator forbids results that alias each other or what its backward saves.
        return [member.float().clone() for member in state], state[0].clone()

    return _compiled(case, lambda init, xs: scan(step, init, cell.project(TorchOps, w, xs))[1])


def unrolled(case):
    if not compiles_in_time(case):
        raise UnsupportedError("timeout")
    return _unrolled(case)


def compiles_in_time(case):
    """Compiles in a child process, which can be stopped, and leaves the result in inductor's cache.

    The times are kept in `FOLDER`. They grow at least in proportion to T, which rules out longer loops.
    """
    record = FOLDER / f"{case.name}-{case.training}-{case.device}-{case.bfloat16}.json".replace(":", "")
    tried = json.loads(record.read_text()) if record.exists() else {}
    if str(case.shape) not in tried:
        shorter = [(steps, seconds) for steps, seconds in tried.values() if steps <= case.shape.steps]
        steps, seconds = max(shorter, default=(1, 0))
        if (seconds - START_SECONDS) * case.shape.steps / steps + START_SECONDS >= COMPILE_SECONDS:
            return False
        tried[str(case.shape)] = case.shape.steps, _seconds_to_compile(case)
        FOLDER.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(tried))
    return tried[str(case.shape)][1] < COMPILE_SECONDS


def _unrolled(case):
    cell, w = case.cell, case.cell.named(case.weights)
    mode = "reduce-overhead" if case.xs.is_cuda else None  # CUDA graphs, which the scan operator rules out
    return _compiled(case, lambda init, xs: loop(cell, w, init, xs), mode)


def _compiled(case, function, mode=None):
    function = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
    return case.timed(lambda: function(case.init, case.xs))


def _seconds_to_compile(case):
    """The wait on an idle machine: torch's own processor time, and its C++ compilers' over all cores."""
    context = multiprocessing.get_context("spawn")
    seconds = context.Value("d", COMPILE_SECONDS)
    fields = case.name, case.shape, case.training, case.device, case.bfloat16
    child = context.Process(target=_compile_alone, args=(seconds, *fields))
    child.start()
    try:
        child.join()
        return seconds.value
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # its C++ compilers would disturb the timings


def _compile_alone(seconds, *fields):
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_CPU, (COMPILE_SECONDS, COMPILE_SECONDS))
    try:
        _unrolled(Case(*fields))()
    finally:
        spent = os.times()
        seconds.value = spent.user + spent.system + (spent.children_user + spent.children_system) / CORES
