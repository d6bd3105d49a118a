"""A column's cells as dates or lengths of time."""

import re
from collections.abc import Iterable

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.column_text import ColumnText
from dcgl.data.table import GLANCE
from dcgl.diagnostics import listed
from dcgl.model.dates import duration, has_short_year, likeliest_orders, readings, spell, zone
from dcgl.model.printer import show_name

_PLACEHOLDER_GAP = 40 * 365
"""In days. It sets 9999-12-31 and 1900-01-01 apart, and 1970-01-01 from recent dates."""
_DATE_NAME = re.compile(r"(?i)date|datum|fecha|timestamp|^(day|time)$|_at$")


def read_durations(column: ColumnText) -> Floats | None:
    """The days, if all cells are lengths of time. Text that a clock could show is left to be a time of day."""
    if None in map(duration, column.sample) or not column.sample:
        return None
    texts = [column.texts[place] for place in column.present]
    days = list(map(duration, texts))
    if None in days or (not column.stored.is_duration and all(map(readings, texts))):
        return None
    column.warn("units", f"in {column.name}, lengths of time are read as days: 6 hours is 0.25")
    return column.per_row(days)


def read_dates(column: ColumnText, zones_seen: set[float | str]) -> Floats | None:
    """The days, if most cells are dates. All must then be, with day and month in one order that some cell shows."""
    if (days := column.stored.days()) is not None:
        _warn_of_zones(column, zones_seen, column.stored.take(column.rows).zones())
        return days[column.rows]
    if column.sample and not any(map(readings, column.sample)):
        return None
    dates = {place: readings(column.texts[place]) for place in column.present}
    others = [place for place in column.present if not dates[place]]
    # 20240131, 2024-01 and 1:20 could be a number, a code and a ratio, so they are dates only if all cells are.
    plain_dates = [
        place for place in column.present if dates[place] and re.search(r"[^-:\d]|-.*-", column.texts[place])
    ]
    if not dates or (others and column.count(plain_dates) <= column.count(others)):
        return None
    orders = likeliest_orders(list(dates.values()))
    if len(orders) > 1 and len(column.rows) < len(column.sheet.rows):  # a row that `where` drops may settle it
        every = column.stored.texts(np.arange(len(column.sheet.rows)))[0]
        orders = likeliest_orders([readings(text or "") for text in every])
    for place, date in dates.items():
        if orders[0] not in date:
            raise column.misfit(place, "a date", may_be_level=True)
        if len(meanings := {date[order] for order in orders if order in date}) > 1:
            either = " or ".join(spell(sorted(meanings, reverse=True)))
            message = f'"{column.texts[place]}" could be {either}: no cell says whether the day or the month is first'
            raise column.fault("ambiguous-date", place, message, "save the dates with the year first: 2024-01-31")
    _check_half_converted(column, dates, orders[0])
    if any(zone(text) is not None for text in column.sample):
        _warn_of_zones(column, zones_seen, (zone(column.texts[place]) for place in column.present))
    days = column.per_row(date[orders[0]] for date in dates.values())
    if has_short_year(column.texts[column.present[0]]):
        first, last = spell([np.nanmin(days), np.nanmax(days)])
        column.warn("short-years", f"{column.name} has years of two digits, and is read as {first} to {last}")
    return days


def _check_half_converted(column: ColumnText, dates: dict[int, dict[str, float]], order: str) -> None:
    """A spreadsheet that expects the other order converts the dates with a day up to 12, wrongly, and no others."""
    converted = [place for place in dates if column.texts[place][:4].isdigit()]
    if not 0 < len(converted) < len(dates):
        return
    could_swap = {place for place, date in dates.items() if int(spell([date[order] // 1])[0][8:10]) <= 12}
    if could_swap == set(converted):
        message = f'"{column.texts[converted[0]]}" may have had day and month swapped by a spreadsheet'
        hint = "the dates after the 12th are in another spelling; import the column again, naming its order"
        raise column.fault("ambiguous-date", converted[0], message, hint)


def _warn_of_zones(column: ColumnText, seen: set[float | str], zones: Iterable[float | str | None]) -> None:
    was_one = len(seen) < 2
    seen.update(zone for zone in zones if zone is not None)
    if was_one and len(seen) > 1:
        names = listed(sorted(zone if isinstance(zone, str) else f"UTC{zone:+g}" for zone in seen))
        message = f"the times, as in {column.name}, are in several zones ({names}), and each is read by its own clock"
        column.warn("time-zones", message, "before they are subtracted or ordered, convert them to UTC")


def without_placeholders(column: ColumnText, days: Floats) -> Floats:
    """A date that `missing` lists is missing in any spelling. One that is far from all others gets a warning."""
    marks = [readings(mark).get("ymd", np.nan) for mark in column.marks if isinstance(mark, str)]
    days = np.where(np.isin(days, marks), np.nan, days)
    distinct = np.unique(days[~np.isnan(days)])
    for end, neighbour in (distinct[:2], distinct[:-3:-1]) if len(distinct) > 2 else ():
        if abs(end - neighbour) > _PLACEHOLDER_GAP:
            date = spell([end])[0]
            hint = f'if it marks a missing cell, write: missing ["", "{date}"]'
            column.warn("odd-date", f"{column.name} has the date {date}, which is far from all the others", hint)
    return days


def warn_of_counted_days(column: ColumnText, values: Floats) -> None:
    """A date that has lost its format is a spreadsheet's count of days, or Unix time, and offers no weekday.

    A heuristic: the counts fall in about 1970 to 2065, or if the name suggests no date, in 2000 to 2035.
    """
    name, is_named = show_name(column.name), _DATE_NAME.search(column.name)
    serial, unix = f'"1899-12-30" + {name}', f'"1970-01-01" + {name} / 86400'
    ranges = {serial: (25e3, 6e4), unix: (1e9, 3e9)} if is_named else {serial: (36.5e3, 49.5e3), unix: (1e9, 2.05e9)}
    for formula, (low, high) in ranges.items():
        if all(low <= np.fmin.reduce(part) and np.fmax.reduce(part) <= high for part in (values[:GLANCE], values)):
            hint = f"if it holds dates, write: node {name} from {formula}"
            column.warn("date-as-number", f"{column.name} is read as plain numbers", hint)
