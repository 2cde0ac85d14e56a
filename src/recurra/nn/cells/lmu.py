"""The Legendre Memory Unit. Shapes: C channels, D order."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recurra.nn.cells.base import Cell, check_positive, check_size


def legendre_delay(order: int, theta: float) -> tuple[Tensor, Tensor]:
    """A - I `[D, D]` and B `[D]` of a window of `theta` steps, discretised by zero-order hold."""
    degree = torch.arange(order, dtype=torch.float64, device="cpu")
    i, j = degree[:, None], degree
    system = degree.new_zeros(order + 1, order + 1)  # the last state is the input, which stays constant
    system[:-1, :-1] = (2 * i + 1) * torch.where(i < j, -1.0, (-1.0) ** (i - j + 1))
    system[:-1, -1] = (2 * degree + 1) * (-1.0) ** degree
    held = torch.matrix_exp(system / theta)
    held.diagonal().sub_(1)
    return held[:-1, :-1], held[:-1, -1]


class LMUCell(Cell):
    """Legendre Memory Unit (Voelker, Kajić and Eliasmith, 2019). The state is `(h, memory)`.

    Each of `channels` signals `u` is remembered over the last `theta` steps, as `order` coefficients of
    Legendre polynomials. By default `order` is `hidden_size`, and `theta` is `order`.

    Without `feedback` it is the parallel LMU (Chilkuri and Eliasmith, 2021): only the memory recurs. The
    state is then `(x, memory)`, and `output` computes `h` from it.
    """

    drift: Tensor  # A - I: the small part of A, which narrow products would otherwise round away
    inflow: Tensor  # B

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        order: int | None = None,
        theta: float | None = None,
        channels: int = 1,
        feedback: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.order = hidden_size if order is None else order
        check_size("order", self.order)
        check_size("channels", channels)
        check_positive("theta", theta)
        self.theta = theta
        self.channels = channels
        self.feedback = feedback
        self.encode_input = nn.Linear(input_size, channels, bias=False)
        self.input = nn.Linear(input_size, hidden_size)
        self.read = nn.Linear(channels * self.order, hidden_size, bias=False)
        if feedback:
            self.encode_hidden = nn.Linear(hidden_size, channels, bias=False)
            self.encode_memory = nn.Linear(channels * self.order, channels, bias=False)
            self.recurrent = nn.Linear(hidden_size, hidden_size, bias=False)
        self.register_buffer("drift", torch.empty(self.order, self.order))
        self.register_buffer("inflow", torch.empty(self.order))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Feedback starts at zero, as in the paper's run on permuted MNIST, so the memory starts exact."""
        for parameter in self.parameters():
            parameter.zero_()
        self.encode_input.weight.copy_(F.normalize(self.encode_input.weight.normal_()))
        nn.init.xavier_normal_(self.input.weight)
        nn.init.xavier_normal_(self.read.weight)
        self._set_window(self.theta or self.order)

    def set_timescale(self, steps: int) -> None:
        self._set_window(self.theta or steps)

    def _set_window(self, theta: float) -> None:
        drift, inflow = legendre_delay(self.order, theta)
        self.drift.copy_(drift)
        self.inflow.copy_(inflow)

    def initial_state(self, batch_size: int) -> tuple[Tensor, Tensor]:
        width = self.hidden_size if self.feedback else self.input_size
        return self.zeros(batch_size, width), self.zeros(batch_size, self.channels * self.order)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, memory = state
        if not self.feedback:
            return x, self._remember(self.encode_input(x), memory)
        u = self.encode_input(x) + self.encode_hidden(h) + self.encode_memory(memory)  # [B, C]
        memory = self._remember(u, memory)
        return torch.tanh(self.input(x) + self.recurrent(h) + self.read(memory)), memory

    def output(self, state: tuple[Tensor, Tensor]) -> Tensor:
        if self.feedback:
            return state[0]
        x, memory = state
        return torch.tanh(self.input(x) + self.read(memory))

    def _remember(self, u: Tensor, memory: Tensor) -> Tensor:
        windows = memory.unflatten(1, (self.channels, self.order))  # [B, C, D]
        return (windows + F.linear(windows, self.drift) + u[..., None] * self.inflow).flatten(1)
