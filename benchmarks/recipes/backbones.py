"""Recurrent backbones as a plain script has them. Shapes: T time, B batch, H hidden."""

import math

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


class LRU(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.log_decay, self.log_phase, self.log_gain = (
            nn.Parameter(-depth - torch.rand(width)) for depth in (6, 0, 3)
        )
        self.input, self.skip = nn.Linear(inputs, 2 * width), nn.Linear(inputs, width)
        self.read = nn.Linear(2 * width, width, bias=False)

    def states(self, xs):
        turn = torch.exp(torch.complex(-self.log_decay.exp(), self.log_phase.exp()))
        gain = self.log_gain.exp().repeat_interleave(2)
        driven = functional.linear(xs, self.input.weight * gain[:, None], self.input.bias * gain)
        state = 0
        for drive in torch.view_as_complex(driven.unflatten(2, (-1, 2))):
            yield (state := turn * state + drive)

    def output(self, states, xs):
        return functional.gelu(self.read(torch.view_as_real(states).flatten(-2)) + self.skip(xs))

    def forward(self, xs):
        return self.output(torch.stack(list(self.states(xs))), xs), None

    def final(self, xs):
        *_, state = self.states(xs)
        return self.output(state, xs[-1])


class MultiScaleLMN(nn.Module):
    """The modules that wake at a step are the first few, so one product serves them all."""

    def __init__(self, inputs, width, num_modules=8):
        super().__init__()
        sizes = [len(range(index, width, num_modules)) for index in range(num_modules)]
        self.input, self.read = nn.Linear(inputs, width), nn.Linear(width, width, bias=False)
        self.rows = nn.ModuleList(nn.Linear(sum(sizes[at:]) + width, size) for at, size in enumerate(sizes))

    def forward(self, xs):
        width, count = self.read.in_features, len(self.rows)
        weights = [functional.pad(row.weight, (2 * width - row.in_features, 0)) for row in self.rows]
        biases = [row.bias for row in self.rows]
        awake = [(torch.cat(weights[:end]), torch.cat(biases[:end])) for end in range(1, count + 1)]
        memory, memories = xs.new_zeros(xs.shape[1], width), []
        for step, drive in enumerate(self.input(xs)):
            hidden = torch.tanh(drive + self.read(memory))
            weight, bias = awake[min((step & -step).bit_length() or count, count) - 1]
            written = functional.linear(torch.cat([memory, hidden], 1), weight, bias)
            memories.append(memory := torch.cat([written, memory[:, len(bias) :]], 1))
        return torch.stack(memories), None


LAYERS = {"gru": nn.GRU, "lstm": nn.LSTM, "lru": LRU, "ms_lmn": MultiScaleLMN}


class Backbone(nn.Module):
    """The backward direction reads each row turned round: on a CPU, packed sequences are far slower."""

    def __init__(self, config, inputs):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList(), nn.Dropout(config.dropout)
        for _ in range(config.num_layers):
            make, directions = LAYERS[config.cell], range(1 + config.bidirectional)
            layer = [make(inputs, config.hidden_size, **config.options) for _ in directions]
            self.layers.append(nn.ModuleList(layer))
            self.width = inputs = len(layer) * config.hidden_size

    def forward(self, xs, lengths=None):
        for index, (ahead, *back) in enumerate(self.layers):
            xs = self.dropout(xs) if index else xs
            others = [turned(layer(turned(xs, lengths))[0], lengths) for layer in back]
            xs = torch.cat([ahead(xs)[0], *others], 2) if others else ahead(xs)[0]
        return xs

    def final(self, xs, lengths=None):
        """Of a single layer: each direction's output at its end."""
        ((ahead, *back),) = self.layers
        if lengths is None:
            return ahead.final(xs) if isinstance(ahead, LRU) else ahead(xs)[1][0]
        outputs = [ahead(xs)[0], *(layer(turned(xs, lengths))[0] for layer in back)]
        return torch.cat([ys[lengths - 1, torch.arange(len(lengths))] for ys in outputs], 1)


def turned(xs, lengths):
    steps = (lengths - 1 - torch.arange(len(xs))[:, None]) % len(xs)
    return xs.gather(0, steps[:, :, None].expand_as(xs))


def inside(xs, lengths):
    """[T, B]"""
    return torch.arange(len(xs))[:, None] < lengths


def padded(sequences):
    return pad_sequence(list(sequences)), torch.tensor([len(each) for each in sequences])


def padded_with_targets(examples):
    sequences, targets = zip(*examples, strict=True)
    return *padded(sequences), torch.stack(targets)


def shuffled(examples, session, collate=None):
    """In batches as large as recurra's, which share an epoch evenly."""
    batches = math.ceil(len(examples) / session.task.recipe.train.batch_size)
    size = round(len(examples) / batches)
    return DataLoader(examples, size, shuffle=True, collate_fn=collate, drop_last=True)
