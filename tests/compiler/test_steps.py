import pytest
import torch

from tests.compiler.agreement import check
from tests.compiler.operations import OPERATIONS, WIDTH, step_of
from tests.compiler.papers import PAPERS
from tests.compiler.steps import STEPS

CELLS = ["elman", "torch_lstm", "torch_gru", "dependent_products"]


@pytest.mark.parametrize("case", (STEPS | PAPERS).values(), ids=STEPS | PAPERS)
def test_a_step_matches_the_loop(case):
    check(case)
    check(case, rows=1)
    check(case, rows=7)  # B equals H, so a captured [H, H] could pass for rows
    check(case, steps=6, rows=5, lengths=[3, 0, 6, 1, 6], reverse=True)


@pytest.mark.parametrize("case", STEPS.values(), ids=STEPS)
def test_wider_rows_with_resets_match_the_loop(case):
    resets = torch.rand(6, 5, generator=torch.Generator().manual_seed(0)) < 0.3
    check(case, steps=6, rows=5, width=18, lengths=[2, 6, 0, 5, 4], resets=resets)


@pytest.mark.parametrize("group", OPERATIONS)
@pytest.mark.parametrize("rows", [3, WIDTH])
def test_operations_match_the_loop(group, rows):
    check(step_of(OPERATIONS[group].values()), steps=3, rows=rows, width=WIDTH)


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
    # On these numbers attention is so ill-conditioned that the float32 loop itself misses the tolerance.
    dtype = torch.float64 if name == "attention" else torch.float32
    check(STEPS[name], steps=40, rows=131, dtype=dtype, lengths=lengths, reverse=True)
    check(STEPS[name], steps=300, rows=2)


def test_few_rows_with_large_weights():
    check(STEPS["torch_lstm"], steps=9, rows=1, width=260)
    check(STEPS["torch_lstm"], steps=70, rows=3, width=260, lengths=[70, 3, 41])
