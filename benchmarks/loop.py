"""What a training loop adds to each step of a bare PyTorch loop: recurra, Accelerate and Lightning.

    python -m benchmarks.loop

All train one tiny network on the same batches with fused AdamW, a constant rate and no clipping, on one
thread. The peers run with their logging, progress bars and checkpoints off, and are handed ready batches
without a DataLoader. recurra keeps its metrics file and its checks on.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings

import torch
from torch import nn
from torch.nn import functional

import recurra
from recurra.data.batches import ShuffledBatches

BATCH, WARM_UP = 32, 100


class Finished(BaseException):
    pass


class TimedLoss:
    """Times the steps between its calls, then ends the run, so that no loop's start or end is counted."""

    def __init__(self, steps):
        self.steps, self.calls = steps, 0

    def __call__(self, output, target):
        self.calls += 1
        if self.calls == WARM_UP:
            self.began = time.perf_counter()
        elif self.calls == WARM_UP + self.steps:
            self.microseconds = (time.perf_counter() - self.began) / self.steps * 1e6
            raise Finished
        return functional.mse_loss(output, target)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0, fused=True)


def batches(data):
    return ShuffledBatches(data, BATCH, seed=0).epoch(0)


def bare(model, loss, data):
    optimiser = adamw(model)
    for inputs, targets in batches(data):
        optimiser.zero_grad()
        loss(model(inputs), targets).backward()
        optimiser.step()


def ours(model, loss, data):
    with tempfile.TemporaryDirectory() as out:
        settings = {"batch_size": BATCH, "schedule": "constant", "clip_norm": None, "device": "cpu"}
        recurra.fit(model, loss, data, data, out=out, progress=False, **settings)


def accelerate(model, loss, data):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimiser = accelerator.prepare(model, adamw(model))
    for inputs, targets in batches(data):
        optimiser.zero_grad()
        accelerator.backward(loss(model(inputs), targets))
        optimiser.step()


def lightning(model, loss, data):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            return loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return adamw(self.model)

    Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Module(), batches(data))


LOOPS = {"bare": bare, "recurra": ours, "accelerate": accelerate, "lightning": lightning}


def time_a_step(loop, steps):
    torch.manual_seed(0)
    model, loss = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)), TimedLoss(steps)
    rows = BATCH * (WARM_UP + steps)
    try:
        loop(model, loss, (torch.randn(rows, 16), torch.randn(rows, 1)))
    except Finished:
        return loss.microseconds
    raise AssertionError("the loop ended early")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--loops", nargs="+", choices=LOOPS, default=list(LOOPS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    times = {name: [] for name in ["bare", *options.loops]}
    for _ in range(options.rounds):  # In turns, so that a drift of the machine's speed touches all alike.
        for name, rounds in times.items():
            rounds.append(time_a_step(LOOPS[name], options.steps))
    print("| Loop | µs a step | Added, median | Added, least to most |\n|---|---|---|---|")
    for name, rounds in times.items():
        added = [own - base for own, base in zip(rounds, times["bare"], strict=True)]
        spread = f"{min(added):.0f} to {max(added):.0f}"
        print(f"| {name} | {statistics.median(rounds):.0f} | {statistics.median(added):.0f} | {spread} |")


if __name__ == "__main__":
    main()
