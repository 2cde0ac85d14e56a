"""Long expressive memory."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import Cell, check_positive


class LEMCell(Cell):
    """Long expressive memory (Rusch et al., 2022). The state is `(y, z)`.

    Each unit learns its own time steps, up to `dt`, which is 1 by default.
    """

    time_step: Tensor

    def __init__(self, input_size: int, hidden_size: int, dt: float | None = None) -> None:
        super().__init__(input_size, hidden_size)
        check_positive("dt", dt)
        self.dt = dt
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Linear(hidden_size, 3 * hidden_size, bias=False)
        self.read = nn.Linear(hidden_size, hidden_size, bias=False)
        self.register_buffer("time_step", torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        self.set_timescale(1)

    def set_timescale(self, steps: int) -> None:
        self.time_step.fill_(self.dt or steps**-0.5)

    def initial_state(self, batch_size: int) -> tuple[Tensor, Tensor]:
        return self.zeros(batch_size, self.hidden_size), self.zeros(batch_size, self.hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y, z = state
        input_dt_z, input_dt_y, input_z, input_y = self.input(x).chunk(4, dim=-1)
        state_dt_z, state_dt_y, state_z = self.recurrent(y).chunk(3, dim=-1)
        dt_z = self.time_step * torch.sigmoid(input_dt_z + state_dt_z)
        dt_y = self.time_step * torch.sigmoid(input_dt_y + state_dt_y)
        z = z + dt_z * (torch.tanh(input_z + state_z) - z)
        return y + dt_y * (torch.tanh(input_y + self.read(z)) - y), z
