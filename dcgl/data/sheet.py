"""A table's columns as they are stored, and how they are found under a header. Nothing is given a type here."""

import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dcgl.arrays import Indices
from dcgl.data.notation import number
from dcgl.data.stored import Listed, Stored, spelt
from dcgl.diagnostics import Cell, Span, error

MAX_BYTES = 4 * 10**9
MAX_CELLS = 200 * 10**6
"""Of the columns that are read."""
HEADER_WITHIN = 30
"""How many lines may stand above the header."""
LAST_ROWS = 200
"""How many rows are looked at to tell a row of totals from a level called `total`."""

_TOTALS = ("total", "totals", "grand total", "sum", "average", "mean", "gesamt", "summe", "totale", "totaal")

Wanted = Collection[str] | None
"""The names of the columns to read. None stands for all."""
Row = Sequence[object]


@dataclass(frozen=True)
class Sheet:
    name: str
    header: list[str]
    columns: Mapping[str, Stored]
    """Those of the wanted columns that were found."""
    rows: Indices
    """Each row's number, for messages: its line in a file, its position in a frame."""
    delimiter: str = ","
    labels: Mapping[str, Mapping[str | None, str]] = field(default_factory=dict)
    """For each column with value labels, the label of each code."""
    tab: str | None = None
    """Its name, if it is one of several in a workbook."""

    def cell(self, index: int, column: str | None) -> Cell:
        return Cell(self.name, int(self.rows[index]), column)

    def decimal_mark(self, column: str) -> str | None:
        """The mark that the column's own cells need, else the one that all other columns with such cells need."""
        return self.columns[column].decimal_mark or self._common_mark

    @cached_property
    def _common_mark(self) -> str | None:
        marks = {stored.decimal_mark for stored in self.columns.values()} - {None}
        return marks.pop() if len(marks) == 1 else None


def plain(name: object) -> str:
    """A column's name without case, stray spaces and unseen characters."""
    words = unicodedata.normalize("NFC", spelt(name) or "").casefold().split()
    return "".join(filter(str.isprintable, " ".join(words)))


def filled(row: Row) -> list[bool]:
    return [bool(cell.strip()) if isinstance(cell, str) else cell is not None for cell in row]


def header_fit(row: Row, wanted: Wanted, width: int) -> int:
    """How like a header the row is: by the wanted names in it, or by spanning a table of this width."""
    if wanted is not None:
        return len(set(map(plain, wanted)).intersection(map(plain, row)))
    named = filled(row)
    return any(named) and (2 * sum(named) > width or (sum(named) == width - 1 and not named[0]))


def match(header: list[str], wanted: Wanted, cell: Cell, span: Span) -> dict[str, int]:
    """Where each wanted column is. Letter case and stray spaces matter only where they tell two columns apart."""
    titles = [" ".join(unicodedata.normalize("NFC", title).split()) for title in header]
    alike: dict[str, list[int]] = {}
    for index, title in enumerate(titles):
        alike.setdefault(plain(title), []).append(index)
    names = dict.fromkeys(filter(plain, titles) if wanted is None else sorted(wanted))
    places = {}
    for name in names:
        found = alike.get(plain(name), [])
        exact = [index for index in found if header[index] == name] or [each for each in found if titles[each] == name]
        found = exact or [index for index in found if titles[index] not in names]
        if len(found) > 1:
            raise error("header", span, f"{len(found)} columns are called {name}", "rename all but one", cell)
        if found:
            places[name] = found[0]
    return places


def check_cells(cells: int, name: str, span: Span) -> None:
    if cells > MAX_CELLS:
        message = f"the columns to be read from {name} have over {MAX_CELLS:,} cells, which is the limit"
        raise error("limit", span, message, "use a sample of the rows", Cell(name))


def check_bytes(size: int, limit: int, name: str, span: Span, verb: str = "takes") -> None:
    if size > limit:
        message = f"{name} {verb} {size / 1e6:,.0f} MB; the limit is {limit // 10**6:,} MB"
        raise error("limit", span, message, "save just the columns that the model reads, as Parquet", Cell(name))


def from_rows(name: str, rows: Iterable[tuple[int, Row]], wanted: Wanted, span: Span, delimiter: str = ",") -> Sheet:
    """The sheet of these numbered rows, of which the first is the header. Empty rows are left out."""
    rows = ((line, cells) for line, cells in rows if any(filled(cells[:1])) or any(filled(cells)))
    line, titles = next(rows, (0, []))
    if not titles:
        raise error("table", span, f"{name} is empty", cell=Cell(name))
    header = [spelt(title) or "" for title in titles]
    places = places_under(header, wanted, Cell(name, line), span)
    width = max(index for index, title in enumerate(header) if title.strip()) + 1
    columns = {column: Listed() for column in places}
    appends = [(columns[column].cells.append, index) for column, index in places.items()]
    numbers: list[int] = []
    last: deque[Row] = deque(maxlen=LAST_ROWS)
    for line, cells in rows if places else ():
        if len(cells) < width or (len(cells) > len(header) and any(filled(cells[len(header) :]))):
            hint = f"a cell that holds a {delimiter!r} goes in quotes, and a note under the table must be removed"
            message = f"this row has {len(cells)} cells, and the header has {width}"
            raise error("table", span, message, hint, Cell(name, line))
        numbers.append(line)
        check_cells(len(numbers) * len(places), name, span)
        last.append(cells := cells if len(cells) >= len(header) else [*cells, *[""] * (len(header) - len(cells))])
        for append, index in appends:
            append(cells[index])
    numbers = numbers if places else [line for line, _ in rows]
    sheet = Sheet(name, [title.strip() for title in header], columns, np.array(numbers, dtype=np.intp), delimiter)
    check_last_row(sheet, list(last), span)
    return sheet


def places_under(header: list[str], wanted: Wanted, cell: Cell, span: Span) -> dict[str, int]:
    """As `match`, for a header that is only a row like the others."""
    if wanted is None and all(number(title, ".") is not None for title in header if title.strip()):
        raise error("header", span, "the first row holds numbers and no names", "add a row of column names", cell)
    if wanted is None:
        header = [title if plain(title) else f"column {place}" for place, title in enumerate(header, 1)]
    return match(header, wanted, cell, span)


def check_last_row(sheet: Sheet, last: Sequence[Row], span: Span) -> None:
    """A row that is no observation would pass for one if only its numbers, or only its empty cells, were read."""
    if len(last) < 2:
        return
    cell = sheet.cell(-1, None)
    for label in (each for each in last[-1] if isinstance(each, str) and plain(each).rstrip(":") in _TOTALS):
        if not any(label in row for row in last[:-1]) and not _is_level(label, sheet):
            raise error("table", span, f'the last row, "{label.strip()}", is not an observation', "remove it", cell)
    lone = [each for each, present in zip(last[-1], filled(last[-1]), strict=True) if present]
    is_sentence = (
        len(lone) == 1 and isinstance(lone[0], str) and number(lone[0], ",") is None and " " in lone[0].strip()
    )
    if is_sentence and all(sum(filled(row)) > 1 and lone[0] not in row for row in last[:-1]):
        raise error("table", span, f'the last row is a note, "{str(lone[0])[:40]}"', "remove it", cell)


def _is_level(label: str, sheet: Sheet) -> bool:
    earlier = (np.flatnonzero(np.isnan(stored.numbers(".")[:-1])) for stored in sheet.columns.values())
    return any(label in stored.texts(rows)[0] for stored, rows in zip(sheet.columns.values(), earlier, strict=True))
