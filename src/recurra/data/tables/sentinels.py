"""Numbers that stand for a missing value, such as -999."""

import re
from typing import NamedTuple

import numpy as np

NINES = re.compile(r"-?99+(\.9+|\.25)?")
ROUND = re.compile(r"-[1-9]00+|-32768|-32767")
MIN_REPEATS = 3
MIN_DISTINCT = 5  # Among fewer other values, -100 is as likely one of a few levels.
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
    value = float(values.min() if lowest else values.max())
    nines = bool(NINES.fullmatch(spelled(value)))
    if (value < 0) != lowest or not (nines or ROUND.fullmatch(spelled(value))):
        return []
    others = values[values != value]
    if not len(others):
        return [Sentinel(value, True)] if nines and value <= -999 else []
    repeats = len(values) - len(others) >= MIN_REPEATS
    varied = len(np.unique(others[:10_000])) >= MIN_DISTINCT
    # How far the other values go in the sentinel's direction, as a share of it.
    reach = float(others.min() if lowest else others.max()) / value
    if lowest:
        decisive = reach < 0.5 if nines and value <= -999 else reach < 0.25 and repeats and varied
    else:
        decisive = reach < 0.2 and value >= 999 and repeats and varied
    if decisive:
        return [Sentinel(value, True), *_at_end(others, lowest)]
    return [Sentinel(value, False)] if reach < 0.5 and (lowest or repeats) else []
