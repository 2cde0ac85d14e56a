"""Ties each schedule to the setting of the optimiser, or the number in a module, that it drives."""

import math
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from recurra.errors import InputError, suggest
from recurra.training.config import CEILINGS, TrainConfig
from recurra.training.optimisers import Optimiser, short_name
from recurra.training.schedules import Clock, Scheduled

Setter = Callable[[float], None]
BOOKKEEPING = ("lr_scale", "group")
BETAS = {"momentum": 0, "beta1": 0, "beta2": 1}
LARGEST = 1e38  # What float32 holds.
LARGEST_RATE = 1e30  # An optimiser scales it further.
DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class Driven(NamedTuple):
    label: str
    schedule: Scheduled
    start: float
    setters: list[Setter]
    span: tuple[float, float]

    def value(self, clock: Clock) -> float:
        try:
            value = self.schedule.value(self.start, clock, self.schedule.warmup)
        except OverflowError:
            value = math.inf
        lowest, highest = self.span
        if not lowest <= value <= highest and not math.isinf(self.start):
            raise InputError(
                f"the schedule of {self.label} reaches {value:g} at step {clock.step + 1:,}, outside its "
                f"range of {lowest:g} to {highest:g}. Change its start, or the schedule's factor or `to`."
            )
        return value


class Hyperparameters:
    """Starts each from the value that it has now, so make this before restoring a checkpoint."""

    def __init__(self, config: TrainConfig, optimiser: Optimiser, objective: nn.Module) -> None:
        self.optimiser = optimiser
        self.clipping = {"clip_norm": config.clip_norm, "clip_value": config.clip_value}
        self.values: dict[str, float] = {}  # The latest, by the name that they are recorded under.
        self._driven: list[Driven] = []
        self._restorers: list[Callable[[], None]] = []

        rate = Scheduled(of="lr", warmup=config.warmup, **config.schedule.model_dump())
        common = {schedule.of: schedule for schedule in (rate, *config.schedules)}
        indices = range(len(optimiser.param_groups))
        for name, schedule in common.items():
            found = [*self._in_optimiser(name, indices, config.lr)] or [*self._elsewhere(name, objective)]
            self._drive(name, schedule, found, objective)
        for number, group in enumerate(config.groups):  # Applied later, so they prevail.
            own = [index for index in indices if optimiser.param_groups[index].get("group") == number]
            for schedule in group.schedules:
                found = [*self._in_optimiser(schedule.of, own, config.lr)]
                self._drive(f"{schedule.of}/{group.match}", schedule, found, objective)

    def check(self, clock: Clock) -> None:
        """Refuse now what would leave its range by `clock`. Between milestones a schedule goes one way."""
        for driven in self._driven:
            unit = clock.epoch_steps if driven.schedule.unit == "epochs" else 1
            for step in (*(milestone * unit for milestone in driven.schedule.at or ()), clock.step):
                driven.value(clock._replace(step=min(step, clock.step)))

    def apply(self, clock: Clock) -> None:
        for driven in self._driven:
            self.values[driven.label] = value = driven.value(clock)
            for setter in driven.setters:
                setter(value)

    def release(self) -> None:
        """Give the modules their own numbers back: the next stage or run starts from those."""
        for restore in self._restorers:
            restore()

    def _drive(
        self, label: str, schedule: Scheduled, found: list[tuple[float, Setter]], objective: nn.Module
    ) -> None:
        if not found:
            raise InputError(
                f"train.schedules: there is no number {schedule.of!r} to schedule, or it is not set. "
                + suggest(schedule.of, self._known(objective))
            )
        # Where they start from several values, the first one's is set last, and so recorded.
        for start in reversed(dict(found)):
            setters = [setter for each, setter in found if each == start]
            self._driven.append(Driven(label, schedule, start, setters, _span(schedule.of, objective)))

    def _in_optimiser(self, name: str, indices: Iterable[int], lr: float) -> Iterator[tuple[float, Setter]]:
        for index in indices:
            group = self.optimiser.param_groups[index]
            if name == "lr":
                yield lr, partial(self._set_rate, index)
            elif _is_number(group.get(name)) and name not in BOOKKEEPING:
                if not (group.get("spared") and name == "weight_decay"):
                    yield group[name], partial(self._set_key, index, name)
            elif name in BETAS and "betas" in group:
                yield group["betas"][BETAS[name]], partial(self._set_beta, index, BETAS[name])

    def _elsewhere(self, name: str, objective: nn.Module) -> Iterator[tuple[float, Setter]]:
        if (limit := self.clipping.get(name)) is not None:
            yield limit, partial(self.clipping.__setitem__, name)
        for path, module, key in _numbers(objective):
            if fnmatchcase(path, name):
                self._restorers.append(partial(setattr, module, key, getattr(module, key)))
                yield getattr(module, key), partial(setattr, module, key)

    def _known(self, objective: nn.Module) -> list[str]:
        groups = self.optimiser.param_groups
        keys = {key for group in groups for key, value in group.items() if _is_number(value)}
        keys.update(BETAS if any("betas" in group for group in groups) else ())
        keys.update(key for key, limit in self.clipping.items() if limit is not None)
        floats = [
            path for path, module, key in _numbers(objective) if isinstance(getattr(module, key), float)
        ]
        return [*keys.difference(BOOKKEEPING), *floats]

    # By index, since `load_state_dict` replaces the groups.
    def _set_rate(self, index: int, value: float) -> None:
        group = self.optimiser.param_groups[index]
        group["lr"] = value * group.get("lr_scale", 1.0)

    def _set_key(self, index: int, name: str, value: float) -> None:
        self.optimiser.param_groups[index][name] = value

    def _set_beta(self, index: int, which: int, value: float) -> None:
        group = self.optimiser.param_groups[index]
        group["betas"] = (value, group["betas"][1]) if which == 0 else (group["betas"][0], value)


def _span(name: str, objective: nn.Module) -> tuple[float, float]:
    """The values that torch takes for what `name` drives."""
    if name in CEILINGS:
        return 0, LARGEST_RATE if name == "lr" else min(math.nextafter(CEILINGS[name], 0), LARGEST)
    is_chance = any(
        key.endswith(("dropout", "zoneout")) or (key == "p" and isinstance(module, DROPOUTS))
        for path, module, key in _numbers(objective)
        if fnmatchcase(path, name)
    )
    return (0, 1) if is_chance else (-LARGEST, LARGEST)


def _numbers(objective: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for prefix, module in objective.named_modules():
        for key, value in vars(module).items():
            if _is_number(value) and not key.startswith("_"):
                yield short_name(f"{prefix}.{key}".lstrip(".")), module, key


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
