from functools import partial

import pytest
import torch
from torch import nn

from recurra.models.next_step import NextStepConfig, NextStepModel, choose_one, choose_some
from recurra.nn import CELLS


def model_of(**settings):
    torch.manual_seed(0)
    model = NextStepModel(NextStepConfig(hidden_size=16, **settings), 4, 5, nn.Embedding(5, 4))
    model.backbone.backend = "compiled"
    return model


@pytest.mark.parametrize("cell", CELLS)
@torch.no_grad()
def test_greedy_continuation_is_what_the_whole_sequence_predicts(cell):
    model = model_of(cell=cell, num_layers=1 + (cell == "lstm"), weight_dropout=0.5).eval()
    model.backbone.backend = "compiled" if cell == "lstm" else "eager"
    model.readout.weight.mul_(20)
    start = torch.randint(5, (3, 6))
    made = model.continued(start, 9, partial(choose_one, temperature=0.0))
    assert torch.equal(model(torch.cat([start, made]))[0][2:-1].argmax(dim=-1), made)


@torch.no_grad()
def test_draws_inside_the_scan_follow_the_tempered_softmax():
    model = model_of().eval()
    model.readout.weight.zero_()
    model.readout.bias.copy_(logits := torch.tensor([0.0, 1, 2, -1, 0.5]))
    made = model.continued(torch.zeros(1, 2, dtype=torch.long), 10_000, partial(choose_one, temperature=0.7))
    torch.testing.assert_close(
        made.flatten().bincount() / 20_000, (logits / 0.7).softmax(0), atol=0.01, rtol=0
    )


def test_independent_draws_follow_the_model_and_cool_to_the_threshold():
    torch.manual_seed(0)
    logits = torch.tensor([-2.0, -0.5, 1]).expand(20_000, 3)
    shares = choose_some(logits, 1.0, threshold=-1.0).mean(dim=0)
    torch.testing.assert_close(shares, logits[0].sigmoid(), atol=0.01, rtol=0)
    assert choose_some(logits, 0.0, threshold=-1.0).mean(dim=0).tolist() == [0, 1, 1]


def test_weight_dropout_holds_one_mask_for_a_sequence():
    model = model_of(cell="lstm", weight_dropout=0.5)
    weight = model.backbone.cells[0].recurrent.weight
    model(torch.randint(5, (9, 3)))[0].square().sum().backward()
    assert 0.4 < (weight.grad == 0).float().mean() < 0.6
    assert model.backbone.cells[0].recurrent.weight is weight
