"""Dates: their spellings, their arithmetic, and what they offer as a parent."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from test_tables import columns, errors, read

import dcgl
from dcgl.data.whole import read_whole
from dcgl.diagnostics import Log
from dcgl.model.dates import date_part
from dcgl.stats.conditional import IndependenceTests

pytestmark = pytest.mark.usefixtures("in_a_folder")
DAYS = [date(2023, 12, 25) + timedelta(days=9 * step) for step in range(30)]
TIMES = [datetime(2024, 1, 30, 0, 5) + timedelta(minutes=197 * step) for step in range(30)]


def since_1970(moments):
    return [(pd.Timestamp(moment) - pd.Timestamp(0)) / pd.Timedelta(days=1) for moment in moments]


def table(cells):
    return "day,x\n" + "".join(f'"{cell}",{row}\n' for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m/%d/%y", "%d.%m.%y",
        "%y-%m-%d", "%d-%b-%y", "%d%b%Y", "%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%Y年%m月%d日", "%Y-%m-%d 00:00:00",
        "%Y-%m-%dT00:00:00.000Z", "%m/%d/%Y 12:00:00 AM", "%Y%m%d.0", "%d%b%y:00:00:00", "%b %d, %Y 0:00 GMT+1",
    ],
)  # fmt: skip
def test_a_date_reads_the_same_however_it_is_spelt(spelling):
    assert columns(table(day.strftime(spelling) for day in DAYS), "node day")["day"] == since_1970(DAYS)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S+01:00", "%m/%d/%Y %I:%M %p", "%d%b%Y:%H:%M:%S", "%a %b %d %H:%M:%S %Y"],
)
def test_a_time_is_the_clocks(spelling):
    days = columns(table(time.strftime(spelling) for time in TIMES), "node day")["day"]
    assert days == pytest.approx(since_1970(TIMES), abs=1e-9)


@pytest.mark.parametrize(
    "spelling",
    [
        "{:%Y-%m}", "{0.year}m{0.month}", "{:%m/%Y}", "{:%b %Y}", "{:%b-%y}", "{:%Y %B}", "{:%Y}Q{}", "Q{1} {0:%Y}",
        "{:%d/%m/%Y}", "{:%m/%d/%y}",
    ],
)  # fmt: skip
def test_a_month_or_a_quarter_is_its_first_day(spelling):
    starts = pd.date_range("2019-01-01", periods=16, freq="QS")
    cells = table(spelling.format(start, start.quarter) for start in starts)
    assert columns(cells, "node day")["day"] == since_1970(starts)


@pytest.mark.parametrize("frequency", ["D", "M", "Q"])
def test_periods_of_pandas_in_parquet(frequency):
    periods = pd.period_range("2023-01-01", periods=8, freq=frequency)
    pd.DataFrame({"day": periods, "x": range(8)}).to_parquet("t.parquet")
    assert read_whole("t.parquet", Log()).table.values["day"].tolist() == since_1970(periods.start_time)


def test_a_year_of_two_digits_is_not_put_first_by_chance():
    payday = [date(2024, month, 15) for month in range(1, 7)]
    assert columns(table(f"{day:%d/%m/%y}" for day in payday), "node day")["day"] == since_1970(payday)
    (found,) = errors(table(f"31/12/{year}" for year in range(15, 24)), "node day")
    assert found.code == "ambiguous-date"


@pytest.mark.parametrize("form", ["frame", "t.csv", "t.parquet"])
def test_lengths_of_time_are_days(form):
    frame = pd.DataFrame({"stay": pd.to_timedelta([-6, 0, 6, 12, 18, 36], "h"), "x": range(6)})
    frame.to_csv("t.csv", index=False)
    frame.to_parquet("t.parquet")
    stays = read_whole(frame if form == "frame" else form, log := Log()).table.values["stay"]
    assert (stays.tolist(), [warning.code for warning in log]) == ([-0.25, 0, 0.25, 0.5, 0.75, 1.5], ["units"])


def test_dates_that_a_spreadsheet_half_converted_are_refused():
    def saved(convert):
        cells = [convert(day) if day <= 12 else f"{day}/01/2024" for day in range(10, 17)]
        pd.DataFrame({"day": cells, "x": range(7)}).to_excel("t.xlsx", index=False)
        return read_whole("t.xlsx", Log()).table.values["day"].tolist()

    with pytest.raises(dcgl.DcglError, match="swapped by a spreadsheet"):
        saved(lambda day: datetime(2024, day, 1))
    days = [date(2024, 1, day) for day in range(10, 17)]
    assert saved(lambda day: datetime(2024, 1, 10) if day == 10 else f"{day}/01/2024") == since_1970(days)


@pytest.mark.parametrize("is_typed", [False, True])
@pytest.mark.parametrize(("zone", "codes"), [("Asia/Kolkata", []), ("UTC", ["time-zones"])])
def test_columns_in_different_zones_get_a_warning(is_typed, zone, codes):
    came = pd.DatetimeIndex(TIMES, tz="Asia/Kolkata")
    frame = pd.DataFrame({"came": came, "left": came.tz_convert(zone)})
    read_whole(frame if is_typed else frame.astype(str), log := Log())
    assert [warning.code for warning in log] == codes


def test_a_placeholder_date_is_pointed_out_and_is_missing_in_any_spelling():
    content = table([*(f"{day:%d/%m/%Y}" for day in DAYS), "31/12/9999"])
    (warning,) = read(content, "node day")[1]
    dates, warnings = read(content, "node day", warning.hint.partition("write: ")[2])
    assert (np.isnan(dates.values["day"]).nonzero()[0].tolist(), warnings) == ([30], [])


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('day <= "2024-01-31"', lambda time: time.month == 1),
        ('"2024-01-31" < day', lambda time: time.month == 2),
        ('day >= "2024-01-31"', lambda time: time.day != 30),
        ('day = "2024-01-31"', lambda time: time.day == 31),
        ('day != "Jan 2024"', lambda time: time.month == 2),
        ('day in ["2024-01-30", "2024-02-01"]', lambda time: time.day in (30, 1)),
        ('day <= "2024-01-31 00:00"', lambda time: time.day == 30),
        ('day >= "13:13"', lambda time: (time.hour, time.minute) >= (13, 13)),
    ],
)
def test_a_written_day_or_month_stands_for_all_of_it(condition, holds):
    rows = [row for row, time in enumerate(TIMES) if holds(time)]
    assert columns(table(TIMES), "node x", f"where {condition}")["x"] == rows
    assert np.flatnonzero(columns(table(TIMES), f"node day\nnode is = {condition}")["is"]).tolist() == rows


def test_day_and_month_are_not_guessed():
    content = table(f"{month:02}/02/2024" for month in range(1, 13))
    (found,) = errors(content, "node day")
    assert (found.code, found.cell.row) == ("ambiguous-date", 2)
    assert "2024-02-01 or 2024-01-02" in found.message
    settled = columns(content + "13/02/2024,99\n", "node day", "where x < 99")
    assert settled["day"] == since_1970(date(2024, 2, day) for day in range(1, 13))


@pytest.mark.parametrize("cell", ["30/02/2024", "01/25/2024", "unknown"])
def test_a_cell_that_is_no_such_date_is_named(cell):
    (found,) = errors(table([*(day.strftime("%d/%m/%Y") for day in DAYS), cell]), "node day")
    assert (found.code, found.cell.row) == ("not-a-date", 32)


@pytest.mark.parametrize(
    "cells",
    [
        ["1.2.10", "1.3.11"],
        ["2010-11", "2012-13"],
        ["1:20", "1:40", "1:160"],
        [20240131, 20240199],
        ["Set-01", "Set-02"],
    ],
)
def test_what_only_looks_like_a_date_is_none(cells):
    assert not read(table(cells * 3), "node day")[0].domains["day"].date


def test_the_parts_of_a_date_are_the_calendars():
    times = pd.date_range("1899-12-25", "2101-01-10", freq="61h")
    days = np.array(since_1970(times))
    expected = {"year": times.year, "month": times.month, "weekday": times.day_of_week + 1, "hour": times.hour}
    for name, values in expected.items():
        assert date_part(np, name, days).tolist() == date_part(torch, name, torch.tensor(days)).tolist() == [*values]


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('day >= "2024-03-01"', lambda day: day >= date(2024, 3, 1)),
        ('day != "12 Jan 2024"', lambda day: day != date(2024, 1, 12)),
        ('"2024-06-30" - day > 30', lambda day: day < date(2024, 5, 31)),
        ("day >= 20240301", lambda day: day >= date(2024, 3, 1)),
        ("year(day) = 2024 and month(day) != 2", lambda day: day.year == 2024 and day.month != 2),
        ("weekday(day) < 6", lambda day: day.isoweekday() < 6),
    ],
)  # fmt: skip
def test_where_reads_dates(condition, holds):
    kept = columns(table(day.strftime("%d/%m/%Y") for day in DAYS), "node x", f"where {condition}")["x"]
    assert kept == [row for row, day in enumerate(DAYS) if holds(day)]


@pytest.mark.parametrize("name", ["day", "visit"])
def test_a_spreadsheets_count_of_days_is_pointed_out(name):
    content = table((day - date(1899, 12, 30)).days for day in DAYS).replace("day", name)
    (warning,) = read(content, f"node {name}")[1]
    dates, warnings = read(content, warning.hint.partition("write: ")[2])
    assert (dates.values[name].tolist(), dates.domains[name].date, warnings) == (since_1970(DAYS), True, [])


def test_two_dates_subtract_to_days():
    content = "came,left\n" + "".join(f"{day},{day + timedelta(days=row):%d %b %Y}\n" for row, day in enumerate(DAYS))
    assert columns(content, "node stay from left - came")["stay"] == list(range(30))


def test_a_model_may_have_its_own_year_month_and_weekday():
    model = "def year(n) = n + 2000\nnode month from x\nnode weekday from year(x)"
    assert columns(table(DAYS), model) == {"month": [*range(30)], "weekday": [*range(2000, 2030)]}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("E(day)", "day is a date"),
        ("P(day > 5)", "a date is needed"),
        ('P(x > "2024-01-01")', "a date is needed"),
        ("E(year(x))", "a date is needed"),
        ("P(day + day > day)", "cannot be added"),
        ('P(day = "01/02/2024")', "day is a date"),
    ],
)
def test_a_date_is_no_plain_number(query, message):
    with pytest.raises(dcgl.DcglError, match=message):
        dcgl.parse(f"node day, x\nquery q = {query}").check(pd.DataFrame({"day": DAYS, "x": range(30)}))


def test_dates_that_repeat_keep_their_own_effects_and_print_as_dates(cli):
    names, means = ["2024-01-29", "2024-01-30", "2024-01-31"], [1, 5, 2]
    noise = np.tile([-1, 1], 60)
    days = pd.to_datetime(np.repeat(names, 40)).strftime("%d/%m/%Y")
    pd.DataFrame({"day": days, "y": np.repeat(means, 40) + noise}).to_csv("t.csv", index=False)
    Path("m.dcg").write_text(
        """data "t.csv"
node day
node y ~ Normal <- day
node last = day = "2024-01-31"
query each = E(y | do(day = d)) for d in levels(day)
query listed = E(y | day = d) for d in ["2024-01-31", "30 Jan 2024"]
query best = argmax(E(y | do(day = d)) for d in levels(day))
query one = E(y | do(day = "2024-01-30")) + P(last) + E(day - "2024-01-29")
query draws = sample(day, day + 7) with draws = 50
assert best = "2024-01-30"
"""
    )
    result = cli("run", "m.dcg", "--json")
    assert result.exit_code == 0
    each, listed, best, one, draws = (query["results"] for query in result.json["queries"])
    assert {point["at"]["d"]: point["value"] for point in each} == pytest.approx(dict(zip(names, means, strict=True)))
    assert {point["at"]["d"]: point["value"] for point in listed} == pytest.approx({names[2]: 2, names[1]: 5})
    assert (best[0]["value"], one[0]["value"]) == (names[1], pytest.approx(5 + 1 / 3 + 1))
    assert [set(column) for column in draws[0]["samples"].values()] == [{*names}, {f"2024-02-0{n}" for n in "567"}]


def test_an_effect_that_weekday_season_and_trend_confound():
    rng, days = np.random.default_rng(0), pd.date_range("2019-01-01", periods=1500)
    cause = 1.5 * (days.day_of_week >= 5) + np.sin(2 * np.pi * days.day_of_year / 365.25) + np.linspace(-1, 1, 1500)
    treated = rng.random(1500) < 1 / (1 + np.exp(-cause))
    frame = pd.DataFrame({"day": days, "t": treated, "y": 2 * treated + 3 * cause + rng.normal(size=1500)})
    fit = dcgl.parse("set conditioner = linear\nnode day\nnode t <- day\nnode y ~ Normal <- t, day").fit(frame)
    assert fit.query("ate(t, y)").value == pytest.approx(2, abs=0.2)  # 3.5 standard errors; unadjusted, it is 5
    weekend = fit.query('E(y[t = 0, day = "2021-06-05"] - y[t = 0, day = "2021-06-04"])')
    assert weekend.value == pytest.approx(4.5, abs=0.4)
    assert fit.query("E(y | do(day = d)) for d in grid(day, 2)").results.at == {"d": ["2019-01-16", "2023-01-24"]}


@pytest.mark.parametrize(
    ("days", "setting", "are_levels"), [(366, "", True), (367, "", False), (367, "set conditioner = linear", True)]
)
def test_over_a_year_of_days_are_left_to_random_effects(days, setting, are_levels):
    dates = read(table(pd.date_range("2022-01-01", periods=days).repeat(4)), f"{setting}\nnode day\nnode x <- day")[0]
    assert dates.domains["day"].nominal == are_levels


def test_a_test_of_independence_allows_for_the_weekday():
    days = pd.date_range("2022-01-01", periods=600)
    a, b = np.random.default_rng(0).normal(3 * (days.day_of_week >= 5), size=(2, 600))
    rows = read_whole(pd.DataFrame({"day": days, "a": a, "b": b}), Log()).table
    tests = IndependenceTests(rows, rows.domains)
    assert tests.p_value("a", "b") < 1e-6 < 0.01 < tests.screen("a", "b", ["day"])


def test_an_effect_that_the_hour_confounds():
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60 * 86_400, size=1500), "s")
    rush = times.hour.isin([7, 8, 9, 16, 17, 18])
    treated = rng.random(1500) < 0.3 + 0.4 * rush
    frame = pd.DataFrame({"at": times, "t": treated, "y": 2 * treated + 5 * rush + rng.normal(size=1500)})
    fit = dcgl.parse("set conditioner = linear\nnode at\nnode t <- at\nnode y ~ Normal <- t, at").fit(frame)
    assert fit.query("ate(t, y)").value == pytest.approx(2, abs=0.2)
