import pytest
import torch
from torch import nn
from torch.testing import assert_close

from recurra.nn import MultiScaleLMNCell, Recurrent, norm_stabiliser, recurrent_matrices, soft_orthogonality


def test_soft_orthogonality_is_the_squared_gap_to_the_identity():
    assert soft_orthogonality(2 * torch.eye(3), torch.tensor([[1.0, 1.0], [0.0, 1.0]])) == 27 + 3


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (nn.LSTM(2, 4, num_layers=2, bidirectional=True), 16),
        (nn.Sequential(nn.Linear(4, 4), nn.GRUCell(4, 4)), 3),
        *((Recurrent(name, 2, 4), 1) for name in ("elman", "lmn", "ms_lmn", "clockwork")),
        (Recurrent("gru", 2, 4), 3),
    ],
)
def test_descending_it_makes_each_recurrence_orthogonal(model, count):
    assert [matrix.shape for matrix in recurrent_matrices(model)] == [(4, 4)] * count
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.4)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.08)
    for _ in range(80):
        optimiser.zero_grad()
        soft_orthogonality(model).backward()
        optimiser.step()
    for matrix in recurrent_matrices(model):
        assert_close(matrix @ matrix.T, torch.eye(4), atol=1e-3, rtol=0)


def test_modules_still_to_come_are_not_penalised():
    cell = MultiScaleLMNCell(2, 6, num_modules=3, active_modules=2)
    assert [matrix.shape for matrix in recurrent_matrices(cell)] == [(4, 4)]
    assert soft_orthogonality(MultiScaleLMNCell(2, 6, orthogonal=True)) < 1e-10


def test_a_model_with_no_recurrence_is_refused():
    with pytest.raises(ValueError, match="Pass the weights"):
        soft_orthogonality(nn.Linear(2, 2))


def test_norm_stabiliser_ignores_padding():
    norms = torch.tensor([[1, 0, 4], [3, 3, torch.nan], [2, torch.nan, torch.nan]])
    states = (norms[:, :, None] * torch.tensor([0.6, 0.8])).requires_grad_()
    penalty = norm_stabiliser(states, [3, 2, 1])
    assert_close(penalty, torch.tensor(((4 + 1) / 2 + 9 + 0) / 3))
    penalty.backward()
    assert states.grad.isfinite().all()
    assert_close(norm_stabiliser(states[:, :1]), torch.tensor(2.5))


def test_empty_rows_do_not_dilute_the_norm_stabiliser():
    states = torch.arange(24.0).view(4, 3, 2)
    torch.testing.assert_close(norm_stabiliser(states, [4, 2, 0]), norm_stabiliser(states[:, :2], [4, 2]))
