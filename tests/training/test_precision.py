import pytest
import torch

from recurra.training import TrainConfig, precision
from recurra.training.devices import CPU


@pytest.mark.parametrize(("has_it", "expected"), [(True, torch.bfloat16), (False, None)])
def test_auto_follows_the_hardware_and_a_named_precision_does_not(has_it, expected, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_it)
    assert precision.autocast_type(TrainConfig(precision="auto"), CPU) == expected
    assert precision.autocast_type(TrainConfig(precision="bfloat16"), CPU) == torch.bfloat16


def test_muon_takes_the_same_step_in_float32_where_bfloat16_is_slow(monkeypatch):
    gradient = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))

    def step(has_it):
        monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_it)
        weight = torch.zeros(16, 24, requires_grad=True)
        weight.grad = gradient.clone()
        optimiser = torch.optim.Muon([weight], lr=1, nesterov=False)
        with precision.around_steps(TrainConfig(optimiser="muon"), CPU):
            optimiser.step()
        return weight.detach(), optimiser.state[weight]["momentum_buffer"]

    (narrow, momentum), (wide, same_momentum) = step(True), step(False)
    assert narrow.equal(narrow.bfloat16().float())
    assert not wide.equal(wide.bfloat16().float())
    assert (wide - narrow).norm() < 0.05 * narrow.norm()
    assert momentum.equal(same_momentum)
