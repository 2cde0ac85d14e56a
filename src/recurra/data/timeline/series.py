"""The columns that tell series apart, where a table holds many."""

from collections.abc import Collection
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from recurra.data.timeline.columns import numbers_or_nan, words_of
from recurra.data.timeline.spellings import as_text
from recurra.data.timeline.ticks import Ints
from recurra.errors import InputError

if TYPE_CHECKING:
    from recurra.data.tables import Table

MAX_CANDIDATES = 10
MAX_COLUMNS = 3
SAMPLE_ROWS = 5000
LEFT_OVER = 0.05  # Of the repeats: a clock change or a doubled row does not hide the series.

_ID_WORDS = {
    "id", "key", "code", "no", "nr", "nbr", "num", "series", "store", "shop", "item", "sku", "product", "dept",
    "unit", "engine", "machine", "device", "sensor", "meter", "station", "site", "region", "customer", "group",
}  # fmt: skip


class Labels(NamedTuple):
    codes: Ints  # For each row.
    names: list[str]


def label(table: "Table", columns: list[str]) -> Labels:
    """Series are in the order of their names, so that the order of the rows changes nothing."""
    codes, names = np.zeros(len(table), np.int64), [""]
    for position, column in enumerate(columns):
        own, values = _labels(table, column)
        if "" in values:
            row = int((own == values.index("")).argmax())
            raise InputError(
                f"{table.place(row)}: {column} is empty, so the row is in no series. Fill it in."
            )
        pairs, codes = np.unique(codes * len(values) + own, return_inverse=True)
        joint = " / " if position else ""
        names = [names[pair // len(values)] + joint + values[pair % len(values)] for pair in pairs.tolist()]
    return Labels(codes, names)


def _labels(table: "Table", column: str) -> Labels:
    codes, distinct = as_text(table.raw(column)).factorize()
    names = distinct.tolist()
    order = sorted(
        range(len(names)), key=lambda code: (len(names[code]) * names[code].isdigit(), names[code])
    )
    return Labels(np.argsort(order)[codes], [names[code] for code in order])


def _repeats(series: Ints, moments: Ints) -> int:
    return int((np.diff(np.sort(series * (moments.max() + 1) + moments)) == 0).sum())


def _joined(columns: list[Ints]) -> Ints:
    import pandas as pd

    codes = columns[0]
    for column in columns[1:]:
        codes = pd.factorize(codes * (column.max() + 1) + column)[0]
    return codes


def _density(series: Ints, moments: Ints) -> float:
    """How much of the time from its first row to its last each series fills. Chance labels fill little."""
    import pandas as pd

    spans = pd.Series(moments).groupby(series).agg(["min", "max"])
    return (
        len(series) / int((spans["max"] - spans["min"] + 1).sum()) if len(series) >= 2 * len(spans) else 0.0
    )


def _candidates(table: "Table", spare: Collection[str]) -> dict[str, tuple[Ints, bool]]:
    """Codes for each column that could be a label, and whether it looks like one. The likeliest come first."""
    import pandas as pd

    found = {}
    for column in table.columns:
        if column in spare or table.kind(column) == "time":
            continue
        likely = table.kind(column) == "text" or bool(_ID_WORDS & set(words_of(column)))
        if table.kind(column) == "text":
            codes, distinct = as_text(table.raw(column)).factorize()
        elif not ((values := numbers_or_nan(table, column))[:SAMPLE_ROWS] % 1 > 0).any():
            codes, distinct = pd.factorize(values, use_na_sentinel=False)
        else:
            continue
        if 1 < len(distinct) <= len(table) // 2:
            found[column] = codes, likely
    return dict(sorted(found.items(), key=lambda each: not each[1][1])[:MAX_CANDIDATES])


def find(table: "Table", instants: Ints, spare: Collection[str]) -> list[str]:
    """The fewest columns under which timestamps stop repeating. None, if they do not repeat or nothing helps."""
    _, moments, counts = np.unique(instants, return_inverse=True, return_counts=True)
    repeats = len(instants) - len(counts)
    if not repeats:
        return []
    candidates = _candidates(table, spare)
    busiest = np.argsort(-counts, kind="stable")[: max(1, SAMPLE_ROWS // counts.max())]
    sample = np.flatnonzero(np.isin(moments, busiest))
    for size in range(1, MAX_COLUMNS + 1):
        scores = {}
        for names in combinations(candidates, size):
            columns, likely = zip(*(candidates[name] for name in names), strict=True)
            if _repeats(_joined([codes[sample] for codes in columns]), moments[sample]) > 0.2 * len(sample):
                continue
            series = _joined(list(columns))
            density = _density(series, moments)
            needed = 0.2 if all(likely) and repeats > 0.3 * len(instants) else 0.9
            if density >= needed and (left := _repeats(series, moments)) <= LEFT_OVER * repeats:
                scores[names] = (-left, round(density, 2), all(likely))
        if scores:
            return list(max(scores, key=scores.__getitem__))
    return []
