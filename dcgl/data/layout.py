"""Finds the table among the rows of a text file or a worksheet: under any titles and notes, and above any footnotes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from dcgl.arrays import Indices
from dcgl.data.notation import OTHER_MARKS, is_value
from dcgl.data.sheet import Sheet, Wanted, check_cells, match, plain
from dcgl.data.stored import Stored, as_floats
from dcgl.diagnostics import Cell, Log, Span, error

HEADER_WITHIN = 30
FIRST_ROWS = 2 * HEADER_WITHIN + 1
"""How many rows are looked at to find the header: enough for the table's rows to outnumber the notes."""
LAST_ROWS = 200
"""How many are looked at to tell notes and totals from observations. These three were set by judgement."""

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "gesamt", "summe", "totale", "totaal")
_SUBTOTAL = re.compile(r"sub.?total\b.*|.+ total:?|zwischensumme|sous-total")

Row = Sequence[str]


class Header(NamedTuple):
    row: int
    matches: int
    """How many of the wanted names it holds."""
    spans: bool
    """Whether it names most of the columns."""


def find_header(rows: Sequence[Row], wanted: Wanted) -> Header:
    """The row that holds the most wanted names; among those, or with no names to go by, the one most like a header.

    This is a heuristic. A header is the last row with only words over the columns of numbers and dates, or if there is
    none, the fullest. Two full rows in succession start the table, so none is looked for below them, unless an empty
    row comes before most of the others: then they were notes.
    """
    body = [row for row in rows if any(row)]
    body = body[len(body) // 2 :][:10]  # rows that are neither titles nor footnotes
    columns = [[row[place] for row in body if any(row[place : place + 1])] for place in range(max(map(len, rows)))]
    used = [place for place, cells in enumerate(columns) if cells]
    numeric = [place for place in used if 2 * sum(map(is_value, columns[place])) > len(columns[place])]
    names, ranks, is_below = set(map(plain, wanted or ())), [], False
    for index, row in enumerate(rows[:HEADER_WITHIN]):
        named = sum(map(bool, row))
        spans = 2 * named > len(used) or named == len(used) - 1 > 0
        over_numbers = [cell for place in numeric for cell in row[place : place + 1] if cell]
        over_numbers = [cell for cell in over_numbers if cell.casefold() not in OTHER_MARKS]
        is_worded = bool(over_numbers) and not any(map(is_value, over_numbers))
        is_remark = any(row) and row[0].startswith("#") and len(row[0]) > 1
        is_full = named > 0 and named + (not any(row[used[0] : used[0] + 1])) >= len(used)  # an index has no name
        is_below &= not (is_worded and is_full and not any(rows[index - 1]) and 2 * index < len(rows))
        likeness = spans, is_worded, index * is_worded, not is_remark, is_full, named * (not is_full), -index
        ranks.append((len(names.intersection(map(plain, row))) if names else 0, not is_below, *likeness))
        is_below |= is_full and not is_remark and any(map(any, rows[index + 1 : index + 2]))
    best = max(ranks)
    return Header(ranks.index(best), best[0], best[2])


@dataclass(frozen=True)
class CellGrid:
    """All the cells of a file or a worksheet. A row that is shorter than others ends in nulls."""

    name: str
    columns: list[Stored]
    lines: Indices
    """The line on which each row starts."""
    delimiter: str = ","
    quoted: bool = False
    """Whether its rows start with a quote."""

    @cached_property
    def first_rows(self) -> list[Row]:
        return self.rows(np.arange(min(FIRST_ROWS, len(self.lines))))

    def rows(self, rows: Indices, strip: bool = True) -> list[Row]:
        cells = zip(*(column.take(rows).array.to_pylist() for column in self.columns), strict=True)
        return [[cell.strip() if strip else cell for cell in row if cell is not None] for row in cells]

    def sheet(self, wanted: Wanted, span: Span, log: Log) -> Sheet:
        """The wanted columns of the table. Empty rows are left out."""
        rows = np.arange(len(self.lines))
        rows = np.delete(rows, self._empty_rows(rows, self.columns))
        if not len(rows):
            raise error("table", span, f"{self.name} is empty", cell=Cell(self.name))
        top = find_header(self.first_rows, wanted).row
        header, cell = list(self.first_rows[top]), self._cell(top)
        rows = self._without_footnotes(rows[rows > top], span, log)
        self._check_totals(rows, span, log)
        if self._has_row_names(header, rows):
            log.warn("row-names", span, "the header is one cell short, so each row's first is its name", cell=cell)
            header.insert(0, "")
        self._check_lengths(header, rows, span)
        if wanted is None and all(is_value(name) for name in header if name):
            raise error("header", span, "the first row holds numbers and no names", "add a row of column names", cell)
        titles = [name if wanted is not None or plain(name) else f"column {n}" for n, name in enumerate(header, 1)]
        places = match(titles, wanted, cell, span)
        check_cells(len(rows) * len(places), self.name, span)
        columns = {name: self.columns[place].take(rows) for name, place in places.items()}
        return Sheet(self.name, header, columns, self.lines[rows], self.delimiter, has_nulls=False)

    def _cell(self, row: int) -> Cell:
        return Cell(self.name, int(self.lines[row]))

    @staticmethod
    def _empty_rows(rows: Indices, columns: list[Stored]) -> Indices:
        """The `rows` that have nothing in these columns."""
        for column in columns:
            rows = rows[~(as_floats(pc.binary_length(pc.utf8_trim_whitespace(column.take(rows).array))) > 0)]
        return rows

    def _has_row_names(self, header: Row, rows: Indices) -> bool:
        """As R's `write.table` writes them. Between commas, an extra cell may as well come from a decimal comma."""
        beyond = self.columns[len(header) :]
        if not 0 < len(header) < len(self.columns) or len(self._empty_rows(rows, beyond)) == len(rows):
            return False
        names = self.columns[0].texts(rows)[0]
        is_even = not self.columns[len(header)].take(rows).array.null_count
        return is_even and len(names) == len(rows) and (self.delimiter != "," or self.quoted)

    def _check_lengths(self, header: Row, rows: Indices, span: Span) -> None:
        width = max((place + 1 for place, name in enumerate(header) if name), default=1)
        short = rows[as_floats(self.columns[width - 1].take(rows).array.is_null()) == 1]
        beyond = self.columns[len(header) :]
        long = np.setdiff1d(rows, self._empty_rows(rows, beyond), assume_unique=True) if beyond else rows[:0]
        if len(faulty := np.sort(np.concatenate([short, long]))):
            hint = f"a cell that holds a {self.delimiter!r} goes in quotes, and a note among the rows must be removed"
            message = f"this row has {len(self.rows(faulty[:1])[0])} cells, and the header has {width}"
            raise error("table", span, message, hint, self._cell(faulty[0]))

    def _without_footnotes(self, rows: Indices, span: Span, log: Log) -> Indices:
        """Notes at the end are left out if an empty row or a `#` sets them apart. Otherwise they are an error."""
        last = self.rows(rows[-LAST_ROWS:], strip=False)
        notes: list[Row] = []
        while len(last) > 1 and _is_remark(last[-1], last[0]) and last[-1] not in last[:-1]:
            notes.append(last.pop())
        openings = [next(filter(str.strip, note)).strip() for note in reversed(notes)]
        is_prose = any(len(text.split()) > 1 or text.endswith((":", "```")) for text in openings)
        if is_prose and not self._is_repeated(openings[0], rows):
            rows, first = rows[: -len(notes)], rows[-len(notes)]
            if self.lines[first] == self.lines[rows[-1]] + 1 and not openings[0].startswith(("#", "```")):
                hint = "remove it, or put an empty row above it"
                raise error("table", span, f'this row is a note, "{openings[0][:40]}"', hint, self._cell(first))
            message = f'the notes under the table are left out, from "{openings[0][:40]}" on'
            log.warn("notes", span, message, cell=self._cell(first))
        return rows

    def _check_totals(self, rows: Indices, span: Span, log: Log) -> None:
        """Rows of totals would pass for observations if only their numbers were read. pandas labels its own `All`."""
        for label in self.rows(rows[-1:])[0] if len(rows) > 1 else ():
            if (plain(label).rstrip(":") in _TOTALS or label == "All") and not self._is_repeated(label, rows):
                message = f'the last row, "{label}", is not an observation'
                raise error("table", span, message, "remove it", self._cell(rows[-1]))
        for row, cells in zip(rows[-LAST_ROWS:], self.rows(rows[-LAST_ROWS:]), strict=True):
            if "" in cells and _SUBTOTAL.fullmatch(plain(label := next(filter(None, cells), ""))):
                message = f'the row "{label}" is read as an observation'
                log.warn("total-row", span, message, "if such rows are subtotals, remove them", self._cell(row))
                return

    def _is_repeated(self, text: str, rows: Indices) -> bool:
        """Whether more than one of the rows has this text in some column, which makes it a level."""
        pattern = rf"^\s*{re.escape(text)}\s*$"
        counts = (as_floats(pc.match_substring_regex(column.take(rows).array, pattern)) for column in self.columns)
        return any(np.nansum(count) > 1 for count in counts)


def _is_remark(row: Row, usual: Row) -> bool:
    """Whether a row is one piece of prose, which commas may have split, or a label with its value."""
    opening = next(filter(str.strip, row), "").strip()
    pieces, usual_pieces = (sum(bool(cell[:1].strip()) for cell in cells) for cells in (row, usual))
    is_prose = pieces <= 1 < usual_pieces and not any(map(is_value, row))
    is_alone = is_prose or sum(map(bool, row)) == 1 < sum(map(bool, usual))
    is_marked = (opening.startswith("# ") or opening.endswith(":")) and not usual[0].startswith("#")
    return (is_alone or is_marked) and not is_value(opening)
