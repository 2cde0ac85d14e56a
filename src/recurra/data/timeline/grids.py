"""Kinds of regular grid. Each counts the steps between two times, and finds the time some steps on.

A grid has no origin, so every series keeps its own phase.
"""

import re
from calendar import day_abbr
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from recurra.data.timeline.ticks import (
    DAY,
    HOUR,
    MINUTE,
    MONDAY,
    SECOND,
    WEEK,
    YEAR,
    Ints,
    as_dates,
    as_ticks,
    month_of,
    month_start,
)

LAST_DAY = 31
_LENGTHS = {
    "week": WEEK,
    "day": DAY,
    "hour": HOUR,
    "minute": MINUTE,
    "second": SECOND,
    "millisecond": 1000,
    "microsecond": 1,
}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_ALIASES = {
    "year": "Y y YS YE A annual yearly",
    "quarter": "Q q QS QE quarterly",
    "month": "M MS ME monthly",
    "week": "W w weekly",
    "day": "D d daily",
    "hour": "H h hourly",
    "minute": "T min",
    "second": "S s sec",
    "millisecond": "ms",
    "microsecond": "us",
    "business day": "B b business weekdays",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _in_largest(amount: int, units: dict[str, int]) -> str:
    return next(counted(amount // size, name) for name, size in units.items() if amount % size == 0)


@dataclass(frozen=True)
class Even:
    """Steps of one length."""

    step: int

    def between(self, earlier: Ints, later: Ints) -> Ints:
        return (later - earlier + self.step // 2) // self.step

    def after(self, ticks: Ints, steps: Ints, days: Ints) -> Ints:
        return ticks + steps * self.step

    def floor(self, ticks: Ints) -> Ints:
        return ticks - (ticks - (MONDAY if self.step % WEEK == 0 else 0)) % self.step

    @property
    def season(self) -> int | None:
        if self.step % WEEK == 0:
            cycles = [52 * WEEK]
        else:
            cycles = [] if self.step < SECOND else [HOUR] if self.step < MINUTE else [DAY, WEEK]
        steps = (cycle / self.step for cycle in cycles)
        return next((round(n) for n in steps if n > 1.5 and abs(n - round(n)) < 0.01 * n), None)

    def __str__(self) -> str:
        return _in_largest(self.step, _LENGTHS)


@dataclass(frozen=True)
class Recurring:
    """Steps of one length, of which only some occur in each day or week: business days, opening hours."""

    step: int
    cycle: int
    slots: list[int]  # The steps that occur, counted from midnight or from Monday.

    def _place(self, ticks: Ints) -> tuple[Ints, Ints]:
        """The count of open slots up to each time, and whether it lies in a closed one itself."""
        cycles, slot = np.divmod((ticks - MONDAY) // self.step, self.cycle // self.step)
        is_open = np.zeros(self.cycle // self.step, np.int64)
        is_open[self.slots] = 1
        return cycles * len(self.slots) + is_open.cumsum()[slot] - 1, 1 - is_open[slot]

    def between(self, earlier: Ints, later: Ints) -> Ints:
        """A row at a time that is usually closed gets a step of its own."""
        (start, _), (end, closed) = self._place(earlier), self._place(later)
        return np.where(2 * (later - earlier) < self.step, 0, end - start + closed)

    def after(self, ticks: Ints, steps: Ints, days: Ints) -> Ints:
        cycles, rank = np.divmod(self._place(ticks)[0] + steps, len(self.slots))
        phase = (ticks - MONDAY) % self.step
        return MONDAY + cycles * self.cycle + np.array(self.slots)[rank] * self.step + phase

    def floor(self, ticks: Ints) -> Ints:
        return Even(self.step).floor(ticks)

    @property
    def _opening(self) -> tuple[Ints, Ints]:
        days, times = np.divmod(np.array(self.slots) * self.step, DAY)
        return np.unique(days), np.unique(times)

    @property
    def season(self) -> int | None:
        days, times = self._opening
        alike = len(times) > 1 and len(days) * len(times) == len(self.slots)
        return len(times) if alike else len(self.slots) if len(self.slots) > 1 else None

    def __str__(self) -> str:
        days, times = self._opening
        words = str(Even(self.step))
        if self.cycle == WEEK and len(days) < 7:
            words += f", on {' '.join(day_abbr[day] for day in days)} only"
        if len(times) * self.step < DAY:
            first, last = (f"{time // HOUR:02}:{time % HOUR // MINUTE:02}" for time in times[[0, -1]])
            words += f", at {len(times)} times of day from {first} to {last}"
        elif len(days) * len(times) > len(self.slots):
            words += ", without the times that are absent week after week"
        return words


@dataclass(frozen=True)
class Months:
    """Calendar months. Each series keeps its day of the month, given as `days`."""

    months: int
    on_weekdays: bool = False

    @property
    def step(self) -> int:
        return self.months * YEAR // 12

    def between(self, earlier: Ints, later: Ints) -> Ints:
        return (month_of(later) - month_of(earlier) + self.months // 2) // self.months

    def after(self, ticks: Ints, steps: Ints, days: Ints) -> Ints:
        dates = _day_in(month_of(ticks) + steps * self.months, days)
        if self.on_weekdays:
            dates = as_ticks(np.busday_offset(as_dates(dates).astype("M8[D]"), 0, "modifiedfollowing"))
        return dates + ticks % DAY

    def floor(self, ticks: Ints) -> Ints:
        return month_start(month_of(ticks) // self.months * self.months)

    @property
    def season(self) -> int | None:
        return 12 // self.months if self.months in (1, 2, 3, 4, 6) else None

    def __str__(self) -> str:
        return _in_largest(self.months, _MONTHS)


@dataclass(frozen=True)
class HalfMonths:
    """Two days of each month, such as the 1st and the 15th."""

    first: int
    second: int
    step = YEAR // 24
    season = 24

    def _place(self, ticks: Ints) -> Ints:
        return 2 * month_of(ticks) + (day_of_month(ticks) > self.first)

    def between(self, earlier: Ints, later: Ints) -> Ints:
        return self._place(later) - self._place(earlier)

    def after(self, ticks: Ints, steps: Ints, days: Ints) -> Ints:
        months, late = np.divmod(self._place(ticks) + steps, 2)
        return _day_in(months, np.where(late, self.second, self.first)) + ticks % DAY

    def floor(self, ticks: Ints) -> Ints:
        return Even(DAY).floor(ticks)

    def __str__(self) -> str:
        return "half a month"


Grid = Even | Recurring | Months | HalfMonths
BUSINESS_DAYS = Recurring(DAY, WEEK, [0, 1, 2, 3, 4])


def _day_in(months: Ints, days: Ints) -> Ints:
    return np.minimum(month_start(months) + (days - 1) * DAY, month_start(months + 1) - DAY)


def day_of_month(ticks: Ints) -> Ints:
    """A month's last day counts as the 31st."""
    months = month_of(ticks)
    return np.where(month_of(ticks + DAY) > months, LAST_DAY, (ticks - month_start(months)) // DAY + 1)


def named_grid(name: str) -> Grid | float:
    """The grid that `data.frequency` names. A bare number is a stride of step numbers."""
    if match := re.fullmatch(r"(\d+\.?\d*)? ?([a-zA-Z ]*)", name.strip()):
        count, word = float(match[1] or 1), match[2]
        spelled = (unit for unit, short in _ALIASES.items() if word in short.split())
        unit = next(spelled, word.lower().removesuffix("s"))
        if count > 0 and match[1] and not word:
            return count
        if unit in _LENGTHS and 1 <= count * _LENGTHS[unit] <= 100 * YEAR:
            return Even(round(count * _LENGTHS[unit]))
        if unit in _MONTHS and 1 <= count <= 1200 and count.is_integer():
            return Months(int(count) * _MONTHS[unit])
        if unit == "business day" and count == 1:
            return BUSINESS_DAYS
    raise ValueError(f'"{name}" is not a frequency. Write it like 15min, hourly, daily, B, 2W or monthly')


def stored(grid: Grid) -> dict[str, Any]:
    return {"kind": type(grid).__name__, **asdict(grid)}


def restored(fields: dict[str, Any]) -> Grid:
    kinds: dict[str, Any] = {kind.__name__: kind for kind in (Even, Recurring, Months, HalfMonths)}
    return kinds[fields["kind"]](**{key: value for key, value in fields.items() if key != "kind"})
