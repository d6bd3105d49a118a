"""The `panel` and `time` columns: who each row is about, when, and in which period."""

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.cells import Cells
from dcgl.data.column_text import Column
from dcgl.data.table import ranks
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.dates import Date
from dcgl.model.domains import UNKNOWN
from dcgl.model.printer import show_level

_ROUNDING = 0.02
"""As a share of a step. It allows for months that are written as fractions of a year, to three decimals."""


def read_times(cells: Cells, column: t.Var) -> Column:
    """The time of each row, as numbers or dates. Text and missing cells are errors."""
    times = cells.read(column.name, column.span, UNKNOWN, codes=True)
    if times.domain.kind == "text":
        message = f"a time must be a number or a date, and this one is {show_level(decode(times.values[:1])[0])}"
        raise cells.fault("time", column.span, 0, column.name, message, "number the periods in their order")
    if (absent := np.isnan(times.values)).any():
        raise cells.fault("time", column.span, int(absent.argmax()), column.name, "this row has no time")
    return times


def check_pairs(cells: Cells, column: t.Var, panel: Floats, times: Column, periods: Indices) -> None:
    """A unit has at most one row at a time. The error names the first row that repeats another, and that other."""
    pairs = ranks(panel) * (periods.max() + 1) + periods
    if np.diff(np.sort(pairs)).all():
        return
    order = np.argsort(pairs, kind="stable")
    repeats = np.flatnonzero(np.diff(pairs[order]) == 0)
    first = repeats[order[repeats + 1].argmin()]
    earlier, later = order[first : first + 2]
    numbers = cells.sheet.rows[cells.rows[[earlier, later]]]
    unit = decode(panel[[later]])[0]
    time = show_level(Date(times.values[later]) if times.domain.date else times.values[later])
    message = f"rows {numbers[0]} and {numbers[1]} are both about {column.name} {unit} at time {time}"
    hint = f"a unit has one row for each time; for several rows from one group, write: cluster {column.name}"
    raise cells.fault("repeated-row", column.span, int(later), column.name, message, hint)


def period_numbers(times: Floats, are_dates: bool) -> Indices:
    """Each row's period, from 0. Consecutive periods differ by 1, so a period that no row has leaves a gap.

    A heuristic, since a table does not state its calendar. Times are on a regular grid (of numbers, days, working days
    or months) if most steps between them are the shortest one, the others are multiples of it, and they fill over half
    of the grid. Other times, and codes such as 202011, 202012, 202101, are numbered in their order.
    """
    distinct = np.unique(times)
    rank = np.searchsorted(distinct, times)
    if len(distinct) < 3 or (not are_dates and _are_parts_of_years(distinct)):
        return rank
    steps = np.diff(_on_calendar(distinct) if are_dates else distinct)
    multiples = steps / steps.min()
    whole = np.round(multiples)
    is_regular = np.allclose(multiples, whole, rtol=_ROUNDING, atol=0) and (whole == 1).mean() >= 0.5
    if not is_regular or whole.sum() >= 2 * len(steps):
        return rank
    return np.r_[0, whole.cumsum()].astype(np.intp)[rank]


def _are_parts_of_years(times: Floats) -> bool:
    """Whether distinct numbers are years followed by a quarter (20194 or 2019.4), or a month or week (201952)."""
    for scale, base, most in ((1, 10, 4), (10, 10, 4), (1, 100, 53), (100, 100, 12)):
        years, parts = np.divmod((times * scale).round(6), base)
        if 1800 < years[0] < years[-1] < 2200 and np.isin(parts, range(1, most + 1)).all():
            return True
    return False


def _on_calendar(days: Floats) -> Floats:
    """Distinct ascending dates, counted in months if none shares one, or in working days if those are all there are."""
    dates = np.floor(days).astype("datetime64[D]")
    months = dates.astype("datetime64[M]").astype(float)
    if (np.diff(months) > 0).all():
        return months
    if np.is_busday(dates).all() and np.diff(days).min() == 1 and (days % 1 == 0).all():
        return np.busday_count(dates[0], dates).astype(float)
    return days
