"""The `train` section of a recipe."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from torch import optim

from recurra.config import Config, Location, Share, typed
from recurra.errors import suggest
from recurra.training.log_config import LogConfig
from recurra.training.neon_optimisers import NeonRMSProp, NeonSGD
from recurra.training.schedules import Schedule, Scheduled

OPTIMISERS: dict[str, type[optim.Optimizer]] = {
    name.lower(): kind
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
} | {"neonsgd": NeonSGD, "neonrmsprop": NeonRMSProp}
# A line search finds its own step, from gradients that must match the loss.
LBFGS_DEFAULTS = {"lr": 1.0, "schedule": "constant", "warmup": 0.0, "clip_norm": None}
CEILINGS = dict.fromkeys(
    ("lr", "weight_decay", "eps", "l1", "l2", "max_norm", "clip_norm", "clip_value"), math.inf
) | dict.fromkeys(("momentum", "beta1", "beta2"), 1)


def _known_optimiser(name: str) -> str:
    plain = name.lower().replace("-", "")
    if plain not in OPTIMISERS:
        raise ValueError(f"there is no optimiser {name!r}. {suggest(name, OPTIMISERS)}")
    return plain


def _known_device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise ValueError(f"there is no device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    return name


Limit = Annotated[float, Field(gt=0, le=1e38)]  # What float32 holds.
OptimiserName = Annotated[str, AfterValidator(_known_optimiser)]
Options = dict[str, Annotated[JsonValue, BeforeValidator(typed)]]


class Group(Config):
    """Settings for the layers or weights that `match` names. Those left out are the run's."""

    match: str
    freeze: bool = False
    lr_scale: NonNegativeFloat = 1.0
    optimiser: OptimiserName | None = None
    options: Options = Field(default_factory=dict)
    momentum: Share | None = None
    weight_decay: NonNegativeFloat | None = None
    l1: NonNegativeFloat | None = None
    l2: NonNegativeFloat | None = None
    max_norm: Limit | None = None
    schedules: list[Scheduled] = Field(default_factory=list)


class TrainConfig(Config):
    epochs: Annotated[int, Field(gt=0, le=2**53)] = 10
    max_steps: PositiveInt | None = None
    patience: PositiveInt | None = None
    batch_size: Annotated[int, Field(gt=0, le=2**30)] = 64
    accumulate: Annotated[int, Field(gt=0, le=2**20)] = 1
    device: Annotated[str, AfterValidator(_known_device)] = "auto"
    precision: Literal["float32", "bfloat16", "float16", "auto"] = "float32"
    init: Location | None = None

    optimiser: OptimiserName = "adamw"
    options: Options = Field(default_factory=dict)
    lr: PositiveFloat = 1e-3
    momentum: Share = 0.9
    weight_decay: NonNegativeFloat = 0.0
    l1: NonNegativeFloat = 0.0
    l2: NonNegativeFloat = 0.0
    max_norm: Limit | None = None
    clip_norm: Limit | None = 1.0
    clip_value: Limit | None = None
    rounding: Annotated[int, Field(ge=1, le=23)] | None = None
    groups: list[Group] = Field(default_factory=list)

    schedule: Schedule = Schedule(kind="cosine")
    warmup: Share = 0.05
    schedules: list[Scheduled] = Field(default_factory=list)

    log: LogConfig = LogConfig()
    log_every: PositiveInt = 10
    checkpoint_every: PositiveInt | None = None
    checkpoint_seconds: PositiveFloat = 30.0

    @model_validator(mode="before")
    @classmethod
    def _lbfgs_defaults(cls, section: Any) -> Any:
        name = section.get("optimiser") if isinstance(section, Mapping) else None
        return {**LBFGS_DEFAULTS, **section} if str(name).lower().replace("-", "") == "lbfgs" else section

    @model_validator(mode="after")
    def _schedules_stay_in_range(self) -> Self:
        """Torch checks an optimiser's settings only when it is made."""
        others = [*self.schedules, *(each for group in self.groups for each in group.schedules)]
        for name, to in [("lr", self.schedule.to), *((each.of, each.to) for each in others)]:
            if to is not None and name in CEILINGS and not 0 <= to < CEILINGS[name]:
                below = f" and below {CEILINGS[name]}" if CEILINGS[name] < math.inf else ""
                raise ValueError(f"{name} cannot go to {to:g}. Make the schedule's `to` at least 0{below}.")
        return self

    @model_validator(mode="after")
    def _lbfgs_limits(self) -> Self:
        if any(group.optimiser == "lbfgs" for group in self.groups):
            raise ValueError("L-BFGS moves all weights together. Set it as train.optimiser, not in a group.")
        if self.optimiser == "lbfgs":
            if self.clip_norm or self.clip_value or self.precision == "float16":
                raise ValueError(
                    "L-BFGS needs exact gradients. "
                    "Set train.clip_norm=null, train.clip_value=null and a precision other than float16."
                )
            if any(
                group.model_dump(exclude_defaults=True).keys() - {"match", "freeze"} for group in self.groups
            ):
                raise ValueError("L-BFGS moves all weights together, so a group can only freeze some.")
        return self
