"""What the cells share."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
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
    `output(state)` for an output other than the state's first member. Define `set_timescale(steps)`
    to start the weights for sequences of about that many steps; it leaves alone what an option has set.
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


def check_positive(name: str, value: float | None) -> None:
    """None is an option that was not given."""
    if value is not None and not (_is_number(value) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def probability(name: str, value: float) -> float:
    if isinstance(value, bool) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability from 0 to 1, not {value!r}.")
    return float(value)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def choose(what: str, name: str, choices: Mapping[str, Choice]) -> Choice:
    if name not in choices:
        raise ValueError(f"Unknown {what} {name!r}. Choose from: {', '.join(choices)}.")
    return choices[name]


def sometimes_detached(x: Tensor, p: float, training: bool) -> Tensor:
    """`x`, whose gradient stops with probability `p` in training (h-detach; Arpit et al., 2019).

    Each row draws for itself, as a step treats rows apart.
    """
    if not training or not p:
        return x
    stopped = torch.rand_like(x[:, :1]) < p
    return torch.where(stopped, x.detach(), x)


@torch.no_grad()
def spread_timescales(steps: int, keep: Tensor, write: Tensor | None = None) -> None:
    """Bias sigmoid gates so that units start with memories from a step or two to about `steps`.

    This is chrono initialisation (Tallec and Ollivier, 2018), drawn log-uniformly so that short memories
    are as common as long ones. `write` is the bias of the input gate, where the cell has one.
    """
    keep.uniform_(0, math.log(steps))
    if write is not None:
        write.copy_(-keep)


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
