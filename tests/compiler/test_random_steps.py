import random

import pytest
import torch

from tests.compiler.agreement import check
from tests.compiler.random_steps import Builder, random_step


@pytest.mark.parametrize("seed", range(40))
def test_a_random_step_matches_the_loop(seed):
    choices = random.Random(seed)
    steps, rows = choices.choice([1, 4, 9]), choices.choice([1, 2, 3, 4, 67])
    options = {
        "lengths": [choices.randint(0, steps) for _ in range(rows)],
        "reverse": True,
        "resets": torch.tensor([[choices.random() < 0.2 for _ in range(rows)] for _ in range(steps)]),
    }
    chosen = {name: value for name, value in options.items() if choices.random() < 0.4}
    check(random_step(seed), steps, rows, dtype=choices.choice([torch.float32, torch.float64]), **chosen)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_step_on_the_whole_batch_matches_the_loop(seed):
    check(random_step(seed, Builder.MOVES + Builder.ON_THE_BATCH * 3), rows=2 + seed % 3, dtype=torch.float64)
