"""The Linear Recurrent Unit."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recurra.nn.cells.base import Cell, check_positive

LRUState = tuple[Tensor, Tensor, Tensor]
_MARGIN = 1e-7  # keeps a radius off 0 and 1, and a phase off 0, where their logarithms are infinite


class LRUCell(Cell):
    """Linear Recurrent Unit (Orvieto et al., 2023): h = λh + γBx, with `hidden_size` complex eigenvalues λ.

    The state is `(real, imaginary, x)`. `output` is the paper's projection Re(Ch) + Dx and then a GELU, so
    stacked layers have a nonlinearity between their recurrences.

    The eigenvalues start uniformly on the ring from `r_min` to `r_max`, with phases up to `max_phase`:
    by default 0.9, 0.999 and 2π.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        r_min: float | None = None,
        r_max: float | None = None,
        max_phase: float | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size)
        given = [radius for radius in (0, r_min, r_max, 1) if radius is not None]
        if given != sorted(given):
            raise ValueError(f"The radii must obey 0 <= r_min <= r_max <= 1, but got {r_min} and {r_max}.")
        check_positive("max_phase", max_phase)
        self.r_min, self.r_max, self.max_phase = r_min, r_max, max_phase
        self.log_decay = nn.Parameter(torch.empty(hidden_size))  # the paper's log ν
        self.log_phase = nn.Parameter(torch.empty(hidden_size))  # log θ
        self.log_gain = nn.Parameter(torch.empty(hidden_size))  # log γ
        self.input = nn.Linear(input_size, 2 * hidden_size)  # B: real parts, then imaginary
        self.read_real = nn.Linear(hidden_size, hidden_size, bias=False)  # C
        self.read_imaginary = nn.Linear(hidden_size, hidden_size, bias=False)
        self.skip = nn.Linear(input_size, hidden_size)  # D
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for linear, gain in (
            (self.input, 0.5),
            (self.read_real, 1),
            (self.read_imaginary, 1),
            (self.skip, 1),
        ):
            nn.init.normal_(linear.weight, std=math.sqrt(gain / max(linear.in_features, 1)))
        nn.init.zeros_(self.input.bias)
        nn.init.zeros_(self.skip.bias)
        self._draw_eigenvalues(0.9, 0.999, math.tau)

    def set_timescale(self, steps: int) -> None:
        """Memories of a quarter to twice `steps`, at frequencies about one turn per `steps` apart."""
        max_phase = math.tau * min(1, self.hidden_size / steps)
        self._draw_eigenvalues(math.exp(-4 / steps), math.exp(-0.5 / steps), max_phase)

    @torch.no_grad()
    def _draw_eigenvalues(self, r_min: float, r_max: float, max_phase: float) -> None:
        """The options replace the arguments, and an end of the ring that is given bounds the other."""
        low = min(r_min, 1 if self.r_max is None else self.r_max) if self.r_min is None else self.r_min
        high = max(r_max, low) if self.r_max is None else self.r_max
        area, turn = torch.rand(2, self.hidden_size, dtype=torch.float64, device="cpu")
        squared_radius = (low**2 + area * (high**2 - low**2)).clamp(_MARGIN, 1 - _MARGIN)
        self.log_decay.copy_(torch.log(-0.5 * squared_radius.log()))
        self.log_phase.copy_(torch.log((self.max_phase or max_phase) * turn.clamp(min=_MARGIN)))
        self.log_gain.copy_(0.5 * torch.log1p(-squared_radius))

    def initial_state(self, batch_size: int) -> LRUState:
        real, imaginary = (self.zeros(batch_size, self.hidden_size) for _ in range(2))
        return real, imaginary, self.zeros(batch_size, self.input_size)

    def forward(self, x: Tensor, state: LRUState) -> LRUState:
        real, imaginary, _ = state
        radius, phase, gain = torch.exp(-self.log_decay.exp()), self.log_phase.exp(), self.log_gain.exp()
        cos, sin = radius * phase.cos(), radius * phase.sin()
        input_real, input_imaginary = self.input(x).chunk(2, dim=-1)
        return (
            cos * real - sin * imaginary + gain * input_real,
            sin * real + cos * imaginary + gain * input_imaginary,
            x,
        )

    def output(self, state: LRUState) -> Tensor:
        real, imaginary, x = state
        return F.gelu(self.read_real(real) - self.read_imaginary(imaginary) + self.skip(x))
