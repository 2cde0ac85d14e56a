"""Real SIGKILLs, in forked processes, where a save waits for the disk."""

import multiprocessing
import os
import signal
import sys
from itertools import count

import pytest
import torch

from tests.fitting import fit, network, outcome

pytestmark = [
    pytest.mark.usefixtures("no_report"),
    pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs a safe fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

SETTINGS = {"checkpoint_every": 4, "resume": True}


def fit_until(out, fatal_sync):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    syncs = count()
    os.fsync = lambda _: next(syncs) == fatal_sync and signal.raise_signal(signal.SIGKILL)
    fit(out, network(0.2), **SETTINGS)


def test_a_kill_in_any_part_of_a_save_loses_nothing(tmp_path):
    fit(tmp_path / "whole", network(0.2), **SETTINGS)
    during_saves = 0
    for sync in range(0, 25, 2):  # From the recipe's file to the end of the second checkpoint.
        out = tmp_path / str(sync)
        process = multiprocessing.get_context("fork").Process(target=fit_until, args=(out, sync))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += (out / "checkpoints" / ".partial").exists()
        fit(out, network(0.2), **SETTINGS)
        assert outcome(out) == outcome(tmp_path / "whole"), sync
    assert during_saves >= 6
