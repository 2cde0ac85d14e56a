"""The grid that a table's times lie on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from recurra.data.timeline.grids import Even, Grid, HalfMonths, Months, Recurring, day_of_month
from recurra.data.timeline.ticks import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    SECOND,
    WEEK,
    Ints,
    Mask,
    month_of,
    sorted_set,
    weekday,
)

JITTER = 0.3  # Of a step.
RARE = 0.1  # A time of the week that is seen this much less than the busiest counts as closed.

Placing = Literal["exact", "nearest", "drifting", "within"]


@dataclass
class Times:
    """Rows in order of series, and of time within each."""

    ticks: Ints
    series: Ints
    rows: Ints

    @classmethod
    def of(cls, ticks: Ints, series: Ints) -> "Times":
        rows = np.lexsort((ticks, series))
        return cls(ticks[rows], series[rows], rows)

    def at(self, ticks: Ints) -> "Times":
        """The same rows at other times."""
        moved = Times.of(ticks, self.series)
        return Times(moved.ticks, moved.series, self.rows[moved.rows])

    @cached_property
    def moves(self) -> Mask:
        """For each row but the first: whether it is in the same series as the one before, and later."""
        return (self.series[1:] == self.series[:-1]) & (self.ticks[1:] != self.ticks[:-1])

    @cached_property
    def strides(self) -> Ints:
        return np.diff(self.ticks)[self.moves]

    @cached_property
    def usual(self) -> int:
        return int(np.quantile(self.strides, 0.5, method="lower"))

    def steps(self, grid: Grid) -> Ints:
        return grid.between(self.ticks[:-1], self.ticks[1:])[self.moves]


class Fit(NamedTuple):
    grid: Grid
    placing: Placing = "exact"

    def place(self, ticks: Ints) -> Ints:
        if self.placing == "nearest":
            return self.grid.floor(ticks + self.grid.step // 2)
        return self.grid.floor(ticks) if self.placing == "within" else ticks


def infer(times: Times, dated: bool) -> Fit | None:
    """The grid that the times fit best, or None if they are irregular."""
    unit = int(np.gcd.reduce(times.strides))
    if dated and (grid := _by_months(times, unit) or _recurring(times, unit)):
        return Fit(grid)
    if _is_common(unit, times.strides) and (unit == DAY or times.usual < 10 * unit):
        return Fit(Even(unit))
    whole = [WEEK, DAY, HOUR, MINUTE, SECOND] if dated else []
    fit = fit_to(Even(_round_step(times, whole)), times)
    for step in whole:
        fit = fit or fit_within(Even(step), times)
    if fit and dated and fit.placing != "drifting":
        return fit._replace(grid=_recurring(times.at(fit.place(times.ticks)), fit.grid.step) or fit.grid)
    return fit


def fit_to(grid: Grid, times: Times) -> Fit | None:
    """How the times lie on a known grid, one to a step, if they do."""
    if isinstance(grid, Months):
        months = np.diff(month_of(times.ticks))[times.moves]
        return Fit(grid) if months.all() and not (months % grid.months).any() else None
    if isinstance(grid, HalfMonths):
        return Fit(grid) if times.steps(grid).all() else None
    if not (times.strides % grid.step).any():
        return Fit(grid)
    nearest = Fit(grid, "nearest")
    if _scattered(times.ticks - nearest.place(times.ticks), grid.step) and _one_to_a_step(nearest, times):
        return nearest
    if not off_grid(times, grid.step).any():
        return Fit(grid, "drifting")
    return None


def _scattered(errors: Ints, step: int) -> bool:
    """Whether times scatter about round ones, rather than keep a phase of their own, such as Tuesdays."""
    own_phase = (np.diff(errors) == 0).mean() > 0.7 and (errors == 0).mean() < 0.7
    sizes = np.abs(errors)
    return bool(not own_phase and sizes.min() <= np.ptp(errors) / 4 and sizes.max() < JITTER * step)


def fit_within(grid: Grid, times: Times) -> Fit | None:
    """One reading a day, say, at whatever time of day."""
    fit = Fit(grid, "within")
    return fit if 0.7 < times.usual / grid.step < 1.4 and _one_to_a_step(fit, times) else None


def off_grid(times: Times, step: int) -> Mask:
    """The strides that no jitter explains. A logger may restart at any phase, so long as that is rare."""
    steps = times.strides / step
    uneven = np.abs(steps - np.rint(steps)) > JITTER
    return (steps < 1 - JITTER) | (uneven & (uneven.mean() > 0.05))


def _one_to_a_step(fit: Fit, times: Times) -> bool:
    return bool(np.diff(fit.place(times.ticks))[times.moves].all())


def _is_common(unit: int, strides: Ints) -> bool:
    """One stray row at half past does not make hourly data half-hourly."""
    return bool((strides == unit).sum() >= np.unique(strides, return_counts=True)[1].max() / 4)


def _by_months(times: Times, unit: int) -> Months | HalfMonths | None:
    if times.usual < 13 * DAY:
        return None
    days = day_of_month(times.ticks)
    distinct = np.unique(days)
    if times.usual < 18 * DAY:
        twice = len(distinct) == 2 and unit < WEEK
        return HalfMonths(int(distinct[0]), int(distinct[1])) if twice else None
    months = np.diff(month_of(times.ticks))[times.moves]
    evenly = unit > DAY and _is_common(unit, times.strides) and len(distinct) > 1
    if evenly or not months.all() or np.bincount(months).max() < 0.3 * len(months):
        return None
    stride = int(np.gcd.reduce(months))
    # First or last trading days move about in the month, and never fall on a weekend.
    trading = bool(len(distinct) > 2 and (weekday(times.ticks) < 5).all())
    return Months(stride, trading) if _is_common(stride, months) else None


def _recurring(times: Times, step: int) -> Recurring | None:
    """Times of the week or of the day that are absent too regularly for chance."""
    for cycle in (WEEK, DAY):
        size = cycle // step
        if cycle % step or size < 2 or size > WEEK // SECOND:
            continue
        counts = np.bincount((times.ticks - MONDAY) // step % size, minlength=size)
        grid = Recurring(step, cycle, np.flatnonzero(counts > RARE * counts.max()).tolist())
        if not 1 < len(grid.slots) < size:
            continue
        turns = len(sorted_set(times.ticks // step)) / len(grid.slots)
        steps = times.steps(grid)
        skips = float((steps > 1).mean())
        absent = 1 - len(steps) / np.minimum(steps, len(grid.slots)).sum()
        if turns >= 1.8 and skips < 0.25 and size * absent ** (turns * (1 - RARE)) < 0.05:
            return grid
    return None


def _round_step(times: Times, whole: list[int]) -> int:
    """The roundest length that the mean of the single strides allows."""
    single = times.strides[np.abs(times.strides - times.usual) <= times.usual / 2]
    mean, doubt = single.mean(), 3 * single.std() / np.sqrt(len(single))
    units = [*whole, *(10**power for power in range(5 if whole else 15, -1, -1))]
    lengths = (round(mean / unit) * unit for unit in units)
    return next((length for length in lengths if length and abs(length - mean) <= doubt), round(mean))
