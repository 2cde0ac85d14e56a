"""Features of the calendar that suit a frequency."""

import numpy as np

from recurra.data.timeline.ticks import DAY, HOUR, MINUTE, WEEK, YEAR, Ints, month_of, month_start, weekday

# Each cycle's length, and the range of steps for which it tells something.
_CYCLES = {
    "hour": (HOUR, 0, 10 * MINUTE),
    "day": (DAY, 0, 13 * HOUR),
    "week": (WEEK, MINUTE, 4 * DAY),
    "month": (YEAR // 12, DAY, 2 * DAY),
    "year": (YEAR, 10 * MINUTE, YEAR * 2 // 3),
}
_HARMONICS = {"hour": 1, "day": 2, "month": 1, "year": 2}
TURNS = 1.9  # A cycle seen only once would just tell a network which row it is on.


def cycles_for(step: int, span: int) -> list[str]:
    return [
        name for name, (length, low, high) in _CYCLES.items() if low <= step < high and span >= TURNS * length
    ]


def _phase(cycle: str, wall: Ints) -> np.ndarray:
    if cycle in ("hour", "day"):
        length = _CYCLES[cycle][0]
        return wall % length / length
    months = month_of(wall)
    start = month_start(months)
    through_month = (wall - start) / (month_start(months + 1) - start)
    return through_month if cycle == "month" else (months % 12 + through_month) / 12


def features(cycles: list[str], wall: Ints) -> np.ndarray:
    """[..., C]: a flag for each day of the week, and sines and cosines for the other cycles."""
    columns = []
    for cycle in cycles:
        if cycle == "week":
            days = weekday(wall)
            columns += [(days == day).astype(np.float32) for day in range(7)]
        else:
            angle = (2 * np.pi * _phase(cycle, wall)).astype(np.float32)
            columns += [wave(n * angle) for n in range(1, _HARMONICS[cycle] + 1) for wave in (np.sin, np.cos)]
    return np.stack(columns, -1) if columns else np.zeros((*wall.shape, 0), np.float32)
