"""Frequencies, gaps, zones and many series."""

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

from recurra.data.timeline import TimeConfig
from recurra.errors import InputError

SEASONS = {
    "50ms": None, "s": 3600, "15min": 96, "h": 24, "6h": 4, "D": 7, "B": 5, "3D": None, "W-SUN": 52,
    "2W-FRI": 26, "28D": 13, "30D": None, "SMS": 24, "SME": 24, "MS": 12, "ME": 12, "BME": 12, "BMS": 12,
    "QS": 4, "QE": 4, "QS-FEB": 4, "6MS": 2, "YS": None, "YE-JUN": None, "bh": 8,
}  # fmt: skip
DAYS = pd.date_range("2021-01-04", periods=60)


@pytest.mark.parametrize("frequency", SEASONS)
def test_gaps_and_the_future_follow_the_frequency_in_any_order_of_rows(frequency, lay, timeline):
    times = pd.date_range("1970-01-07", periods=160, freq=frequency)
    kept = np.random.default_rng(0).permutation(np.delete(np.arange(140), [5, 40, 41, 42]))
    layout = lay(times[kept])
    assert timeline(layout, 20) == list(times)
    assert layout.rows[kept].tolist() == list(range(136))
    assert np.flatnonzero(np.isnan(layout.take(kept))).tolist() == [5, 40, 41, 42]
    assert layout.season == SEASONS[frequency]
    assert "sorted" in layout.notes[-2] and "No row for 4 steps, in 2 gaps" in layout.notes[-1]
    assert timeline(lay(times[137:140], after=layout), 20)[-1] == times[-1]


@pytest.mark.parametrize("day", [15, 28, 30])
def test_a_day_of_the_month_is_kept(day, lay, timeline):
    months = [pd.Timestamp(2019, 1, day) + pd.DateOffset(months=count) for count in range(30)]
    assert timeline(lay(months[:26]), 4) == months


def test_weekends_are_skipped_and_holidays_are_gaps(lay, timeline):
    days = pd.bdate_range("2020-11-02", "2021-01-29")
    layout = lay(days.drop(["2020-11-26", "2020-12-25", "2021-01-01"]))
    assert timeline(layout, 1) == [*days, pd.Timestamp("2021-02-01")]
    assert (layout.rows < 0).sum() == 3
    assert "Mon Tue Wed Thu Fri only" in layout.notes[0] and "future skips" in layout.notes[1]


def test_a_rare_saturday_is_kept_but_not_forecast(lay, timeline):
    days = pd.bdate_range("2021-01-04", periods=110).union(pd.to_datetime(["2021-02-06"]))
    assert timeline(lay(days[:-10]), 10) == list(days)


@pytest.mark.parametrize("mask", ["Mon Wed Fri", "Mon Thu", "Sun Mon Tue Wed Thu", "Tue Wed Thu Fri Sat Sun"])
def test_other_working_weeks(mask, lay, timeline):
    days = pd.bdate_range("2021-01-04", periods=50, freq="C", weekmask=mask)
    assert timeline(lay(days[:-7]), 7) == list(days)


def test_a_daily_frequency_makes_weekends_gaps(lay):
    assert lay(pd.bdate_range("2021-01-04", periods=20), frequency="daily").lengths.tolist() == [26]


@pytest.mark.parametrize(("frequency", "count", "share"), [("D", 40, 0.7), ("h", 500, 0.9), ("D", 700, 0.2)])
def test_chance_gaps_are_not_taken_for_a_pattern(frequency, count, share, lay, timeline):
    times = pd.date_range("2021-01-04", periods=count, freq=frequency)
    for seed in range(5):
        kept = times[np.random.default_rng(seed).random(count) < share]
        assert timeline(lay(kept)) == list(pd.date_range(kept[0], kept[-1], freq=frequency))


@pytest.mark.parametrize(("frequency", "seconds"), [("min", 2), ("10min", 100), ("h", 1), ("D", 7200)])
def test_jittered_times_snap_to_the_grid(frequency, seconds, lay, timeline):
    times = pd.date_range("2021-01-04", periods=100, freq=frequency)
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-seconds, seconds + 1, 100), unit="s")
    layout = lay((times + jitter)[:-3].delete(30))
    assert timeline(layout, 3) == list(times)
    assert "nearest step" in layout.notes[1]


def test_a_drifting_logger_has_no_gaps(lay):
    seconds = np.random.default_rng(0).uniform(60, 61, 400).cumsum()
    layout = lay(pd.Timestamp("2021-01-04") + pd.to_timedelta(seconds.round(), unit="s"))
    assert layout.rows.tolist() == list(range(400))


def test_one_reading_a_day_at_any_hour(lay, timeline):
    hours = pd.to_timedelta(np.random.default_rng(0).integers(360, 1380, 60), unit="min")
    assert timeline(lay(DAYS + hours)) == list(DAYS)


def test_a_row_off_the_grid_is_named_and_can_be_gathered(lay):
    times = pd.date_range("2021-01-04", periods=48, freq="h").insert(11, pd.Timestamp("2021-01-04 10:30"))
    with pytest.raises(InputError, match=r'10:30:00" \(t.csv, line 13\).*data\.frequency.*data\.repeats'):
        lay(times)
    assert lay(times, frequency="D", repeats="sum").take(np.ones(49)).tolist() == [25, 24]


def test_days_gather_into_weeks_and_months(lay, timeline):
    assert timeline(lay(DAYS[2:], frequency="weekly", repeats="sum")) == list(DAYS[::7])
    assert lay(DAYS, frequency="monthly", repeats="sum").take(np.ones(60)).tolist() == [28, 28, 4]


def test_far_apart_stretches_make_no_huge_grid(lay):
    times = [
        *pd.date_range("2021-01-04", periods=30, freq="s"),
        *pd.date_range("2201-01-04", periods=30, freq="s"),
    ]
    with pytest.raises(InputError, match=r"line 3[12]"):
        lay(times)


@pytest.mark.parametrize("zone", ["Europe/Rome", "Europe/London", "America/Chicago", "Australia/Sydney"])
@pytest.mark.parametrize("naive", [False, True])
@pytest.mark.parametrize("newest_first", [False, True])
def test_hours_run_on_through_daylight_saving(zone, naive, newest_first, lay):
    times = pd.date_range("2021-03-01", "2022-04-10", freq="h", tz=zone)
    times, count = times.tz_localize(None) if naive else times, 6500
    order = slice(None, None, -1 if newest_first else 1)
    layout = lay(times[:count][order])
    assert layout.rows.tolist() == list(range(count))[order]
    assert layout.times(0, range(len(times))).astype(str).equals(times.astype(str))
    assert "daylight saving" in layout.notes[1]


def test_hours_labelled_by_their_end_repeat_two_o_clock(lay):
    starts = pd.date_range("2021-11-01", periods=300, freq="h", tz="America/New_York").tz_localize(None)
    assert lay(starts + pd.Timedelta(hours=1)).rows.tolist() == list(range(300))


def test_a_doubled_hour_on_another_night_is_a_repeat(lay):
    times = pd.date_range("2021-10-20", periods=100, freq="h")
    with pytest.raises(InputError, match="repeats the time"):
        lay(times.insert(26, times[26]))


@pytest.mark.parametrize("frequency", ["D", "6h", "MS", "bh"])
def test_longer_steps_and_opening_hours_keep_their_time_of_day(frequency, lay, timeline):
    times = pd.date_range("2021-03-01", periods=300, freq=frequency)[: 100 if frequency == "MS" else None]
    times = times.tz_localize("America/New_York")
    assert list(map(str, timeline(lay(times[:-5]), 5))) == list(map(str, times))


def test_a_named_zone_gives_utc_times_their_local_calendar(lay):
    times = pd.date_range("2021-03-20", periods=400, freq="h", tz="UTC")
    zoned = lay(times.strftime("%Y-%m-%dT%H:%M:%SZ"), timezone="Europe/Rome")
    local = lay(times.tz_convert("Europe/Rome").tz_localize(None))
    assert np.array_equal(zoned.calendar(0, range(450)), local.calendar(0, range(450)))


def test_calendar_features_suit_the_frequency_and_the_span(lay):
    def features(frequency, count):
        return lay(pd.date_range("2021-01-04", periods=count, freq=frequency)).calendar(0, [range(count + 9)])

    hourly, monthly = features("h", 400)[0], features("MS", 30)[0]
    assert (hourly.dtype, hourly.shape, monthly.shape) == (np.float32, (409, 11), (39, 4))
    assert np.array_equal(hourly[:-168], hourly[168:]) and len(np.unique(hourly, axis=0)) == 168
    assert np.allclose(monthly[:-12], monthly[12:]) and len(np.unique(monthly.round(3), axis=0)) == 12
    assert features("YS", 20).shape == (1, 29, 0)


def panel(**labels):
    frame = pd.MultiIndex.from_product([*labels.values(), DAYS], names=[*labels, "date"]).to_frame(
        index=False
    )
    random = np.random.default_rng(0)
    frame.insert(0, "weather", random.choice(["sun", "rain", "snow", "fog"], len(frame)))
    frame.insert(0, "visitors", random.integers(0, 25, len(frame)))
    return frame.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({"city": ["Pisa", "Lucca"]}, ["Lucca", "Pisa"]),
        ({"branch": [10, 9, 2]}, ["2", "9", "10"]),
        ({"store": [1, 2], "item": ["a", "b"]}, ["1 / a", "1 / b", "2 / a", "2 / b"]),
    ],
)
def test_series_are_told_apart(labels, names, lay):
    layout = lay(panel(**labels))
    assert (layout.series_columns, layout.names) == (list(labels), names)
    assert layout.lengths.tolist() == [60] * len(names)


def test_series_keep_their_own_span_and_phase(lay, timeline):
    mondays, fridays = (pd.date_range(start, periods=20, freq="7D") for start in ("2021-01-04", "2021-02-05"))
    layout = lay({"id": ["a"] * 18 + ["b"] * 12, "date": [*mondays[:18], *fridays[:12]]})
    assert (timeline(layout, 2, 0), timeline(layout, 8, 1)) == (list(mondays), list(fridays))


def test_a_weekly_series_among_daily_ones_is_refused(lay):
    with pytest.raises(InputError, match="series b has a row every 7 steps"):
        lay({"id": ["a"] * 60 + ["b"] * 9, "date": [*DAYS, *DAYS[::7]]})


def test_a_doubled_row_is_refused_with_both_lines_though_a_word_differs(lay):
    frame = {"date": DAYS.insert(8, DAYS[8]), "weather": ["sun", "rain"] * 30 + ["sun"]}
    with pytest.raises(InputError, match=r"line 11\) repeats .*line 10\).*data\.series.*data\.repeats"):
        lay(frame)


def test_a_doubled_row_among_many_series_is_named(lay):
    frame = panel(city=["Pisa", "Lucca"])
    with pytest.raises(InputError, match=r"line 122\) repeats .*line 2\) in one city"):
        lay(pd.concat([frame, frame[:1].assign(weather="hail")]))


@pytest.mark.parametrize(
    ("rule", "value"), [("sum", 7), ("mean", 3.5), ("first", 5), ("last", 2), ("max", 5)]
)
def test_repeats_are_combined_as_asked(rule, value, lay):
    layout = lay(DAYS[[0, 1, 1, 2, 3, 3, 5]], repeats=rule)
    taken = layout.take(np.array([1, 5, 2, 3, np.nan, np.nan, 4]))
    np.testing.assert_array_equal(taken, [1, value, 3, np.nan, np.nan, 4])
    assert any(f"combined by {rule}" in note for note in layout.notes)


def test_a_later_file_at_another_frequency_is_refused(lay):
    daily = lay(DAYS)
    for times in (DAYS[::7], pd.date_range("2022-01-01", periods=50, freq="h"), range(1, 20)):
        with pytest.raises(InputError, match="training file"):
            lay(times, after=daily)


@pytest.mark.parametrize("keys", [{"frequency": "often"}, {"frequency": "0h"}, {"timezone": "Mars/Olympus"}])
def test_bad_keys_are_refused(keys):
    with pytest.raises(ValidationError, match="is not a"):
        TimeConfig(**keys)


def test_loggers_that_never_fire_together_are_told_apart(lay):
    random, minutes = np.random.default_rng(0), pd.date_range("2021-01-04", periods=50, freq="10min")
    lags = {"attic": 0, "cellar": 130, "hall": 420}
    times = [minutes + pd.to_timedelta(lag + random.integers(0, 9, 50), unit="s") for lag in lags.values()]
    layout = lay({"room": np.repeat(list(lags), 50), "date": np.concatenate(times)})
    assert (layout.names, layout.rows.tolist()) == (list(lags), list(range(150)))


@pytest.mark.parametrize("mask", ["Mon Thu", "Mon Tue Wed Thu Fri", "Mon Tue Wed Thu Fri Sat Sun"])
def test_names_of_weekdays_are_not_series(mask, lay):
    days = pd.bdate_range("2021-01-04", periods=70, freq="C", weekmask=mask)
    assert lay({"date": days, "name": days.day_name(), "day no": days.day_of_week}).names == [""]


def test_many_series_of_a_few_days_show_no_working_week(lay, timeline):
    layout = lay({"id": np.repeat(range(9), 5), "date": np.tile(DAYS[5:10], 9)})
    assert timeline(layout, 3) == list(DAYS[5:13])


@pytest.mark.parametrize("jitter", [0, 20])
def test_several_loggers_through_the_hour_that_comes_twice(jitter, lay):
    times = pd.date_range("2021-10-30", periods=300, freq="10min", tz="Europe/Rome").repeat(2)
    times += pd.to_timedelta(np.random.default_rng(0).integers(0, jitter + 1, 600), unit="s")
    layout = lay({"date": times.tz_localize(None), "room": ["attic", "hall"] * 300})
    assert layout.rows.tolist() == [*range(0, 600, 2), *range(1, 600, 2)]


@pytest.mark.parametrize(("day", "shift"), [("MON", 1), ("TUE", -1)])
def test_a_week_moved_by_a_holiday_leaves_the_weekday_alone(day, shift, lay, timeline):
    weeks = list(pd.date_range("2021-01-01", periods=43, freq=f"W-{day}"))
    written = [*weeks[:9], weeks[9] + pd.Timedelta(days=shift), *weeks[10:40]]
    assert timeline(lay(written), 3)[10:] == weeks[10:]


@pytest.mark.parametrize("order", ["by the clock", "by the clock, falling", "shuffled"])
def test_the_hour_that_comes_twice_in_any_order_of_rows(order, lay):
    times = pd.date_range("2021-10-30", periods=300, freq="15min", tz="Europe/Rome").tz_localize(None)
    written = times.sort_values(ascending=order == "by the clock")
    layout = lay(np.random.default_rng(0).permutation(written) if order == "shuffled" else written)
    assert layout.times(0, range(layout.lengths[0])).tolist() == times.tolist() and (layout.rows >= 0).all()


@pytest.mark.parametrize(
    "ids", [[871600000000000011, 871600000000000012], [10**22, 10**22 + 1], ["1-01", "1-02"]]
)
def test_ids_are_neither_rounded_nor_read_as_times(ids, lay):
    layout = lay({"meter": [each for each in ids for _ in range(9)], "time": [*range(9)] * 2}, repeats="sum")
    assert (layout.names, layout.time_columns) == (list(map(str, ids)), ["time"])
