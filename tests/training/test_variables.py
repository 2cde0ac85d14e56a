"""A counter outside the model's attributes resumes too."""

import pytest
import torch
from torch import nn

import recurra

calls = 0


def in_a_global():
    global calls
    calls = 0

    def tick():
        global calls
        calls += 1
        return calls

    return tick


def in_a_closure():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def in_a_dict():
    state = {"count": 0}

    def tick():
        state["count"] += 1
        return state["count"]

    return tick


def in_a_class():
    class Clock:
        count = 0

        @classmethod
        def tick(cls):
            cls.count += 1
            return cls.count

    return lambda: Clock.tick()


def in_a_helper():
    class Clock:
        def __init__(self):
            self.count = 0

        def tick(self):
            self.count += 1
            return self.count

    clock = Clock()
    return lambda: clock.tick()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("make", [in_a_global, in_a_closure, in_a_dict, in_a_class, in_a_helper])
def test_an_annealed_loss_resumes_to_the_same_bits(make, tmp_path):
    def fit(name, **settings):
        torch.manual_seed(0)
        model, xs, tick = nn.Linear(4, 2), torch.randn(40, 4), make()
        data = xs, (xs[:, 0] > 0).long()

        def loss(output, target):
            weight = tick() / 10 if model.training and torch.is_grad_enabled() else 0
            return nn.functional.cross_entropy(output, target) + weight * output.square().mean()

        settings |= {"epochs": 3, "batch_size": 8, "resume": True, "progress": False}
        recurra.fit(model, loss, data, data, out=tmp_path / name, **settings)
        return model.weight

    fit("broken", max_steps=7)
    assert torch.equal(fit("broken"), fit("whole"))
