"""Stored columns as numbers or levels."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.notation import has_unit, number
from dcgl.data.sheet import Sheet, plain
from dcgl.data.stored import Labelled, Stored
from dcgl.diagnostics import Cell, DcglError, Log, Span, error, listed, nearest
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level

MISSING = ("", "NA", "NaN", "nan", "null", "NULL")
MAX_LEVELS = 1000

TRUTH = {"true": 1.0, "false": 0.0}
ANSWERS = TRUTH | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}


@dataclass(frozen=True)
class Column:
    values: Floats
    """Numbers, or the codes of levels. NaN is a missing cell."""
    levels: tuple[str, ...] = ()
    """The levels, if it is text."""


@dataclass(frozen=True)
class _Spelt:
    """The cells of a column that were not read as numbers in bulk, each distinct one once."""

    name: str
    span: Span
    rows: Indices
    index: Indices
    """Each row's place in `texts`."""
    texts: list[str]
    numbers: list[float | None]
    present: list[int]
    """The places of the texts that do not mark a missing cell."""

    def row_of(self, place: int) -> int:
        return int(self.rows[np.argmax(self.index == place)])

    def count(self, places: list[int]) -> int:
        return int(np.bincount(self.index, minlength=len(self.texts))[places].sum())

    def spread(self, values: Iterable[float | None]) -> Floats:
        """A value for each row, from one for each place that is present."""
        distinct = np.full(len(self.texts), np.nan)
        distinct[self.present] = list(values)
        return distinct[self.index]


@dataclass(frozen=True)
class Cells:
    """Reads the chosen rows of a sheet."""

    sheet: Sheet
    rows: Indices
    missing: tuple[t.Level, ...] | None
    log: Log

    def fault(
        self, code: str, span: Span, row: int, column: str | None, message: str, hint: str | None = None
    ) -> DcglError:
        return error(code, span, message, hint, self.sheet.cell(int(self.rows[row]), column))

    def read(self, name: str, span: Span, expected: Domain, categorical: bool = False, codes: bool = False) -> Column:
        """A column, typed as `expected`, and by its cells where that is unknown. `codes` sets value labels aside."""
        if name not in self.sheet.columns:
            hint = nearest(name, self.sheet.header) or f"its columns are {listed(filter(None, self.sheet.header))}"
            cell = Cell(self.sheet.name, column=name)
            raise error("unknown-column", span, f"{self.sheet.name} has no column called {name}", hint, cell)
        marks = set(MISSING if self.missing is None else self.missing) - set(expected.levels if expected.closed else ())
        stored, marks = self._with_labels(name, span, expected, codes, marks)
        everything = np.arange(len(self.rows))
        if expected.kind == "text":
            return self._levels(self._spelt(stored, name, span, everything, marks))

        values = np.full(len(self.rows), np.nan)
        if not categorical:  # the spelling of a code matters
            values = stored.numbers(self.sheet.decimal_mark(name))[self.rows]
        unread = np.flatnonzero(~np.isfinite(values))
        values[np.isin(values, [mark for mark in marks if not isinstance(mark, str)])] = np.nan
        rest = self._spelt(stored, name, span, unread, marks)
        words = [place for place in rest.present if rest.numbers[place] is None]
        truths = ANSWERS if expected == BINARY else TRUTH
        if words and not _is_binary(values, rest, truths):
            cells = rest.count(rest.present) + np.isfinite(values).sum()
            if expected.kind != "unknown" or not (categorical or 2 * rest.count(words) > cells):
                odd = (place for place in words if rest.texts[place].casefold() not in truths)
                raise self._not_a_number(rest, next(odd, words[0]), expected)
            whole = rest if len(unread) == len(values) else self._spelt(stored, name, span, everything, marks)
            if doubt := _doubt(name, sorted({whole.texts[place] for place in whole.present}), len(values), categorical):
                raise self.fault("not-levels", span, whole.row_of(whole.present[0]), name, *doubt)
            return self._levels(whole)
        self._check_readings(rest, categorical)
        values[unread] = rest.spread(truths.get(rest.texts[i].casefold(), rest.numbers[i]) for i in rest.present)
        return Column(values)

    def _with_labels(
        self, name: str, span: Span, expected: Domain, codes: bool, marks: set[t.Level]
    ) -> tuple[Stored, set[t.Level]]:
        """A column with value labels is read as those, unless numbers are asked for or some values have no label."""
        stored, labels = self.sheet.columns[name], self.sheet.labels.get(name)
        if not labels:
            return stored, marks
        gone = [(float(code), label) for code, label in labels.items() if code and {float(code), label} & marks]
        marks = marks.union(*gone)
        used = [code for code in stored.texts(self.rows)[0] if code and number(code, ".") not in marks]
        named = {code: labels[code] for code in used if code in labels}
        answers = expected == BINARY and all(label.casefold() in ANSWERS for label in named.values())
        if expected.kind == "text" or (
            len(named) == len(used) and (answers or (expected.kind == "unknown" and not codes))
        ):
            return Labelled(stored, labels), marks
        if named and len(named) < len(used):
            pairs = listed((f"{code} = {show_level(label)}" for code, label in named.items()), 6)
            message = f"only some values of {name} have labels ({pairs}), so all are read as numbers"
            self.log.warn("value-labels", span, message, "list any that stand for a missing cell after `missing`")
        return stored, marks

    def _spelt(self, stored: Stored, name: str, span: Span, rows: Indices, marks: set[t.Level]) -> _Spelt:
        found, index = stored.texts(self.rows[rows])
        texts = [unicodedata.normalize("NFC", text or "").rstrip("\0").strip() for text in found]
        mark = self.sheet.decimal_mark(name) or "."
        numbers = [number(text, mark) for text in texts]
        present = [i for i, text in enumerate(texts) if found[i] is not None and marks.isdisjoint((text, numbers[i]))]
        return _Spelt(name, span, rows, index, texts, numbers, present)

    def _levels(self, column: _Spelt) -> Column:
        levels = tuple(sorted({column.texts[place] for place in column.present}))
        if len(levels) <= MAX_LEVELS:
            self._warn_of_levels(column.name, levels, column.span)
        return Column(column.spread(encode(column.texts[place]) for place in column.present), levels)

    def _not_a_number(self, column: _Spelt, place: int, expected: Domain) -> DcglError:
        word = column.texts[place][:40]
        marks = dict.fromkeys([*(("",) if self.missing is None else self.missing), word])
        hint = f"if it marks a missing cell, write: missing [{', '.join(map(show_level, marks))}]"
        if expected.kind == "unknown":
            hint += "; if these are levels, add: ~ Categorical"
        if self.rows[column.row_of(place)] == 0:
            hint += "; if this row holds units, remove it"
        if has_unit(word):
            hint = "store plain numbers in the table, with the unit in the column's name"
        elif number(word, ".") is not None or number(word, ",") is not None:
            hint = "other cells of this column use the other decimal mark; use one throughout"
        message = f'{column.name} must be {"0 or 1" if expected == BINARY else "a number"}, and this cell is "{word}"'
        return self.fault("not-a-number", column.span, column.row_of(place), column.name, message, hint)

    def _check_readings(self, column: _Spelt, categorical: bool) -> None:
        """A number must have one reading, and a code that stands for a level should have one spelling."""
        unsure = "" if self.sheet.decimal_mark(column.name) else ",." if self.sheet.delimiter == ";" else ","
        first: dict[float, str] = {}
        for place in column.present:
            text, value = column.texts[place], column.numbers[place]
            if value is not None and any(mark in text for mark in unsure) and (other := number(text, ",")):
                low, high = map(show_level, sorted([value, other], key=abs))
                message = f'"{text}" could be {low} or {high}, and no other cell says which'
                hint = "save the table without separators between thousands, or with another number of decimals"
                raise self.fault("ambiguous-number", column.span, column.row_of(place), column.name, message, hint)
            if categorical and value is not None and (twin := first.setdefault(value, text)) != text:
                message = f'{column.name} has "{twin}" and "{text}", which are read as the same number'
                self.log.warn("similar-levels", column.span, message, "to keep them apart, list the levels in quotes")

    def _warn_of_levels(self, name: str, levels: tuple[str, ...], span: Span) -> None:
        if "" in levels:
            message = f"`missing` does not list the empty cell, so it is a level of {name}"
            self.log.warn("odd-level", span, message, 'add "" to the list')
        if any(plain(level) == plain(name) for level in levels) and self._repeats_header(name):
            message = f"{name} has its own name as a level, in a row that repeats the header"
            self.log.warn("odd-level", span, message, "remove that row")
        first: dict[str, str] = {}
        for level in levels:
            if (twin := first.setdefault(_skeleton(level), level)) != level:
                message = f"{name} has the levels {show_level(twin)} and {show_level(level)}, which are kept apart"
                self.log.warn("similar-levels", span, message, "if they mean the same, spell them alike in the table")

    def _repeats_header(self, column: str) -> bool:
        def rows_with_name(name: str, rows: Indices) -> Indices:
            texts, index = self.sheet.columns[name].texts(rows)
            return rows[np.array([plain(text) == plain(name) for text in texts], dtype=bool)[index]]

        rows = rows_with_name(column, self.rows)
        return len(self.sheet.columns) > 1 and all(len(rows_with_name(name, rows)) for name in self.sheet.columns)


def _is_binary(values: Floats, rest: _Spelt, truths: dict[str, float]) -> bool:
    spelt = all(rest.numbers[place] in (0, 1) or rest.texts[place].casefold() in truths for place in rest.present)
    return spelt and bool(np.isin(values[np.isfinite(values)], (0, 1)).all())


def _skeleton(level: str) -> str:
    """A level without what tells slips of typing apart: case, width, spacing, unseen characters, a final stop."""
    folded = unicodedata.normalize("NFKC", level).casefold()
    return "".join(each for each in folded if each.isprintable() and each != " ").rstrip(".")


def _doubt(name: str, levels: list[str], rows: int, categorical: bool) -> tuple[str, str] | None:
    """Why a column of text should not be taken for levels, and what to do."""
    if len(levels) > MAX_LEVELS:
        message = f"{name} has {len(levels):,} different texts; the limit is {MAX_LEVELS:,} levels"
        return message, "group them, or leave it out"
    hint = "store plain numbers in the table, or if these are levels, add: ~ Categorical"
    if not categorical and sum(map(has_unit, levels)) > len(levels) / 2:
        return f'{name} holds numbers with a unit, such as "{levels[0]}"', hint
    if not categorical and len(levels) > max(20, rows / 4):
        return f'{name} has {len(levels):,} different texts in {rows:,} rows, such as "{levels[0][:40]}"', hint
    return None
