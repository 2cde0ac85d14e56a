import pytest
import torch

from tests.compiler.agreement import check
from tests.compiler.steps import STEPS

every_step = pytest.mark.parametrize("case", STEPS.values(), ids=STEPS)
CELLS = ["elman", "torch_lstm", "torch_gru", "dependent_products"]


@every_step
def test_a_step_matches_the_loop(case):
    check(case)
    check(case, rows=7)  # B equals H, so a captured [H, H] could pass for rows


@every_step
def test_one_row_matches_the_loop(case):
    check(case, rows=1)


@every_step
def test_ragged_reversed_and_reset_rows_match_the_loop(case):
    resets = torch.rand(6, 5, generator=torch.Generator().manual_seed(0)) < 0.3
    check(case, steps=6, rows=5, lengths=[3, 0, 6, 1, 6], reverse=True)
    check(case, steps=6, rows=5, width=18, lengths=[2, 6, 0, 5, 4], resets=resets)


@pytest.mark.parametrize("name", CELLS)
@pytest.mark.parametrize("width", [1, 7, 33, 100])
def test_awkward_sizes(name, width):
    for seed, (steps, rows) in enumerate([(1, 100), (7, 33), (33, 7), (100, 1)]):
        check(STEPS[name], steps, rows, width, seed=seed)


@pytest.mark.parametrize("name", [*CELLS, "layer_norm_lstm", "attention"])
def test_float64(name):
    check(STEPS[name], width=11, dtype=torch.float64)


@pytest.mark.parametrize("name", ["torch_gru", "dependent_products", "clockwork", "attention"])
def test_many_ragged_rows_and_steps(name):
    lengths = torch.randint(0, 41, (131,), generator=torch.Generator().manual_seed(0))
    check(STEPS[name], steps=40, rows=131, lengths=lengths, reverse=True)
    check(STEPS[name], steps=300, rows=2)


def test_few_rows_with_large_weights():
    check(STEPS["torch_lstm"], steps=9, rows=1, width=260)
    check(STEPS["torch_lstm"], steps=70, rows=3, width=260, lengths=[70, 3, 41])
