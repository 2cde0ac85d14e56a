"""The minimal GRU."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import Cell, spread_timescales


class MinGRUCell(Cell):
    """Minimal GRU (Feng et al., 2024): the gate and the candidate read only the input. The state is `h`."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.gate = nn.Linear(input_size, hidden_size)
        self.candidate = nn.Linear(input_size, hidden_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear in (self.gate, self.candidate):
            nn.init.kaiming_uniform_(linear.weight, nonlinearity="linear")
            nn.init.zeros_(linear.bias)

    @torch.no_grad()
    def set_timescale(self, steps: int) -> None:
        spread_timescales(steps, self.gate.bias)
        self.gate.bias.neg_()  # this gate writes where a GRU's keeps

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z = torch.sigmoid(self.gate(x))
        return h + z * (self.candidate(x) - h)
