"""Several workers on this machine, each a process that joins the sweep's folder."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from recurra.errors import RunError
from recurra.training.signals import StopRequest


def run_workers(folder: Path, count: int, url: str | None) -> None:
    """They share the cores, and take the GPUs in turn. They ignore Ctrl-C, and are told of it from here."""
    command = [sys.executable, "-P", "-m", "recurra", "sweep", str(folder.absolute()), "--as-worker"]
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count))}
    gpus = [str(index) for index in range(torch.cuda.device_count())]
    gpus = (
        os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        if gpus and "CUDA_VISIBLE_DEVICES" in os.environ
        else gpus
    )
    workers = []
    with StopRequest() as stop:
        try:
            for index in range(count):
                own = {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}
                own |= {"RECURRA_STORAGE": url or ""}  # Other users can read a command line.
                workers.append(subprocess.Popen(command, env=environment | own))
            while stop.received is None and any(worker.poll() is None for worker in workers):
                time.sleep(0.1)
        finally:
            for worker in workers:
                worker.terminate()  # Each saves its trial first.
            statuses = [worker.wait() for worker in workers]
    if stop.received is not None:
        raise RunError(f"stopped by {stop.received.name}")
    if any(statuses):
        raise RunError(f"{sum(map(bool, statuses))} of {count} workers stopped early")
