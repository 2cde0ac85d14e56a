"""The independently recurrent network."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import NONLINEARITIES, Cell, check_positive, choose, spread_timescales


class IndRNNCell(Cell):
    """Independently recurrent network (Li et al., 2018): each unit recurs on itself. The state is `h`.

    The recurrent weights act as if clipped to ±`bound`. By default that is 1, which is safe at any length.
    """

    limit: Tensor

    def __init__(
        self, input_size: int, hidden_size: int, bound: float | None = None, nonlinearity: str = "relu"
    ) -> None:
        super().__init__(input_size, hidden_size)
        check_positive("bound", bound)
        self.bound = bound
        self.nonlinearity = choose("nonlinearity", nonlinearity, NONLINEARITIES)
        self.input = nn.Linear(input_size, hidden_size)
        self.recurrent = nn.Parameter(torch.empty(hidden_size))
        self.register_buffer("limit", torch.empty(()))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.limit.fill_(self.bound or 1.0)
        self.recurrent.uniform_(0, min(self.bound or 1.0, 1.0))
        self._draw_input()

    @torch.no_grad()
    def set_timescale(self, steps: int) -> None:
        """The paper's bound, under which a gradient at most doubles in `steps`."""
        self.limit.fill_(self.bound or 2 ** (1 / steps))
        spread_timescales(steps, self.recurrent)
        self.recurrent.sigmoid_().clamp_(max=self.limit)
        self._draw_input()

    def _draw_input(self) -> None:
        """A unit sums its inputs over 1 / (1 - u) steps, so those that remember longest read least."""
        nn.init.kaiming_uniform_(self.input.weight, nonlinearity="linear")
        self.input.bias.uniform_(0, 0.1)  # above zero, where a ReLU with no input would never learn
        self.input.weight.mul_(1 - self.recurrent[:, None])
        self.input.bias.mul_(1 - self.recurrent)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        # The gradient passes through the clip, so a weight that has crossed the bound can come back.
        u = self.recurrent
        u = u.detach().clamp(-self.limit, self.limit) + (u - u.detach())
        return self.nonlinearity(self.input(x) + u * h)
