"""Real SIGKILLs, in forked processes, where a save waits for the disk."""

import multiprocessing
import os
import signal
import sys
from itertools import count

import pytest
import torch

import recurra
from tests.fitting import fit, network, outcome, table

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


class Heavy(torch.utils.data.Dataset):
    """A batch is more than a pipe holds."""

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.ones(3), "text" * 2**15 + str(index)


class KillWithWorkers(recurra.Callback):
    def __init__(self, pipe):
        self.pipe = pipe

    def before_step(self, trainer):
        self.pipe.send([worker.pid for worker in multiprocessing.active_children()])
        signal.raise_signal(signal.SIGKILL)


def fit_heavy(out, pipe):
    torch.set_num_threads(1)
    fit(out, data=(Heavy(), table(9)), workers=2, callbacks=[KillWithWorkers(pipe)])


def test_loading_workers_end_with_a_killed_run(tmp_path):
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=fit_heavy, args=(tmp_path, writer))
    process.start()
    writer.close()
    workers = reader.recv()
    process.join()
    ended = reader.poll(20)  # The pipe closes when the last process that inherited it ends.
    for worker in () if ended else workers:
        os.kill(worker, signal.SIGKILL)
    assert ended and len(workers) == 2
