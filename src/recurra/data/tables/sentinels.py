"""Numbers that stand for a missing value, such as -999."""

import re
from typing import NamedTuple

import numpy as np

from recurra.data.tables.table import spread

NINES = re.compile(r"-?99+(\.9+|\.25)?")
ROUND = re.compile(r"-[1-9]00+|-32768|-32767")
MIN_REPEATS = 3
MIN_DISTINCT = 5
EARLY = 0.6


class Sentinel(NamedTuple):
    value: float
    decisive: bool


def spelled(value: float) -> str:
    return f"{value:.15g}"


def find(values: np.ndarray) -> list[Sentinel]:
    """What the early rows show stands whatever follows, so test rows cannot undo it."""
    found: dict[float, bool] = {}
    for part in (values[: int(EARLY * len(values))], values):
        part = part[np.isfinite(part)]
        for value, decisive in _at_end(part, lowest=True) + _at_end(part, lowest=False):
            found[value] = decisive or found.get(value, False)
    return [Sentinel(*each) for each in found.items()]


def _at_end(values: np.ndarray, lowest: bool) -> list[Sentinel]:
    """A file may use several, as in -9999 and -999, so the search goes on past each."""
    if not len(values):
        return []
    extreme = values.min() if lowest else values.max()
    value = float(str(np.float32(extreme))) if abs(extreme) < 1e7 else float(extreme)  # As it was typed.
    nines = bool(NINES.fullmatch(spelled(value)))
    exact = extreme in (value, np.float32(value)) if nines or ROUND.fullmatch(spelled(value)) else False
    if (value < 0) != lowest or not exact:
        return []
    others, classic = values[values != extreme], nines and value <= -999
    if not len(others):
        return [Sentinel(value, True)] if classic else []
    repeats = len(values) - len(others) >= MIN_REPEATS
    # How far the other values go in the sentinel's direction, as a share of it.
    reach = float(others.min() if lowest else others.max()) / value
    if classic:
        decisive = reach < 0.5
    else:
        possible = value >= 999 or (lowest and value != -100)  # A change of -100% is often real.
        decisive = possible and repeats and reach < 0.2 and _stands_out(value, others)
    if decisive:
        return [Sentinel(value, True), *_at_end(others, lowest)]
    return [Sentinel(value, False)] if reach < 0.5 and (lowest or (repeats and reach < 0.2)) else []


def _stands_out(value: float, others: np.ndarray) -> bool:
    """Not so a price of 999 among 19 and 49.99, or a refund of -200 among round sums or a few levels."""
    distinct = np.unique(others[spread(len(others), 1000)])
    alike = [spelled(each)[-1] == spelled(value)[-1] for each in distinct]
    return len(distinct) >= MIN_DISTINCT and 2 * sum(alike) < len(alike)
