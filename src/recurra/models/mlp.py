"""A deep readout."""

from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from recurra.config import Config, Share
from recurra.nn.dense import Linear

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}


class MLPConfig(Config):
    layers: Annotated[int, Field(ge=0, le=2**8)] = 2  # Hidden ones: 0 leaves an affine map.
    width: Annotated[int, Field(gt=0, le=2**14)] = 256
    activation: Literal["relu", "tanh", "gelu"] = "relu"
    dropout: Share = 0.0  # After each hidden layer.

    def build(self, inputs: int, outputs: int) -> nn.Sequential:
        """[..., inputs] to [..., outputs]. The first and last members are linear."""
        parts: list[nn.Module] = []
        for _ in range(self.layers):
            parts += [Linear(inputs, self.width), ACTIVATIONS[self.activation](), nn.Dropout(self.dropout)]
            inputs = self.width
        return nn.Sequential(*parts, Linear(inputs, outputs))
