"""Stored columns as numbers, dates or levels."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import MISSING, NEGATIVE, is_value, number, split_unit
from dcgl.data.sheet import Sheet, plain
from dcgl.data.stored import Stored, is_text
from dcgl.data.table import GLANCE, MIN_ROWS
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.dates import duration, has_short_year, likeliest_orders, readings, spell, zone
from dcgl.model.domains import BINARY, DATE, NUMBER, Domain, of_levels
from dcgl.model.printer import show_level, show_name

MIN_ROWS_PER_TEXT = 1.5
"""With fewer rows to each on average, many different texts are not taken for levels unasked. Set by judgement."""

MAX_COMPARED = 5000
"""So many levels are searched for variants of one spelling. More are serial names, and would take seconds."""

TRUTH = {"true": 1.0, "false": 0.0}
ANSWERS = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}

_PLACEHOLDER_GAP = 40 * 365
"""In days. It sets 9999-12-31 and 1900-01-01 apart, and 1970-01-01 from recent dates."""
_DATE_NAME = re.compile(r"(?i)date|datum|fecha|timestamp|^(day|time)$|_at$")


@dataclass(frozen=True)
class Column:
    values: Floats
    """Numbers, days, or the hashes of levels. NaN is a missing cell."""
    domain: Domain = NUMBER
    """That of its levels if it is text. Otherwise only `NUMBER` or `DATE`."""


@dataclass(frozen=True)
class Cells:
    """The chosen rows of a sheet, and the model's `missing` list."""

    sheet: Sheet
    rows: Indices
    missing: tuple[t.Level, ...] | None
    log: Log
    as_in_0_1: bool = False
    """Whether to read the cells as dcgl 0.1 did. See `Data.as_in_0_1`."""
    zones: set[float | str] = field(default_factory=set)
    """The time zones of the columns that have been read."""

    def fault(
        self, code: str, span: Span, row: int, column: str | None, message: str, hint: str | None = None
    ) -> DcglError:
        return error(code, span, message, hint, self.sheet.cell(int(self.rows[row]), column))

    def read(self, name: str, span: Span, expected: Domain, categorical: bool = False, codes: bool = False) -> Column:
        """A column, typed as `expected`, and by its cells where that is unknown. `codes` sets value labels aside."""
        key = name, expected, categorical, codes, self.missing, self.as_in_0_1
        is_whole, told = len(self.rows) == len(self.sheet.rows), Log()
        if is_whole and key in self.sheet.typed:
            return self.sheet.typed[key]
        try:
            column = replace(self, log=told)._typed(name, span, expected, categorical, codes)
        finally:
            self.log.add(*told)
        # A warning points into the model, and one about time zones depends on the other columns.
        if is_whole and not ([*told] or column.domain.date):
            self.sheet.typed[key] = column
        return column

    def _typed(self, name: str, span: Span, expected: Domain, categorical: bool, codes: bool) -> Column:
        if name not in self.sheet.columns:
            hint = nearest(name, self.sheet.header) or f"its columns are {listed(filter(None, self.sheet.header))}"
            cell = Cell(self.sheet.name, column=name)
            raise error("unknown-column", span, f"{self.sheet.name} has no column called {name}", hint, cell)
        marks = set(MISSING if self.missing is None else self.missing) - set(expected.levels if expected.closed else ())
        column = _ColumnReader(self, name, span, self.rows, marks).with_labels(expected, codes)
        may_be_date = expected.date or (expected.kind == "unknown" and not categorical)
        may_be_duration = not (expected.date or expected.kind == "text" or categorical)
        if may_be_duration and not self.as_in_0_1 and (days := column.durations()) is not None:
            return Column(days)
        if may_be_date and not self.as_in_0_1 and (days := column.dates()) is not None:
            return Column(column.without_placeholders(days), DATE)
        if expected.kind == "text":
            return column.levels()
        if expected.date and column.present:
            raise column.misfit(column.present[0], "a date")
        typed = column.numbers_or_levels(expected, categorical)
        if may_be_date and not codes:
            column.warn_of_counted_days(typed.values)
        if typed.domain == NUMBER:
            column.warn_of_total(typed.values)
        return typed


@dataclass(frozen=True)
class _ColumnReader:
    """Types one column. What cannot be read in bulk is read as text, each distinct cell once."""

    cells: Cells
    name: str
    span: Span
    rows: Indices
    """Of the sheet: the chosen rows, or some of them."""
    marks: set[t.Level]
    """What stands for a missing cell."""
    labelled: bool = False
    """Whether its cells are codes that are read as their labels."""

    def with_labels(self, expected: Domain, codes: bool) -> "_ColumnReader":
        """A column with value labels is read as those, unless numbers are asked for or some values have no label."""
        if not (labels := self._stored.labels):
            return self
        pairs: list[set[t.Level]] = [
            {code, label, code if is_text(self._stored.array.type) else float(code)} for code, label in labels.items()
        ]
        column = replace(self, marks=self.marks.union(*(pair for pair in pairs if pair & self._marks_of_levels)))
        used = [column.texts[place] for place in column.present]
        named = {code: labels[code] for code in used if code in labels}
        answers = expected == BINARY and all(label.casefold() in ANSWERS for label in named.values())
        if expected.kind == "text" or (
            len(named) == len(used) and (answers or (expected.kind == "unknown" and not codes))
        ):
            return replace(column, labelled=True)
        if any(number(label, ".") not in (None, number(code, ".")) for code, label in named.items()):
            message = f"the labels of {self.name} are other numbers than its codes, and here the codes are used"
            self._warn("value-labels", message, "if the labels are its values, save them as a column of numbers")
        if named and len(named) < len(used):
            shown = listed((f"{code} = {show_level(label)}" for code, label in named.items()), 6)
            message = f"only some values of {self.name} have labels ({shown}), so all are read as numbers"
            self._warn("value-labels", message, "list any that stand for a missing cell after `missing`")
        return column

    @property
    def _stored(self) -> Stored:
        return self.cells.sheet.columns[self.name]

    @property
    def _marks_of_levels(self) -> set[t.Level]:
        """In a format with nulls, `NA` among names is a name."""
        believed = self.cells.sheet.has_nulls and self.cells.missing is None and not self.cells.as_in_0_1
        return self.marks - set(MISSING[1:]) if believed else self.marks

    @cached_property
    def _distinct(self) -> tuple[list[str | None], Indices]:
        """The distinct cells, with None for a null, and for each row its "place": its index among them."""
        return self._stored.texts(self.rows)

    @cached_property
    def texts(self) -> list[str]:
        """The text at each place of `_distinct`, trimmed, or its label if the column is read by its labels."""
        labels = self._stored.labels if self.labelled else {}
        return [_tidy(labels.get(text or "", text or "")) for text in self._distinct[0]]

    @cached_property
    def present(self) -> list[int]:
        """The places of the texts that do not mark a missing cell."""
        cells = enumerate(self._distinct[0])
        places = [place for place, cell in cells if cell is not None and self.texts[place] not in self.marks]
        if all(isinstance(value, str) for value in self.marks):
            return places
        mark = self.cells.sheet.decimal_mark(self.name) or "."
        return [place for place in places if number(split_unit(self.texts[place])[0], mark) not in self.marks]

    @cached_property
    def _sample(self) -> list[str]:
        """The texts of some 50 evenly spaced rows, to rule out dates and durations without reading every row."""
        sample = replace(self, rows=self.rows[:: 1 + len(self.rows) // 50])
        return [sample.texts[place] for place in sample.present]

    def _count(self, places: list[int]) -> int:
        """How many rows have the texts at these places."""
        return int(np.bincount(self._distinct[1], minlength=len(self.texts))[places].sum())

    def _per_row(self, values: Iterable[float | None]) -> Floats:
        """A value for each row, from one for each place that is present."""
        distinct = np.full(len(self.texts), np.nan)
        distinct[self.present] = list(values)
        return distinct[self._distinct[1]]

    def _first_row(self, place: int) -> int:
        """The first of the sheet's rows that has the text at this place."""
        return int(self.rows[np.argmax(self._distinct[1] == place)])

    def _fault(self, code: str, place: int, message: str, hint: str) -> DcglError:
        """An error at the first row that has this text."""
        return error(code, self.span, message, hint, self.cells.sheet.cell(self._first_row(place), self.name))

    def _warn(self, code: str, message: str, hint: str | None = None) -> None:
        self.cells.log.warn(code, self.span, message, hint)

    def misfit(self, place: int, needed: str, may_be_level: bool = False) -> DcglError:
        """The error for a cell that is not what its column needs: "a date", "a number" or "0 or 1"."""
        word = self.texts[place][:40]
        if readings(word) and not may_be_level:
            hint = "a node of dates takes no family"
        elif readings(word) and needed == "a date":
            hint = "other cells of this column have day and month the other way round; use one order throughout"
        elif needed != "a date" and is_value(word) and not readings(word):
            hint = "other cells of this column use the other decimal mark; use one throughout"
        else:
            marks = dict.fromkeys([*(("",) if self.cells.missing is None else self.cells.missing), word])
            hint = f"if it marks a missing cell, write: missing [{', '.join(map(show_level, marks))}]"
            if may_be_level:
                hint += "; if these are levels, add: ~ Categorical"
            if self._first_row(place) == 0:
                hint += "; if this row holds units, remove it"
        code = "not-a-date" if needed == "a date" else "not-a-number"
        return self._fault(code, place, f'{self.name} must be {needed}, and this cell is "{word}"', hint)

    def durations(self) -> Floats | None:
        """The days, if all cells are lengths of time. Text that a clock could show is left to be a time of day."""
        if None in map(duration, self._sample) or not self._sample:
            return None
        texts = [self.texts[place] for place in self.present]
        days = list(map(duration, texts))
        if None in days or (not self._stored.is_duration and all(map(readings, texts))):
            return None
        self._warn("units", f"in {self.name}, lengths of time are read as days: 6 hours is 0.25")
        return self._per_row(days)

    def dates(self) -> Floats | None:
        """The days, if most cells are dates. All must then be, with day and month in one order that some cell shows."""
        if (days := self._stored.days()) is not None:
            self._warn_of_zones(self._stored.take(self.rows).zones())
            return days[self.rows]
        if self._sample and not any(map(readings, self._sample)):
            return None
        dates = {place: readings(self.texts[place]) for place in self.present}
        others = [place for place in self.present if not dates[place]]
        # 20240131, 2024-01 and 1:20 could be a number, a code and a ratio, so they are dates only if all cells are.
        plain_dates = [
            place for place in self.present if dates[place] and re.search(r"[^-:\d]|-.*-", self.texts[place])
        ]
        if not dates or (others and self._count(plain_dates) <= self._count(others)):
            return None
        orders = likeliest_orders(list(dates.values()))
        if len(orders) > 1 and len(self.rows) < len(self.cells.sheet.rows):  # a row that `where` drops may settle it
            every = self._stored.texts(np.arange(len(self.cells.sheet.rows)))[0]
            orders = likeliest_orders([readings(text or "") for text in every])
        for place, date in dates.items():
            if orders[0] not in date:
                raise self.misfit(place, "a date", may_be_level=True)
            if len(meanings := {date[order] for order in orders if order in date}) > 1:
                either = " or ".join(spell(sorted(meanings, reverse=True)))
                message = f'"{self.texts[place]}" could be {either}: no cell says whether the day or the month is first'
                raise self._fault("ambiguous-date", place, message, "save the dates with the year first: 2024-01-31")
        self._check_half_converted(dates, orders[0])
        if any(zone(text) is not None for text in self._sample):
            self._warn_of_zones(zone(self.texts[place]) for place in self.present)
        days = self._per_row(date[orders[0]] for date in dates.values())
        if has_short_year(self.texts[self.present[0]]):
            first, last = spell([np.nanmin(days), np.nanmax(days)])
            self._warn("short-years", f"{self.name} has years of two digits, and is read as {first} to {last}")
        return days

    def _check_half_converted(self, dates: dict[int, dict[str, float]], order: str) -> None:
        """A spreadsheet that expects the other order converts the dates with a day up to 12, wrongly, and no others."""
        converted = [place for place in dates if self.texts[place][:4].isdigit()]
        if not 0 < len(converted) < len(dates):
            return
        could_swap = {place for place, date in dates.items() if int(spell([date[order] // 1])[0][8:10]) <= 12}
        if could_swap == set(converted):
            message = f'"{self.texts[converted[0]]}" may have had day and month swapped by a spreadsheet'
            hint = "the dates after the 12th are in another spelling; import the column again, naming its order"
            raise self._fault("ambiguous-date", converted[0], message, hint)

    def _warn_of_zones(self, zones: Iterable[float | str | None]) -> None:
        seen = self.cells.zones
        was_one = len(seen) < 2
        seen.update(zone for zone in zones if zone is not None)
        if was_one and len(seen) > 1:
            names = listed(sorted(zone if isinstance(zone, str) else f"UTC{zone:+g}" for zone in seen))
            message = f"the times, as in {self.name}, are in several zones ({names}), and each is read by its own clock"
            self._warn("time-zones", message, "before they are subtracted or ordered, convert them to UTC")

    def without_placeholders(self, days: Floats) -> Floats:
        """A date that `missing` lists is missing in any spelling. One that is far from all others gets a warning."""
        marks = [readings(mark).get("ymd", np.nan) for mark in self.marks if isinstance(mark, str)]
        days = np.where(np.isin(days, marks), np.nan, days)
        distinct = np.unique(days[~np.isnan(days)])
        for end, neighbour in (distinct[:2], distinct[:-3:-1]) if len(distinct) > 2 else ():
            if abs(end - neighbour) > _PLACEHOLDER_GAP:
                date = spell([end])[0]
                hint = f'if it marks a missing cell, write: missing ["", "{date}"]'
                self._warn("odd-date", f"{self.name} has the date {date}, which is far from all the others", hint)
        return days

    def levels(self) -> Column:
        """The cells as names: in the order of their codes or categories if the file has one, else by the alphabet."""
        column = self if self.marks == self._marks_of_levels else replace(self, marks=self._marks_of_levels)
        values = column._per_row(encode(column.texts[place]) for place in column.present)
        levels = sorted({column.texts[place] for place in column.present})
        self._warn_of_levels(levels[:MAX_COMPARED])
        if not levels:
            return Column(values)
        ranks: dict[str, float | None] = {_tidy(level): rank for rank, level in enumerate(self._stored.order)}
        if self.labelled:
            ranks = {column.texts[place]: number(column._distinct[0][place] or "", ".") for place in column.present}
        if self.cells.as_in_0_1 or any(ranks.get(level) is None for level in levels):
            return Column(values, of_levels(tuple(levels)))
        places, in_order = zip(*sorted((ranks[level], level) for level in levels), strict=True)
        has_codes = self.labelled and len(levels) == len(column.present)
        return Column(values, replace(of_levels(in_order), ordered=True, codes=places if has_codes else ()))

    def numbers_or_levels(self, expected: Domain, categorical: bool) -> Column:
        """Numbers if most cells are, and then all must be. Otherwise levels, if they are few enough to be names."""
        mark = self.cells.sheet.decimal_mark(self.name)
        as_spelt = categorical or self.labelled  # the spelling of a code matters
        values = np.full(len(self.rows), np.nan) if as_spelt else self._stored.take(self.rows).numbers(mark)
        unread = np.flatnonzero(~np.isfinite(values))
        for value in (value for value in self.marks if not isinstance(value, str)):
            values[values == value] = np.nan
        rest = self if len(unread) == len(values) else replace(self, rows=self.rows[unread])
        named = as_spelt or bool(self._stored.order)
        split = (lambda text: (text, "")) if named or self.cells.as_in_0_1 else split_unit
        amounts = {place: split(rest.texts[place]) for place in rest.present}
        numbers = {place: number(amount, mark or ".") for place, (amount, _) in amounts.items()}
        words = [place for place in rest.present if numbers[place] is None]
        truths = ANSWERS if expected == BINARY else TRUTH
        numbers |= {place: truths.get(rest.texts[place].casefold()) for place in words}
        if words and not ({*numbers.values()} <= {0, 1} and np.isin(values[np.isfinite(values)], (0, 1)).all()):
            cells = rest._count(rest.present) + np.isfinite(values).sum()
            if expected.kind != "unknown" or not (named or 2 * rest._count(words) > cells):
                odd = next((place for place in words if numbers[place] is None), words[0])
                raise rest.misfit(odd, "0 or 1" if expected == BINARY else "a number", expected.kind == "unknown")
            self._check_few_levels(named)
            return self.levels()
        unit = rest._unit(amounts, numbers, values)
        rest._check_readings(amounts, unit, categorical, values)
        if unit == "%":
            numbers = {place: float(Decimal(repr(value)) / 100) for place, value in numbers.items()}
        values[unread] = rest._per_row(numbers.values())
        return Column(values)

    def _check_few_levels(self, named: bool) -> None:
        """Text that is mostly different is more likely remarks, or numbers in an unknown spelling, than levels."""
        count, rows = len({self.texts[place] for place in self.present}), len(self.rows)
        if count > most_levels(rows, MIN_ROWS_PER_TEXT) and not named:
            example = self.texts[self.present[0]][:40]
            message = f'{self.name} has {count:,} different texts in {rows:,} rows, such as "{example}"'
            raise self._fault("not-levels", self.present[0], message, "if they are levels, add: ~ Categorical")

    def _unit(self, amounts: dict[int, tuple[str, str]], numbers: dict[int, float | None], bulk: Floats) -> str:
        """The column's currency or percent sign, if any. Percents allow no plain number but 0, here or in `bulk`."""
        places = {unit: place for place, (_, unit) in reversed(amounts.items()) if unit}
        if places.pop(NEGATIVE, None) is not None:
            self._warn("units", f"in {self.name}, an amount in brackets or with a minus after it is read as negative")
        if not places:
            return ""
        unit = min(places, key=places.__getitem__)
        bare = [numbers[place] for place, (_, sign) in amounts.items() if sign in ("", NEGATIVE)]
        if len(places) > 1 or (unit == "%" and (any(bare) or (abs(bulk) > 0).any())):
            place = max(places.values())
            message = f'{self.name} has "{self.texts[place]}", and other cells with another unit or none'
            raise self._fault("not-a-number", place, message, "use one unit throughout the column")
        reading = "percents are read as fractions: 40% is 0.4" if unit == "%" else f"amounts are read without {unit}"
        self._warn("units", f"in {self.name}, {reading}")
        return unit

    def _check_readings(self, amounts: dict[int, tuple[str, str]], unit: str, categorical: bool, bulk: Floats) -> None:
        """A number must have one reading, and a code that stands for a level should have one spelling."""
        mark = self.cells.sheet.decimal_mark(self.name)
        # Beside these currencies a comma parts thousands, unless semicolons suggest pesos. Other money goes both ways.
        unsure = "" if unit in ("$", "£", "¥", "円", "元", "₹", "Rs", "Rs.") else "," if unit in ("", "%") else ",."
        # Nothing that writes decimals would drop the zeros of 990.000 and keep that of 1.250.
        texts = [] if mark else [text for text, _ in amounts.values()]
        is_padded = any("." in text and text.endswith("0") for text in texts)
        is_uneven = is_padded and ((bulk > 0).any() or any(text.lstrip("0").isdigit() for text in texts))
        unsure = "" if mark else ",." if self.cells.sheet.delimiter == ";" or is_uneven else unsure
        first: dict[float, str] = {}
        for place, (text, _) in amounts.items() if unsure or categorical else ():
            value = number(text, mark or ".")
            if value is not None and any(sign in text for sign in unsure) and (other := number(text, ",")):
                low, high = map(show_level, sorted([value, other], key=abs))
                message = f'"{text}" could be {low} or {high}, and no other cell says which'
                hint = "save the table without separators between thousands, or with another number of decimals"
                raise self._fault("ambiguous-number", place, message, hint)
            if categorical and value is not None and (twin := first.setdefault(value, text)) != text:
                message = f'{self.name} has "{twin}" and "{text}", which are read as the same number'
                self._warn("similar-levels", message, "to keep them apart, list the levels in quotes")

    def warn_of_counted_days(self, values: Floats) -> None:
        """A date that has lost its format is a spreadsheet's count of days, or Unix time, and offers no weekday.

        A heuristic: the counts fall in about 1970 to 2065, or if the name suggests no date, in 2000 to 2035.
        """
        name, is_named = show_name(self.name), _DATE_NAME.search(self.name)
        serial, unix = f'"1899-12-30" + {name}', f'"1970-01-01" + {name} / 86400'
        ranges = (
            {serial: (25e3, 6e4), unix: (1e9, 3e9)} if is_named else {serial: (36.5e3, 49.5e3), unix: (1e9, 2.05e9)}
        )
        for formula, (low, high) in ranges.items():
            if all(low <= np.fmin.reduce(part) and np.fmax.reduce(part) <= high for part in (values[:GLANCE], values)):
                hint = f"if it holds dates, write: node {name} from {formula}"
                self._warn("date-as-number", f"{self.name} is read as plain numbers", hint)

    def warn_of_total(self, values: Floats) -> None:
        """A last row of totals that has no label is known by its sum. A small count could match one by chance."""
        others = values[:-1]
        is_greatest = values[-1] > np.fmax.reduce(others[-GLANCE:], initial=20)
        if is_greatest and np.isclose(values[-1], np.nansum(others), rtol=1e-4) and (others > 0).sum() >= MIN_ROWS:
            message = f"in {self.name}, the last row is the sum of the others"
            cell = self.cells.sheet.cell(int(self.rows[-1]), self.name)
            self.cells.log.warn("total-row", self.span, message, "if it is a total, remove it", cell)

    def _warn_of_levels(self, levels: list[str]) -> None:
        name = self.name
        if "" in levels:
            message = f"`missing` does not list the empty cell, so it is a level of {name}"
            self._warn("odd-level", message, 'add "" to the list')
        if any(plain(level) == plain(name) for level in levels) and self._repeats_header():
            message = f"{name} has its own name as a level, in a row that repeats the header"
            self._warn("odd-level", message, "remove that row")
        first: dict[str, str] = {}
        for level in levels:
            if (twin := first.setdefault(_normalised(level), level)) != level:
                message = f"{name} has the levels {show_level(twin)} and {show_level(level)}, which are kept apart"
                self._warn("similar-levels", message, "if they mean the same, spell them alike in the table")

    def _repeats_header(self) -> bool:
        rows, columns = self.cells.rows, self.cells.sheet.columns
        for name, stored in columns.items():
            texts, index = stored.texts(rows)
            rows = rows[np.array([plain(text) == plain(name) for text in texts], dtype=bool)[index]]
        return len(columns) > 1 and len(rows) > 0


def most_levels(rows: int, rows_per_level: float) -> float:
    """How many different texts or dates so many rows can hold, for each to count as one that repeats.

    This is a heuristic, which allows any 20 levels.
    """
    return max(20, rows / rows_per_level)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).rstrip("\0").strip()


def _normalised(level: str) -> str:
    """A key that typing variants of a level share: it ignores case, width, spaces, unseen marks and a final stop."""
    folded = unicodedata.normalize("NFKC", level).casefold()
    return "".join(letter for letter in folded if letter.isprintable() and letter != " ").rstrip(".")
