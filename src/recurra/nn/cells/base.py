"""What the cells share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

State = Any  # a [B, ...] tensor, or nested tuples, lists and dicts of them
Choice = TypeVar("Choice")

NONLINEARITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "selu": torch.selu,
}


class Cell(nn.Module):
    """An optional base for cells. `forward(x, state)` returns the next state.

    Override `initial_state` for a state other than one `[B, hidden_size]` tensor of zeros. Define
    `output(state)` for an output other than the state's first member.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        check_size("input_size", input_size, least=0)
        check_size("hidden_size", hidden_size)
        self.input_size = input_size
        self.hidden_size = hidden_size

    def initial_state(self, batch_size: int) -> State:
        return self.zeros(batch_size, self.hidden_size)

    def zeros(self, *shape: int) -> Tensor:
        """Zeros with the type and device of the weights."""
        weight = next(self.parameters(), None)
        return torch.zeros(shape) if weight is None else weight.new_zeros(shape)


def check_size(name: str, size: int, least: int = 1) -> None:
    if not isinstance(size, int) or isinstance(size, bool):
        raise TypeError(f"{name} must be an integer, not {size!r}.")
    if size < least:
        raise ValueError(f"{name} must be at least {least}, not {size}.")


def choose(what: str, name: str, choices: Mapping[str, Choice]) -> Choice:
    if name not in choices:
        raise ValueError(f"Unknown {what} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


@torch.no_grad()
def initialise_gates(from_input: nn.Linear, from_state: nn.Linear) -> None:
    """Input weights that keep the variance, an orthogonal recurrence for each gate, and zero biases."""
    nn.init.kaiming_uniform_(from_input.weight, nonlinearity="linear")
    for gate in from_state.weight.split(from_state.in_features):
        initialise_orthogonal(gate)
    for bias in (from_input.bias, from_state.bias):
        if bias is not None:
            bias.zero_()


@torch.no_grad()
def initialise_orthogonal(weight: Tensor) -> None:
    # QR has no half-precision kernels.
    weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float32)))
