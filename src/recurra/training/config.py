"""The `train` section of a recipe."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from recurra.config import Config, Share


class TrainConfig(Config):
    epochs: PositiveInt = 10
    max_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    batch_size: Annotated[int, Field(gt=0, le=2**30)] = 64
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:[0-9]{1,3})?)$")] = "auto"

    optimiser: Literal["adamw", "adam", "sgd"] = "adamw"
    lr: PositiveFloat = 1e-3
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    schedule: Literal["cosine", "constant"] = "cosine"
    warmup: Share = 0.05

    log_every: PositiveInt = 10
    checkpoint_every: PositiveInt | None = None
    checkpoint_seconds: PositiveFloat = 30.0
