import pytest
import torch
from torch.nn import functional

from recurra.nn.bernoulli import bernoulli_nll


@pytest.mark.parametrize(("logits", "targets"), [((4, 7), (4, 7)), ((3, 4, 7), (4, 7)), ((7,), (4, 7))])
def test_values_and_gradients_are_torchs(logits, targets):
    torch.manual_seed(0)
    logits, targets = 3 * torch.randn(logits), torch.rand(targets)
    logits[..., :3] = torch.tensor([0.0, 200.0, -200.0])
    ours = bernoulli_nll(logits.requires_grad_(), targets)
    both = torch.broadcast_tensors(logits, targets)
    theirs = functional.binary_cross_entropy_with_logits(*both, reduction="none").sum(-1)
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, weights) for each in (ours, theirs)))


def test_it_has_second_derivatives():
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 4, dtype=torch.float64), torch.rand(3, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda x: bernoulli_nll(x, targets), [logits.requires_grad_()])
