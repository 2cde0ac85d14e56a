"""The xLSTM's scalar cell."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recurra.nn.cells.base import Cell, check_size, spread_timescales

SLSTMState = tuple[Tensor, Tensor, Tensor, Tensor]


class SLSTMCell(Cell):
    """sLSTM (Beck et al., 2024): an exponential input gate, and a normaliser. The state is `(h, c, n, m)`.

    Each member is `[B, heads, H / heads]`, and units recur only within their head. `c` and `n` are kept
    divided by exp(`m`), so that they cannot overflow.

    The forget gate is a sigmoid whose bias starts at `forget_bias`, or else from 3 to 6.
    """

    def __init__(
        self, input_size: int, hidden_size: int, heads: int = 1, forget_bias: float | None = None
    ) -> None:
        super().__init__(input_size, hidden_size)
        check_size("heads", heads)
        if hidden_size % heads:
            raise ValueError(f"heads must divide hidden_size, {hidden_size}, and {heads} does not.")
        self.heads, self.head_size = heads, hidden_size // heads
        self.forget_bias = forget_bias
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Parameter(torch.empty(heads, self.head_size, 4 * self.head_size))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.input.weight, nonlinearity="linear")
        self.recurrent.zero_()
        keep = self._gates(self.input.bias.zero_()).chunk(4, dim=-1)[1]
        if self.forget_bias is None:
            keep.copy_(torch.linspace(3, 6, self.head_size))
        else:
            keep.fill_(self.forget_bias)

    @torch.no_grad()
    def set_timescale(self, steps: int) -> None:
        if self.forget_bias is None:  # The input gate's bias would cancel in c / n.
            spread_timescales(steps, self._gates(self.input.bias).chunk(4, dim=-1)[1])

    def initial_state(self, batch_size: int) -> SLSTMState:
        h, c, n, m = (self.zeros(batch_size, self.heads, self.head_size) for _ in range(4))
        return h, c, n, m

    def forward(self, x: Tensor, state: SLSTMState) -> SLSTMState:
        h, c, n, m = state
        gates = self._gates(self.input(x)) + torch.einsum("bhi,hio->bho", h, self.recurrent)
        log_i, f, z, o = gates.chunk(4, dim=-1)
        log_f = torch.where(n == 0, -math.inf, F.logsigmoid(f) + m)  # at the start there is nothing to keep
        m = torch.maximum(log_f, log_i).detach()  # it cancels in c / n, and so would its gradient
        i, f = torch.exp(log_i - m), torch.exp(log_f - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        return torch.sigmoid(o) * c / n, c, n, m

    def output(self, state: SLSTMState) -> Tensor:
        return state[0].flatten(1)

    def _gates(self, flat: Tensor) -> Tensor:
        """Head by head, and in each: input, forget, cell, output."""
        return flat.unflatten(-1, (self.heads, 4 * self.head_size))
