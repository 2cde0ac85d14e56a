"""Runs on a GPU, from the command line to the stored weights."""

import subprocess
import sys
import time

import pytest
import torch

import recurra
from recurra.training import devices

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NOISY = ["model.num_layers=2", "model.dropout=0.2", "train.epochs=8", "train.checkpoint_every=20"]


def test_a_gpu_that_is_not_there_is_refused_before_a_folder_is_made(tmp_path):
    with pytest.raises(recurra.InputError, match=r"train\.device is cuda:999"):
        recurra.train("digits", {"train.device": "cuda:999"}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@needs_gpu
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path):
    command = [sys.executable, "-m", "recurra", "train", "digits", *NOISY, "--out", tmp_path / "killed"]
    with subprocess.Popen(command) as process:
        metrics = tmp_path / "killed" / "metrics.jsonl"
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 6):
            time.sleep(0.005)
        process.kill()
    assert not (tmp_path / "killed" / "result.json").exists()
    resumed = recurra.resume(tmp_path / "killed", progress=False)
    unbroken = recurra.train("digits", NOISY, out=tmp_path / "unbroken", progress=False)
    assert devices.device_of(resumed.model).type == "cuda"
    assert resumed.result["test"]["accuracy"] > 0.7
    assert len({(run.path / "model.safetensors").read_bytes() for run in (resumed, unbroken)}) == 1


@needs_gpu
def test_a_run_moves_between_gpu_and_cpu(tmp_path):
    run = recurra.train("digits", ["train.max_steps=5"], out=tmp_path / "run", progress=False)
    for steps, device in ((10, "cpu"), (15, "cuda")):
        run = recurra.resume(run.path, {"train.max_steps": steps, "train.device": device}, progress=False)
        assert (run.result["steps"], devices.device_of(run.model).type) == (steps, device)
    assert recurra.load(run.path).evaluate() == pytest.approx(run.result["test"])


@needs_gpu
def test_steps_never_wait_for_the_device(tmp_path):
    def waits(steps):
        overrides = {"train.max_steps": steps, "train.log_every": 100}
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as caught:
                recurra.train("digits", overrides, out=tmp_path / str(steps), progress=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(caught)

    waits(2)  # compiles
    assert waits(5) == waits(25)
