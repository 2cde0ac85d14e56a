"""Time as whole numbers. A tick is a microsecond since 1970, or a fixed fraction of a step number."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Cite = Callable[[int], str]  # A row's text and its line, for a message.

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = round(365.2425 * DAY)
MONDAY = 4 * DAY  # The first one after 1970 began.
NO_TIME = np.iinfo(np.int64).min  # NumPy's NaT.
YEAR_ZERO = 2000  # Stands in for year 0 where a file counts its years from 1.


def as_dates(ticks: Ints) -> NDArray[np.datetime64]:
    return np.asarray(ticks, np.int64).view("datetime64[us]")


def as_ticks(dates: Any) -> Ints:
    return np.asarray(dates).astype("datetime64[us]").view(np.int64)


def month_of(ticks: Ints) -> Ints:
    """Months since 1970."""
    return as_dates(ticks).astype("datetime64[M]").view(np.int64)


def month_start(months: Ints) -> Ints:
    return as_ticks(np.asarray(months, np.int64).view("datetime64[M]"))


def weekday(ticks: Ints) -> Ints:
    return (ticks - MONDAY) // DAY % 7


def sorted_set(values: Ints) -> Ints:
    """As `np.unique`, whose hash table is many times slower when most values differ."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


@dataclass(frozen=True)
class Units:
    """How a table writes its times, which is how it gets them back."""

    kind: Literal["date", "unix", "counted years", "clock", "duration", "number"] = "date"
    ticks: float = 1  # In one unit of a Unix time or of a step number.

    @property
    def dated(self) -> bool:
        return self.kind != "number"

    def show(self, ticks: Ints) -> pd.Index:
        if self.kind == "number":
            return pd.Index(ticks if self.ticks == 1 else ticks / self.ticks)
        if self.kind == "unix":
            if self.ticks < 1:
                return pd.Index(ticks * round(1 / self.ticks))
            whole, rest = np.divmod(ticks, int(self.ticks))
            return pd.Index(ticks / self.ticks if rest.any() else whole)
        if self.kind == "duration":
            return pd.to_timedelta(ticks, unit="us")
        dates = pd.DatetimeIndex(as_dates(ticks))
        if self.kind == "counted years":
            return (dates.year - YEAR_ZERO).astype(str) + dates.strftime("-%m")
        if self.kind == "clock":
            return dates.strftime("%H:%M:%S.%f" if (ticks % SECOND).any() else "%H:%M:%S")
        return dates


@dataclass
class Stamps:
    """The time of every row, as the table gives it."""

    ticks: Ints  # On the clock that was written, whatever its offset from UTC.
    units: Units = Units()
    offsets: Ints | None = None
    zone: tzinfo | None = None
    day_format: str | None = None
    notes: list[str] = field(default_factory=list)
