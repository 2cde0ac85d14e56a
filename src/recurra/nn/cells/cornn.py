"""The coupled oscillatory network."""

import torch
from torch import Tensor, nn

from recurra.nn.cells.base import Cell, check_positive

_MNIST_STEPS, _MNIST_DT = 784, 0.076


class CoRNNCell(Cell):
    """Coupled oscillatory RNN (Rusch and Mishra, 2021). The state is `(y, z)`: positions and velocities.

    `gamma` is the oscillators' stiffness, `epsilon` their damping and `dt` the time step. The defaults are
    the authors' for permuted MNIST, where `dt` is 0.076.
    """

    time_step: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        dt: float | None = None,
        gamma: float = 0.4,
        epsilon: float = 8.0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        for name, value in (("dt", dt), ("gamma", gamma), ("epsilon", epsilon)):
            check_positive(name, value)
        self.dt, self.gamma, self.epsilon = dt, gamma, epsilon
        self.input = nn.Linear(input_size, hidden_size)
        self.position = nn.Linear(hidden_size, hidden_size, bias=False)
        self.velocity = nn.Linear(hidden_size, hidden_size, bias=False)
        self.register_buffer("time_step", torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (self.input_size + 2 * self.hidden_size) ** -0.5  # as for one layer that reads x, y and z
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)
        self.set_timescale(_MNIST_STEPS)

    def set_timescale(self, steps: int) -> None:
        """A sequence lasts as long as MNIST did for the authors, unless such steps would be unstable."""
        longest = min(1 / self.epsilon, self.gamma**-0.5)
        self.time_step.fill_(self.dt or min(_MNIST_DT * _MNIST_STEPS / steps, longest))

    def initial_state(self, batch_size: int) -> tuple[Tensor, Tensor]:
        return self.zeros(batch_size, self.hidden_size), self.zeros(batch_size, self.hidden_size)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        y, z = state
        force = torch.tanh(self.input(x) + self.position(y) + self.velocity(z))
        z = z + self.time_step * (force - self.gamma * y - self.epsilon * z)
        return y + self.time_step * z, z
