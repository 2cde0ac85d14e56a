"""The stages that a recipe's `model` section adds to a task's plain training."""

from torch import nn

from recurra.models.backbone import BackboneConfig
from recurra.tasks.base import PlainStage
from recurra.training import Stage


def backbone_stages(plain: PlainStage, network: nn.Module, config: BackboneConfig) -> list[Stage]:
    """`network` is the part of the task's model that holds `backbone` and its linear `readout`."""
    return [plain]
