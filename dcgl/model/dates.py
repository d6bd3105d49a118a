"""Dates and times: their spellings, and their parts.

A date is a number of days since 1970-01-01, and a time of day is its fraction. A time is the clock's, as written: a
zone after it is ignored. A time with no date is on day 0.
"""

import re
from calendar import monthrange
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache, partial
from math import copysign, inf, tau
from typing import Any

CYCLES = {"weekday": range(1, 8), "month": range(1, 13), "hour": range(24)}
PARTS = ("year", *CYCLES)
_FOURIER_PERIODS = (365.2425, 365.2425 / 2, 1.0)
"""In days. Two harmonics of the year give a smooth season, and the months' indicators take up what is sharper."""
EPOCH = datetime(1970, 1, 1)
MICROSECONDS_A_DAY = 86_400 * 10**6
COMPACT_RANGE = (1900_01_01, 2100_12_31)
"""The numbers that may spell a date, as 20240131 does."""

# English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = (
    "jan january januar jän jänner janv janvier ene enero gen gennaio janeiro januari",
    "feb february februar févr février febrero febbraio fev fevereiro februari",
    "mar march mär mrz märz mars marzo março mrt maart",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio maio mei",
    "jun june juni juin junio giu giugno junho",
    "jul july juli juil juillet julio lug luglio julho",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre setembro",
    "oct october okt oktober octobre octubre ott ottobre out outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
)
_MONTH_NUMBERS = {name: number for number, names in enumerate(_MONTHS, 1) for name in names.split()}
_FILLERS = re.compile(r"(?<=\d)(st|nd|rd|th)\b|\b((mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?|of|de|at)\b")
_CLOCK = re.compile(
    r"(?:^|[\s,_]+|(?<=\d)t|(?<=\d{4}):|(?<=[a-z]{3}\d\d):)(\d\d?):([0-5]\d)(?::([0-5]\d)(?:[.,](\d+))?)?"
    r"\s*(?:([ap])\.?m\b\.?)?\s*(z|utc|[a-z]{2,3}t)?\s*(?:([+-]\d\d?):?(\d\d)?)?\s*\[?([a-z]+/[a-z_/]+)?]?(?=\s+\d{4}$|$)"
)
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)[.日]?|(\d\d)(\d\d)(?:\.0)?)")
_MONTH = re.compile(r"(\d{4})(?:-(\d\d)|m(\d\d?))|(\d\d)/(\d{4})")
_NAMED_MONTH = re.compile(r"([^\W\d]+)(?:[\s,./-]*(\d{4})|-(\d\d))|(\d{4})[\s,./-]*([^\W\d]+)\.?")
_QUARTER = re.compile(r"(\d{4})[- ]?q([1-4])|q([1-4])[- ](\d{4})")
_YEAR_LAST = re.compile(r"(\d\d?)([-/]|\. ?)(\d\d?)\2(\d{4}|\d\d)")


class Date(float):
    """A number of days that prints as a date."""

    end: float | None = None
    """If it was written with no time: the first date after the day, month or quarter that it names."""
    is_clock: bool = False
    """Whether it was written as a time with no date."""

    def __str__(self) -> str:
        return spell([self])[0]


def spell(days: Iterable[float]) -> list[str]:
    """Dates in ISO 8601, all alike: to the second if any has a time, and without day 0 if all are on it."""
    numbers = list(days)
    start = 11 if any(numbers) and all(0 <= number < 1 for number in numbers) else 0
    end = 19 if any(number % 1 > 0 for number in numbers) else 10
    texts = {}
    for number in set(numbers):
        with suppress(OverflowError, ValueError):  # NaN, or outside the years 1 to 9999
            texts[number] = (EPOCH + timedelta(seconds=round(number * 86_400))).isoformat(" ")[start:end]
    return [texts.get(number, "") for number in numbers]


def as_date(value: float | str) -> Date | None:
    """The date that a constant of a model spells, if it has one reading."""
    text = value.strip().casefold() if isinstance(value, str) else f"{value:.12g}"
    if len(days := set(readings(text).values())) != 1:
        return None
    date = Date(days.pop())
    date.is_clock = bool(_CLOCK.fullmatch(text))
    if period := _period(text):
        year, months = period
        date.end = date + sum(monthrange(_full_year(year), month)[1] for month in months)
    elif ":" not in text:
        date.end = date + 1
    return date


def readings(text: str) -> dict[str, float]:
    """The dates that a text may spell, by the order of its numbers: "dmy", "mdy" or "ymd". Empty if it spells none.

    A spelling that leaves no doubt, such as 2024-01-31 or 31 Jan 2024, has the same date under each order.
    """
    text = text.strip().casefold()
    if len(text) > 60:
        return {}
    microseconds = 0
    if ":" in text and (clock := _CLOCK.search(text)):
        hour, minute, second, fraction, meridiem = clock.groups("")[:5]
        if int(hour) > (12 if meridiem else 24 if clock.start() and minute == "00" else 23):
            return {}
        hours = int(hour) % 12 + 12 * (meridiem == "p") if meridiem else int(hour)
        microseconds = ((hours * 60 + int(minute)) * 60 + int(second or 0)) * 10**6 + int(fraction.ljust(6, "0")[:6])
        text = text[: clock.start()] + text[clock.end() :] or "1970-01-01"
    return {order: (days * MICROSECONDS_A_DAY + microseconds) / MICROSECONDS_A_DAY for order, days in _days(text)}


def zone(text: str) -> float | str | None:
    """The zone of a time: its hours ahead of UTC, else its name. None if it has neither."""
    if not (clock := _CLOCK.search(text.casefold())):
        return None
    abbreviation, hours, minutes, place = clock.groups("")[5:]
    if hours:
        return copysign(abs(int(hours)) + int(minutes or 0) / 60, float(hours))
    return 0.0 if abbreviation in ("z", "utc", "gmt") else (abbreviation or place).upper() or None


def duration(text: str) -> float | None:
    """In days, a length of time as Python, pandas and spreadsheets spell it: `1 day, 2:30:00` or `26:30:00`."""
    if not (match := _DURATION.fullmatch(text)):
        return None
    days, hours, minutes, seconds = map(float, match.groups("0"))
    return days + ((hours * 60 + minutes) * 60 + seconds) / 86_400


def likeliest_orders(dates: list[dict[str, float]]) -> list[str]:
    """The orders that the most of these `readings` allow. Several, if nothing tells the day from the month.

    Two heuristics break ties. Nearly any dates with two-digit years could have the year first. That order is dropped
    unless it shortens their range by a year, and wins if it leaves them over a month and every other order over 20
    years. Then, an order wins if it makes the dates the firsts of over 12 months, rather than days in early January.
    """
    tally = Counter(order for date in dates for order in date)
    orders = [order for order in tally if tally[order] == max(tally.values())]
    days = {order: {date[order] for date in dates if order in date} for order in orders}
    years = {order: (max(days[order]) - min(days[order])) / 365 for order in orders}
    year_first = years.pop("ymd", inf)
    year_last = min(years.values(), default=inf)
    if year_last < year_first + 1:
        orders = list(years)
    elif year_last > 20 and year_first > 1 / 12:
        orders = ["ymd"]
    monthly = [order for order in orders if all((EPOCH + timedelta(day)).day == 1 for day in days[order])]
    return monthly if monthly and len(days[monthly[0]]) > 12 else orders


def has_short_year(text: str) -> bool:
    """Whether the text of a date has a year of two digits. A time with no date has no year."""
    return not re.search(r"\d{4}", text) and not _CLOCK.match(text.casefold())


@lru_cache(maxsize=2**16)
def _days(text: str) -> list[tuple[str, int]]:
    """For a date with no time: each order that makes it a real date, with its days since 1970-01-01."""
    days = []
    for order, (year, month, day) in _fields(text).items():
        with suppress(ValueError):
            days.append((order, (datetime(_full_year(year), int(month), int(day)) - EPOCH).days))
    return days


def _full_year(year: str) -> int:
    return int(year) + (0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000)  # as POSIX strptime has it


def _period(text: str) -> tuple[str, range] | None:
    """The year and the months of a month or a quarter: 2024-01, 2024m1, 01/2024, Jan 2024, Jan-24, 2024Q1, Q1 2024."""
    if match := _QUARTER.fullmatch(text):
        last = 3 * int(match[2] or match[3])
        return match[1] or match[4], range(last - 2, last + 1)
    if match := _MONTH.fullmatch(text):
        year = match[1] or match[5]
        month = int(match[2] or match[3] or match[4])
    elif (match := _NAMED_MONTH.fullmatch(text)) and (name := match[1] or match[5]) in _MONTH_NUMBERS:
        year = match[2] or match[3] or match[4]
        month = _MONTH_NUMBERS[name]
        if len(year) == 2 and name != _MONTHS[month - 1][:3]:  # Set-01 and Gen-02 are more likely codes
            return None
    else:
        return None
    return year, range(month, month + 1)


def _fields(text: str) -> dict[str, tuple[str, str, str]]:
    """The year, month and day of a date with no time, under each order that its spelling allows."""
    text = _FILLERS.sub("", text).strip(" ,")
    if match := _YEAR_LAST.fullmatch(text):
        first, separator, second, last = match.groups()
        fields = {"dmy": (last, second, first), "mdy": (last, first, second)}
        if len(last) == 4:
            return fields
        if len(first) == len(second) == 2:
            return fields | {"ymd": (first, second, last)}
        return {} if "." in separator else fields  # 1.2.10 is more likely a version
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = filter(None, match.groups())
        if match[4] and not COMPACT_RANGE[0] <= float(text) <= COMPACT_RANGE[1]:
            return {}
    elif period := _period(text):
        year, month, day = period[0], str(period[1][0]), "1"
    else:
        names = re.findall(r"[^\d\s,./-]+", text)
        if len(names) != 1 or names[0] not in _MONTH_NUMBERS:
            return {}
        month = str(_MONTH_NUMBERS[names[0]])
        match re.findall(r"\d+", text):
            case [year, day] if len(year) == 4 and len(day) <= 2:
                pass
            case [day, year] if len(year) in (2, 4) and len(day) <= 2:
                pass
            case _:
                return {}
    return dict.fromkeys(("dmy", "mdy", "ymd"), (year, month, day))


def calendar_columns(xp: Any, days: Any, places: Iterable[int] | None = None) -> list[Any]:
    """Indicators of the weekday, month and hour, and Fourier terms of the year and the day; or those at `places`.

    Saved fits refer to these columns by their places, so a new one goes last.
    """
    part = cache(lambda name: date_part(xp, name, days))

    def indicator(name: str, value: int) -> Any:
        return xp.ones_like(days) * (part(name) == value)

    def harmonic(wave: Callable[[Any], Any], period: float) -> Any:
        return wave(tau * (days / period % 1))

    columns = [partial(indicator, name, value) for name, values in CYCLES.items() for value in values]
    columns += [partial(harmonic, wave, period) for wave in (xp.sin, xp.cos) for period in _FOURIER_PERIODS]
    return [columns[place]() for place in (range(len(columns)) if places is None else places)]


def date_part(xp: Any, name: str, days: Any) -> Any:
    """One of `PARTS` for an array of dates, in NumPy or torch (`xp`). Monday is 1.

    The year and the month follow `civil_from_days` in Hinnant, "chrono-Compatible Low-Level Date Algorithms".
    """
    whole = xp.floor(days)
    if name == "hour":
        return xp.floor((days - whole) * 24 + 1e-8)  # a full hour may have been rounded down
    if name == "weekday":
        return (whole + 3) % 7 + 1
    era = xp.floor((whole + 719_468) / 146_097)
    day_of_era = (whole + 719_468) % 146_097
    leap_days = xp.floor(day_of_era / 1460) - xp.floor(day_of_era / 36_524) + xp.floor(day_of_era / 146_096)
    year_of_era = xp.floor((day_of_era - leap_days) / 365)
    day_of_year = day_of_era - 365 * year_of_era - xp.floor(year_of_era / 4) + xp.floor(year_of_era / 100)
    months_since_march = xp.floor((5 * day_of_year + 2) / 153)
    if name == "month":
        return (months_since_march + 2) % 12 + 1
    return 400 * era + year_of_era + xp.floor(months_since_march / 10)
