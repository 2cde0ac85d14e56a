"""Small models and data for `recurra.fit`, and ways to interrupt and compare its runs."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import recurra
from recurra.training.journal import Journal


class Killed(BaseException):
    pass


class KillAt(recurra.Callback):
    def __init__(self, step):
        self.step = step

    def after_backward(self, trainer):
        if trainer.progress.steps + 1 == self.step:
            raise Killed


def table(count, seed=0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs @ torch.tensor([[1.0], [-2.0], [0.5]]) + 0.3


class Augmented(torch.utils.data.Dataset):
    """Draws on all three global generators."""

    def __init__(self, count, seed=0):
        self.inputs, self.targets = table(count, seed)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(3) + np.random.randn() + random.random()
        return self.inputs[index] + 0.1 * noise, self.targets[index]


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 1))


def fit(out, model=None, data=None, loss=functional.mse_loss, **settings):
    train, valid = data or (table(22), table(9, seed=1))
    defaults = {"epochs": 2, "batch_size": 8, "lr": 0.05, "log_every": 2, "progress": False, "device": "cpu"}
    return recurra.fit(model or network(), loss, train, valid, out=out, **defaults | settings)


def outcome(folder):
    """What must be the same after any interruption."""
    records = [record | {"time": 0, "seconds": 0} for record in Journal(folder / "metrics.jsonl").read()]
    return (folder / "model.safetensors").read_bytes(), records


def assert_resumes_exactly(folder, make_model, kills=(5,), callbacks=list, **settings):
    settings = {"checkpoint_every": 2, "resume": True} | settings
    whole = fit(folder / "whole", make_model(), callbacks=callbacks(), **settings)
    for step in kills:
        with pytest.raises(Killed):
            fit(folder / "broken", make_model(), callbacks=[KillAt(step), *callbacks()], **settings)
    fit(folder / "broken", make_model(), callbacks=callbacks(), **settings)
    assert outcome(folder / "broken") == outcome(folder / "whole")
    return whole


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), **tolerance)
