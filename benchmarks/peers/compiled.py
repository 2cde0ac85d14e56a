"""torch.compile, over torch's own scan operator and over the unrolled loop."""

import json
import multiprocessing
import os
import signal
from contextlib import suppress

import platformdirs
import torch

from benchmarks.case import Case, UnsupportedError
from benchmarks.cells import TorchOps
from benchmarks.peers.plain import loop

COMPILE_SECONDS = 120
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
    """Compiled first in a child process, which can be stopped, and then loaded from inductor's cache.

    Verdicts are kept in `FOLDER`, and a loop that took too long rules out the cell's longer ones.
    """
    record = FOLDER / f"{case.name}-{case.training}-{case.device}-{case.bfloat16}.json".replace(":", "")
    verdicts = json.loads(record.read_text()) if record.exists() else {"compiled": [], "too_long": []}
    if str(case.shape) not in verdicts["compiled"]:
        if any(steps <= case.shape.steps for steps in verdicts["too_long"]):
            raise UnsupportedError("timeout")
        if _compiles_in_time(case):
            verdicts["compiled"].append(str(case.shape))
        else:
            verdicts["too_long"].append(case.shape.steps)
        FOLDER.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(verdicts))
        return unrolled(case)
    return _unrolled(case)


def _unrolled(case):
    cell, w = case.cell, case.cell.named(case.weights)
    return _compiled(case, lambda init, xs: loop(cell, w, init, xs))


def _compiled(case, function):
    function = torch.compile(function, fullgraph=True, dynamic=False)
    return case.timed(lambda: function(case.init, case.xs))


def _compiles_in_time(case):
    fields = case.name, case.shape, case.training, case.device, case.bfloat16
    child = multiprocessing.get_context("spawn").Process(target=_compile_alone, args=fields)
    child.start()
    try:
        child.join(COMPILE_SECONDS)
        return child.exitcode is not None
    finally:
        if child.is_alive():
            with suppress(ProcessLookupError):  # it has no group of its own until it has started up
                os.killpg(child.pid, signal.SIGKILL)  # its C++ compilers would disturb the timings
            child.kill()
            child.join()


def _compile_alone(*fields):
    os.setsid()
    _unrolled(Case(*fields))()
