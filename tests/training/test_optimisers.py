import pytest
import torch
from torch import nn

from recurra.training import TrainConfig
from recurra.training.optimisers import learning_rate, make_optimiser


def test_the_rate_warms_up_then_follows_its_schedule():
    cosine = TrainConfig(lr=2, warmup=0.2)
    assert [learning_rate(cosine, step, 10) for step in (0, 1, 2, 6)] == pytest.approx([1, 2, 2, 1])
    assert 0 < learning_rate(cosine, 9, 10) < 0.1
    assert learning_rate(cosine, 0, 1) == learning_rate(TrainConfig(lr=2, schedule="constant"), 9, 10) == 2


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_weight_decay_spares_biases(name, dtype):
    layer = nn.Linear(2, 2, dtype=dtype)
    for weight in layer.parameters():
        nn.init.ones_(weight)
        weight.grad = torch.zeros_like(weight)
    make_optimiser(layer, TrainConfig(optimiser=name, lr=0.1, weight_decay=0.5)).step()
    assert (layer.weight.abs() < 0.96).all()
    assert (layer.bias == 1).all()
