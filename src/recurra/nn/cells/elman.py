"""The simple recurrent network."""

from torch import Tensor, nn

from recurra.nn.cells.base import NONLINEARITIES, Cell, choose, initialise_gates


class ElmanCell(Cell):
    """Simple recurrent network (Elman, 1990). The state is `h`."""

    def __init__(self, input_size: int, hidden_size: int, nonlinearity: str = "tanh") -> None:
        super().__init__(input_size, hidden_size)
        self.nonlinearity = choose("nonlinearity", nonlinearity, NONLINEARITIES)
        self.input = nn.Linear(input_size, hidden_size)
        self.recurrent = nn.Linear(hidden_size, hidden_size, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_gates(self.input, self.recurrent)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return self.nonlinearity(self.input(x) + self.recurrent(h))
