"""Which columns hold the time, and the time of every row."""

import re
from collections.abc import Collection
from datetime import UTC
from typing import TYPE_CHECKING

import numpy as np

from recurra.data.timeline import days, spellings
from recurra.data.timeline.config import TimeConfig
from recurra.data.timeline.ticks import DAY, HOUR, MINUTE, NO_TIME, SECOND, Stamps, Units, as_ticks
from recurra.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from recurra.data.tables import Table

SAMPLE = 40
EXCEL_EPOCH = -25569 * DAY

_PARTS = {
    "year": "year yr yyyy yy jahr annee année ano año anno",
    "quarter": "quarter qtr quartal",
    "month": "month mon mo mth monat mois mes mese",
    "week": "week wk weekofyear isoweek woche kw",
    "day": "day dd dy dayofmonth tag jour dia día giorno",
    "day of year": "doy dayofyear yday",
    "hour": "hour hr hh hourofday hourending stunde heure hora",
    "minute": "minute minutes",
    "second": "second seconds",
}
_PART_OF = {name: part for part, names in _PARTS.items() for name in names.split()}
_DAY_PARTS = [
    ("year", "month", "day"), ("year", "day of year"), ("year", "month"), ("year", "week"), ("year", "quarter"),
]  # fmt: skip
_CLOCK_PARTS = {"hour": (HOUR, 24), "minute": (MINUTE, 59), "second": (SECOND, 60)}
_DATE_NAME = re.compile(r"date|date?time|time ?stamp|ds|datum|fecha|time|zeit|dt|ts")
_DATE_WORDS = {
    "date",
    "datetime",
    "timestamp",
    "datum",
    "fecha",
    "epoch",
    "unix",
    "yyyymm",
    "yyyymmdd",
    "yearmonth",
}
_STEP_NAME = re.compile(
    r"(time|t|step|time ?step|cycles?|period|tick|frame|elapsed( time)?|years?|quarter|months?|weeks?|days?|hours?"
    r"|minutes?|seconds?)( (idx|index|id|no|nr|num|number|s|sec|seconds|ms|min|h|days|cycles))?"
)


def words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _part(name: str) -> str | None:
    return _PART_OF.get("".join(words_of(name)))


def _named_like_dates(name: str) -> bool:
    words = words_of(name)
    return bool(_DATE_NAME.fullmatch(" ".join(words)) or _DATE_WORDS & {*words, "".join(words)})


def numbers_or_nan(table: "Table", column: str) -> np.ndarray:
    """A stray word is an error only in a column that is used, and this one may not be."""
    try:
        return table.numbers(column)
    except InputError:
        return np.full(len(table), np.nan)


def _sample(table: "Table", column: str) -> "pd.Series":
    return table.raw(column).iloc[:: max(1, len(table) // SAMPLE)].dropna()


def _holds_clocks(table: "Table", column: str) -> bool:
    sample = _sample(table, column)
    return table.kind(column) != "number" and len(sample) > 0 and spellings.look_like_clocks(sample)


def _holds_dates(table: "Table", column: str) -> bool:
    kind = table.kind(column)
    if kind == "number":
        values = numbers_or_nan(table, column)[:: max(1, len(table) // SAMPLE)]
        named = _named_like_dates(column) or _STEP_NAME.fullmatch(" ".join(words_of(column)))
        if not (named or column == table.columns[0]):
            return False
        if not (values % 1 == 0).all():  # 2020.10 may be October, but 2020.25 is no month.
            return bool(
                named
                and spellings.as_text(_sample(table, column)).str.fullmatch(r"\d{4}\.(0[1-9]|1[0-2])").all()
            )
        if not (values >= 1e5).all():
            return False
    sample = _sample(table, column)
    if (
        not len(sample)
        or (spellings.as_text(sample).str.contains(r"^\d\d?:").mean() > 0.5
        and _holds_clocks(table, column))
    ):
        return False
    if kind == "time":
        return True
    if kind == "number":
        return spellings.as_text(sample).str.len().nunique() == 1 and spellings.look_like_dates(sample, 0.9)
    return spellings.look_like_dates(sample, 0.5)


def find(table: "Table", spare: Collection[str]) -> tuple[list[str], list[str]]:
    """The columns that hold the time, none if the rows have only their order, and the dates passed over."""
    free = [column for column in table.columns if column not in spare]
    parts = {_part(column): column for column in reversed(free) if table.kind(column) != "time"}
    dated = [column for column in free if _holds_dates(table, column)]
    if "year" in parts:
        dated = [column for column in dated if table.kind(column) != "number" or _named_like_dates(column)]
    if dated:
        if len(dated) > 1:
            dated.sort(key=lambda column: (not _named_like_dates(column), -table.raw(column).nunique()))
        timed = spellings.as_text(_sample(table, dated[0])).str.contains(r"\d:[0-5][1-9]|[1-9]0?:\d").any()
        clock = [] if timed else _clock_columns(table, [c for c in free if c != dated[0]], parts)
        return [dated[0], *clock], [column for column in dated[1:] if column not in clock]
    if day := _day_columns(table, parts):
        return [*day, *_clock_columns(table, free, parts)], []
    named = [column for column in free if _named_like_dates(column)]
    stepped = [column for column in free if _STEP_NAME.fullmatch(" ".join(words_of(column)))]
    counting = [column for column in free[:1] if len(table.columns) > 1 and _counts_rows(table, column)]
    candidates = [*named, *(column for column in stepped if table.kind(column) == "number"), *counting]
    return candidates[:1], []


def _day_columns(table: "Table", parts: dict[str | None, str]) -> list[str]:
    """Year, month and day, or the like. A column of weekdays is no day of the month."""
    usable = {part: name for part, name in parts.items() if part != "day" or table.kind(name) == "number"}
    return next(([usable[part] for part in each] for each in _DAY_PARTS if set(each) <= set(usable)), [])


def _clock_columns(table: "Table", free: list[str], parts: dict[str | None, str]) -> list[str]:
    """What gives the time of day beside a date."""
    for column in free:
        named = _part(column) == "hour" or {"time", "zeit", "uhrzeit"} & set(words_of(column)[:1])
        if named and _holds_clocks(table, column):
            return [column]
    numbers = []
    for part in _CLOCK_PARTS:
        if part not in parts or table.kind(parts[part]) != "number":
            break
        numbers.append(parts[part])
    return numbers


def _counts_rows(table: "Table", column: str) -> bool:
    if table.kind(column) != "number" or len(table) < 3:
        return False
    strides = np.diff(np.sort(numbers_or_nan(table, column)))
    return bool((strides > 0).all() and np.isclose(strides, np.median(strides)).mean() > 0.9)


def read(table: "Table", columns: list[str], config: TimeConfig, known: str | None) -> Stamps:
    """`known` is the format of the days in the training file."""
    parts = {_part(column): column for column in columns}
    day = _day_columns(table, parts)
    if day:
        stamps = _from_parts(table, day)
    else:
        day = [next((c for c in columns[:-1] if not _holds_clocks(table, c)), columns[-1])]
        stamps = _from_column(table, day[0], config, known)
    for column in columns:
        if column not in day:
            if not stamps.units.dated:
                raise InputError(
                    f"{table.origin}: {' and '.join(columns)} do not make a date. Check data.time."
                )
            _add_clock(stamps, table, column)
    return stamps


def citing(table: "Table", *columns: str) -> spellings.Cite:
    def cite(row: int) -> str:
        text = " ".join(spellings.as_text(table.raw(column).iloc[[row]])[0] for column in columns)
        return f'"{text}" ({table.place(row)})' if columns else table.place(row)

    return cite


def _require_all(table: "Table", column: str, missing: np.ndarray) -> None:
    if missing.any():
        raise InputError(
            f"{table.place(int(missing.argmax()))}: {column} is empty, so the row has no time. "
            "Fill it in or remove the row."
        )


def _from_column(table: "Table", column: str, config: TimeConfig, known: str | None) -> Stamps:
    import pandas as pd

    raw, cite = table.raw(column), citing(table, column)
    if table.kind(column) == "number":
        values = table.numbers(column)
        _require_all(table, column, ~np.isfinite(values))
        if not config.date_format and not _holds_dates(table, column):
            return _from_numbers(values, column)
    elif pd.api.types.is_datetime64_any_dtype(raw):
        _require_all(table, column, raw.isna().to_numpy())
        dates = pd.DatetimeIndex(raw)
        wall = as_ticks(dates.tz_localize(None))
        offsets = None if dates.tz is None else wall - as_ticks(dates.tz_convert(None))
        return Stamps(wall, offsets=offsets, zone=dates.tz)
    text = spellings.as_text(raw)
    _require_all(table, column, (text == "").to_numpy(bool))
    if not config.date_format and not _holds_dates(table, column) and _holds_clocks(table, column):
        return _from_clocks(text, cite)
    return spellings.read_text(text, cite, config, known)


def _from_numbers(values: np.ndarray, column: str) -> Stamps:
    low, high = values.min(), values.max()
    for ticks, name in (
        (SECOND, "seconds"),
        (1000, "milliseconds"),
        (1, "microseconds"),
        (1e-3, "nanoseconds"),
    ):
        if low * ticks >= 1e8 * SECOND and high * ticks < 1e10 * SECOND:
            times = np.rint(values * ticks).astype(np.int64)
            note = f"{column} is read as Unix time in {name}."
            return Stamps(times, Units("unix", ticks), np.zeros_like(times), UTC, notes=[note])
    if "date" in words_of(column) and low > 10_000 and high < 80_000:
        times = EXCEL_EPOCH + np.rint(values * (DAY / SECOND)).astype(np.int64) * SECOND
        return Stamps(times, notes=[f"{column} is read as a spreadsheet's day numbers."])
    scale = 1 if (values % 1 == 0).all() else 10**6 if np.ptp(values) > 1e-3 * len(values) else 10**9
    if max(-low, high) * scale >= 2**62:
        raise InputError(f"{column} holds numbers too large for times. Name the time's column in data.time.")
    return Stamps(np.rint(values * scale).astype(np.int64), Units("number", scale))


def _from_clocks(text: "pd.Series", cite: spellings.Cite) -> Stamps:
    stamps = spellings.add_clocks(Stamps(np.zeros(len(text), np.int64), Units("clock")), text, cite)
    if (wraps := np.abs(np.diff(stamps.ticks)) > 23 * HOUR).any():
        raise InputError(
            f"{cite(int(wraps.argmax()) + 1)} seems to be on another day, but no column gives the date. "
            "Name one in data.time, or set data.time=none to take the rows in order."
        )
    return Stamps(stamps.ticks, stamps.units)


def _from_parts(table: "Table", columns: list[str]) -> Stamps:
    import pandas as pd

    groups = pd.DataFrame({column: table.raw(column) for column in columns})
    codes = groups.groupby(columns, sort=False, dropna=False).ngroup().to_numpy()
    firsts = np.unique(codes, return_index=True)[1]
    texts, patterns = [], []
    for column in columns:
        part = _part(column)
        text = spellings.as_text(groups[column].iloc[firsts]).str.replace(r"\.0$", "", regex=True)
        if part == "quarter":
            text = "q" + text.str.replace(r"\D", "", regex=True)
        words = days.plain(spellings.as_index(text))
        if part == "week":
            words = words.str.lstrip("w ")
        texts.append(words)
        named, short = words.str.match("[a-z]").any(), words.str.len().max() <= 2
        year = "%G" if _part(columns[1]) == "week" else "%y" if short else "%Y"
        month = "%b" if named else "%m"
        patterns.append({"year": year, "week": "%V", "day": "%d", "day of year": "%j"}.get(str(part), month))
    counted_years = patterns[0] == "%y" and (texts[0] == "1").any() and len(columns) == 2
    if patterns[0] == "%y":
        texts[0] = texts[0].str.zfill(2)
    joined = texts[0]
    for words in texts[1:]:
        joined = joined + " " + words
    ticks = days.parse(joined, " ".join(patterns))
    if (stray := ticks == NO_TIME).any():
        raise InputError(
            f"{citing(table, *columns)(int(firsts[stray.argmax()]))} is not a date in {', '.join(columns)}. "
            "Correct it, or name other columns in data.time."
        )
    return Stamps(ticks[codes], Units("counted years" if counted_years else "date"))


def _add_clock(stamps: Stamps, table: "Table", column: str) -> None:
    cite = citing(table, column)
    if table.kind(column) != "number":
        spellings.add_clocks(stamps, spellings.as_text(table.raw(column)), cite)
        return
    ticks, limit = _CLOCK_PARTS.get(str(_part(column)), _CLOCK_PARTS["hour"])
    values = table.numbers(column)
    _require_all(table, column, np.isnan(values))
    if ticks == HOUR and np.median(values) >= 100:  # 1830 is half past six.
        values = values // 100 + values % 100 / 60
    if (stray := (values < 0) | (values > limit)).any():
        raise InputError(
            f"{cite(int(stray.argmax()))} in {column} is no time of day. Correct it, or set data.time."
        )
    stamps.ticks = stamps.ticks + np.rint(values * ticks).astype(np.int64)
