"""The global generators of torch (on the CPU and the run's GPU), NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def derive(*numbers: int) -> int:
    """A seed for each combination, unrelated to its neighbours'."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def capture(device: torch.device) -> dict[str, Any]:
    version, python_words, gaussian = random.getstate()
    name, numpy_words, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "numpy": [name, torch.from_numpy(np.array(numpy_words, dtype=np.int64)), *rest],
        "python": [version, torch.tensor(python_words), gaussian],
    }


def restore(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state.get("cuda") is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
    name, words, *rest = state["numpy"]
    np.random.set_state((name, words.numpy(), *rest))
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draws inside the block follow `seed`, and those after it are as if it had not run."""
    state = capture(device)
    try:
        # Not `seed_all`: that would also seed the other GPUs, whose states are not put back.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        np.random.seed(seed)
        random.seed(seed)
        yield
    finally:
        restore(state, device)
