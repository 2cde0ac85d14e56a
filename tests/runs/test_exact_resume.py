"""A resume of `fit` gives the same bits, or is refused."""

import dataclasses
import enum
import json
import logging
import random
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import recurra
from recurra import InputError
from recurra.data.datasets import Examples
from tests.fitting import Augmented, assert_resumes_exactly, fit, table

pytestmark = pytest.mark.usefixtures("no_report")
Phase = enum.Enum("Phase", "WARM MAIN")


class Annealer:
    def __init__(self):
        self.step, self.log = 0, logging.getLogger(__name__)

    def __call__(self):
        self.step += 1
        return self.step


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = recurra.accelerate(nn.GRU(3, 3)), nn.Linear(3, 1)
        self.register_buffer("ticks", torch.zeros(()), persistent=False)
        self.calls, self.phase, self.last, self.total = 0, Phase.WARM, None, np.float32(0)
        self.recent, self.counts, self.annealer = deque(maxlen=2), Counter(), Annealer()
        self.sources = torch.Generator(), np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.tied, self.activation = [self.head.weight.data], lambda x: x.tanh()

    def forward(self, x):
        if self.training:
            self.calls, self.total = self.calls + 1, self.total + np.float32(0.1)
            self.ticks += 1
            self.counts[len(x), "rows"] += 1
            self.phase = Phase.MAIN if self.calls == 2 else self.phase
            self.recent.append(x.mean())
            noise = torch.rand((), generator=self.sources[0]) + sum(s.random() for s in self.sources[1:])
            x = x + 0.01 * (noise + self.annealer() + (0 if self.last is None else self.last.detach()))
        kept = self.calls + self.ticks + self.phase.value + float(self.total) + sum(self.recent)
        y = self.head(self.activation(self.rnn(x[None])[0][0])) + 0.01 * (kept + self.counts.total())
        self.last = y.mean() if self.training else self.last
        return y + self.tied[0].sum()


def test_state_outside_the_state_dict_resumes_exactly(tmp_path):
    whole = assert_resumes_exactly(tmp_path, Stateful, kills=(3, 6))
    reopened = fit(tmp_path / "whole", Stateful(), resume=True, checkpoint_every=2)
    assert torch.equal(reopened.predict(table(4)[0]), whole.predict(table(4)[0]))


def test_a_helper_made_during_training_is_refused(tmp_path):
    class Late(nn.Linear):
        annealer = None

        def forward(self, x):
            self.annealer = self.annealer or Annealer()
            return super().forward(x) / self.annealer()

    fit(tmp_path, Late(3, 1), max_steps=2)
    with pytest.raises(InputError, match=r"Late\.annealer holds an object"):
        fit(tmp_path, Late(3, 1), resume=True)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Cyclic:
    def __init__(self, value):
        self.value, self.me, self.act = value, self, lambda: None


@pytest.mark.parametrize("example", [Slotted, Cyclic, range, bytearray, lambda x: {x}, lambda x: deque([x])])
def test_objects_count_by_their_content(example):
    same, again, changed = (Examples([example(1), example(x)], "training").fingerprint() for x in (3, 3, 4))
    assert same == again != changed


def test_one_changed_label_among_many_is_noticed():
    labels = torch.zeros(9000)
    examples = Examples(Subset(TensorDataset(labels), range(9000)), "training")
    before = examples.fingerprint()
    labels[1] = 1
    assert examples.fingerprint() != before


def test_what_collate_reads_counts():
    files = {"a": 1}
    examples = Examples(["a"], "training", lambda names: [files[name] for name in names])
    before = examples.fingerprint()
    files["a"] = 2
    assert examples.fingerprint() != before


def test_data_with_its_own_generator_is_not_resumed(tmp_path):
    class Noisy(Augmented):
        def __getitem__(self, index):
            return self.inputs[index] + np.random.default_rng().random(), self.targets[index]

    fit(tmp_path, data=(Noisy(9), table(9)), max_steps=1)
    with pytest.raises(InputError, match=r"\(train\) draws from a generator of its own"):
        fit(tmp_path, data=(Noisy(9), table(9)), resume=True)


def test_a_run_with_a_sampled_fingerprint_is_checked_against_that(tmp_path):
    def data(last):
        return [(torch.ones(3), torch.ones(1)), (torch.ones(3), torch.full((1,), last))], table(9)

    fit(tmp_path, data=data(2.0), max_steps=1)
    description = json.loads((file := tmp_path / "model.json").read_text())
    description["data"]["train"] = "fbedeebffc2ed41d9389fbac06c0bae7ce788b953c7830b98c29fb616692407d"
    file.write_text(json.dumps(description))
    with pytest.raises(InputError, match="the data has changed"):
        fit(tmp_path, data=data(3.0), resume=True)
    assert fit(tmp_path, data=data(2.0), resume=True).result["steps"] == 2
