"""The independently recurrent network."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import NONLINEARITIES, Cell, check_positive, choose, spread_timescales


class IndRNNCell(Cell):
    """Independently recurrent network (Li et al., 2018): each unit recurs on itself. The state is `h`.

    The recurrent weights are u = `bound` · tanh(`recurrent`), which needs no clipping after each update as
    the paper's do. By default the bound is 1, which is safe at any length.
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

    def reset_parameters(self) -> None:
        self._start(self.bound or 1.0, torch.rand(self.hidden_size, dtype=torch.float64, device="cpu"))

    def set_timescale(self, steps: int) -> None:
        """The paper's bound, under which a gradient at most doubles in `steps`."""
        odds = torch.empty(self.hidden_size, dtype=torch.float64, device="cpu")
        spread_timescales(steps, odds)
        self._start(self.bound or 2 ** (1 / steps), odds.sigmoid())

    @torch.no_grad()
    def _start(self, bound: float, kept: Tensor) -> None:
        """`kept`, from 0 to 1, is the share of its state that each unit keeps, unless the bound is lower."""
        self.limit.fill_(bound)
        self.recurrent.copy_(torch.atanh(kept / max(bound, 1)))
        # A unit sums its inputs over 1 / (1 - u) steps, so those that remember longest read least.
        scale = (1 - kept * min(bound, 1)).to(self.input.weight)
        nn.init.kaiming_uniform_(self.input.weight, nonlinearity="linear").mul_(scale[:, None])
        self.input.bias.uniform_(0, 0.1).mul_(scale)  # above zero, or a ReLU with no input would never learn

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        u = self.limit * torch.tanh(self.recurrent)
        return self.nonlinearity(self.input(x) + u * h)
