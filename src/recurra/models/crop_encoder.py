"""Features of one piece of a large image: a crop or a tile."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from recurra.config import Config
from recurra.errors import InputError
from recurra.models.pretrained import load_features
from recurra.models.vae.coders import BatchNorm, ChannelsLast
from recurra.nn.dense import Linear

Width = Annotated[int, Field(gt=0, le=2**14)]


class EncoderConfig(Config):
    network: str | None = None  # As `load_features` names it. By default, a small convolutional one.
    pretrained: bool = False
    channels: Annotated[tuple[Width, ...], Field(min_length=1, max_length=12)] = (16, 32, 64)
    features: Width = 256

    @model_validator(mode="after")
    def _weights_exist(self) -> Self:
        if self.pretrained and self.network is None:
            raise ValueError(
                "the small network has no pretrained weights. "
                "Name another, as in model.encoder.network=torchvision/resnet18."
            )
        return self


class CropEncoder(nn.Module):
    """[B, C, H, W] to [B, features]. It is built without pretrained weights, so a stored run needs none."""

    def __init__(self, config: EncoderConfig, shape: Sequence[int]) -> None:
        super().__init__()
        self.config = config
        self.body: nn.Module
        if config.network is None:
            self.body, width = _small(shape, config.channels), config.channels[-1]
        elif shape[0] in (1, 3):
            self.body = named = load_features(config.network, pretrained=False)
            width = named.width
        else:
            raise InputError(
                f"{config.network} reads grey or RGB images, but these have {shape[0]} channels. "
                "Set model.encoder.network=null."
            )
        self.project = Linear(width, config.features)

    def forward(self, crops: Tensor) -> Tensor:
        return self.project(self.body(crops))

    def load_pretrained(self) -> None:
        if self.config.network is not None and self.config.pretrained:
            self.body.load_state_dict(load_features(self.config.network).state_dict())


def _small(shape: Sequence[int], channels: Sequence[int]) -> nn.Sequential:
    """Halving convolutions and a plain one. Each feature's maximum is kept, wherever in the crop it lies."""
    parts: list[nn.Module] = [ChannelsLast(shape)]
    for depth, (before, after) in enumerate(pairwise((shape[0], *channels)), start=1):
        stride = 1 if depth == len(channels) else 2
        parts += [nn.Conv2d(before, after, 3, stride, 1, bias=False), BatchNorm(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*parts, _Peak())


class _Peak(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return nn.functional.max_pool2d(maps, tuple(maps.shape[2:])).flatten(1)
