"""The copy and adding problems, whose data is generated."""

from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from benchmarks.recipes.backbones import Backbone
from benchmarks.recipes.plain import Script
from benchmarks.recipes.workloads import Workload
from recurra.runs.recipe import resolve


def write_problems(name, folder, scale):
    problems = resolve(name, {}).data.generator.draw(np.random.RandomState(scale), 8 * scale)
    np.save(folder / "few.npy", problems.inputs.numpy())
    return {"data.valid_size": 16 * scale, "data.test_size": 32 * scale}, folder / "few.npy"


def drawn(recipe):
    random, size = np.random.RandomState(0), recipe.train.batch_size
    examples = range(recipe.data.batches * size)
    return DataLoader(examples, size, collate_fn=lambda _: recipe.data.generator.draw(random, size))


def copier(session):
    recipe = session.task.recipe
    codes = torch.eye(recipe.data.alphabet + 2)
    backbone = Backbone(recipe.model, len(codes))
    readout = nn.Linear(backbone.width, len(codes) - 1)

    def loss(batch):
        tokens, symbols = batch
        targets = functional.pad(symbols, (tokens.shape[1] - symbols.shape[1], 0))
        logits = readout(backbone(codes[tokens.T]))
        return functional.cross_entropy(logits.flatten(0, 1), targets.T.flatten())

    return Script(nn.ModuleList([backbone, readout]), drawn(recipe), loss)


def adder(session):
    backbone = Backbone(session.task.recipe.model, 2)
    readout = nn.Linear(backbone.width, 1)

    def loss(batch):
        pairs, sums = batch
        return functional.mse_loss(readout(backbone.final(pairs.transpose(0, 1)))[:, 0], sums)

    return Script(nn.ModuleList([backbone, readout]), drawn(session.task.recipe), loss)


WORKLOADS = {
    "copy": Workload(partial(write_problems, "copy"), copier, True),
    "adding": Workload(partial(write_problems, "adding"), adder, True),
}
