"""The global generators of torch (on the CPU and the run's GPU), NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from recurra.training.devices import CPU


def seed_all(seed: int, device: torch.device = CPU) -> None:
    torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed the other GPUs too.
    if device.type == "cuda":
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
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
def preserved(device: torch.device = CPU) -> Iterator[None]:
    """Draws after the block are as if it had not run."""
    state = capture(device)
    try:
        yield
    finally:
        restore(state, device)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """As `preserved`, and draws inside the block follow `seed`."""
    with preserved(device):
        seed_all(seed, device)
        yield
