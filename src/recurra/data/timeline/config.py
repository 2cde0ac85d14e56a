"""The keys that settle what a table leaves open about time."""

from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator

from recurra.config import Columns, Config
from recurra.data.timeline.grids import named_grid


def _frequency(name: str) -> str:
    named_grid(name)
    return name


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f'"{name}" is not a time zone. Give a name such as Europe/Rome or UTC') from None
    return name


Repeats = Literal["sum", "mean", "median", "min", "max", "first", "last"]


class TimeConfig(Config):
    time: Columns = None
    series: Columns = None
    date_format: str | None = None
    day_first: bool | None = None
    frequency: Annotated[str, AfterValidator(_frequency)] | None = None
    timezone: Annotated[str, AfterValidator(_zone)] | None = None
    repeats: Repeats | None = None
