"""Spellings of times, and the columns that hold them."""

import pandas as pd
import pytest

from recurra.data.tables import read_table
from recurra.data.timeline import TimeConfig, lay_out
from recurra.errors import InputError

DAYS = pd.date_range("2016-09-05", periods=153)
HOURS = pd.date_range("2016-09-29", periods=103, freq="h")
MONTHS = pd.date_range("2019-03-01", periods=33, freq="MS")
QUARTERS = pd.date_range("2015-04-01", periods=23, freq="QS")
WEEKS = pd.date_range("2019-11-04", periods=83, freq="W-MON")
GERMAN = ["Januar", "Februar", "März", "April", "Mai", "Juni", "Juli", "Aug.", "Sept.", "Okt", "Nov", "Dez"]

SPELLINGS = [
    *(
        (DAYS, form)
        for form in ["{0:%Y-%m-%d}", "{0:%Y/%m/%d}", "{0:%d.%m.%Y}", "{0:%d.%m.%y}", "{0:%Y%m%d}"]
    ),
    *((DAYS, form) for form in ["{0.day}/{0.month}/{0.year}", "{0.month}/{0.day}/{0:%y}", "{0:%y-%m-%d}"]),
    *(
        (DAYS, form)
        for form in ["{0:%b} {0.day}, {0.year}", "{0:%d-%b-%y}", "{0:%d%b%Y}", "{0:%A, %d %B %Y}"]
    ),
    *((DAYS, form) for form in ["{0:%B} {0.day}th {0.year}", "{0.year}年{0.month}月{0.day}日", "{0:%d%m%Y}"]),
    *(
        (HOURS, form)
        for form in ["{0:%Y-%m-%dT%H:%M:%S}", "{0:%Y-%m-%d %H:%M:%S.%f}", "{0:%d/%m/%Y %H.%M.%S}"]
    ),
    *((HOURS, form) for form in ["{0:%m/%d/%Y %I:%M %p}", "{0:%b %d, %Y, %I:%M:%S%p}", "{0:%d %b %Y %I %p}"]),
    *(
        (HOURS, form)
        for form in ["{0:%a %b %d %H:%M:%S %Y}", "{0:%H:%M %d.%m.%Y}", "{0:%d.%m.%y} {0.hour}:00"]
    ),
    *((HOURS, form) for form in ["{0:%Y%m%d%H}", "{0:%Y%m%d%H%M}", "{0:%Y%m%dT%H%M%S}", "{0:%Y-%m-%d %H}"]),
    *(
        (MONTHS, form)
        for form in ["{0:%Y-%m}", "{0:%b-%y}", "{0:%B %Y}", "{0:%Y%m}", "{0:%Y.%m}", "{0:%m/%Y}"]
    ),
    *((MONTHS, form) for form in ["{0:%YM%m}", "{0:%Y %b}", "{0:%y-%m}", "{0:%m/%y}", "{0:%d/%m/%Y}"]),
    *((QUARTERS, form) for form in ["{0.year}Q{0.quarter}", "Q{0.quarter} {0.year}", "{0.quarter}Q{0:%y}"]),
    *((WEEKS, form) for form in ["{0:%G-W%V}", "{0:%GW%V}", "{0:%G-W%V-%u}", "{0:%G%V}", "{0:%G-%V}"]),
]


@pytest.mark.parametrize(("times", "form"), SPELLINGS, ids=[form for _, form in SPELLINGS])
def test_a_spelling_gives_the_same_times_and_future(times, form, lay, timeline):
    layout = lay({"when": [form.format(time) for time in times[:-3]]})
    assert timeline(layout, 3) == list(times)


def test_month_names_in_another_language(lay, timeline):
    assert timeline(lay([f"{day.day}. {GERMAN[day.month - 1]} {day.year}" for day in MONTHS])) == list(MONTHS)


def test_midnight_may_lack_its_time(lay, timeline):
    written = [f"{time:%d/%m/%Y %H:%M}".removesuffix(" 00:00") for time in HOURS]
    assert timeline(lay(written)) == list(HOURS)


@pytest.mark.parametrize("first", [1949, 1962, 1995])
def test_two_digit_years_run_on_without_a_break(first, lay, timeline):
    months = pd.date_range(f"{first}-01", periods=144, freq="MS")
    assert timeline(lay(months.strftime("%b-%y"))) == list(months)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("year", range(1990, 2020)),
        ("t", range(0, 150, 5)),
        ("No", range(1, 31)),
        ("Time (s)", [step / 10 for step in range(30)]),
        ("timestamp", range(1_600_000_000, 1_600_000_000 + 30 * 60, 60)),
        ("logged", range(1_600_000_000_000, 1_600_000_000_000 + 30 * 250, 250)),
        ("Month", [f"{1 + month // 12}-{1 + month % 12:02}" for month in range(38)]),
        ("Month", [f"{1 + month // 12}-{1 + month % 12:02}" for month in range(150)]),
        ("time", [f"{hour:02}:{minute}0:00" for hour in (9, 10, 11) for minute in range(6)]),
    ],
)
def test_times_come_back_in_the_units_of_the_file(name, values, lay, timeline):
    layout = lay({name: values[:-2]})
    assert layout.time_columns == [name]
    assert [repr(time) for time in timeline(layout, 2)] == [repr(value) for value in values]


@pytest.mark.parametrize(
    ("times", "columns"),
    [
        (HOURS, {"Year": "{0.year}", "Month": "{0.month}", "Day": "{0.day}", "Hour": "{0.hour}"}),
        (HOURS, {"Time": "{0:%H.%M.%S}", "Date": "{0:%d/%m/%Y}"}),
        (HOURS, {"Date": "{0:%m/%d/%Y}", "Time": "{0:%I:%M %p}"}),
        (HOURS, {"Date": "{0:%Y-%m-%d} 00:00:00", "Time": "{0:%H:%M}"}),
        (HOURS, {"date": "{0:%Y%m%d}", "time": "{0:%H%M}"}),
        (HOURS, {"dteday": "{0:%Y-%m-%d}", "yr": "0", "hr": "{0.hour}"}),
        (HOURS, {"stamp": "{0:%Y-%m-%d %H:%M}", "year": "{0.year}", "hour": "{0.hour}"}),
        (DAYS, {"day": "{0.day}", "month": "{0:%B}", "year": "{0.year}"}),
        (DAYS, {"YEAR": "{0.year}", "DOY": "{0.day_of_year}"}),
        (DAYS, {"opened": "2001-02-03", "sold": "{0:%Y-%m-%d}"}),
        (MONTHS, {"year": "{0.year}", "quarter": "{0.quarter}", "month": "{0:%b}"}),
        (QUARTERS, {"Year": "{0.year}", "Quarter": "Q{0.quarter}"}),
        (WEEKS, {"year": "{0:%G}", "week": "{0:%V}"}),
    ],
)
def test_times_are_found_among_the_columns(times, columns, lay, timeline):
    layout = lay({name: [form.format(time) for time in times[:-2]] for name, form in columns.items()})
    assert timeline(layout, 2) == list(times)


def test_a_workbook_s_typed_dates_and_times(tmp_path, timeline):
    pd.DataFrame({"Date": HOURS.date, "Time": HOURS.time, "y": 1.5}).to_excel(
        tmp_path / "t.xlsx", index=False
    )
    assert timeline(lay_out(read_table(tmp_path / "t.xlsx"), TimeConfig())) == list(HOURS)


@pytest.mark.parametrize(
    "index", [HOURS, HOURS.tz_localize("Asia/Kolkata"), pd.timedelta_range(0, periods=30, freq="20ms")]
)
def test_a_frame_s_index(index, timeline):
    layout = lay_out(read_table(pd.DataFrame({"y": 1.5}, index[:-2])), TimeConfig())
    assert list(map(str, timeline(layout, 2))) == list(map(str, index))


def test_a_spreadsheet_s_day_numbers(lay, timeline):
    assert timeline(lay(range(43831, 43851))) == list(pd.date_range("2020-01-01", periods=20))


def test_without_a_time_the_rows_keep_their_order(lay, timeline):
    layout = lay({"count": [3, 1, 2, 2, 0, 1], "size": ["1-2", "3-4", "1-2", "5-6", "1-2", "3-4"]})
    assert (layout.rows.tolist(), timeline(layout, 1)) == ([0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5, 6, 7])
    assert "taken in order" in layout.notes[0]


def test_one_day_over_twelve_settles_the_whole_column(lay, timeline):
    layout = lay([f"{day}/9/2016" for day in (*range(1, 13), 30)])
    assert timeline(layout)[9] == pd.Timestamp("2016-09-10")
    assert 'day first, because "30/9/2016" (t.csv, line 14)' in layout.notes[1]


def test_regular_spacing_settles_the_order_and_is_stated(lay):
    assert "month first, because only that reading" in lay(MONTHS.strftime("%m/%d/%Y")).notes[1]


@pytest.mark.parametrize("months", [[9], [1, 2, 3], range(1, 13)])
def test_true_ambiguity_is_refused_by_name(months, lay, timeline):
    written = [f"{day}/{month}/2016" for month in months for day in range(1, 13)]
    with pytest.raises(InputError, match=r"line \d.*day first or month first.*data\.day_first"):
        lay(written)
    assert timeline(lay(written, day_first=True))[1] == pd.Timestamp(2016, months[0], 2)


def test_a_short_later_file_is_read_as_the_training_file_was(lay, timeline):
    later = lay(["01/02/2017", "02/02/2017"], after=lay(DAYS.strftime("%d/%m/%Y")))
    assert timeline(later, 1) == list(pd.date_range("2017-02-01", periods=3))


def test_a_format_may_be_given(lay, timeline):
    assert timeline(lay(HOURS.strftime("%d~%Y~%m %H:%M"), date_format="%d~%Y~%m %H:%M")) == list(HOURS)
    assert timeline(lay({"x": HOURS.strftime("%j/%Y@%H")}, time="x", date_format="%j/%Y@%H")) == list(HOURS)


@pytest.mark.parametrize(
    ("form", "stray", "message"),
    [
        (
            "%d/%m/%Y",
            "12/13/2016",
            r'"12/13/2016" \(t.csv, line 52\) is month first, but "13/09/2016" .*line 10',
        ),
        ("%d/%m/%Y", "2016-10-25", r"line 52\) is not a date like the others"),
        ("%d/%m/%y", "31/02/16", r"line 52\) is not a date like the others"),
        ("%Y-%m-%d", "soon", r'"soon" \(t.csv, line 52\)'),
        ("%Y%m%d", "20161345", r'"20161345" \(t.csv, line 52\) is not a date'),
        ("%Y-%m-%d", "", "line 52: date is empty"),
        ("%Y-%m-%d %H:%M", "2016-10-25 25:00", r"line 52\) does not give a time of day"),
        ("%Y-%m-%d %H:%MZ", "2016-10-25 00:00", r"line 52\) has no time zone"),
        ("%Y-%m-%d", "2106-10-25", r"line 52\) lies far from all the other times"),
        ("%Y-%m-%d", "2006-10-25", r"line 52\) lies far from all the other times"),
    ],
)
def test_a_stray_line_is_named(form, stray, message, lay):
    written = list(DAYS.strftime(form))
    written[50] = stray
    with pytest.raises(InputError, match=message):
        lay(written)


def test_days_without_a_year_are_not_read_as_months_of_many_years(lay):
    with pytest.raises(InputError, match=r"has no year.*data\.time=none"):
        lay(pd.date_range("2021-01-01", periods=365).strftime("%b-%d"))


def test_the_hours_of_a_few_days_settle_their_order(lay, timeline):
    hours = pd.date_range("2004-03-10", periods=60, freq="h")
    assert timeline(lay(hours.strftime("%d/%m/%Y %H:%M"))) == list(hours)


def test_a_year_that_is_off_by_one_is_named_where_it_breaks_the_order(lay):
    written = list(pd.date_range("2018-01-01", "2020-12-31").strftime("%Y-%m-%d"))
    written[900] = written[900].replace("2020", "2021")
    with pytest.raises(InputError, match=r"line 902\) lies far"):
        lay(written)


def test_measurements_named_like_times_are_left_alone(lay):
    assert lay({"pay": [5, 9, 5, 7], "hours": [8, 6, 7, 9]}).time_columns == []
    assert lay({"date": DAYS[:4], "time": ["25:30", "24:10", "26:00", "23:59"]}).time_columns == ["date"]


def test_financial_years_are_not_months(lay, timeline):
    layout = lay({"year": [f"{year}-{year - 1999:02}" for year in range(2000, 2011)]})
    assert timeline(layout, 1) == list(range(2000, 2012))


def test_a_range_counts_as_its_start(lay, timeline):
    hours = [f"{each:%H:%M} - {each + pd.Timedelta(hours=1):%H:%M}" for each in HOURS]
    assert timeline(lay({"Datum": HOURS.strftime("%d.%m.%Y"), "Zeit": hours})) == list(HOURS)
    for times, form in ((HOURS, "%d.%m.%Y %H:%M"), (WEEKS, "%Y-%m-%d")):
        assert timeline(lay([f"{each:{form}} - {each + times.freq:{form}}" for each in times])) == list(times)


def test_unknown_periods_are_not_taken_newest_first(lay):
    periods = [f"FY{10 + each // 4} Q{1 + each % 4}" for each in range(20)]
    assert lay({"Period": periods}).rows.tolist() == list(range(20))
    with pytest.raises(InputError, match=r"FY14 Q4.*line 2.*newest first"):
        lay({"Period": periods[::-1]})


def test_an_empty_year_is_named(lay):
    with pytest.raises(InputError, match="line 3: year is empty"):
        lay({"year": ["2020", "", "", ""], "month": [1, 2, 3, 4]})


def test_series_that_differ_only_in_case_are_reported(lay):
    layout = lay({"date": DAYS.repeat(2), "region": ["North", "South"] * 152 + ["north", "South"]})
    assert any('"North" and "north" count as two series' in note for note in layout.notes)


def test_volumes_in_millions_are_no_dates(lay):
    volumes = [f"{1 + row % 9}.{10 + row * 7 % 89}M" for row in range(len(DAYS))]
    assert lay({"Vol.": volumes}).time_columns == []


@pytest.mark.parametrize("start", ["2013-06-02", "2015-06-07"])  # 2014 has a week 53, and 2015 has none.
@pytest.mark.parametrize(
    "columns", [{"YEAR": "{0}", "WEEK": "{1}"}, {"when": "{0}-W{1:02}"}, {"epiweek": "{0}{1:02}"}]
)
def test_epidemiological_weeks_start_on_sunday(start, columns, lay, timeline):
    sundays = pd.date_range(start, periods=100, freq="W-SUN")
    wednesdays = sundays + pd.Timedelta(days=3)
    numbers = list(zip(wednesdays.year, (wednesdays.day_of_year + 6) // 7, strict=True))
    frame = pd.DataFrame({name: [form.format(*each) for each in numbers] for name, form in columns.items()})
    layout = lay(frame)
    assert timeline(layout) == list(sundays)
    assert timeline(lay(frame[-5:], after=layout)) == list(sundays[-5:])


def test_weeks_counted_from_zero_and_weeks_that_do_not_exist(lay, timeline):
    days = pd.date_range("2021-11-07", periods=140)
    layout = lay({"year": days.year, "week": days.strftime("%U")}, repeats="sum")
    assert timeline(layout) == list(days[::7])
    with pytest.raises(InputError, match=r"line 4\) is not a week"):
        lay({"year": 2021, "week": [1, 2, 60]})


def test_mm_is_a_month_only_if_it_counts_months(lay, timeline):
    assert timeline(lay({"yyyy": MONTHS.year, "mm": MONTHS.month})) == list(MONTHS)
    assert lay({"year": range(2000, 2020), "mm": range(700, 720)}).time_columns == ["year"]
