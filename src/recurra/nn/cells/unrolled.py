"""The unrolled network, which pretrains a Linear Memory Network."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import NONLINEARITIES, Cell, check_size, choose


class UnrolledCell(Cell):
    """Keeps its last `window` hidden states as they were (Bacciu, Carta and Sperduti, 2019).

    The state is those states side by side, newest first. A new one sees the input and all of them but the
    oldest. The output is the whole state, or with `output="hidden"` its newest member.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        window: int = 10,
        output: str = "memory",
        nonlinearity: str = "tanh",
    ) -> None:
        super().__init__(input_size, hidden_size)
        check_size("window", window, least=2)
        self.window = window
        self.outputs_hidden = choose("output", output, {"memory": False, "hidden": True})
        self.nonlinearity = choose("nonlinearity", nonlinearity, NONLINEARITIES)
        self.input = nn.Linear(input_size, hidden_size)
        self.read = nn.Linear((window - 1) * hidden_size, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.input.weight, gain=0.9)
        nn.init.zeros_(self.input.bias)
        nn.init.normal_(self.read.weight, std=0.9 * self.read.in_features**-0.5)

    def initial_state(self, batch_size: int) -> Tensor:
        return self.zeros(batch_size, self.window * self.hidden_size)

    def output(self, recent: Tensor) -> Tensor:
        return recent[:, : self.hidden_size] if self.outputs_hidden else recent

    def hidden(self, x: Tensor, recent: Tensor) -> Tensor:
        return self.nonlinearity(self.input(x) + self.read(recent[:, : -self.hidden_size]))

    def forward(self, x: Tensor, recent: Tensor) -> Tensor:
        return torch.cat([self.hidden(x, recent), recent[:, : -self.hidden_size]], dim=1)
