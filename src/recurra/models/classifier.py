"""Sequence classification from a backbone's last output. Shapes: T time, B batch, I input, C classes."""

from torch import Tensor, nn

from recurra.nn import Recurrent


class SequenceClassifier(nn.Module):
    def __init__(self, backbone: Recurrent, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.readout = nn.Linear(backbone.output_size, classes)

    def forward(self, xs: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Sequences [T, B, I] to logits [B, C]."""
        return self.readout(self.backbone.final(xs, lengths))
